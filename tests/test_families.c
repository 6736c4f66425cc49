/* What each family's config means. python/test_families.py checks the blocks' outputs. */
#include "checkpoint/config/family.h"
#include "support/model_files.h"
#include "support/unit.h"

static moe_desc described(const char *type, const char *changes) {
    moe_desc desc;
    ASSERT_OK(describe_family(type, changes, &(int32_t){-1}, &desc));
    return desc;
}

static void every_model_type_has_one_row(void **state) {
    (void)state;
    for (int i = 0; i < moe_family_count; i++)
        for (moe_words w = {.rest = moe_families[i].model_types}; moe_next_word(&w);) {
            assert_int_equal(described(w.word, "{}").num_experts, 16);
            for (int other = 0; other < i; other++)
                assert_false(moe_is_one_of(moe_families[other].model_types, w.word));
        }
    for (int i = 0; i < moe_refused_family_count; i++)
        for (moe_words w = {.rest = moe_refused_families[i].model_types}; moe_next_word(&w);)
            ASSERT_REFUSED(describe_family(w.word, "{}", &(int32_t){-1}, &(moe_desc){0}),
                           MOE_UNSUPPORTED, moe_refused_families[i].reason);
}

static void routing_has_the_names_of_other_libraries(void **state) {
    (void)state;
    static const char *const known[][2] = {
        {"mixtral", "Renormalize"}, {"phimoe", "Unspecified"},  {"olmoe", "Default"},
        {"kimi_k2", "DeepSeekV3"},  {"glm4_moe", "MiniMax2"},   {"deepseek_v41", "DeepSeekV4"},
        {"flint", "SigmoidRenorm"}, {"kolibri1", "Unspecified"}};
    for (int i = 0; i < MOE_COUNT(known); i++) {
        const moe_desc d = described(known[i][0], "{}");
        assert_string_equal(moe_routing_method(&d), known[i][1]);
    }
}

/* One letter a layer: dense, learned, or routed from outside. */
static void layers_are_placed_as_each_family_says(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"deepseek_v3", "{'first_k_dense_replace': 1, 'moe_layer_freq': 2}", "--E-E-"},
        {"mimo_v2_flash", "{'moe_layer_freq': [1, 0, 0, 1, 1, 0]}", "E--EE-"},
        {"glm_moe_dsa",
         "{'mlp_layer_types': ['dense', 'sparse', 'dense', 'sparse', 'sparse', 'dense']}",
         "-E-EE-"},
        {"deepseek_v4", "{'num_hash_layers': 2}", "xxEEEE"},
        {"qwen3_moe", "{'decoder_sparse_step': 2, 'mlp_only_layers': [3]}", "-E---E"},
        {"llama4", "{'interleave_moe_layer_step': 3}", "--E--E"},
        {"llama4", "{'interleave_moe_layer_step': 3, 'moe_layers': [1]}", "-E----"},
        {"ernie4_5_moe",
         "{'moe_layer_start_index': 2, 'moe_layer_end_index': 4, 'moe_layer_interval': 2}",
         "---E--"},
        {"hunyuan", "{'moe_layer_num_skipped': 2}", "--EEEE"},
        {"nemotron_h", "{}", "--E-EE"},
        {"nemotron_h", "{'num_hidden_layers': null, 'layers_block_type': ['mamba', 'moe']}", "-E"},
        {"nemotron_h", "{'moe_latent_size': 16}", "--E-EE"},
        {"nemotron_h", "{'layer_types': ['moe', 'mlp', 'moe', 'mlp', 'mlp', 'mlp']}", "E-E---"},
        {"gemma4", "{}", "xxxxxx"},
        {"deepseek_v41", "{'num_hash_layers': 2}", "EEEEEE"},
        {"mimo_v2", "{}", "-EEEEE"},
        {"minimax_m3_vl", "{'moe_layer_freq': [0, 0, 1, 1, 0, 1]}", "--EE-E"},
        {"hy_v3", "{'first_k_dense_replace': 2}", "--EEEE"},
        {"step3p5", "{'moe_layers_enum': '1, 2,5'}", "-EE--E"},
        {"step3p5", "{'moe_layers_enum': [0, 4]}", "E---E-"},
        {"longcat_flash", "{'num_layers': 3}", "EEE"},
        {"deepseek_v3", "{'num_nextn_predict_layers': 1, 'moe_layer_freq': 4}", "----E-E"},
        {"glm_moe_dsa",
         "{'num_hidden_layers': 2, 'mlp_layer_types': ['sparse', 'dense'], 'num_mtp_layers': 2}",
         "E-EE"},
        {"qwen3_next", "{'num_nextn_predict_layers': 1}", "EEEEEE"},
    };
    for (int i = 0; i < MOE_COUNT(cases); i++) {
        char found[8] = "";
        moe_desc d;
        int32_t layer = 0;
        for (; cases[i][2][layer]; layer++)
            if (describe_family(cases[i][0], cases[i][1], &layer, &d) == MOE_OK)
                found[layer] = d.external_router ? 'x' : 'E';
            else
                found[layer] = strstr(moe_last_error(), "which is dense") ? '-' : '?';
        assert_string_equal(found, cases[i][2]);
        ASSERT_REFUSED(describe_family(cases[i][0], cases[i][1], &layer, &d), MOE_INVALID,
                       "no layer");
    }
}

