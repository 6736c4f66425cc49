/* The table of families. Defaults are those of each family's config class in transformers. */
#include "checkpoint/config/family.h"
#include "core/numbers.h"

const char *const moe_spellings[MOE_SPELLINGS][3] = {
    [MOE_SPELL_PROJ] = {"gate_proj", "up_proj", "down_proj"},
    [MOE_SPELL_W123] = {"w1", "w3", "w2"},
    [MOE_SPELL_LINEAR_GATE] = {"linear_gate", "up_proj", "down_proj"},
    [MOE_SPELL_FLAT] = {"mlp.w1", "mlp.v1", "mlp.w2"},
    [MOE_SPELL_GATE_UP] = {"gate_up_proj", "gate_up_proj", "down_proj"},
    [MOE_SPELL_LINEAR] = {"input_linear", "input_linear", "output_linear"},
    [MOE_SPELL_FC] = {"fc1", "fc1", "fc2"},
    [MOE_SPELL_W13] = {"w13_weight", "w13_weight", "w2_weight"},
};

#define NAMES(layers_, block, shared_, router_, bias)                                              \
    .layers = layers_ ".", .experts = block "experts.", .shared = block shared_ ".",               \
    .router = block router_, .selection_bias = block bias
#define USUAL_NAMES(block, shared, router) NAMES("model.layers", block, shared, router, GATE_BIAS)
#define MLP_NAMES(shared, router, bias) NAMES("model.layers", "mlp.", shared, router, bias)
#define GATE_BIAS "gate.e_score_correction_bias"

static const moe_names deepseek = {USUAL_NAMES("mlp.", "shared_experts", "gate")};
static const moe_names qwen = {USUAL_NAMES("mlp.", "shared_expert", "gate")};
static const moe_names qwen_vl = {USUAL_NAMES("mlp.", "shared_expert", "gate"), .transposed = true};
static const moe_names hunyuan = {USUAL_NAMES("mlp.", "shared_mlp", "gate.wg")};
static const moe_names gemma = {USUAL_NAMES("", "shared_experts", "router.proj")};
static const moe_names mixtral = {USUAL_NAMES("block_sparse_moe.", "shared_experts", "gate"),
                                  .spelling = MOE_SPELL_W123};
static const moe_names llama = {USUAL_NAMES("feed_forward.", "shared_expert", "router"),
                                .transposed = true};
static const moe_names gpt_oss = {USUAL_NAMES("mlp.", "shared_experts", "router"),
                                  .transposed = true, .interleaved = true};
static const moe_names minimax = {
    NAMES("model.layers", "block_sparse_moe.", "shared_experts", "gate", "e_score_correction_bias"),
    .spelling = MOE_SPELL_W123};
static const moe_names ernie = {
    NAMES("model.layers", "mlp.", "shared_experts", "gate", "moe_statics.e_score_correction_bias")};
static const moe_names nemotron = {
    NAMES("backbone.layers", "mixer.", "shared_experts", "gate", GATE_BIAS),
    .to_latent = "mixer.fc1_latent_proj", .from_latent = "mixer.fc2_latent_proj"};
static const moe_names kimi = {USUAL_NAMES("block_sparse_moe.", "shared_experts", "gate"),
                               .to_latent = "block_sparse_moe.routed_expert_down_proj",
                               .from_latent = "block_sparse_moe.routed_expert_up_proj",
                               .latent_norm = "block_sparse_moe.routed_expert_norm",
                               .spelling = MOE_SPELL_W123};
static const moe_names deepseek_v4 = {
    NAMES("layers", "ffn.", "shared_experts", "gate", "gate.bias"), .spelling = MOE_SPELL_W123};
static const moe_names mistral = {NAMES("layers", "", "shared_experts", "gate", GATE_BIAS),
                                  .spelling = MOE_SPELL_W123};
static const moe_names granite = {.layers = "model.layers.",
                                  .experts = "block_sparse_moe.experts.",
                                  .shared = "shared_mlp.",
                                  .router = "block_sparse_moe.router.layer",
                                  .spelling = MOE_SPELL_LINEAR};
static const moe_names jamba = {USUAL_NAMES("feed_forward.", "shared_experts", "router")};
static const moe_names dbrx = {
    NAMES("transformer.blocks", "ffn.", "shared_experts", "router.layer", GATE_BIAS),
    .spelling = MOE_SPELL_FLAT, .stacked = true};
