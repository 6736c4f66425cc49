#include "support/exported_block.h"
#include "core/formulas.h"
#include "support/unit.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST = 512, NAME_BYTES = 128 };

static bool is_gpt_oss(const exported_block *b) {
    return strcmp(b->plan.model_type, "gpt_oss") == 0;
}

static float *export_values(model_files *f, chance *c, extent shape, const char *module,
                            const char *part) {
    const int64_t count = shape.size[0] * (shape.rank > 1 ? shape.size[1] : 1);
    void *data = files_add(f, "BF16", shape, "%s.%s", module, part);
    float *values = calloc((size_t)count, sizeof *values);
    for (int64_t i = 0; values && i < count; i++) {
        values[i] = moe_round_to(MOE_BF16, (float)draw_normal(c));
        moe_store_float(data, MOE_BF16, i, values[i]);
    }
    return values;
}

static float *export_module(exported_block *b, chance *c, int expert, const char *name,
                            int32_t rows, int32_t cols, float **bias) {
    char module[NAME_BYTES];
    if (expert < 0)
        (void)snprintf(module, sizeof module, BLOCK_PREFIX "shared_experts.%s", name);
    else
        (void)snprintf(module, sizeof module, BLOCK_PREFIX "experts.%d.%s", expert, name);
    if (bias && is_gpt_oss(b))
        *bias = export_values(&b->files, c, SHAPE(rows), module, "bias");
    const exporter *usual = expert < 0 ? b->plan.shared : b->plan.routed;
    const bool odd = b->plan.odd && strstr(module, b->plan.odd_modules);
    return export_matrix(&b->files, odd ? b->plan.odd : usual, c, module, rows, cols,
                         (uint32_t)(expert + cols));
}

static void export_expert(exported_block *b, chance *c, int expert) {
    const int32_t hidden = b->plan.hidden, width = b->plan.width, at = expert + 1;
    const size_t half = (size_t)hidden * (size_t)width;
    b->down[at] = export_module(b, c, expert, "down_proj", hidden, width, &b->down_bias[at]);
    if (expert >= 0 && b->plan.stacking) {
        b->gate_up[at] =
            export_module(b, c, expert, "gate_up_proj", 2 * width, hidden, &b->gate_up_bias[at]);
        return;
    }
    b->gate_up[at] = calloc(2 * half, sizeof(float));
    for (size_t i = 0; b->gate_up[at] && i < 2; i++) {
        float *values =
            export_module(b, c, expert, i ? "up_proj" : "gate_proj", width, hidden, NULL);
        memcpy(b->gate_up[at] + i * half, values, half * sizeof(float));
        free(values);
    }
}

static void copy_slice(uint8_t *to, const stored_tensor *from, bool transpose) {
    const size_t bytes = tensor_bytes(from), rows = transpose ? (size_t)from->shape.size[0] : 1;
    const size_t cols = transpose ? (size_t)from->shape.size[1] : 1, size = bytes / rows / cols;
    for (size_t i = 0; i < rows * cols; i++)
        memcpy(to + (i % cols * rows + i / cols) * size, from->data + i * size, size);
}

/* Replaces every expert's X.part by one X_part. */
static void stack_part(exported_block *b, stored_tensor first, const char *part) {
    const bool transpose = b->plan.stacking == STACKED_TRANSPOSED && first.shape.rank == 2;
    const char *suffix = strchr(part, '.') + 1;
    const bool bare = strcmp(suffix, "weight") == 0;
    extent shape = {first.shape.rank + 1, {BLOCK_EXPERTS}};
    for (int i = 0; i < first.shape.rank; i++)
        shape.size[i + 1] = first.shape.size[transpose ? 1 - i : i];
    uint8_t *data = files_add(&b->files, first.dtype, shape, BLOCK_PREFIX "experts.%.*s%s%s",
                              (int)(suffix - part - 1), part, bare ? "" : "_", bare ? "" : suffix);
    for (int expert = 0; expert < BLOCK_EXPERTS; expert++) {
        char name[2 * NAME_BYTES];
        (void)snprintf(name, sizeof name, BLOCK_PREFIX "experts.%d.%s", expert, part);
        copy_slice(data + (size_t)expert * tensor_bytes(&first), files_find(&b->files, name),
                   transpose);
        files_remove(&b->files, name);
    }
}

static void stack_experts(exported_block *b) {
    static const char prefix[] = BLOCK_PREFIX "experts.0.";
    for (int i = 0; i < b->files.count;) {
        const stored_tensor t = b->files.tensors[i];
        if (strncmp(t.name, prefix, strlen(prefix)) == 0)
            stack_part(b, t, t.name + strlen(prefix));
        else
            i++;
    }
}

exported_block block_export(block_plan plan) {
    plan.hidden = plan.hidden ? plan.hidden : 64;
    plan.width = plan.width ? plan.width : 96;
    plan.model_type = plan.model_type ? plan.model_type : "deepseek_v2";
    char config[512];
    (void)snprintf(config, sizeof config,
                   "{'model_type': '%s', 'num_hidden_layers': 1, 'hidden_size': %d, "
                   "'intermediate_size': %d, 'moe_intermediate_size': %d, 'num_local_experts': %d, "
                   "'num_experts_per_tok': 2, 'n_shared_experts': %d}",
                   plan.model_type, plan.hidden, plan.width, plan.width, BLOCK_EXPERTS,
                   plan.shared != NULL);
    exported_block b = {files_create(config), .plan = plan};
    chance c = {1};
    export_settings(&b.files, plan.routed);
    const char *router = is_gpt_oss(&b) ? BLOCK_PREFIX "router" : BLOCK_PREFIX "gate";
    free(export_values(&b.files, &c, SHAPE(BLOCK_EXPERTS, plan.hidden), router, "weight"));
    if (is_gpt_oss(&b))
        free(export_values(&b.files, &c, SHAPE(BLOCK_EXPERTS), router, "bias"));
    for (int expert = plan.shared ? -1 : 0; expert < BLOCK_EXPERTS; expert++)
        export_expert(&b, &c, expert);
    if (plan.stacking)
        stack_experts(&b);
    return b;
}

