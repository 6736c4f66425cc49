#include "checkpoint/survey.h"

#include <stdlib.h>

/* A router or a latent projection that is quantized is a module like any other. */
static moe_status read_quantized(moe_survey *s, const moe_item *weight, const char *name,
                                 moe_module *m) {
    char names[2][MOE_MODULE_NAME_BYTES];
    const int ending = (int)strlen(strrchr(weight->key, '.'));
    (void)snprintf(m->key, sizeof m->key, "%.*s", (int)strlen(weight->key) - ending, weight->key);
    (void)snprintf(names[0], sizeof *names, "%.*s", (int)strlen(weight->name) - ending,
                   weight->name);
    (void)snprintf(names[1], sizeof *names, "%s%d.%s", s->family->names->layers, s->index, name);
    return moe_module_read(m, &s->quantization,
                           &(moe_subject){(const char *[]){names[0], names[1]}, .name_count = 2});
}

/* Takes the tensor that the family publishes as `name` + `suffix`, or one of `others`. */
static moe_status find_router_array(moe_survey *s, int array, const char *name, const char *suffix,
                                    const char *others, int32_t rows, int32_t cols) {
    char key[MOE_KEY_BYTES];
    moe_module m = {&s->inventory, .examine = true, .rows = rows, .cols = cols};
    (void)snprintf(m.key, sizeof m.key, "%s", moe_key_of(name));
    (void)snprintf(key, sizeof key, "%s%s", moe_key_of(name), suffix);
    const bool matrix = strcmp(suffix, ".weight") == 0;
    const moe_item *item =
        matrix ? moe_module_find(&m, MOE_WEIGHT_PARTS) : moe_inventory_take(&s->inventory, key);
    for (moe_words w = {.rest = others}; !item && moe_next_word(&w);)
        item = moe_inventory_take(&s->inventory, w.word);
    if (!item)
        return moe_inventory_missing(&s->inventory, key);
    m.stored.matrix = (moe_matrix){.name = item->name, .dtype = moe_item_float_type(item)};
    const bool plain = m.stored.matrix.dtype && moe_ends_with(item->key, ".weight");
    MOE_TRY(matrix && !plain
                ? read_quantized(s, item, name, &m)
                : moe_module_array(&m, item, MOE_FLOAT_DTYPES, rows, cols, &m.stored.matrix.data));
    s->router[array] = m.stored;
    return MOE_OK;
}

/* A type that holds both arrays, of which the second may be absent. Quantized ones need F32. */
static moe_dtype common_type(moe_stored first, moe_stored second) {
    const moe_dtype dtype = first.matrix.dtype;
    return !dtype || (second.matrix.name && second.matrix.dtype != dtype) ? MOE_F32 : dtype;
}

static moe_status find_latent(moe_survey *s) {
    const moe_names *names = s->family->names;
    const int32_t hidden = s->desc.hidden_size, latent = s->desc.latent_size;
    MOE_TRY(find_router_array(s, MOE_ROUTER_TO_LATENT, names->to_latent, ".weight", NULL, latent,
                              hidden));
    MOE_TRY(find_router_array(s, MOE_ROUTER_FROM_LATENT, names->from_latent, ".weight", NULL,
                              hidden, latent));
    s->desc.latent_dtype =
        common_type(s->router[MOE_ROUTER_TO_LATENT], s->router[MOE_ROUTER_FROM_LATENT]);
    if (s->desc.latent_norm_epsilon == 0.0f)
        return MOE_OK;
    return find_router_array(s, MOE_ROUTER_LATENT_NORM, names->latent_norm, ".weight", NULL, 1,
                             latent);
}

