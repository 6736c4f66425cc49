#include "quantization/schemes/scheme.h"
#include "core/numbers.h"

static bool names_subject(moe_declaration *d, const char *pattern, bool regex) {
    bool named = false;
    for (int i = 0; i < d->subject->name_count && !named; i++)
        named = (regex ? moe_regex_matches : moe_glob_matches)(&d->matcher, pattern,
                                                               d->subject->names[i]);
    if (d->matcher.failed)
        moe_config_fail(&d->config, MOE_UNSUPPORTED,
                        "the pattern '%.200s' is malformed, or past moekit's limits", pattern);
    return named;
}

bool moe_lists_subject(moe_declaration *d, const json_object *list) {
    for (size_t i = 0; i < moe_json_length(list) && d->config.status == MOE_OK; i++) {
        json_object *entry = json_object_array_get_idx(list, i);
        if (json_object_is_type(entry, json_type_string)) {
            const char *pattern = json_object_get_string(entry);
            const bool regex = strncmp(pattern, "re:", 3) == 0;
            if (names_subject(d, regex ? pattern + 3 : pattern, regex))
                return true;
        } else if (!json_object_is_type(entry, json_type_array)) {
            moe_config_fail(&d->config, MOE_BAD_FILE, "a list of modules holds a non-string");
        } else if (moe_lists_subject(d, entry)) {
            return true;
        }
    }
    return false;
}

void moe_declare_fp8_block(moe_declaration *d, const char *key) {
    moe_config *c = &d->config;
    int32_t size[2];
    for (c->layer = 0; c->layer < 2; c->layer++)
        size[c->layer] = moe_config_int(c, key, MOE_REQUIRED, 1, MOE_MAX_WIDTH);
    c->layer = -1;
    d->scheme.encoding.format = size[0] == 1 ? MOE_FORMAT_MXFP8 : MOE_FORMAT_FP8_BLOCK;
    if (size[0] == 1 ? size[1] != 32 : size[0] != 128 || size[1] != 128)
        moe_config_fail(c, MOE_UNSUPPORTED, "%s is [%d, %d], not [128, 128] or [1, 32]", key,
                        size[0], size[1]);
}

void moe_declare_integers(moe_declaration *d, const char *bits_key, const char *group_key) {
    moe_config *c = &d->config;
    moe_encoding *e = &d->scheme.encoding;
    const int32_t current = e->format == MOE_FORMAT_INT4   ? 4
                            : e->format == MOE_FORMAT_INT8 ? 8
                                                           : MOE_REQUIRED;
    const int32_t bits = moe_config_int(c, bits_key, current, 1, 64);
    if (bits != 4 && bits != 8)
        moe_config_refuse(c, "and integer weights must have 4 or 8 bits");
    e->format = bits == 8 ? MOE_FORMAT_INT8 : MOE_FORMAT_INT4;
    e->group_size = moe_config_int(c, group_key, e->group_size, -1, MOE_MAX_WIDTH);
    if (e->group_size > 0 && e->group_size % 32)
        moe_config_refuse(c, "not a multiple of 32");
    e->group_size = e->group_size > 0 ? e->group_size : -1;
}

static void declare_fp8(moe_declaration *d) {
    moe_config *c = &d->config;
    moe_encoding *e = &d->scheme.encoding;
    e->format = MOE_FORMAT_FP8_TENSOR;
    moe_config_choice(c, "fmt", "e4m3|float8_e4m3fn", 0);
    moe_config_choice(c, "scale_fmt", "float|ue8m0", 0);
    e->input_scaling = moe_config_choice(c, "activation_scheme", "dynamic|static", 0)
                           ? MOE_INPUT_STATIC
                           : MOE_INPUT_DYNAMIC;
    if (moe_config_typed(c, "weight_block_size", json_type_array))
        moe_declare_fp8_block(d, "weight_block_size");
}

static void declare_native(moe_declaration *d) {
    moe_config *c = &d->config;
    moe_encoding *e = &d->scheme.encoding;
    moe_config_choice(c, "qformat_weight", "fp8_e4m3", 0);
    const bool blocks = moe_config_choice(c, "qscheme_weight", "TENSOR|BLOCK", 0);
    const bool dynamic = moe_config_choice(c, "qscheme_act", "TENSOR|NO_SCALES|BLOCK", 0) ||
                         moe_config_bool(c, "qdynamic_act", false);
    e->format = blocks ? MOE_FORMAT_FP8_BLOCK : MOE_FORMAT_FP8_TENSOR;
    e->input_scaling = dynamic ? MOE_INPUT_DYNAMIC : MOE_INPUT_STATIC;
    for (moe_words w = {.rest = "block_size_out|block_size_in"}; blocks && moe_next_word(&w);)
        moe_config_int(c, w.word, 128, 128, 128);
}

static void declare_mxfp8(moe_declaration *d) {
    d->scheme.encoding.format = MOE_FORMAT_MXFP8;
}

static void declare_mxfp4(moe_declaration *d) {
    d->scheme.encoding.format = MOE_FORMAT_MXFP4;
    d->scheme.exempt = !d->subject->routed;
}

