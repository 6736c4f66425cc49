/* What each family's config means. test_families_transformers.py checks the blocks' outputs. */
#include "checkpoint/config/family.h"
#include "support/model_files.h"
#include "support/unit.h"

static moe_desc described(const char *type, const char *changes) {
    moe_desc desc;
    ASSERT_OK(describe_family(type, changes, &(int32_t){-1}, &desc));
    return desc;
}

static void every_row_of_the_table_is_as_published(void **state) {
    (void)state;
    static const struct {
        const char *type, *routing;
        int32_t first_layer, width, shared_width;
    } known[] = {
        {"mixtral", "Renormalize", 0, 48, 0},
        {"phimoe", "Unspecified", 0, 48, 0},
        {"olmoe", "Default", 0, 48, 0},
        {"qwen2_moe", "Default", 0, 32, 80},
        {"qwen3_moe", "Default", 0, 32, 0},
        {"qwen3_next", "Renormalize", 0, 32, 80},
        {"qwen3_vl_moe", "Renormalize", 0, 32, 0},
        {"qwen3_5_moe", "Renormalize", 0, 32, 80},
        {"deepseek_v2", "Default", 0, 32, 64},
        {"deepseek_v3", "DeepSeekV3", 3, 32, 32},
        {"deepseek_v4", NULL, 3, 32, 32},
        {"glm4_moe", "MiniMax2", 1, 32, 32},
        {"glm4_moe_lite", "DeepSeekV3", 1, 32, 32},
        {"glm_moe_dsa", "DeepSeekV3", 3, 32, 32},
        {"mimo_v2_flash", "MiniMax2", 1, 32, 0},
        {"mistral4", "Renormalize", 0, 32, 32},
        {"kimi_linear", "DeepSeekV3", 1, 32, 32},
        {"nemotron_h", "MiniMax2", 2, 32, 80},
        {"minimax_m2", "MiniMax2", 0, 48, 0},
        {"llama4", NULL, 0, 48, 48},
        {"gpt_oss", "Renormalize", 0, 48, 0},
        {"granitemoe", "Renormalize", 0, 48, 0},
        {"granitemoeshared", "Renormalize", 0, 48, 80},
        {"ernie4_5_moe", NULL, 1, 32, 64},
        {"hunyuan", "Renormalize", 0, 32, 48},
        {"gemma4", NULL, 0, 32, 0},
    };
    assert_int_equal(MOE_COUNT(known), moe_family_count);
    for (int i = 0; i < moe_family_count; i++) {
        assert_true(moe_is_one_of(moe_families[i].model_types, known[i].type));
        for (moe_words w = {.rest = moe_families[i].model_types}; moe_next_word(&w);) {
            int32_t index = -1;
            moe_desc d;
            ASSERT_OK(describe_family(w.word, "{}", &index, &d));
            if (index != known[i].first_layer || d.intermediate_size != known[i].width ||
                d.shared_intermediate_size != known[i].shared_width ||
                (known[i].routing && strcmp(moe_routing_method(&d), known[i].routing) != 0))
                fail_msg("%s: %s, layer %d, widths %d and %d", w.word, moe_routing_method(&d),
                         index, d.intermediate_size, d.shared_intermediate_size);
        }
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
        {"gemma4", "{}", "xxxxxx"},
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
    d = described("hunyuan", "{'moe_layer_num_skipped': 1, 'moe_topk': [1, 5, 1, 1, 1, 1], "
                             "'use_mixed_mlp_moe': false, 'hidden_size': 64.0}");
    assert_true(d.top_k == 5 && !d.shared_intermediate_size && d.router_dtype == MOE_F32);
    d = described("mixtral", "{'torch_dtype': 'float16'}");
    assert_true(d.dtype == MOE_F16 && d.weights.format == MOE_FORMAT_F16);
    d = described(NULL, "{'dim': 64, 'moe': {'expert_hidden_dim': 24, 'routed_scale': 2}}");
    assert_true(d.intermediate_size == 24 && d.routed_scaling == 2.0f && d.renormalize);
}

static void bad_configs_are_refused_by_name(void **state) {
    (void)state;
    static const struct {
        const char *type, *changes, *words;
        moe_status status;
    } cases[] = {
        {"jamba", "{}", "'jamba' is not a family", MOE_UNSUPPORTED},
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
        cmocka_unit_test(every_row_of_the_table_is_as_published),
        cmocka_unit_test(layers_are_placed_as_each_family_says),
        cmocka_unit_test(options_are_honoured),
        cmocka_unit_test(bad_configs_are_refused_by_name),
        cmocka_unit_test(dense_models_have_no_moe_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
