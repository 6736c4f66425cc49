/* From a config to a description, by way of the family's row. */
#include "checkpoint/config/family.h"
#include "core/numbers.h"

const json_object *moe_text_config(const moe_checkpoint *checkpoint) {
    const json_object *text = moe_json_member(checkpoint->config, "text_config");
    return json_object_is_type(text, json_type_object) ? text : checkpoint->config;
}

/* Tells an MoE model of an unknown family from a dense one. The parser bounds the recursion. */
static bool mentions_experts(const json_object *object) {
    if (!json_object_is_type(object, json_type_object))
        return false;
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        const bool set = json_object_get_boolean(member.val) || moe_json_length(member.val);
        if ((set && (strstr(member.key, "expert") || strstr(member.key, "moe"))) ||
            mentions_experts(member.val))
            return true;
    }
    return false;
}

static moe_status find_family(const moe_checkpoint *checkpoint, moe_config *c,
                              const moe_family **family) {
    if (checkpoint->native) {
        *family = &moe_native_family;
        c->object[1] = moe_config_typed(c, "moe", json_type_object);
        MOE_TRY(c->status);
        return c->object[1]
                   ? MOE_OK
                   : MOE_FAIL(MOE_UNSUPPORTED, "the model of %s has no MoE layer", c->source);
    }
    moe_config outer = {.source = c->source, .object = {checkpoint->config}};
    const char *type = moe_config_string(c, "model_type", "");
    type = *type ? type : moe_config_string(&outer, "model_type", "");
    MOE_TRY(c->status != MOE_OK ? c->status : outer.status);
    if (!*type)
        return MOE_FAIL(MOE_BAD_FILE, "%s has no model_type, so is not a model's config",
                        c->source);
    for (*family = moe_families; *family < moe_families + moe_family_count; (*family)++)
        if (moe_is_one_of((*family)->model_types, type))
            return MOE_OK;
    if (mentions_experts(checkpoint->config) || strstr(type, "moe"))
        return MOE_FAIL(MOE_UNSUPPORTED,
                        "in %s, model_type '%.64s' is not a family that moekit knows", c->source,
                        type);
    return MOE_FAIL(MOE_UNSUPPORTED,
                    "the model has no MoE layer: model_type '%.64s' is not a known MoE family, "
                    "and %s names no experts",
                    type, c->source);
}

static int32_t expert_count(moe_config *c, const moe_family *f) {
    const char *keys = f->experts_key ? f->experts_key : "num_local_experts|num_experts";
    if (!moe_config_value(c, keys))
        moe_config_fail(c, MOE_BAD_FILE, "%s is missing", keys);
    return moe_config_int(c, keys, 0, 0, MOE_MAX_EXPERTS);
}

static moe_layer_kind kind_of(moe_config *c, const moe_family *f, int32_t layer) {
    c->layer = layer;
    const moe_layer_kind kind = f->kind ? f->kind(c, f) : MOE_LAYER_LEARNED;
    return kind != MOE_LAYER_DENSE && expert_count(c, f) ? kind : MOE_LAYER_DENSE;
}

/* Leaves the layer's number in c->layer. */
static moe_status choose_layer(moe_config *c, const moe_family *f, int32_t index,
                               moe_layer_kind *kind) {
    const int32_t layers = moe_layer_count(c);
    int32_t first = 0;
    while (first < layers && c->status == MOE_OK && kind_of(c, f, first) != MOE_LAYER_LEARNED)
        first++;
    MOE_TRY(c->status);
    if (index < -1 || index >= layers)
        return MOE_FAIL(MOE_INVALID, "there is no layer %d: the model has layers 0 to %d", index,
                        layers - 1);
    *kind = kind_of(c, f, index >= 0 ? index : first < layers ? first : 0);
    MOE_TRY(c->status);
    if (*kind != MOE_LAYER_DENSE)
        return MOE_OK;
    if (first == layers)
        return MOE_FAIL(MOE_UNSUPPORTED, "the model of %s has no MoE layer", c->source);
    return MOE_FAIL(MOE_INVALID, "there is no MoE layer at %d, which is dense: the first is %d",
                    index, first);
}

/* Takes the first of `keys` that is there: unlike synonyms, they may differ. */
static int32_t first_width(moe_config *c, const char *keys) {
    for (moe_words w = {.rest = keys}; moe_next_word(&w);)
        if (moe_config_value(c, w.word))
            return moe_config_int(c, w.word, MOE_REQUIRED, 1, MOE_MAX_WIDTH);
    return moe_config_int(c, keys, MOE_REQUIRED, 1, MOE_MAX_WIDTH);
}

static void read_shape(moe_config *c, const moe_family *f, moe_desc *d) {
    d->hidden_size = first_width(c, "hidden_size|dim");
    d->intermediate_size = first_width(c, f->width_key ? f->width_key : "moe_intermediate_size");
    d->num_experts = expert_count(c, f);
    d->top_k = moe_config_int(c, f->top_k_key ? f->top_k_key : "num_experts_per_tok", MOE_REQUIRED,
                              1, MOE_MAX_TOP_K);
    if (d->top_k > d->num_experts)
        moe_config_fail(c, MOE_BAD_FILE, "%s (top_k) is %d, but there are only %d experts", c->key,
                        d->top_k, d->num_experts);
    int32_t count = f->shared_count, width = d->intermediate_size;
    if (f->shared_count_key)
        count = moe_config_int(c, f->shared_count_key, count, 0, MOE_MAX_EXPERTS);
    if (f->shared_width_key && count)
        width = moe_config_int(c, f->shared_width_key, MOE_REQUIRED, 0, MOE_MAX_WIDTH);
    d->shared_intermediate_size = count * width;
}

