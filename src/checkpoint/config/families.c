/* The table of families. Defaults are those of each family's config class in transformers. */
#include "checkpoint/config/family.h"
#include "core/numbers.h"

const char *const moe_spellings[MOE_SPELLINGS][3] = {
    [MOE_SPELL_PROJ] = {"gate_proj", "up_proj", "down_proj"},
    [MOE_SPELL_W123] = {"w1", "w3", "w2"},
    [MOE_SPELL_GATE_UP] = {"gate_up_proj", "gate_up_proj", "down_proj"},
    [MOE_SPELL_LINEAR] = {"input_linear", "input_linear", "output_linear"},
};

#define NAMES(layers_, block, shared_, router_, bias)                                              \
    .layers = layers_ ".", .experts = block "experts.", .shared = block shared_ ".",               \
    .router = block router_, .selection_bias = block bias
#define USUAL_NAMES(block, shared, router) NAMES("model.layers", block, shared, router, GATE_BIAS)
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

static void finish_gpt_oss(moe_config *c, moe_desc *d) {
    d->activation_alpha = moe_config_float(c, "swiglu_alpha", d->activation_alpha);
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

#define SETS_ROUTING (MOE_SETS_RENORMALIZE | MOE_SETS_GROUPS | MOE_SETS_SCALING)
#define TOP2_GROUPS                                                                                \
    .group_scoring = MOE_GROUP_TOP2_SUM, .renormalize = true, .renormalize_epsilon = 1e-20f
#define V3_ROUTING .scoring = MOE_SIGMOID, .selection_bias = true, TOP2_GROUPS
#define ROUTED_KEYS                                                                                \
    .experts_key = "n_routed_experts|num_local_experts", .shared_count_key = "n_shared_experts"
#define LIKE_V3                                                                                    \
    .names = &deepseek, ROUTED_KEYS, .sets = SETS_ROUTING, .kind = moe_after_dense_layers
#define QWEN_SHARED .shared_count = 1, .shared_width_key = "shared_expert_intermediate_size"

const moe_family moe_native_family = {
    .model_types = "params.json",
    .names = &mistral,
    .listed_names = &deepseek,
    .width_key = "expert_hidden_dim|hidden_dim",
    .shared_count_key = "num_shared_experts",
    .sets = MOE_SETS_GROUPS | MOE_SETS_SCALING,
    .base = {TOP2_GROUPS},
    .kind = moe_after_dense_layers,
    .finish = finish_native,
};

/* clang-format off */
const moe_family moe_families[] = {
    {"mixtral", .names = &mixtral, .width_key = "intermediate_size",
     .base = {.renormalize = true}},
    {"phimoe", .names = &mixtral, .width_key = "intermediate_size",
     .base = {.scoring = MOE_SPARSEMIXER}, .finish = finish_phi},
    {"olmoe", .names = &qwen, .width_key = "intermediate_size", .sets = MOE_SETS_RENORMALIZE},

    {"qwen2_moe", .names = &qwen, QWEN_SHARED, .sets = MOE_SETS_RENORMALIZE,
     .base = {.shared_gate = true}, .kind = moe_by_sparse_step},
    {"qwen3_moe", .names = &qwen, .sets = MOE_SETS_RENORMALIZE, .kind = moe_by_sparse_step},
    {"qwen3_next", .names = &qwen, QWEN_SHARED, .sets = MOE_SETS_RENORMALIZE,
     .base = {.renormalize = true, .shared_gate = true}, .kind = moe_by_sparse_step},
    {"qwen3_vl_moe|qwen3_vl_moe_text", .names = &qwen_vl,
     .base = {.renormalize = true}, .kind = moe_by_sparse_step},
    {"qwen3_5_moe|qwen3_5_moe_text", .names = &qwen, QWEN_SHARED,
     .base = {.renormalize = true, .shared_gate = true}, .kind = moe_by_sparse_step},

    {"deepseek_v2", .names = &deepseek, ROUTED_KEYS, .shared_count = 2,
     .sets = MOE_SETS_GROUPS | MOE_SETS_SCALING,
     .kind = moe_after_dense_layers},
    {"deepseek_v3|deepseek_v32|kimi_k2|kimi_k25", LIKE_V3, .shared_count = 1, .first_dense = 3,
     .base = {V3_ROUTING, .num_groups = 8, .topk_groups = 4, .routed_scaling = 2.5f}},
    {"deepseek_v4", .names = &deepseek_v4, ROUTED_KEYS, .shared_count = 1, .first_dense = 3,
     .sets = MOE_SETS_SCALING | MOE_SETS_SCORING | MOE_SETS_LIMIT,
     .base = {.scoring = MOE_SQRT_SOFTPLUS, .selection_bias = true, TOP2_GROUPS,
              .routed_scaling = 1.5f, .activation = MOE_SWIGLU_CLAMPED, .activation_limit = 10.0f},
     .kind = moe_after_hashed_layers},

    {"glm4_moe|glm4v_moe|glm4v_moe_text", LIKE_V3, .shared_count = 1, .first_dense = 1,
     .base = {V3_ROUTING}},
    {"glm4_moe_lite", LIKE_V3, .shared_count = 1, .first_dense = 1,
     .base = {V3_ROUTING, .routed_scaling = 1.8f}},
    {"glm_moe_dsa", LIKE_V3, .shared_count = 1, .first_dense = 3,
     .base = {V3_ROUTING, .routed_scaling = 2.5f}},
    {"mimo_v2_flash", LIKE_V3, .first_dense = 1, .base = {V3_ROUTING}},
    {"mistral4", LIKE_V3, .shared_count = 1, .base = {TOP2_GROUPS}},
    {"kimi_linear|kimi_k3", .names = &kimi,
     .top_k_key = "num_experts_per_token|num_experts_per_tok",
     .shared_count_key = "num_shared_experts|n_shared_experts", .shared_count = 1,
     .first_dense = 1, .sets = SETS_ROUTING, .base = {V3_ROUTING, .routed_scaling = 2.446f},
     .kind = moe_after_dense_layers, .finish = finish_kimi_linear},
    {"nemotron_h", .names = &nemotron, ROUTED_KEYS, .shared_count = 1,
     .shared_width_key = "moe_shared_expert_intermediate_size", .sets = SETS_ROUTING,
     .base = {V3_ROUTING, .activation = MOE_RELU2},
     .kind = moe_by_block_type, .finish = finish_nemotron},
    {"minimax_m2", .names = &minimax, .width_key = "intermediate_size",
     .base = {.scoring = MOE_SIGMOID, .selection_bias = true, .renormalize = true,
              .router_dtype = MOE_F32},
     .finish = finish_minimax},

    {"llama4|llama4_text", .names = &llama, .width_key = "intermediate_size", .shared_count = 1,
     .base = {.scoring = MOE_SIGMOID, .weight_on_input = true}, .kind = moe_by_interleave_step},
    {"gpt_oss", .names = &gpt_oss, .top_k_key = "num_experts_per_tok|experts_per_token",
     .width_key = "intermediate_size", .sets = MOE_SETS_LIMIT,
     .base = {.renormalize = true, .router_bias = true, .expert_bias = true,
              .activation = MOE_SWIGLU_OAI, .activation_alpha = 1.702f, .activation_limit = 7.0f},
     .finish = finish_gpt_oss},
    {"granitemoe", .names = &granite, .width_key = "intermediate_size",
     .base = {.renormalize = true}},
    {"granitemoeshared|granitemoehybrid", .names = &granite, .width_key = "intermediate_size",
     .shared_count = 1, .shared_width_key = "shared_intermediate_size",
     .base = {.renormalize = true}},
    {"ernie4_5_moe", .names = &ernie, .experts_key = "moe_num_experts", .top_k_key = "moe_k",
     .shared_count_key = "moe_num_shared_experts", .shared_count = 2,
     .base = {.selection_bias = true, .renormalize = true, .router_dtype = MOE_F32},
     .kind = moe_by_index_range, .finish = finish_ernie},
    {"hunyuan|hunyuan_v1_moe", .names = &hunyuan, .top_k_key = "moe_topk",
     .width_key = "moe_intermediate_size|intermediate_size",
     .shared_count_key = "num_shared_expert", .shared_count = 1,
     .shared_width_key = "intermediate_size",
     .base = {.renormalize = true, .router_dtype = MOE_F32},
     .kind = moe_after_dense_layers, .finish = finish_hunyuan},
    /* Its router reads another input than its experts do. */
    {"gemma4|gemma4_text", .names = &gemma, .top_k_key = "top_k_experts",
     .width_key = "moe_intermediate_size|expert_intermediate_size",
     .base = {.renormalize = true, .expert_scales = true, .external_router = true,
              .activation = MOE_GEGLU},
     .kind = moe_if_enabled},
};
/* clang-format on */

const int moe_family_count = MOE_COUNT(moe_families);