static moe_status find_router(moe_survey *s) {
    const moe_desc *d = &s->desc;
    const moe_names *names = s->family->names;
    const int32_t experts = moe_router_rows(d);
    if (!d->external_router)
        MOE_TRY(find_router_array(s, MOE_ROUTER_WEIGHT, names->router, ".weight",
                                  "router.weight|gate.weight", experts, d->hidden_size));
    if (d->shared_gate)
        MOE_TRY(find_router_array(s, MOE_ROUTER_SHARED_GATE, "shared_expert_gate", ".weight", NULL,
                                  1, d->hidden_size));
    if (d->router_bias)
        MOE_TRY(find_router_array(s, MOE_ROUTER_BIAS, names->router, ".bias", NULL, 1, experts));
    if (d->selection_bias)
        MOE_TRY(find_router_array(s, MOE_ROUTER_SELECTION_BIAS, names->selection_bias, "",
                                  "gate.e_score_correction_bias|gate.moe_statics.e_score_"
                                  "correction_bias|e_score_correction_bias",
                                  1, experts));
    /* DeepSeek's selection bias for image tokens. A block is that of text tokens. */
    moe_inventory_take(&s->inventory, "gate.bias_vl");
    if (d->expert_scales)
        MOE_TRY(find_router_array(s, MOE_ROUTER_EXPERT_SCALES, "router.per_expert_scale", "", NULL,
                                  1, experts));
    if (s->router[MOE_ROUTER_WEIGHT].matrix.name)
        s->desc.router_dtype =
            common_type(s->router[MOE_ROUTER_WEIGHT], s->router[MOE_ROUTER_SHARED_GATE]);
    return d->latent_size ? find_latent(s) : MOE_OK;
}

moe_status moe_survey_run(moe_survey *s) {
    const moe_checkpoint *c = s->checkpoint;
    s->quantization = (moe_quantization){c->config_path.text, c->folder.text, .config = c->config};
    memcpy(s->quantization.side, c->side, sizeof c->side);
    MOE_TRY(moe_family_describe(s->checkpoint, &s->index, &s->family, &s->desc));
    const moe_status opened =
        moe_inventory_open(s->checkpoint, s->family->names, s->index, &s->inventory);
    if (opened != MOE_OK && (s->layer || opened == MOE_OUT_OF_MEMORY))
        return opened;
    if (opened == MOE_OK) {
        s->experts = calloc((size_t)s->desc.num_experts + 1, sizeof *s->experts);
        if (!s->experts)
            return MOE_NO_MEMORY();
        MOE_TRY(find_router(s));
    } else {
        moe_inventory_close(&s->inventory);
    }
    MOE_TRY(moe_survey_experts(s, true));
    if (s->desc.shared_intermediate_size)
        MOE_TRY(moe_survey_experts(s, false));
    if (s->desc.external_router)
        moe_inventory_ignore_router(&s->inventory);
    MOE_TRY(moe_inventory_check_leftovers(&s->inventory));
    return moe_desc_normalize(&s->desc);
}

void moe_survey_close(moe_survey *survey) {
    moe_inventory_close(&survey->inventory);
    free(survey->experts);
}

moe_status moe_checkpoint_describe(const moe_checkpoint *checkpoint, int32_t *index,
                                   moe_desc *desc) {
    if (!checkpoint || !index)
        return MOE_FAIL(MOE_INVALID, "%s is NULL", checkpoint ? "index" : "checkpoint");
    moe_survey survey = {.checkpoint = checkpoint, .index = *index};
    moe_status status = moe_survey_run(&survey);
    if (status == MOE_OK)
        status = moe_struct_write("moe_desc", desc, &survey.desc, sizeof survey.desc);
    if (status == MOE_OK)
        *index = survey.index;
    moe_survey_close(&survey);
    return status;
}

moe_status moe_checkpoint_storage(const moe_checkpoint *checkpoint, int32_t index,
                                  moe_storage storage[2]) {
    moe_survey survey = {.checkpoint = checkpoint, .index = index};
    const moe_status status = moe_survey_run(&survey);
    memcpy(storage, survey.storage, sizeof survey.storage);
    moe_survey_close(&survey);
    return status;
}