void block_destroy(exported_block *b) {
    files_destroy(&b->files);
    for (int i = 0; i <= BLOCK_EXPERTS; i++) {
        free(b->gate_up[i]);
        free(b->down[i]);
        free(b->gate_up_bias[i]);
        free(b->down_bias[i]);
    }
}

static float product(const float *matrix, const float *bias, int64_t row, const float *x,
                     int64_t cols) {
    double sum = bias ? bias[row] : 0.0;
    for (int64_t k = 0; k < cols; k++)
        sum += (double)matrix[row * cols + k] * x[k];
    return (float)sum;
}

static void add_expert(const exported_block *b, int at, const float *x, float weight, float *y) {
    const int64_t hidden = b->plan.hidden, width = b->plan.width;
    const bool oss = is_gpt_oss(b);
    const moe_nonlinearity f = {oss ? MOE_SWIGLU_OAI : MOE_SWIGLU, 1.702f, 7.0f};
    float inner[MOST] = {0};
    for (int64_t n = 0; n < width; n++)
        inner[n] = moe_activate(
            f, product(b->gate_up[at], b->gate_up_bias[at], oss ? 2 * n : n, x, hidden),
            product(b->gate_up[at], b->gate_up_bias[at], oss ? 2 * n + 1 : width + n, x, hidden));
    for (int64_t n = 0; n < hidden; n++)
        y[n] += weight * product(b->down[at], b->down_bias[at], n, inner, width);
}

static void add_rank(const moe_layer *layer, moe_call call, int32_t hidden, float *y) {
    moe_device cpu = MOE_DEVICE_INIT;
    float output[MOST];
    ASSERT_OK(moe_device_query("cpu", &cpu));
    ASSERT_OK(moe_context_create(&cpu, &call.context));
    call.output = output;
    call.workspace_size = moe_workspace_size(layer, 1);
    call.workspace = malloc(call.workspace_size + 1);
    ASSERT_OK(moe_forward(layer, &call));
    for (int32_t n = 0; n < hidden; n++)
        y[n] += output[n];
    free(call.workspace);
    moe_context_destroy(call.context);
}

double block_error(const exported_block *b, moe_layer *const *ranks, int count) {
    static const float weights[2] = {0.75f, 0.5f};
    chance c = {2};
    double error = 0.0, norm = 0.0;
    for (int32_t token = 0; token < BLOCK_EXPERTS; token++) {
        const int32_t ids[2] = {token, (token + 1) % BLOCK_EXPERTS};
        float x[MOST] = {0}, got[MOST] = {0}, wanted[MOST] = {0};
        for (int32_t k = 0; k < b->plan.hidden; k++)
            x[k] = (float)draw_normal(&c);
        for (int j = 0; j < 2; j++)
            add_expert(b, ids[j] + 1, x, weights[j], wanted);
        if (b->plan.shared)
            add_expert(b, 0, x, 1.0f, wanted);
        const moe_call call = {.size = sizeof call,
                               .tokens = 1,
                               .hidden = x,
                               .ids = ids,
                               .weights = weights,
                               .entry = MOE_FROM_IDS};
        for (int rank = 0; rank < count; rank++)
            add_rank(ranks[rank], call, b->plan.hidden, got);
        for (int32_t n = 0; n < b->plan.hidden; n++) {
            error += pow(got[n] - wanted[n], 2);
            norm += pow(wanted[n], 2);
        }
    }
    return sqrt(error / norm);
}

void block_declare(exported_block *b, const char *settings) {
    json_object_object_add(b->files.config, "quantization_config", parse_quoted(settings));
}

moe_desc block_describe(const exported_block *b) {
    moe_desc desc;
    files_write(&b->files, 1);
    ASSERT_OK(describe_model(b->files.folder.text, &(int32_t){0}, &desc));
    return desc;
}

double block_error_as(const exported_block *b, moe_desc desc, int tp, int ep) {
    moe_layer *ranks[4] = {NULL};
    desc.dtype = MOE_F32;
    desc.activation_precision = 16;
    desc.tp_size = tp;
    desc.ep_size = ep;
    for (int rank = 0; rank < tp * ep; rank++) {
        desc.tp_rank = rank % tp;
        desc.ep_rank = rank / tp;
        ASSERT_OK(load_model(b->files.folder.text, 0, &desc, &ranks[rank]));
    }
    const double error = block_error(b, ranks, tp * ep);
    for (int rank = 0; rank < tp * ep; rank++)
        moe_layer_destroy(ranks[rank]);
    return error;
}

moe_desc assert_exact(exported_block *b) {
    const moe_desc desc = block_describe(b);
    const double whole = block_error_as(b, desc, 1, 1), sharded = block_error_as(b, desc, 2, 2);
    if (!(whole < BLOCK_EXACT && sharded < BLOCK_EXACT))
        fail_msg("%s: errors %g and %g", b->plan.routed->name, whole, sharded);
    block_destroy(b);
    return desc;
}

void assert_load_refused(exported_block *b, moe_status status, const char *words) {
    files_write(&b->files, 1);
    ASSERT_REFUSED(load_model(b->files.folder.text, 0, NULL, NULL), status, words);
    block_destroy(b);
}
