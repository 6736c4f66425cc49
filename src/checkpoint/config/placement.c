/* Which decoder layers hold an MoE block. */
#include "checkpoint/config/family.h"

static moe_layer_kind learned_if(bool condition) {
    return condition ? MOE_LAYER_LEARNED : MOE_LAYER_DENSE;
}

static int32_t layer_number(moe_config *c, const char *keys, int32_t fallback, int32_t low) {
    return moe_config_int(c, keys, fallback, low, MOE_MAX_LAYERS);
}

static json_object *layer_list(moe_config *c, const char *keys) {
    json_object *list = moe_config_typed(c, keys, json_type_array);
    if (moe_json_length(list) <= MOE_MAX_LAYERS)
        return list;
    moe_config_refuse(c, "which is past the limit on layers");
    return NULL;
}

static bool lists_layer(moe_config *c, const json_object *list) {
    bool listed = false;
    for (size_t i = 0; i < moe_json_length(list); i++) {
        const json_object *number = json_object_array_get_idx(list, i);
        if (!json_object_is_type(number, json_type_int))
            moe_config_refuse(c, "and not all are layer numbers");
        listed |= json_object_get_int64(number) == c->layer;
    }
    return listed;
}

/* This layer's element of a list of strings; NULL if there is no such list. */
static const char *layer_type(moe_config *c, const char *key) {
    const json_object *list = layer_list(c, key);
    json_object *type = list ? json_object_array_get_idx(list, (size_t)c->layer) : NULL;
    if (json_object_is_type(type, json_type_string))
        return json_object_get_string(type);
    if (list)
        moe_config_fail(c, MOE_BAD_FILE, "%s has no type for layer %d", key, c->layer);
    return NULL;
}

/* transformers 5 writes this list in place of the counts that older configs have. */
static bool listed_kind(moe_config *c, moe_layer_kind *kind) {
    const char *type = layer_type(c, "mlp_layer_types");
    if (!type)
        return false;
    if (!moe_is_one_of("dense|sparse|moe|hash_moe", type))
        moe_config_fail(c, MOE_UNSUPPORTED, "mlp_layer_types has the unknown type '%.64s'", type);
    *kind = moe_is_one_of("hash_moe", type) ? MOE_LAYER_HASHED
                                            : learned_if(!moe_is_one_of("dense", type));
    return true;
}

moe_layer_kind moe_after_dense_layers(moe_config *c, const moe_family *family) {
    static const char period[] = "moe_layer_freq|route_every_n";
    moe_layer_kind kind = MOE_LAYER_DENSE;
    if (listed_kind(c, &kind))
        return kind;
    if (moe_json_length(moe_config_value(c, period)))
        return learned_if(moe_config_int(c, period, MOE_REQUIRED, 0, 1));
    const int32_t dense =
        layer_number(c, "first_k_dense_replace|moe_layer_num_skipped", family->first_dense, 0);
    return learned_if(c->layer >= dense && c->layer % layer_number(c, period, 1, 1) == 0);
}

moe_layer_kind moe_after_hashed_layers(moe_config *c, const moe_family *family) {
    moe_layer_kind kind = MOE_LAYER_LEARNED;
    if (!listed_kind(c, &kind) &&
        c->layer < layer_number(c, "num_hash_layers", family->first_dense, 0))
        return MOE_LAYER_HASHED;
    return kind;
}

moe_layer_kind moe_by_sparse_step(moe_config *c, const moe_family *family) {
    (void)family;
    return learned_if(!lists_layer(c, layer_list(c, "mlp_only_layers")) &&
                      (c->layer + 1) % layer_number(c, "decoder_sparse_step", 1, 1) == 0);
}

moe_layer_kind moe_by_interleave_step(moe_config *c, const moe_family *family) {
    (void)family;
    const json_object *list = layer_list(c, "moe_layers");
    if (list)
        return learned_if(lists_layer(c, list));
    return learned_if((c->layer + 1) % layer_number(c, "interleave_moe_layer_step", 1, 1) == 0);
}

moe_layer_kind moe_by_index_range(moe_config *c, const moe_family *family) {
    (void)family;
    const int32_t last = layer_number(c, "moe_layer_end_index", -1, -1);
    return learned_if(c->layer >= layer_number(c, "moe_layer_start_index", 1, 0) &&
                      (last < 0 || c->layer <= last) &&
                      (c->layer + 1) % layer_number(c, "moe_layer_interval", 1, 1) == 0);
}

moe_layer_kind moe_by_block_type(moe_config *c, const moe_family *family) {
    (void)family;
    const char *type = layer_type(c, "layers_block_type");
    if (type)
        return learned_if(strcmp(type, "moe") == 0);
    const char *pattern = moe_config_string(c, "hybrid_override_pattern", "");
    if (strnlen(pattern, MOE_MAX_LAYERS) <= (size_t)c->layer)
        moe_config_fail(c, MOE_BAD_FILE, "hybrid_override_pattern has no letter for layer %d",
                        c->layer);
    return learned_if(c->status == MOE_OK && pattern[c->layer] == 'E');
}

moe_layer_kind moe_if_enabled(moe_config *c, const moe_family *family) {
    (void)family;
    return learned_if(moe_config_bool(c, "enable_moe_block", false));
}

int32_t moe_layer_count(moe_config *c) {
    const int32_t listed = (int32_t)moe_json_length(layer_list(c, "layers_block_type"));
    return layer_number(c, "num_hidden_layers|n_layers", listed ? listed : MOE_REQUIRED, 1);
}