static void read_gptq_settings(moe_declaration *d) {
    moe_config *c = &d->config;
    moe_encoding *e = &d->scheme.encoding;
    moe_declare_integers(d, "bits", "group_size");
    e->zero_points = !moe_config_bool(c, "sym", !e->zero_points);
    /* Static groups are quantized in another order, but stay where they are. */
    e->act_order =
        moe_config_bool(c, "desc_act", e->act_order) && !moe_config_bool(c, "static_groups", false);
}

/* The first regex that matches decides: "-:" leaves the module out, any other overrides. */
static void read_gptq_overrides(moe_declaration *d, const json_object *overrides) {
    json_object_iter rule;
    json_object_object_foreachC(overrides, rule) {
        const char *regex = moe_after(rule.key, "-:|+:");
        if (!names_subject(d, regex ? regex : rule.key, true))
            continue;
        moe_config *c = &d->config;
        const moe_config whole = *c;
        d->scheme.exempt |= regex && rule.key[0] == '-';
        c->object[0] = rule.val;
        c->object[1] = NULL;
        read_gptq_settings(d);
        memcpy(c->object, whole.object, sizeof c->object);
        return;
    }
}

static void declare_gptq(moe_declaration *d) {
    moe_config *c = &d->config;
    d->scheme.encoding = (moe_encoding){.group_size = -1, .scale_dtype = MOE_F16};
    read_gptq_settings(d);
    const char *key = moe_config_value(c, "checkpoint_format") ? "checkpoint_format" : "format";
    d->scheme.layout =
        moe_config_choice(c, key, "gptq|gptq_v2", 0) ? MOE_LAYOUT_GPTQ_V2 : MOE_LAYOUT_GPTQ;
    if (moe_config_bool(c, "is_marlin_format", false))
        moe_config_refuse(c, "and moekit reads only GPTQ's own packing");
    if (moe_config_value(c, "rotation"))
        moe_config_refuse(c, "and moekit applies no rotations");
    const json_object *only = moe_config_typed(c, "modules_in_block_to_quantize", json_type_array);
    d->scheme.exempt = only && !d->has_tensors && !moe_lists_subject(d, only);
    const json_object *overrides = moe_config_typed(c, "dynamic", json_type_object);
    if (overrides)
        read_gptq_overrides(d, overrides);
}

static void declare_awq(moe_declaration *d) {
    moe_config *c = &d->config;
    d->scheme.encoding = (moe_encoding){.group_size = 128, .scale_dtype = MOE_F16};
    d->scheme.layout = MOE_LAYOUT_AWQ;
    moe_config_int(c, "bits|w_bit", 4, 4, 4);
    moe_declare_integers(d, "bits|w_bit", "group_size|q_group_size");
    d->scheme.encoding.zero_points = moe_config_bool(c, "zero_point", true);
    /* The config and the side file spell this in different cases. */
    c->object[1] = moe_json_member(c->object[0], "version") ? NULL : c->object[1];
    moe_config_choice(c, "version", "gemm", 0);
}

static const json_object *modelopt_entry(moe_declaration *d, const json_object *modules) {
    json_object_iter module;
    json_object_object_foreachC(modules, module) {
        if (names_subject(d, module.key, false))
            return module.val;
    }
    return NULL;
}

static void declare_modelopt(moe_declaration *d) {
    static const char algorithms[] = "FP8|FP8_PER_CHANNEL_PER_TOKEN|FP8_BLOCK_SCALES|FP8_PB_WO|"
                                     "MXFP8|NVFP4|W4A16_NVFP4|MXFP4|W4A16_MXFP4|W4A8_MXFP4_FP8";
    static const moe_encoding encodings[] = {
        {.format = MOE_FORMAT_FP8_TENSOR, .input_scaling = MOE_INPUT_STATIC},
        {.format = MOE_FORMAT_FP8_CHANNEL, .input_scaling = MOE_INPUT_DYNAMIC},
        {.format = MOE_FORMAT_FP8_BLOCK, .input_scaling = MOE_INPUT_DYNAMIC},
        {.format = MOE_FORMAT_FP8_BLOCK},
        {.format = MOE_FORMAT_MXFP8},
        {.format = MOE_FORMAT_NVFP4},
        {.format = MOE_FORMAT_NVFP4},
        {.format = MOE_FORMAT_MXFP4},
        {.format = MOE_FORMAT_MXFP4},
        {.format = MOE_FORMAT_MXFP4},
    };
    moe_config *c = &d->config;
    if (moe_is_one_of("MIXED_PRECISION", moe_config_string(c, "quant_algo", ""))) {
        const json_object *modules = moe_config_typed(c, "quantized_layers", json_type_object);
        if (!modules)
            moe_config_fail(c, MOE_BAD_FILE, "MIXED_PRECISION comes without quantized_layers");
        c->object[0] = modules ? modelopt_entry(d, modules) : NULL;
        c->object[1] = NULL;
    }
    const int algorithm = moe_config_choice(c, "quant_algo", algorithms, -1);
    if (algorithm >= 0)
        d->scheme.encoding = encodings[algorithm];
    if (d->scheme.encoding.format == MOE_FORMAT_NVFP4)
        moe_config_int(c, "group_size", 16, 16, 16);
}