static void options_are_honoured(void **state) {
    (void)state;
    moe_desc d =
        described("deepseek_v3", "{'n_group': null, 'topk_group': null, 'n_shared_experts':"
                                 " null, 'routed_scaling_factor': null}");
    assert_true(d.num_groups == 1 && d.routed_scaling == 1.0f && !d.shared_intermediate_size);
    d = described("deepseek_v2", "{'n_group': 4, 'topk_group': 2}");
    assert_int_equal(d.num_groups, 1);
    d = described("deepseek_v2",
                  "{'n_group': 4, 'topk_group': 2, 'topk_method': 'group_limited_greedy'}");
    assert_true(d.num_groups == 4 && d.group_scoring == MOE_GROUP_MAX);
    d = described("deepseek_v4", "{'scoring_func': 'sigmoid', 'swiglu_limit': 3}");
    assert_true(d.scoring == MOE_SIGMOID && d.activation_limit == 3.0f);
    d = described("kimi_linear",
                  "{'hidden_act': 'situ', 'activation_situ_beta': 4, "
                  "'activation_situ_linear_beta': 25, 'routed_expert_hidden_size': 16}");
    assert_true(d.activation == MOE_SITU && d.activation_alpha == 4.0f);
    assert_true(d.activation_limit == 25.0f && d.latent_size == 16);
    assert_true(d.latent_norm_epsilon == 0.0f);
    d = described("hunyuan",
                  "{'moe_layer_num_skipped': 1, 'moe_topk': [1, 5, 1, 1, 1, 1], "
                  "'use_mixed_mlp_moe': false, 'num_experts_per_tok': null, 'hidden_size': 64.0}");
    assert_true(d.top_k == 5 && !d.shared_intermediate_size && d.router_dtype == MOE_F32);
    d = described("mixtral", "{'torch_dtype': 'float16'}");
    assert_true(d.dtype == MOE_F16 && d.weights.format == MOE_FORMAT_F16);
    d = described(NULL, "{'dim': 64, 'moe': {'expert_hidden_dim': 24, 'routed_scale': 2}}");
    assert_true(d.intermediate_size == 24 && d.routed_scaling == 2.0f && d.renormalize);
}

static void published_keys_that_transformers_does_not_write(void **state) {
    (void)state;
    moe_desc d = described("hunyuan", "{'moe_topk': [2, 3, 3, 3, 3, 3], 'num_experts_per_tok': 4}");
    assert_int_equal(d.top_k, 4);
    assert_int_equal(described("ernie4_5_moe", "{'num_experts_per_tok': 3}").top_k, 3);
    d = described("step3p5",
                  "{'moe_layers_enum': '1', 'swiglu_limits': [9, 0.0], 'swiglu_limits_shared': "
                  "[null, 4.0], 'norm_expert_weight': true, 'moe_router_activation': 'sigmoid'}");
    assert_true(d.activation == MOE_SWIGLU_STEP && isinf(d.activation_limit));
    assert_true(d.shared_activation_limit == 4.0f);
    d = described("step3p5", "{'swiglu_limits': [7, 7]}");
    assert_int_equal(d.activation, MOE_SWIGLU);
    d = described("longcat_flash", "{'num_local_experts': 2, 'moe_topk': 5, 'num_experts_per_tok': "
                                   "null, 'zero_expert_num': 3}");
    assert_true(d.num_experts == 2 && d.num_identity_experts == 3 && d.top_k == 5);
    d = described("mixtral", "{'per_layer_config': {'00': {'head_dim': 8, 'hidden_size': 64}, "
                             "'01': {'num_experts_per_tok': 3}}}");
    assert_int_equal(d.top_k, 2);
}

