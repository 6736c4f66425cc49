/* The methods that store qweight, qzeros and scales: GPTQ, AWQ and AutoRound. */
#include "quantization/schemes/declaration.h"

#define GPTQ_BITS "2|3|4|8"

static void read_settings(moe_declaration *d, const char *widths) {
    moe_config *c = &d->config;
    moe_encoding *e = &d->scheme.encoding;
    moe_declare_integers(d, "bits", widths, "group_size");
    e->zero_points = !moe_config_bool(c, "sym", !e->zero_points);
    /* Static groups are quantized in another order, but stay where they are. */
    e->act_order =
        moe_config_bool(c, "desc_act", e->act_order) && !moe_config_bool(c, "static_groups", false);
}

/* The first regex that matches decides: "-:" leaves the module out, any other overrides. */
static void read_overrides(moe_declaration *d, const json_object *overrides) {
    json_object_iter rule;
    json_object_object_foreachC(overrides, rule) {
        const char *regex = moe_after(rule.key, "-:|+:");
        if (!moe_names_subject(d, MOE_REGEX, regex ? regex : rule.key))
            continue;
        moe_enter(d, rule.val);
        /* AutoRound leaves a module out by giving it 16 bits. */
        if ((regex && rule.key[0] == '-') || moe_config_int(&d->config, "bits", 0, 0, 64) >= 16)
            d->scheme.exempt = true;
        else
            read_settings(d, GPTQ_BITS);
        return;
    }
}

/* Each file may say it under either key. Where one has both, `format` may be only a default. */
static moe_layout read_format(moe_config *c) {
    const json_object *const files[] = {c->object[0], c->object[1]};
    int version[2];
    c->object[1] = NULL;
    for (int i = 0; i < 2; i++) {
        c->object[0] = files[i];
        const char *key =
            moe_json_member(files[i], "checkpoint_format") ? "checkpoint_format" : "format";
        version[i] = moe_config_choice(c, key, "gptq|gptq_v2", -1);
    }
    memcpy(c->object, files, sizeof files);
    if (version[0] >= 0 && version[1] >= 0 && version[0] != version[1])
        moe_config_fail(c, MOE_BAD_FILE,
                        "checkpoint_format = 'gptq%s' contradicts checkpoint_format = 'gptq%s'",
                        version[0] ? "_v2" : "", version[1] ? "_v2" : "");
    return version[0] > 0 || version[1] > 0 ? MOE_LAYOUT_GPTQ_V2 : MOE_LAYOUT_GPTQ;
}

/* meta.quantizer is a "tool:version", or a list of them. */
static bool is_from_gptqmodel(const json_object *settings) {
    json_object *tools = moe_json_member(moe_json_member(settings, "meta"), "quantizer");
    const size_t count = moe_json_length(tools);
    for (size_t i = 0; i < (count ? count : 1); i++) {
        json_object *tool = count ? json_object_array_get_idx(tools, i) : tools;
        if (json_object_is_type(tool, json_type_string) &&
            moe_after(json_object_get_string(tool), "gptqmodel:"))
            return true;
    }
    return false;
}

void moe_declare_gptq(moe_declaration *d) {
    moe_config *c = &d->config;
    moe_scheme *s = &d->scheme;
    s->encoding = (moe_encoding){.group_size = -1, .scale_dtype = MOE_F16};
    read_settings(d, GPTQ_BITS);
    s->layout = read_format(c);
    const bool gptqmodel = is_from_gptqmodel(c->object[0]) || is_from_gptqmodel(c->object[1]);
    moe_config_choice(c, "pack_dtype", "int32|torch.int32", 0);
    if (moe_config_bool(c, "is_marlin_format", false))
        moe_config_refuse(c, "and moekit reads only GPTQ's own packing");
    if (moe_config_value(c, "rotation"))
        moe_config_refuse(c, "and moekit applies no rotations");
    const json_object *only = moe_config_typed(c, "modules_in_block_to_quantize", json_type_array);
    s->exempt = moe_exempts_subject(d, MOE_COMPONENTS, MOE_IGNORE_KEYS) ||
                (only && !d->has_tensors && !moe_lists_subject(d, MOE_COMPONENTS, only));
    const json_object *overrides = moe_config_typed(c, "dynamic", json_type_object);
    if (overrides)
        read_overrides(d, overrides);
    /* GPTQModel takes the offset from whole words, unless fields cross words. */
    s->borrowed_zeros = gptqmodel && s->layout == MOE_LAYOUT_GPTQ && s->bits != 3;
}