/* Judges the option just read. */
static void permit(moe_config *c, const moe_family *f, unsigned option, bool changed) {
    if (changed && !(f->sets & option))
        moe_config_refuse(c, "which contradicts how this family's block is defined");
}

static void read_groups(moe_config *c, const moe_family *f, moe_desc *d) {
    /* DeepSeek-V2 ranks groups by their best expert, and only if its method says so. */
    const bool optional = f->sets & MOE_SETS_GROUPS && d->group_scoring == MOE_GROUP_MAX;
    const char *methods = optional            ? "greedy|group_limited_greedy"
                          : d->selection_bias ? "noaux_tc"
                                              : "greedy";
    if (moe_config_choice(c, "topk_method", methods, 0) == 0 && optional)
        return;
    d->topk_groups = moe_config_int(c, "topk_group|num_expert_groups_per_tok", d->topk_groups, 0,
                                    MOE_MAX_EXPERTS);
    d->num_groups = moe_config_int(c, "n_group|num_expert_group|num_expert_groups", d->num_groups,
                                   0, MOE_MAX_EXPERTS);
    permit(c, f, MOE_SETS_GROUPS, d->num_groups > 1 && d->num_groups != d->topk_groups);
    if (d->num_groups > 1 && d->num_experts % d->num_groups)
        moe_config_fail(c, MOE_BAD_FILE, "%s is %d, which does not divide the %d experts", c->key,
                        d->num_groups, d->num_experts);
}

static void read_routing(moe_config *c, const moe_family *f, moe_desc *d) {
    d->scoring = moe_config_choice(c, "scoring_func|moe_router_activation_func|moe_gate_act",
                                   "softmax|sigmoid|sqrtsoftplus", d->scoring);
    permit(c, f, MOE_SETS_SCORING, d->scoring != f->base.scoring);
    d->renormalize = moe_config_bool(c, "norm_topk_prob|moe_renormalize", d->renormalize);
    permit(c, f, MOE_SETS_RENORMALIZE, d->renormalize != f->base.renormalize);
    static const char scaling[] = "routed_scaling_factor|routed_scale";
    d->routed_scaling = moe_config_float(c, scaling, d->routed_scaling);
    if (d->routed_scaling == 0.0f && moe_config_value(c, scaling))
        moe_config_refuse(c, "but must be above 0");
    permit(c, f, MOE_SETS_SCALING, d->routed_scaling != 0.0f && d->routed_scaling != 1.0f);
    read_groups(c, f, d);
}

static void read_activation(moe_config *c, const moe_family *f, moe_desc *d) {
    static const moe_activation gated[] = {MOE_SWIGLU, MOE_SWIGLU,    MOE_GEGLU,
                                           MOE_GEGLU,  MOE_GEGLU_ERF, MOE_SITU};
    if (d->activation == MOE_RELU2)
        moe_config_choice(c, "mlp_hidden_act", "relu2", 0);
    else if (d->activation_limit > 0.0f)
        moe_config_choice(c, "hidden_act", "silu|swish", 0);
    else if (moe_config_value(c, "hidden_act|hidden_activation"))
        d->activation =
            gated[moe_config_choice(c, "hidden_act|hidden_activation",
                                    "silu|swish|gelu_pytorch_tanh|gelu_new|gelu|situ", 0)];
    d->activation_limit = moe_config_float(c, "swiglu_limit", d->activation_limit);
    permit(c, f, MOE_SETS_LIMIT, d->activation_limit > 0.0f);
    if (d->activation == MOE_SWIGLU_CLAMPED && d->activation_limit == 0.0f)
        d->activation = MOE_SWIGLU;
    if (d->activation == MOE_SITU) {
        d->activation_alpha = moe_config_float(c, "activation_situ_beta", 0.0f);
        d->activation_limit = moe_config_float(c, "activation_situ_linear_beta", 0.0f);
    }
    permit(c, f, 0, moe_config_bool(c, "mlp_bias", false) && !d->expert_bias);
}

/* `dtype` replaced `torch_dtype`, and a re-saved config may have both. */
static void read_dtype(const moe_checkpoint *checkpoint, moe_config *c, moe_desc *d) {
    if (!moe_config_value(c, "dtype") && !moe_config_value(c, "torch_dtype"))
        c->object[0] = checkpoint->config;
    const char *key = moe_config_value(c, "dtype") ? "dtype" : "torch_dtype";
    const bool half = moe_config_choice(c, key, "bfloat16|float16|float32|auto", 0) == 1;
    d->dtype = half ? MOE_F16 : MOE_BF16;
    d->weights.format = d->shared_weights.format = half ? MOE_FORMAT_F16 : MOE_FORMAT_BF16;
}

moe_status moe_family_describe(const moe_checkpoint *checkpoint, int32_t *index,
                               const moe_family **family, moe_desc *desc) {
    moe_config c = {checkpoint->config_path.text, {moe_text_config(checkpoint)}, .layer = -1};
    moe_layer_kind kind = MOE_LAYER_DENSE;
    MOE_TRY(find_family(checkpoint, &c, family));
    MOE_TRY(choose_layer(&c, *family, *index, &kind));
    *index = c.layer;
    *desc = (*family)->base;
    desc->size = sizeof *desc;
    read_shape(&c, *family, desc);
    read_routing(&c, *family, desc);
    read_activation(&c, *family, desc);
    if ((*family)->finish)
        (*family)->finish(&c, desc);
    read_dtype(checkpoint, &c, desc);
    if (kind == MOE_LAYER_HASHED) {
        desc->external_router = true;
        desc->selection_bias = false;
    }
    if (c.status == MOE_OK && moe_desc_normalize(desc) != MOE_OK)
        moe_config_fail(&c, MOE_BAD_FILE, "%s", moe_last_error());
    return c.status;
}
