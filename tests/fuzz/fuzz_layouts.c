/* The input chooses a valid checkpoint, and then a series of ways to damage it. Whatever is left
 * must load or be refused; with no damage, it must load and be right. */
#include "support/exported_block.h"

#include <stdlib.h>

typedef struct input {
    const uint8_t *data;
    size_t size;
} input;

static int next(input *in, int64_t limit) {
    if (!in->size || !limit)
        return 0;
    in->size--;
    return (int)(*in->data++ % limit);
}

#define NEXT_OF(in, array) ((array)[next(in, MOE_COUNT(array))])

static void retype(model_files *f, input *in, stored_tensor t) {
    static const char *const dtypes[] = {"BF16", "F16", "F32",     "I32",    "I64",
                                         "U8",   "I8",  "F8_E4M3", "F8_E8M0"};
    static const int64_t sizes[] = {0, 1, 2, 3, 4, 8, 16, 24, 32};
    if (next(in, 2))
        t.dtype = NEXT_OF(in, dtypes);
    else if (next(in, 2))
        t.shape.rank = next(in, 5);
    else
        t.shape.size[next(in, 3)] = NEXT_OF(in, sizes);
    if (tensor_bytes(&t) < 1 << 16)
        memset(files_add(f, t.dtype, t.shape, "%s", t.name), next(in, 256), tensor_bytes(&t));
}

static void damage(model_files *f, input *in) {
    static const char *const parts[] = {"weight",         "qweight",      "weight_packed",
                                        "blocks",         "scales",       "weight_scale",
                                        "bias",           "qzeros",       "g_idx",
                                        "weight_scale_2", "weight_g_idx", "weight_zero_point"};
    const stored_tensor t = f->tensors[next(in, f->count)];
    switch (next(in, 5)) {
    case 0: files_remove(f, t.name); break;
    case 1: t.data[next(in, (int64_t)tensor_bytes(&t))] = (uint8_t)next(in, 256); break;
    case 2: files_rename(f, NEXT_OF(in, parts), NEXT_OF(in, parts)); break;
    case 3: export_settings(f, &exporters[next(in, exporter_count)]); break;
    default: retype(f, in, t);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int32_t sizes[] = {8, 16, 32, 40};
    input in = {data, size};
    block_plan plan = {.routed = &exporters[next(&in, exporter_count)]};
    plan.hidden = NEXT_OF(&in, sizes);
    plan.width = NEXT_OF(&in, sizes);
    plan.stacking = next(&in, 3);
    if (plan.stacking == STACKED_TRANSPOSED)
        plan.model_type = "gpt_oss";
    else if (next(&in, 2))
        plan.shared = plan.routed;
    if (next(&in, 2)) {
        plan.odd = &exporters[next(&in, exporter_count)];
        plan.odd_modules = "down_proj";
    }
    const bool sound = !in.size && plan.stacking == PER_EXPERT && !plan.odd;
    exported_block b = block_export(plan);
    for (int i = 0; i < 8 && in.size && b.files.count; i++)
        damage(&b.files, &in);
    files_write(&b.files, 1);

    moe_desc desc;
    moe_layer *layer = NULL;
    double error = INFINITY;
    if (describe_model(b.files.folder.text, &(int32_t){0}, &desc) == MOE_OK) {
        desc.dtype = MOE_F32;
        desc.activation_precision = 16;
        if (load_model(b.files.folder.text, 0, &desc, &layer) == MOE_OK)
            error = block_error(&b, &layer, 1);
    }
    moe_layer_destroy(layer);
    block_destroy(&b);
    if (sound && !(error < 1e-4))
        abort();
    return 0;
}
