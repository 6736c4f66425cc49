/* A rank reads only its own weights. Whenever the library maps the checkpoint, the pages that hold
 * only other ranks' become unreadable, so touching one is a fault. */
#include "moekit_experimental.h"
#include "support/exported_block.h"
#include "support/unit.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SIZE = 256, MOST_SPANS = 16 };

typedef struct span {
    size_t first, end;
} span;

static struct {
    const char *latest; /* the mapping of the weights file */
    span foreign[MOST_SPANS];
    int count;
    size_t closed_bytes;
} watch;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset);

void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset) {
    char *mapped = __real_mmap(at, bytes, protection, flags, file, offset);
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    /* Configs are mapped too, and are smaller than any matrix. */
    if (file < 0 || mapped == MAP_FAILED || bytes < SIZE * SIZE / 2)
        return mapped;
    watch.latest = mapped;
    for (const span *s = watch.foreign; s < watch.foreign + watch.count; s++) {
        const size_t first = (s->first + page - 1) / page * page, end = s->end / page * page;
        if (first < end && mprotect(mapped + first, end - first, PROT_NONE) == 0)
            watch.closed_bytes += end - first;
    }
    return mapped;
}
// NOLINTEND(bugprone-reserved-identifier)

/* Forbids part `part` of `parts` of a tensor. */
static void forbid(const exported_block *b, const char *name, size_t part, size_t parts) {
    moe_tensorfile *file = NULL;
    moe_tensor tensor;
    ASSERT_OK(moe_tensorfile_open(files_path(&b->files, "model.safetensors").text, &file));
    ASSERT_OK(moe_tensorfile_find(file, name, &tensor));
    const size_t start = (size_t)((const char *)tensor.data - watch.latest);
    const size_t each = tensor.bytes / parts;
    watch.foreign[watch.count++] = (span){start + part * each, start + (part + 1) * each};
    moe_tensorfile_close(file);
}

static void forbid_matrix(const exported_block *b, int expert, const char *matrix, size_t part,
                          size_t parts) {
    char name[128];
    (void)snprintf(name, sizeof name, BLOCK_PREFIX "experts.%d.%s_proj.%s", expert, matrix,
                   b->plan.routed->weight);
    forbid(b, name, part, parts);
}

static exported_block write_block(const exporter *e, stacking how) {
    exported_block b = block_export((block_plan){
        e, NULL, SIZE, SIZE, how, .model_type = how == STACKED_TRANSPOSED ? "gpt_oss" : NULL});
    files_write(&b.files, 1);
    watch.count = 0;
    return b;
}

/* Describes and loads the last of two ranks, and destroys the block. */
static void load_rank(exported_block *b, bool by_experts, const int32_t *placement) {
    const moe_parallel parallel = {.size = sizeof parallel, .placement = placement, .slots = 2};
    moe_device cpu = MOE_DEVICE_INIT;
    moe_desc desc = MOE_DESC_INIT;
    moe_checkpoint *checkpoint = NULL;
    moe_layer *layer = NULL;
    watch.closed_bytes = 0;
    ASSERT_OK(moe_device_query("cpu", &cpu));
    ASSERT_OK(moe_checkpoint_open(b->files.folder.text, &checkpoint));
    ASSERT_OK(moe_checkpoint_describe(checkpoint, &(int32_t){0}, &desc));
    *(by_experts ? &desc.ep_size : &desc.tp_size) = 2;
    *(by_experts ? &desc.ep_rank : &desc.tp_rank) = 1;
    ASSERT_OK(moe_parallel_create(&desc, &cpu, &parallel, NULL, 0, &layer));
    ASSERT_OK(moe_layer_load(layer, checkpoint, 0, NULL));
    assert_true(watch.closed_bytes > 0 || sysconf(_SC_PAGESIZE) > 8192);
    moe_layer_destroy(layer);
    moe_checkpoint_close(checkpoint);
    block_destroy(b);
}

static void other_ranks_experts_are_not_read(void **state) {
    static const char *const matrices[] = {"gate", "up", "down"};
    static const int32_t only_the_first[] = {1, 2, 0, -1};
    (void)state;
    for (int i = 0; i < exporter_count; i++) {
        const bool placed = i % 2;
        exported_block b = write_block(&exporters[i], PER_EXPERT);
        for (int m = 0; m < 2 * MOE_COUNT(matrices); m++)
            forbid_matrix(&b, placed + m % 2, matrices[m / 2], 0, 1);
        load_rank(&b, true, placed ? only_the_first : NULL);
    }
}

static void nor_their_slices_of_a_stack(void **state) {
    (void)state;
    for (stacking how = STACKED; how <= STACKED_TRANSPOSED; how++) {
        exported_block b = write_block(exporter_named("bf16"), how);
        for (size_t expert = 0; expert < 2; expert++) {
            forbid(&b, BLOCK_PREFIX "experts.gate_up_proj", expert, BLOCK_EXPERTS);
            forbid(&b, BLOCK_PREFIX "experts.down_proj", expert, BLOCK_EXPERTS);
        }
        load_rank(&b, true, NULL);
    }
}

/* The down matrix is cut by columns, so every page of it has some of each rank's. */
static void nor_their_rows_of_gate_and_up(void **state) {
    static const char *const names[] = {"bf16", "fp8 block", "mxfp4", "ct int4 asymmetric"};
    (void)state;
    for (int i = 0; i < MOE_COUNT(names); i++) {
        exported_block b = write_block(exporter_named(names[i]), PER_EXPERT);
        for (int m = 0; m < 2 * BLOCK_EXPERTS; m++)
            forbid_matrix(&b, m / 2, m % 2 ? "up" : "gate", 0, 2);
        load_rank(&b, false, NULL);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(other_ranks_experts_are_not_read),
                                       cmocka_unit_test(nor_their_slices_of_a_stack),
                                       cmocka_unit_test(nor_their_rows_of_gate_and_up)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