static const moe_names aria = {USUAL_NAMES("mlp.", "shared_experts", "router"), .transposed = true};
static const moe_names privacy_filter = {USUAL_NAMES("mlp.", "shared_experts", "router"),
                                         .transposed = true};
static const moe_names diffusion_gemma = {
    NAMES("model.decoder.layers", "", "shared_experts", "router.proj", GATE_BIAS)};
static const moe_names qwen_omni = {
    NAMES("thinker.model.layers", "mlp.", "shared_expert", "gate", GATE_BIAS)};
static const moe_names longcat = {
    MLP_NAMES("shared_experts", "router.classifier", "router.e_score_correction_bias")};
static const moe_names exaone = {MLP_NAMES("shared_experts", "gate", "e_score_correction_bias")};
static const moe_names bailing = {MLP_NAMES("shared_experts", "gate", "gate.expert_bias")};
static const moe_names hy_v3 = {MLP_NAMES("shared_mlp", "router.gate", "expert_bias")};
static const moe_names afmoe = {MLP_NAMES("shared_experts", "router.gate", "expert_bias")};
static const moe_names laguna = {
    MLP_NAMES("shared_expert", "gate", "experts.e_score_correction_bias")};
static const moe_names lfm = {
    NAMES("model.layers", "feed_forward.", "shared_experts", "gate", "expert_bias"),
    .spelling = MOE_SPELL_W123};
static const moe_names inkling = {
    NAMES("model.llm.layers", "mlp.", "shared_experts", "gate", "gate.bias"),
    .spelling = MOE_SPELL_W13, .stacked = true};
static const moe_names minimax_m3 = {NAMES("language_model.model.layers", "block_sparse_moe.",
                                           "shared_experts", "gate", "e_score_correction_bias"),
                                     .spelling = MOE_SPELL_W123};
static const moe_names kolibri = {.layers = "model.layers.",
                                  .experts = "mlp.experts.",
                                  .shared = "mlp.shared_experts.",
                                  .router = "mlp.gate",
                                  .selection_bias = "moe.router.expert_bias"};
static const moe_names step = {.layers = "model.layers.",
                               .experts = "moe.",
                               .shared = "share_expert.",
                               .router = "moe.gate",
                               .selection_bias = "moe.router_bias",
                               .stacked = true};

#define SILU "silu|swish"

static void refuse_if_set(moe_config *c, const char *keys) {
    for (moe_words w = {.rest = keys}; moe_next_word(&w);)
        if (json_object_get_boolean(moe_config_value(c, w.word)))
            moe_config_refuse(c, "which moekit does not implement for this family");
}

static void finish_minimax(moe_config *c, moe_desc *d) {
    d->selection_bias = moe_config_bool(c, "use_routing_bias", true);
    refuse_if_set(c, "shared_intermediate_size");
}

static void finish_nemotron(moe_config *c, moe_desc *d) {
    d->latent_size = moe_config_int(c, "moe_latent_size", 0, 0, MOE_MAX_WIDTH);
}

static void finish_kimi_linear(moe_config *c, moe_desc *d) {
    d->latent_size = moe_config_int(c, "routed_expert_hidden_size", 0, 0, MOE_MAX_WIDTH);
    if (d->latent_size && moe_config_bool(c, "latent_moe_use_norm", false)) {
        d->latent_norm_epsilon = moe_config_float(c, "rms_norm_eps", 1e-5f);
        if (d->latent_norm_epsilon == 0.0f)
            moe_config_refuse(c, "but must be above 0");
    }
    if (!moe_config_bool(c, "use_grouped_topk", true))
        d->num_groups = 1;
}

static void finish_oai(moe_config *c, moe_desc *d) {
    d->activation_alpha = moe_config_float(c, "swiglu_alpha", d->activation_alpha);
}

static void finish_minimax_m3(moe_config *c, moe_desc *d) {
    finish_oai(c, d);
    d->selection_bias = moe_config_bool(c, "use_routing_bias", true);
}

static void finish_phi(moe_config *c, moe_desc *d) {
    d->sparsemixer_noise = moe_config_float(c, "router_jitter_noise", 0.01f);
    if (moe_config_int(c, "num_experts_per_tok", 2, 1, MOE_MAX_TOP_K) != 2)
        moe_config_refuse(c, "but this family always picks 2");
}