#define PRUNED(method, counts)                                                                     \
    "{'num_nextn_predict_layers': 1, 'n_group': 1, 'quantization_config': {'quant_method': "       \
    "'compressed-tensors', 'format': 'dense', 'config_groups': {}, 'moe_sparsity_config': "        \
    "{'method': " method ", 'num_experts': " counts "}}}"

static void pruned_layers_have_their_own_counts(void **state) {
    (void)state;
    static const int32_t kept[] = {12, 7, 16, 16};
    moe_desc d;
    for (int32_t layer = 3; layer < 7; layer++) {
        ASSERT_OK(describe_family("deepseek_v3", PRUNED("'prune'", "[null, null, null, 12, 7, 16]"),
                                  &layer, &d));
        assert_int_equal(d.num_experts, kept[layer - 3]);
    }
}

static void a_familys_wrapper_decides_its_language_model(void **state) {
    (void)state;
#define INNER(type) INNER_AT("text_config", type)
#define INNER_AT(key, type)                                                                        \
    "{'" key "': {'model_type': '" type                                                            \
    "', 'num_hidden_layers': 2, 'hidden_size': 64, 'intermediate_size': 32, "                      \
    "'shared_intermediate_size': 32, 'num_local_experts': 4, 'num_experts_per_tok': 2}}"
    assert_int_equal(described("minimax_m3_vl", INNER("minimax_m2")).activation, MOE_SWIGLU_OAI);
    assert_int_equal(described("kimi_k25", INNER("mixtral")).scoring, MOE_SOFTMAX);
    for (moe_words w = {.rest = "NemotronH_Omni_Reasoning_V3|internvl_chat"}; moe_next_word(&w);)
        assert_int_equal(described(w.word, INNER_AT("llm_config", "mixtral")).num_experts, 4);
    assert_int_equal(described("llava", INNER("phimoe")).scoring, MOE_SPARSEMIXER);
}