/* In the order of METHODS. */
#define METHODS "gptq|awq|modelopt|fp8|mxfp8|mxfp4|compressed-tensors"
enum { GPTQ, AWQ, MODELOPT, FP8, MXFP8, MXFP4 };
typedef void reader(moe_declaration *d);
static reader *const readers[] = {
    declare_gptq,
    declare_awq,
    declare_modelopt,
    declare_fp8,
    declare_mxfp8,
    declare_mxfp4,
    moe_declare_compressed_tensors,
};

static const json_object *unwrap_modelopt(const json_object *settings) {
    const json_object *inner = moe_json_member(settings, "quantization");
    return inner ? inner : settings;
}

/* vLLM and ModelOpt have further names for some methods. */
static int read_method(moe_config *c, int fallback) {
    static const int methods[] = {MODELOPT, MODELOPT, MODELOPT, MXFP4, FP8};
    const int alias =
        moe_word_index("modelopt_fp4|modelopt_mixed|modelopt_mxfp8|gpt_oss_mxfp4|deepseek_v4_fp8",
                       moe_config_string(c, "quant_method", ""));
    return alias >= 0 ? methods[alias] : moe_config_choice(c, "quant_method", METHODS, fallback);
}

/* Points the config at the settings: those in the model's config, and their side file. */
static reader *find_settings(const moe_quantization *q, moe_config *c) {
    const json_object *inner = moe_config_typed(c, "quantization_config", json_type_object);
    c->object[0] = q->config;
    inner = inner ? inner
                  : moe_config_typed(c, "quantization_config|compression_config", json_type_object);
    const json_object *other = moe_config_typed(c, "quantization", json_type_object);
    const bool native =
        !moe_json_member(q->config, "model_type") && moe_json_member(q->config, "dim");
    if (other && !native && !moe_json_member(inner, "quant_method"))
        moe_config_refuse(c, "as in MLX checkpoints, whose layout moekit does not read");
    if (other && !inner) {
        c->object[0] = other;
        return declare_native;
    }
    /* Other tools than AWQ write a quant_config.json too. */
    const json_object *side[] = {q->side[MOE_GPTQ_FILE], q->side[MOE_AWQ_FILE],
                                 q->side[MOE_MODELOPT_FILE]};
    side[AWQ] = moe_json_member(side[AWQ], "w_bit") ? side[AWQ] : NULL;
    int method = moe_json_member(unwrap_modelopt(inner), "quant_algo") ? MODELOPT : -1;
    for (int i = GPTQ; i <= MODELOPT && method < 0; i++)
        method = side[i] ? i : -1;
    c->object[0] = moe_json_member(inner, "quant_method") || method < 0 ? inner : side[method];
    method = read_method(c, method);
    if (method < 0 && inner && json_object_object_length(inner))
        moe_config_fail(c, MOE_UNSUPPORTED, "quantization_config has no quant_method");
    if (method < 0)
        return NULL;
    c->object[0] = unwrap_modelopt(inner);
    c->object[1] = method <= MODELOPT ? unwrap_modelopt(side[method]) : NULL;
    c->source = c->object[1] ? q->folder_name : c->source;
    return readers[method];
}

static bool is_ignored(moe_declaration *d) {
    static const char keys[] = "ignore|ignored_layers|modules_to_not_convert|exclude_modules";
    for (moe_words w = {.rest = keys}; moe_next_word(&w);)
        for (int i = 0; i < 2; i++)
            if (moe_lists_subject(d, moe_json_member(d->config.object[i], w.word)))
                return true;
    return false;
}

moe_status moe_scheme_read(const moe_quantization *q, const moe_subject *subject, bool has_tensors,
                           moe_scheme *scheme) {
    const json_object *text = moe_json_member(q->config, "text_config");
    moe_declaration d = {
        .config = {q->config_name,
                   {json_object_is_type(text, json_type_object) ? text : q->config},
                   .layer = -1},
        .subject = subject,
        .has_tensors = has_tensors};
    const json_object *dtype = NULL;
    for (int i = 0; i < 4 && !dtype; i++)
        dtype = moe_json_member(i < 2 ? text : q->config, i % 2 ? "torch_dtype" : "dtype");
    if (json_object_is_type(dtype, json_type_string) &&
        moe_is_one_of("float16", json_object_get_string((json_object *)dtype)))
        d.scheme.plain.format = MOE_FORMAT_F16;
    /* DeepSeek-V4 declares FP8, and says this of its routed experts. */
    const bool fp4 = moe_config_choice(&d.config, "expert_dtype", "fp4|fp8|bf16", -1) == 0;
    reader *read = find_settings(q, &d.config);
    const bool ignored = read && !has_tensors && is_ignored(&d);
    if (read)
        read(&d);
    if (read == declare_fp8 && fp4 && subject->routed)
        d.scheme.encoding = (moe_encoding){.format = MOE_FORMAT_MXFP4};
    d.scheme.exempt |= ignored;
    d.scheme.declared = read != NULL;
    *scheme = d.scheme;
    return d.config.status;
}