void moe_declare_awq(moe_declaration *d) {
    moe_config *c = &d->config;
    d->scheme = (moe_scheme){
        {.group_size = 128, .scale_dtype = MOE_F16}, .layout = MOE_LAYOUT_AWQ, .bits = 4};
    moe_declare_integers(d, "bits|w_bit", "4", "group_size|q_group_size");
    d->scheme.encoding.zero_points = moe_config_bool(c, "zero_point", true);
    moe_config_choice(c, "version", "gemm", 0);
    d->scheme.exempt = moe_exempts_subject(d, MOE_COMPONENTS, MOE_IGNORE_KEYS);
}

/* Whether a name starts with one of the blocks, which are lists or texts with commas between. */
static bool is_in_blocks(const moe_subject *subject, json_object *blocks) {
    for (size_t i = 0; i < moe_json_length(blocks); i++)
        if (is_in_blocks(subject, json_object_array_get_idx(blocks, i)))
            return true;
    const char *text =
        json_object_is_type(blocks, json_type_string) ? json_object_get_string(blocks) : "";
    for (; *(text += strspn(text, ", ")); text += strcspn(text, ", "))
        for (int i = 0; i < subject->name_count; i++)
            if (strncmp(subject->names[i], text, strcspn(text, ", ")) == 0)
                return true;
    return false;
}

void moe_declare_auto_round(moe_declaration *d) {
    static const moe_layout layouts[] = {MOE_LAYOUT_GPTQ, MOE_LAYOUT_GPTQ_V2, MOE_LAYOUT_AWQ};
    moe_config *c = &d->config;
    moe_scheme *s = &d->scheme;
    moe_config_choice(c, "data_type", "int", 0);
    const int packing = moe_config_choice(
        c, "packing_format", "auto_round:auto_gptq|auto_round|auto_round:auto_awq", -1);
    s->layout = layouts[packing < 0 ? 0 : packing];
    s->encoding = (moe_encoding){.group_size = -1, .scale_dtype = MOE_F16};
    const char *widths = s->layout == MOE_LAYOUT_AWQ ? "4" : GPTQ_BITS;
    read_settings(d, widths);
    for (moe_words w = {.rest = "rotation_config|hadamard_config"}; moe_next_word(&w);)
        if (moe_config_value(c, w.word))
            moe_config_refuse(c, "and moekit applies no rotations");
    json_object *blocks = moe_config_value(c, "block_name_to_quantize|to_quant_block_names");
    s->exempt = blocks && !is_in_blocks(d->subject, blocks);
    moe_enter(d, moe_entry_of_subject(d, moe_config_typed(c, "extra_config", json_type_object),
                                      MOE_REGEX_SEARCH, true));
    const int32_t bits = moe_config_int(c, "bits", 0, 0, 64);
    s->exempt = bits ? bits >= 16 : s->exempt;
    if (bits < 16) {
        moe_config_choice(c, "data_type", "int", 0);
        read_settings(d, widths);
    }
    /* Symmetric weights show their offset in their zero points, and others do not. */
    if (packing < 0 && s->encoding.zero_points)
        moe_config_fail(c, MOE_BAD_FILE,
                        "packing_format is missing, so zero points may be stored as z or z - 1");
}