static void bad_configs_are_refused_by_name(void **state) {
    (void)state;
    static const struct {
        const char *type, *changes, *words;
        moe_status status;
    } cases[] = {
        {"novel", "{}", "'novel' is not a family", MOE_UNSUPPORTED},
        {"deepseek_v32", "{'num_experts': 8}", "contradicts num_experts = 8", MOE_BAD_FILE},
        {"mixtral", "{'per_layer_config': {'00': {'num_experts_per_tok': 3}}}",
         "per_layer_config changes", MOE_UNSUPPORTED},
        {"mixtral", "{'per_layer_config': {'0': {'hidden_act': 'gelu'}}}",
         "per_layer_config changes", MOE_UNSUPPORTED},
        {"mixtral", "{'configuration_files': ['config.4.0.0.json']}", "configuration_files",
         MOE_UNSUPPORTED},
        {"mixtral", PRUNED("'novice'", "[8]"), "novice experts", MOE_UNSUPPORTED},
        {"mixtral", PRUNED("'merge'", "[8]"), "method is 'merge'", MOE_UNSUPPORTED},
        {"mixtral", PRUNED("null", "[8]"), "method is missing", MOE_BAD_FILE},
        {"mixtral", PRUNED("'prune'", "8"), "num_experts is 8, not a list", MOE_BAD_FILE},
        {"mixtral", PRUNED("'prune'", "[17]"), "from 1 to 16", MOE_BAD_FILE},
        {"mixtral", PRUNED("'prune'", "[1]"), "only 1 experts", MOE_BAD_FILE},
        {"afmoe", "{'route_norm': false}", "route_norm is false", MOE_UNSUPPORTED},
        {"afmoe", "{'score_func': 'softmax'}", "score_func", MOE_UNSUPPORTED},
        {"afmoe", "{'routed_scaling_factor': 2}", "routed_scaling_factor", MOE_UNSUPPORTED},
        {"exaone_moe", "{'swiglu_limits': [0, 7]}", "swiglu_limits", MOE_UNSUPPORTED},
        {"step3p5", "{'moe_layers_enum': '1;2'}", "not all are layer numbers", MOE_UNSUPPORTED},
        {"step3p5", "{'swiglu_limits': [0, 0, 0, '7']}", "no number", MOE_BAD_FILE},
        {"step3p5", "{'use_moe_router_bias': false}", "use_moe_router_bias", MOE_UNSUPPORTED},
        {"longcat_flash", "{'zero_expert_type': 'copy'}", "zero_expert_type", MOE_UNSUPPORTED},
        {"longcat_flash", "{'router_bias': true}", "router_bias", MOE_UNSUPPORTED},
        {"laguna", "{'moe_router_logit_softcapping': 30.0}", "softcapping", MOE_UNSUPPORTED},
        {"dbrx", "{'ffn_config': {'moe_normalize_expert_weights': 2}}", "weights is 2",
         MOE_UNSUPPORTED},
        {"dbrx", "{'ffn_config': {'ffn_act_fn': {'name': 'gelu'}}}", "ffn_act_fn", MOE_UNSUPPORTED},
        {NULL, "{}", "no model_type", MOE_BAD_FILE},
        {"mixtral", "{'model_type': 7}", "model_type is 7", MOE_BAD_FILE},
        {"mixtral", "{'num_experts_per_tok': 17}", "num_experts_per_tok (top_k) is 17",
         MOE_BAD_FILE},
        {"mixtral", "{'num_experts_per_tok': 0}", "num_experts_per_tok is 0", MOE_BAD_FILE},
        {"mixtral", "{'num_experts_per_tok': null}", "num_experts_per_tok is missing",
         MOE_BAD_FILE},
        {"mixtral", "{'num_local_experts': null}", "num_local_experts", MOE_BAD_FILE},
        {"mixtral", "{'num_local_experts': 1025}", "from 0 to 1024", MOE_BAD_FILE},
        {"mixtral", "{'num_experts': 8}", "16 contradicts num_experts = 8", MOE_BAD_FILE},
        {"mixtral", "{'hidden_size': 4294967360}", "hidden_size is 4294967360", MOE_BAD_FILE},
        {"mixtral", "{'hidden_size': '64'}", "hidden_size is '64'", MOE_BAD_FILE},
        {"mixtral", "{'hidden_size': 64.5}", "hidden_size is 64.5", MOE_BAD_FILE},
        {"mixtral", "{'num_hidden_layers': 1e9}", "num_hidden_layers", MOE_BAD_FILE},
        {"mixtral", "{'hidden_act': 'relu'}", "hidden_act is 'relu'", MOE_UNSUPPORTED},
        {"mixtral", "{'norm_topk_prob': false}", "norm_topk_prob is false", MOE_UNSUPPORTED},
        {"mixtral", "{'routed_scaling_factor': 2}", "routed_scaling_factor is 2", MOE_UNSUPPORTED},
        {"mixtral", "{'n_group': 4, 'topk_group': 2}", "n_group is 4", MOE_UNSUPPORTED},
        {"mixtral", "{'swiglu_limit': 7}", "swiglu_limit is 7", MOE_UNSUPPORTED},
        {"mixtral", "{'dtype': 'int3'}", "dtype is 'int3'", MOE_UNSUPPORTED},
        {"olmoe", "{'norm_topk_prob': 'false'}", "not true or false", MOE_BAD_FILE},
        {"phimoe", "{'num_experts_per_tok': 3}", "always picks 2", MOE_UNSUPPORTED},
        {"deepseek_v3", "{'scoring_func': 'softmax'}", "scoring_func", MOE_UNSUPPORTED},
        {"deepseek_v3", "{'topk_method': 'greedy'}", "topk_method", MOE_UNSUPPORTED},
        {"deepseek_v3", "{'routed_scaling_factor': Infinity}", "factor is inf", MOE_BAD_FILE},
        {"deepseek_v3", "{'routed_scaling_factor': 0}", "above 0", MOE_UNSUPPORTED},
        {"deepseek_v3", "{'n_group': 5}", "n_group is 5", MOE_BAD_FILE},
        {"deepseek_v3", "{'topk_group': 9}", "topk_group", MOE_BAD_FILE},
        {"deepseek_v3", "{'moe_layer_freq': 0}", "moe_layer_freq is 0", MOE_BAD_FILE},
        {"deepseek_v3", "{'moe_layer_freq': [0, 0]}", "a list of 2", MOE_BAD_FILE},
        {"deepseek_v3", "{'mlp_layer_types': ['dense']}", "no type for layer 1", MOE_BAD_FILE},
        {"deepseek_v3", "{'mlp_layer_types': ['new']}", "'new'", MOE_UNSUPPORTED},
        {"nemotron_h", "{'mlp_bias': true}", "mlp_bias is true", MOE_UNSUPPORTED},
        {"nemotron_h", "{'mlp_hidden_act': 'silu'}", "mlp_hidden_act", MOE_UNSUPPORTED},
        {"nemotron_h", "{'hybrid_override_pattern': 'M'}", "no letter for layer 1", MOE_BAD_FILE},
        {"kimi_k3",
         "{'routed_expert_hidden_size': 8, 'latent_moe_use_norm': true, 'rms_norm_eps': 0}",
         "rms_norm_eps is 0", MOE_UNSUPPORTED},
        {"minimax_m2", "{'shared_intermediate_size': 8}", "shared_intermediate_size",
         MOE_UNSUPPORTED},
        {"ernie4_5_moe", "{'use_bias': true}", "use_bias", MOE_UNSUPPORTED},
        {"hunyuan", "{'moe_drop_tokens': true}", "moe_drop_tokens", MOE_UNSUPPORTED},
        {NULL, "{'dim': 64, 'moe': {'expert_hidden_dim': 8, 'sinks': 1}}", "moe.sinks",
         MOE_UNSUPPORTED},
    };
    for (int i = 0; i < MOE_COUNT(cases); i++) {
        moe_desc d;
        ASSERT_REFUSED(describe_family(cases[i].type, cases[i].changes, &(int32_t){-1}, &d),
                       cases[i].status, cases[i].words);
    }
}