static void finish_ernie(moe_config *c, moe_desc *d) {
    d->renormalize_floor = moe_config_float(c, "moe_norm_min", 1e-12f);
    d->selection_bias = moe_config_bool(c, "moe_use_aux_free", true);
    refuse_if_set(c, "use_bias|moe_group_experts");
}

static void finish_hunyuan(moe_config *c, moe_desc *d) {
    if (!moe_config_bool(c, "use_mixed_mlp_moe", true))
        d->shared_intermediate_size = 0;
    refuse_if_set(c, "moe_drop_tokens|group_limited_greedy");
}

/* The `moe` object holds nothing else, so a key that is new there changes the block. */
static void finish_native(moe_config *c, moe_desc *d) {
    (void)d;
    json_object_iter member;
    json_object_object_foreachC(c->object[1], member) {
        if (!moe_is_one_of("num_experts|num_experts_per_tok|expert_hidden_dim|num_shared_experts|"
                           "first_k_dense_replace|route_every_n|routed_scale|num_expert_groups|"
                           "num_expert_groups_per_tok|expert_parallel|expert_model_parallel",
                           member.key) &&
            member.val)
            moe_config_fail(c, MOE_UNSUPPORTED, "moe.%.64s is an option that moekit does not know",
                            member.key);
    }
}

static void finish_dbrx(moe_config *c, moe_desc *d) {
    const float power = moe_config_float(c, "moe_normalize_expert_weights", 1.0f);
    if (power != 0.0f ? power != 1.0f : moe_config_value(c, "moe_normalize_expert_weights") != NULL)
        moe_config_refuse(c, "and moekit divides the weights only by their sum, which is 1 here");
    d->renormalize = power != 0.0f;
    moe_config function = {
        c->source, {moe_config_typed(c, "ffn_act_fn", json_type_object)}, .layer = -1};
    if (!moe_is_one_of(SILU, moe_config_string(&function, "name", "silu")))
        moe_config_fail(c, MOE_UNSUPPORTED, "ffn_act_fn is not silu, which moekit supports here");
    c->status = c->status != MOE_OK ? c->status : function.status;
}

static void finish_cohere(moe_config *c, moe_desc *d) {
    d->scoring = moe_config_choice(c, "expert_selection_fn", "softmax|sigmoid", MOE_SOFTMAX);
    d->renormalize = d->renormalize || d->scoring == MOE_SOFTMAX;
    if (d->shared_intermediate_size &&
        moe_config_choice(c, "shared_expert_combination_strategy", "average|sum", 0) == 0)
        d->routed_scaling = d->shared_scaling = 0.5f;
}

static void finish_inkling(moe_config *c, moe_desc *d) {
    d->activation = MOE_SITU;
    d->activation_alpha = moe_config_float(c, "mlp_gate_softcap", 4.0f);
    d->activation_limit = moe_config_float(c, "mlp_up_softcap", 25.0f);
}

static void finish_laguna(moe_config *c, moe_desc *d) {
    (void)d;
    refuse_if_set(c, "moe_router_logit_softcapping|moe_apply_router_weight_on_input");
}

static void finish_lfm(moe_config *c, moe_desc *d) {
    d->selection_bias = moe_config_bool(c, "use_expert_bias", true);
}

/* transformers leaves the router's bias out of the logits, and the model's own code does not. */
static void finish_longcat(moe_config *c, moe_desc *d) {
    d->num_identity_experts = moe_config_int(c, "zero_expert_num", 256, 0, MOE_MAX_EXPERTS);
    moe_config_choice(c, "zero_expert_type", "identity", 0);
    refuse_if_set(c, "router_bias");
}

#define SETS_ROUTING (MOE_SETS_RENORMALIZE | MOE_SETS_GROUPS | MOE_SETS_SCALING)
#define RENORMALIZED .renormalize = true, .renormalize_epsilon = 1e-20f
#define TOP2_GROUPS .group_scoring = MOE_GROUP_TOP2_SUM, RENORMALIZED
#define BIASED_SIGMOID .scoring = MOE_SIGMOID, .selection_bias = true
#define V3_ROUTING BIASED_SIGMOID, TOP2_GROUPS
#define CLAMPED .activation = MOE_SWIGLU_CLAMPED, .activation_limit = 10.0f
#define OAI .activation = MOE_SWIGLU_OAI, .activation_alpha = 1.702f, .activation_limit = 7.0f

