/* Setting a layer's weights from a survey. */
#include "checkpoint/survey.h"
#include "formats/window.h"

#include <stdlib.h>

typedef struct comparison {
    const char *field;
    double layer, checkpoint;
} comparison;

#define FIELD(name)                                                                                \
    { #name, (double)layer->name, (double)stored->name }

static moe_status compare(const char *prefix, const comparison *fields, int count) {
    for (int i = 0; i < count; i++)
        if (fields[i].layer != fields[i].checkpoint)
            return MOE_FAIL(MOE_INVALID, "the layer's %s%s is %g, but the checkpoint's is %g",
                            prefix, fields[i].field, fields[i].layer, fields[i].checkpoint);
    return MOE_OK;
}

/* A layer may keep zero points or an order that the tensors turn out not to need. */
static moe_status check_encoding(const char *prefix, const moe_encoding *layer,
                                 const moe_encoding *stored) {
    if (layer->quantize && moe_format_is_16_bit(stored->format))
        return MOE_OK;
    if (layer->quantize || layer->format != stored->format)
        return MOE_FAIL(MOE_INVALID, "the layer's %sformat is %s%s, but the checkpoint's is %s",
                        prefix, moe_format_name(layer->format),
                        layer->quantize ? ", quantized on load" : "",
                        moe_format_name(stored->format));
    const comparison fields[] = {
        FIELD(input_scaling),
        FIELD(group_size),
        FIELD(scale_dtype),
        {"zero_points", layer->zero_points, layer->zero_points || stored->zero_points},
        {"act_order", layer->act_order, layer->act_order || stored->act_order},
    };
    return compare(prefix, fields, MOE_COUNT(fields));
}

/* Of a block with latent experts, a layer may be those experts alone. */
static moe_desc part_wanted(const moe_desc *layer, moe_desc stored) {
    if (layer->latent_size || layer->hidden_size != stored.latent_size)
        return stored;
    stored.hidden_size = stored.latent_size;
    stored.latent_size = stored.shared_intermediate_size = 0;
    stored.latent_norm_epsilon = 0.0f;
    stored.shared_weights = (moe_encoding){0};
    stored.external_router = true;
    return stored;
}

/* A layer may also leave the router matrix to its caller. */
static moe_status check_description(const moe_desc *layer, const moe_desc *stored) {
    const comparison fields[] = {
        FIELD(hidden_size),
        FIELD(intermediate_size),
        FIELD(num_experts),
        FIELD(top_k),
        FIELD(scoring),
        FIELD(num_groups),
        FIELD(topk_groups),
        FIELD(group_scoring),
        FIELD(renormalize),
        FIELD(renormalize_epsilon),
        FIELD(renormalize_floor),
        FIELD(routed_scaling),
        FIELD(sparsemixer_noise),
        FIELD(selection_bias),
        FIELD(expert_scales),
        FIELD(weight_on_input),
        FIELD(expert_bias),
        FIELD(activation),
        FIELD(activation_alpha),
        FIELD(activation_limit),
        FIELD(shared_intermediate_size),
        FIELD(shared_gate),
        FIELD(latent_size),
        FIELD(latent_norm_epsilon),
        {"external_router", layer->external_router,
         layer->external_router || stored->external_router},
        {"router_bias", layer->router_bias, stored->router_bias && !layer->external_router},
    };
    MOE_TRY(compare("", fields, MOE_COUNT(fields)));
    MOE_TRY(check_encoding("weights.", &layer->weights, &stored->weights));
    return check_encoding("shared_weights.", &layer->shared_weights, &stored->shared_weights);
}

/* Leaves the matrix with just the arrays that the bank uses. */
static moe_status fit_matrix(const moe_bank *bank, moe_module *m) {
    const moe_encoding *e = &bank->encoding;
    if (m->matrix.dtype == MOE_F32 && !e->quantize)
        return MOE_FAIL(MOE_UNSUPPORTED,
                        "the tensor %s is F32, and weights are never narrowed unasked: save the "
                        "model in 16 bits, or quantize it on load",
                        m->matrix.name);
    if (e->zero_points && !m->matrix.zero_points)
        return moe_module_missing(m, "weight_zero_point");
    if (e->act_order && !m->matrix.group_index)
        return moe_module_missing(m,
                                  m->matrix.layout == MOE_LAYOUT_ROWS ? "weight_g_idx" : "g_idx");
    if (moe_bank_has_static_inputs(bank) && !moe_module_find(m, MOE_INPUT_SCALE_PARTS)) {
        const moe_status status = moe_module_missing(m, MOE_INPUT_SCALE_PARTS);
        return MOE_FAIL(status, "%s; activation precision 16 runs without it", moe_last_error());
    }
    m->matrix.zero_points = e->zero_points ? m->matrix.zero_points : NULL;
    m->matrix.group_index = e->act_order ? m->matrix.group_index : NULL;
    return MOE_OK;
}

static moe_status fit_expert(const moe_bank *bank, moe_module m[MOE_MATRICES]) {
    for (int i = bank->gated ? MOE_GATE : MOE_UP; i < MOE_MATRICES; i++)
        MOE_TRY(fit_matrix(bank, &m[i]));
    const void *gate = m[MOE_GATE].matrix.group_index, *up = m[MOE_UP].matrix.group_index;
    if (gate && up && memcmp(gate, up, (size_t)bank->hidden * sizeof(int32_t)) != 0)
        return MOE_FAIL(MOE_UNSUPPORTED, "the tensors %s and %s differ, and must be equal",
                        m[MOE_GATE].group_index_name, m[MOE_UP].group_index_name);
    return MOE_OK;
}

static moe_status set_expert(moe_layer *layer, int32_t expert, moe_module m[MOE_MATRICES],
                             void *stream) {
    const bool gated = moe_layer_bank(layer, expert)->gated;
    void *scratch[MOE_MATRICES] = {NULL};
    moe_status status = MOE_OK;
    for (int i = gated ? MOE_GATE : MOE_UP; i < MOE_MATRICES && status == MOE_OK; i++)
        status = moe_module_convert(&m[i], &scratch[i]);
    if (status == MOE_OK)
        status = moe_layer_set_expert(layer, expert, gated ? &m[MOE_GATE].matrix : NULL,
                                      &m[MOE_UP].matrix, &m[MOE_DOWN].matrix, stream);
    for (int i = 0; i < MOE_MATRICES; i++)
        free(scratch[i]);
    return status == MOE_INVALID ? MOE_BAD_FILE : status;
}

/* Copies a router tensor in the layer's type, which must hold every value exactly. */
static moe_status copy_router_array(const moe_item *item, const moe_desc *desc, int array,
                                    void **copy) {
    const moe_dtype dtype = moe_router_dtype(desc, array), stored = moe_item_float_type(item);
    const size_t bytes = moe_router_bytes(desc, array);
    *copy = malloc(bytes);
    if (!*copy)
        return MOE_NO_MEMORY();
    for (int64_t i = 0; i < (int64_t)(bytes / moe_dtype_size(dtype)); i++) {
        const float value = moe_load_float(item->tensor.data, stored, i);
        if (!isfinite(value))
            return MOE_FAIL(MOE_BAD_FILE, "element %lld of the tensor %s is %g", (long long)i,
                            item->name, value);
        if (moe_round_to(dtype, value) != value)
            return MOE_FAIL(MOE_INVALID, "the layer's %s_dtype is %s, too narrow for %s",
                            array < MOE_ROUTER_TO_LATENT ? "router" : "latent",
                            moe_dtype_name(dtype), item->name);
        moe_store_float(*copy, dtype, i, value);
    }
    return MOE_OK;
}

/* All checks come before the first change to the layer. */
static moe_status load(moe_layer *layer, moe_survey *s, void *router[MOE_ROUTER_ARRAYS],
                       void *stream) {
    const moe_desc *desc = &layer->chosen.model.desc;
    MOE_TRY(moe_survey_run(s));
    const moe_desc stored = part_wanted(desc, s->desc);
    MOE_TRY(check_description(desc, &stored));
    for (int32_t expert = MOE_SHARED_EXPERT; expert < desc->num_experts; expert++)
        if (moe_layer_holds(layer, expert))
            MOE_TRY(fit_expert(moe_layer_bank(layer, expert), s->experts[expert + 1]));
    for (int i = 0; i < MOE_ROUTER_ARRAYS; i++)
        if (moe_router_bytes(desc, i))
            MOE_TRY(copy_router_array(s->router[i], desc, i, &router[i]));

    for (int32_t expert = MOE_SHARED_EXPERT; expert < desc->num_experts; expert++)
        if (moe_layer_holds(layer, expert))
            MOE_TRY(set_expert(layer, expert, s->experts[expert + 1], stream));
    const moe_router arrays = moe_router_of(router);
    return moe_layer_set_router(layer, &arrays, stream);
}

moe_status moe_layer_load(moe_layer *layer, const moe_checkpoint *checkpoint, int32_t index,
                          void *stream) {
    if (!layer || !checkpoint)
        return MOE_FAIL(MOE_INVALID, "%s is NULL", layer ? "checkpoint" : "layer");
    moe_survey survey = {.checkpoint = checkpoint, .layer = layer, .index = index};
    void *router[MOE_ROUTER_ARRAYS] = {NULL};
    const moe_status status = load(layer, &survey, router, stream);
    for (int i = 0; i < MOE_ROUTER_ARRAYS; i++)
        free(router[i]);
    moe_survey_close(&survey);
    return status;
}
