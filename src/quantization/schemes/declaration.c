#include "quantization/schemes/declaration.h"

bool moe_names_subject(moe_declaration *d, moe_pattern_kind kind, const char *pattern) {
    bool named = false;
    for (int i = 0; i < d->subject->name_count && !named; i++)
        named = moe_pattern_matches(&d->matcher, kind, pattern, d->subject->names[i]);
    if (d->matcher.failed)
        moe_config_fail(&d->config, MOE_UNSUPPORTED,
                        "the pattern '%.200s' is malformed, or past moekit's limits", pattern);
    return named;
}

bool moe_lists_subject(moe_declaration *d, moe_pattern_kind kind, const json_object *list) {
    for (size_t i = 0; i < moe_json_length(list) && d->config.status == MOE_OK; i++) {
        json_object *entry = json_object_array_get_idx(list, i);
        if (json_object_is_type(entry, json_type_string)) {
            const char *pattern = json_object_get_string(entry);
            const bool regex = strncmp(pattern, "re:", 3) == 0;
            if (moe_names_subject(d, regex ? MOE_REGEX : kind, regex ? pattern + 3 : pattern))
                return true;
        } else if (!json_object_is_type(entry, json_type_array)) {
            moe_config_fail(&d->config, MOE_BAD_FILE, "a list of modules holds a non-string");
        } else if (moe_lists_subject(d, kind, entry)) {
            return true;
        }
    }
    return false;
}

bool moe_exempts_subject(moe_declaration *d, moe_pattern_kind kind, const char *keys) {
    for (moe_words w = {.rest = keys}; !d->has_tensors && moe_next_word(&w);)
        for (int i = 0; i < 2; i++)
            if (moe_lists_subject(d, kind, moe_json_member(d->config.object[i], w.word)))
                return true;
    return false;
}

const json_object *moe_entry_of_subject(moe_declaration *d, const json_object *map,
                                        moe_pattern_kind kind, bool exact_first) {
    const json_object *found = NULL;
    for (int i = 0; exact_first && !found && i < d->subject->name_count; i++)
        found = moe_json_member(map, d->subject->names[i]);
    if (found || !map)
        return found;
    json_object_iter entry;
    json_object_object_foreachC(map, entry) {
        if (moe_names_subject(d, kind, entry.key))
            return entry.val;
    }
    return NULL;
}

void moe_enter(moe_declaration *d, const json_object *settings) {
    d->config.object[0] = settings;
    d->config.object[1] = NULL;
}

void moe_declare_block(moe_declaration *d, const char *key) {
    moe_config *c = &d->config;
    int32_t *const size[] = {&d->scheme.scale_rows, &d->scheme.scale_cols};
    for (c->layer = 0; c->layer < 2; c->layer++)
        *size[c->layer] = moe_config_int(c, key, MOE_REQUIRED, 1, MOE_MAX_WIDTH);
    c->layer = -1;
}

void moe_declare_fp8_block(moe_declaration *d, const char *key, bool powers_of_two) {
    moe_declare_block(d, key);
    const int32_t rows = d->scheme.scale_rows, cols = d->scheme.scale_cols;
    const bool large = rows % 128 == 0 && cols % 128 == 0;
    d->scheme.encoding.format = large ? MOE_FORMAT_FP8_BLOCK : MOE_FORMAT_MXFP8;
    if (!large && !(powers_of_two ? cols % 32 == 0 : rows == 1 && cols == 32))
        moe_config_fail(&d->config, MOE_UNSUPPORTED,
                        "%s is [%d, %d], and FP8 blocks must be multiples of [128, 128], or of [1, "
                        "32] with scales that are powers of two",
                        key, rows, cols);
}

void moe_declare_integers(moe_declaration *d, const char *bits_key, const char *widths,
                          const char *group_key) {
    moe_config *c = &d->config;
    moe_encoding *e = &d->scheme.encoding;
    const int32_t bits =
        moe_config_int(c, bits_key, d->scheme.bits ? d->scheme.bits : MOE_REQUIRED, 1, 64);
    if (bits > 8 || !strchr(widths, '0' + bits))
        moe_config_fail(c, MOE_UNSUPPORTED, "%s is %d, and moekit supports only %s here", c->key,
                        bits, widths);
    d->scheme.bits = bits;
    e->format = bits > 4 ? MOE_FORMAT_INT8 : MOE_FORMAT_INT4;
    e->group_size = moe_config_int(c, group_key, e->group_size, -1, MOE_MAX_WIDTH);
    if (e->group_size > 0 && e->group_size % 32)
        moe_config_refuse(c, "not a multiple of 32");
    e->group_size = e->group_size > 0 ? e->group_size : -1;
}