#define OWN_COUNT .experts_key = "moe_num_experts|" MOE_EXPERTS_KEYS
#define OWN_TOP_K(key) .top_k_key = (key), .top_k_alias = MOE_TOP_K_KEY
#define WIDE .width_key = "intermediate_size"
#define SHARED(count)                                                                              \
    .shared_count_key = "n_shared_experts|num_shared_experts", .shared_count = (count)
#define SHARED_WIDTH(key) .shared_count = 1, .shared_width_key = (key)
#define QWEN_SHARED SHARED_WIDTH("shared_expert_intermediate_size")
#define DENSE_FIRST(count) .first_dense = (count), .kind = moe_after_dense_layers
#define LIKE_V2 .names = &deepseek, SHARED(2), .sets = MOE_SETS_GROUPS | MOE_SETS_SCALING
#define LIKE_V3(more) .names = &deepseek, SHARED(1), .sets = SETS_ROUTING | (more)
#define LIKE_V4                                                                                    \
    .names = &deepseek_v4, .width_key = "moe_intermediate_size|intermediate_size", SHARED(1),      \
    .fixed_activation = SILU, .sets = MOE_SETS_SCALING | MOE_SETS_SCORING | MOE_SETS_LIMIT,        \
    .base = {.scoring = MOE_SQRT_SOFTPLUS,                                                         \
             .selection_bias = true,                                                               \
             RENORMALIZED,                                                                         \
             .routed_scaling = 1.5f,                                                               \
             CLAMPED}
#define LIKE_GPT_OSS                                                                               \
    .top_k_key = MOE_TOP_K_KEY "|experts_per_token", WIDE, .fixed_activation = SILU,               \
    .sets = MOE_SETS_LIMIT,                                                                        \
    .base = {.renormalize = true, .router_bias = true, .expert_bias = true, OAI},                  \
    .finish = finish_oai
#define LIKE_KOLIBRI                                                                               \
    .names = &kolibri, QWEN_SHARED, .sets = MOE_SETS_RENORMALIZE,                                  \
    .base = {BIASED_SIGMOID, .selection_on_logits = true}
/* Its router reads another input than its experts do. */
#define LIKE_GEMMA                                                                                 \
    .top_k_key = "top_k_experts", .width_key = "moe_intermediate_size|expert_intermediate_size",   \
    .base = {.renormalize = true,                                                                  \
             .expert_scales = true,                                                                \
             .external_router = true,                                                              \
             .activation = MOE_GEGLU}

const moe_family moe_native_family = {
    .model_types = "params.json",
    .names = &mistral,
    .listed_names = &deepseek,
    .section = "moe",
    .hidden_key = "dim",
    .width_key = "expert_hidden_dim|hidden_dim",
    .shared_count_key = "num_shared_experts",
    .sets = MOE_SETS_GROUPS | MOE_SETS_SCALING,
    .base = {TOP2_GROUPS},
    .kind = moe_after_dense_layers,
    .finish = finish_native,
};