static void dense_models_have_no_moe_layer(void **state) {
    (void)state;
    static const char *const configs[] = {
        "{'model_type': 'llama', 'hidden_size': 64, 'num_experts': null}",
        "{'model_type': 'gemma4', 'text_config': {'num_hidden_layers': 2, 'num_experts': null}}",
        "{'model_type': 'granitemoehybrid', 'num_hidden_layers': 2, 'num_local_experts': 0}",
        "{'model_type': 'nemotron_h', 'num_hidden_layers': 2, 'hybrid_override_pattern': 'M-'}",
        "{'dim': 64, 'n_layers': 2}",
    };
    for (int i = 0; i < MOE_COUNT(configs); i++)
        for (int32_t index = -1; index <= 0; index++) {
            model_files f = files_create(configs[i]);
            moe_desc d;
            files_write(&f, 0);
            ASSERT_REFUSED(describe_model(f.folder.text, &index, &d), MOE_UNSUPPORTED,
                           "no MoE layer");
            files_destroy(&f);
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_model_type_has_one_row),
        cmocka_unit_test(routing_has_the_names_of_other_libraries),
        cmocka_unit_test(published_keys_that_transformers_does_not_write),
        cmocka_unit_test(pruned_layers_have_their_own_counts),
        cmocka_unit_test(a_familys_wrapper_decides_its_language_model),
        cmocka_unit_test(layers_are_placed_as_each_family_says),
        cmocka_unit_test(options_are_honoured),
        cmocka_unit_test(bad_configs_are_refused_by_name),
        cmocka_unit_test(dense_models_have_no_moe_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