/* clang-format off */
const moe_family moe_families[] = {
    /* Softmax. */
    {"mixtral|minimax", .names = &mixtral, WIDE, .base = {.renormalize = true}},
    {"phimoe", .names = &mixtral, WIDE, .base = {.scoring = MOE_SPARSEMIXER}, .finish = finish_phi},
    {"olmoe|flex_olmo", .names = &qwen, WIDE, .sets = MOE_SETS_RENORMALIZE},
    {"jamba", .names = &jamba, WIDE, .kind = moe_by_period},
    {"dbrx", .names = &dbrx, .section = "ffn_config", OWN_COUNT, .top_k_key = "moe_top_k",
     .hidden_key = "d_model|hidden_size", .width_key = "ffn_hidden_size", .fixed_activation = SILU,
     .base = {.renormalize = true}, .finish = finish_dbrx},
    {"aria|aria_text", .names = &aria, OWN_COUNT, .top_k_key = "moe_topk", WIDE,
     .shared_count_key = "moe_num_shared_experts", .shared_count = 2, .fixed_activation = SILU,
     .base = {.renormalize = true}},
    {"granitemoe", .names = &granite, WIDE, .base = {.renormalize = true}},
    {"granitemoeshared|granitemoehybrid|granitemoe_swa", .names = &granite, WIDE,
     SHARED_WIDTH("shared_intermediate_size"), .base = {.renormalize = true}},
    {"gpt_oss", .names = &gpt_oss, LIKE_GPT_OSS},
    {"openai_privacy_filter", .names = &privacy_filter, LIKE_GPT_OSS},
    {"gemma4|gemma4_text", .names = &gemma, LIKE_GEMMA, .kind = moe_if_enabled},
    {"diffusion_gemma|diffusion_gemma_text", .names = &diffusion_gemma, LIKE_GEMMA},

    {"qwen2_moe", .names = &qwen, QWEN_SHARED, .sets = MOE_SETS_RENORMALIZE,
     .base = {.shared_gate = true}, .kind = moe_by_sparse_step},
    {"qwen3_moe", .names = &qwen, .sets = MOE_SETS_RENORMALIZE, .kind = moe_by_sparse_step},
    {"qwen3_next", .names = &qwen, QWEN_SHARED, .sets = MOE_SETS_RENORMALIZE,
     .base = {.renormalize = true, .shared_gate = true}, .kind = moe_by_sparse_step},
    {"qwen3_vl_moe|qwen3_vl_moe_text", .names = &qwen_vl,
     .base = {.renormalize = true}, .kind = moe_by_sparse_step},
    {"qwen3_omni_moe|qwen3_omni_moe_thinker|qwen3_omni_moe_text", .names = &qwen_omni,
     .sets = MOE_SETS_RENORMALIZE, .base = {.renormalize = true}, .kind = moe_by_sparse_step},
    {"qwen3_5_moe|qwen3_5_moe_text", .names = &qwen, QWEN_SHARED,
     .base = {.renormalize = true, .shared_gate = true}, .kind = moe_by_sparse_step},
    {"qwen4_exp|qwen4_exp_text|qwen4_moe|qwen4_moe_text", .names = &qwen, QWEN_SHARED,
     .sets = MOE_SETS_RENORMALIZE, .base = {.renormalize = true, .shared_gate = true}},
    {"mellum", .names = &qwen, .sets = MOE_SETS_RENORMALIZE, .base = {.renormalize = true},
     DENSE_FIRST(0)},
    {"lara_mini", .names = &qwen, QWEN_SHARED, .sets = MOE_SETS_RENORMALIZE,
     .base = {.renormalize = true}},

    {"deepseek_v2|deepseek_ocr2|deepseek_ocr2_text", LIKE_V2, DENSE_FIRST(0)},
    {"unlimited_ocr|unlimited_ocr_text", LIKE_V2, DENSE_FIRST(1)},
    {"mistral4", LIKE_V3(0), .base = {TOP2_GROUPS}, DENSE_FIRST(0)},
    {"mistral_large4|mistral_large4_text", .names = &mistral, .listed_names = &deepseek, SHARED(1),
     .sets = MOE_SETS_GROUPS | MOE_SETS_SCALING, .base = {TOP2_GROUPS}, DENSE_FIRST(1)},
    {"hunyuan|hunyuan_v1_moe", .names = &hunyuan, OWN_TOP_K("moe_topk"),
     .width_key = "moe_intermediate_size|intermediate_size",
     .shared_count_key = "num_shared_expert", SHARED_WIDTH("intermediate_size"),
     .base = {.renormalize = true, .router_dtype = MOE_F32}, DENSE_FIRST(0),
     .finish = finish_hunyuan},
    {"ernie4_5_moe", .names = &ernie, OWN_COUNT, OWN_TOP_K("moe_k"),
     .shared_count_key = "moe_num_shared_experts", .shared_count = 2,
     .base = {.selection_bias = true, .renormalize = true, .router_dtype = MOE_F32},
     .kind = moe_by_index_range, .finish = finish_ernie},
    {"longcat_flash", .names = &longcat, .layers_key = "num_layers", OWN_TOP_K("moe_topk"),
     .width_key = "expert_ffn_hidden_size|moe_intermediate_size", .sets = MOE_SETS_SCALING,
     .base = {.selection_bias = true, .routed_scaling = 6.0f}, .finish = finish_longcat},
    {"cohere2_moe", .names = &deepseek, WIDE, SHARED(0), .sets = MOE_SETS_RENORMALIZE,
     .base = {.renormalize = true}, DENSE_FIRST(0), .finish = finish_cohere},

    /* DeepSeek-V3's routing. */
    {"deepseek_v3|deepseek_v32|kimi_k2|kimi_k25", LIKE_V3(MOE_SETS_MTP), DENSE_FIRST(3),
     .base = {V3_ROUTING, .num_groups = 8, .topk_groups = 4, .routed_scaling = 2.5f}},
    {"glm4_moe|glm4v_moe|glm4v_moe_text", LIKE_V3(MOE_SETS_MTP), .base = {V3_ROUTING},
     DENSE_FIRST(1)},
    {"glm4_moe_lite", LIKE_V3(MOE_SETS_MTP), .base = {V3_ROUTING, .routed_scaling = 1.8f},
     DENSE_FIRST(1)},
    {"glm_moe_dsa", LIKE_V3(MOE_SETS_MTP), .base = {V3_ROUTING, .routed_scaling = 2.5f},
     DENSE_FIRST(3)},
    {"glm5_next|glm5_next_text", LIKE_V3(MOE_SETS_MTP | MOE_SETS_LIMIT), .fixed_activation = SILU,
     .base = {V3_ROUTING, .routed_scaling = 2.5f, CLAMPED}, DENSE_FIRST(3)},
    {"hy_v4|hy_v4_vl|hy_v4_vl_text", LIKE_V3(MOE_SETS_LIMIT), .fixed_activation = SILU,
     .base = {V3_ROUTING, .routed_scaling = 2.827f, CLAMPED, .shared_activation_limit = INFINITY},
     DENSE_FIRST(1)},
    {"axk2", LIKE_V3(0), .base = {V3_ROUTING, .routed_scaling = 2.5f}, DENSE_FIRST(1)},
    {"minicpm5_moe", LIKE_V3(0), .base = {V3_ROUTING, .routed_scaling = 3.66f}, DENSE_FIRST(1)},
    {"solar_open", LIKE_V3(0), .base = {V3_ROUTING}},
    {"dots1", .names = &deepseek, SHARED(0), .sets = SETS_ROUTING, DENSE_FIRST(0),
     .base = {BIASED_SIGMOID, .group_scoring = MOE_GROUP_TOP2_SUM, .renormalize_epsilon = 1e-20f}},
    {"dots3_note|dots3_note_text", LIKE_V3(0), .shared_width = 1536,
     .shared_width_key = "moe_shared_expert_intermediate_size|shared_experts_intermediate_size",
     .base = {V3_ROUTING}, DENSE_FIRST(1)},
    {"mimo_v2_flash|mimo_v2", .names = &deepseek, SHARED(0), .sets = SETS_ROUTING,
     .base = {V3_ROUTING}, DENSE_FIRST(1)},
    {"beam", .names = &deepseek, .sets = SETS_ROUTING, DENSE_FIRST(3),
     .base = {V3_ROUTING, .num_groups = 8, .topk_groups = 4, .routed_scaling = 2.5f}},
    {"exaone_moe", .names = &exaone, SHARED(1), .sets = SETS_ROUTING,
     .base = {V3_ROUTING, .routed_scaling = 2.5f}, DENSE_FIRST(1)},
    {"bailing_hybrid", .names = &bailing, .top_k_alias = "num_experts_per_token",
     SHARED(1), .fixed_activation = SILU,
     .sets = SETS_ROUTING | MOE_SETS_LAYER_LIMITS | MOE_SETS_MTP, DENSE_FIRST(2),
     .base = {V3_ROUTING, .num_groups = 8, .topk_groups = 4, .routed_scaling = 2.5f}},
    {"kimi_linear|kimi_k3", .names = &kimi, .top_k_alias = "num_experts_per_token",
     SHARED(1), .sets = SETS_ROUTING, .base = {V3_ROUTING, .routed_scaling = 2.446f},
     DENSE_FIRST(1), .finish = finish_kimi_linear},
    {"nemotron_h", .names = &nemotron, .shared_count_key = "n_shared_experts",
     SHARED_WIDTH("moe_shared_expert_intermediate_size"), .sets = SETS_ROUTING,
     .base = {V3_ROUTING, .activation = MOE_RELU2},
     .kind = moe_by_block_type, .finish = finish_nemotron},

    /* A selection bias, and no groups. */
    {"deepseek_v4", LIKE_V4, .first_dense = 3, .kind = moe_after_hashed_layers},
    {"deepseek_v41|deepseek_v41_text", LIKE_V4},
    {"minimax_m2", .names = &minimax, WIDE,
     .base = {BIASED_SIGMOID, .renormalize = true, .router_dtype = MOE_F32},
     .finish = finish_minimax},
    {"minimax_m3_vl|minimax_m3_vl_text", .names = &minimax_m3, WIDE,
     SHARED_WIDTH("shared_intermediate_size"), .fixed_activation = "swigluoai|silu",
     .sets = MOE_SETS_SCALING | MOE_SETS_LIMIT, DENSE_FIRST(0),
     .base = {BIASED_SIGMOID, .renormalize = true, .routed_scaling = 2.0f, OAI},
     .finish = finish_minimax_m3},
    {"step3p5|step3p7", .names = &step, OWN_COUNT, .top_k_alias = "moe_top_k",
     .scaling_key = "moe_router_scaling_factor", SHARED_WIDTH("share_expert_dim|share_expert_dims"),
     .fixed_activation = SILU, .sets = MOE_SETS_SCALING | MOE_SETS_LAYER_LIMITS,
     .base = {BIASED_SIGMOID, .renormalize = true}, .first_dense = 3, .kind = moe_by_enumeration},
    {"hy_v3", .names = &hy_v3, .width_key = "moe_intermediate_size|expert_hidden_dim",
     .scaling_key = "router_scaling_factor", SHARED(1), .sets = MOE_SETS_SCALING | MOE_SETS_MTP,
     .base = {BIASED_SIGMOID, RENORMALIZED, .routed_scaling = 2.826f}, DENSE_FIRST(1)},
    {"afmoe", .names = &afmoe, .scaling_key = "route_scale", SHARED(2), .sets = MOE_SETS_SCALING,
     .base = {BIASED_SIGMOID, RENORMALIZED}, DENSE_FIRST(1)},
    {"laguna", .names = &laguna, .scaling_key = "moe_routed_scaling_factor", QWEN_SHARED,
     .sets = MOE_SETS_SCALING, .base = {BIASED_SIGMOID, .renormalize = true}, DENSE_FIRST(1),
     .finish = finish_laguna},
    {"lfm2_moe", .names = &lfm, .fixed_activation = SILU,
     .sets = MOE_SETS_RENORMALIZE | MOE_SETS_SCALING, DENSE_FIRST(2),
     .base = {BIASED_SIGMOID, .renormalize = true, .renormalize_epsilon = 1e-6f},
     .finish = finish_lfm},
    {"inkling2|inkling2_text|inkling2_loop|inkling2_loop_text", .names = &inkling,
     .width_key = "moe_intermediate_size|intermediate_size",
     .scaling_key = "route_scale|routed_scaling_factor", .fixed_activation = SILU,
     .sets = MOE_SETS_SCALING, .base = {BIASED_SIGMOID, RENORMALIZED, .routed_scaling = 8.0f},
     .finish = finish_inkling},
    {"kolibri1", LIKE_KOLIBRI},
    {"kolibri1_1", LIKE_KOLIBRI, .first_dense = 2, .kind = moe_by_sparse_step},

    /* Sigmoid alone. */
    {"flint", .names = &qwen, QWEN_SHARED, .sets = MOE_SETS_RENORMALIZE,
     .base = {.scoring = MOE_SIGMOID, .renormalize = true},
     .first_dense = 2, .kind = moe_by_sparse_step},
    {"llama4|llama4_text", .names = &llama, WIDE, .shared_count = 1,
     .base = {.scoring = MOE_SIGMOID, .weight_on_input = true}, .kind = moe_by_interleave_step},
};
/* clang-format on */

const int moe_family_count = MOE_COUNT(moe_families);

const moe_refused_family moe_refused_families[] = {
    {"axk1", "it ends with an RMS norm of the routed and shared experts' sum"},
    {"doge", "its experts are single neurons, found by product keys"},
    {"ergo|muse_spark|muse_spark_text", "each expert's output has an RMS norm"},
    {"ernie4_5_vl_moe|ernie4_5_vl_moe_text|ernie4_5_moe_vl",
     "text and image tokens go to separate sets of experts"},
    {"inkling_mm_model|inkling_text",
     "its router also weighs each shared expert, renormalised with the routed ones"},
    {"jetmoe", "it adds a bias to the experts' sum"},
    {"nllb-moe|switch_transformers", "an expert drops the tokens beyond its capacity"},
    {"zaya", "its router is a network with a state that passes from layer to layer"},
};

const int moe_refused_family_count = MOE_COUNT(moe_refused_families);
