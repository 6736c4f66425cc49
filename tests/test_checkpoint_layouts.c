/* Every exporter's layout loads as the weights that it stands for; damaged ones are refused. */
#include "config/words.h"
#include "support/exported_block.h"
#include "support/unit.h"

#include <omp.h>
#include <stdlib.h>

#define EXPERT_1 BLOCK_PREFIX "experts.1."
#define FOLDER(b) ((b).files.folder.text)

static exported_block block_of(const char *name) {
    return block_export((block_plan){.routed = exporter_named(name)});
}

static void *data_of(exported_block *b, const char *name) {
    const stored_tensor *t = files_find(&b->files, name);
    if (!t)
        abort();
    return t->data;
}

static void every_exporter_loads_exactly(void **state) {
    (void)state;
    static const int32_t sizes[][2] = {{16, 16}, {48, 80}, {272, 144}};
    for (const exporter *e = exporters; e < exporters + exporter_count; e++)
        for (int i = 0; i < MOE_COUNT(sizes); i++) {
            exported_block b = block_export((block_plan){e, e, sizes[i][0], .width = sizes[i][1]});
            const moe_desc desc = assert_exact(&b);
            assert_memory_equal(&desc.weights, &e->encoding, sizeof e->encoding);
            assert_memory_equal(&desc.shared_weights, &e->encoding, sizeof e->encoding);
        }
}

static void the_config_alone_gives_the_same_encoding(void **state) {
    (void)state;
    for (const exporter *e = exporters; e < exporters + exporter_count; e++) {
        exported_block b = block_of(e->name);
        moe_desc desc;
        files_write(&b.files, 0);
        ASSERT_OK(describe_model(FOLDER(b), &(int32_t){0}, &desc));
        desc.weights.scale_dtype = e->encoding.scale_dtype; /* which only the tensors tell */
        assert_memory_equal(&desc.weights, &e->encoding, sizeof e->encoding);
        block_destroy(&b);
    }
}

static void stacked_experts_load_exactly(void **state) {
    (void)state;
    for (const exporter *e = exporters; e < exporters + exporter_count; e++) {
        exported_block b = block_export((block_plan){e, NULL, 160, 128, .stacking = STACKED});
        assert_exact(&b);
    }
}

static void either_orientation_is_recognised_when_a_matrix_is_square(void **state) {
    (void)state;
    static const int32_t sizes[][2] = {{256, 128}, {128, 128}, {144, 256}};
    for (moe_words w = {.rest = "bf16|modelopt fp8|ct fp8 channel|fp8 block"}; moe_next_word(&w);)
        for (int i = 0; i < 2 * MOE_COUNT(sizes); i++) {
            exported_block b = block_export(
                (block_plan){exporter_named(w.word), NULL, sizes[i / 2][0], sizes[i / 2][1],
                             STACKED + i % 2, .model_type = "qwen3_vl_moe"});
            assert_exact(&b);
        }
}

static void gpt_oss_interleaves_rows_and_biases(void **state) {
    (void)state;
    exported_block plain = block_export((block_plan){exporter_named("bf16"), NULL, 64, 32,
                                                     STACKED_TRANSPOSED, .model_type = "gpt_oss"});
    exported_block packed = block_export(
        (block_plan){exporter_named("mxfp4"), NULL, 64, 96, STACKED, .model_type = "gpt_oss"});
    assert_true(assert_exact(&plain).expert_bias);
    assert_true(assert_exact(&packed).router_bias);
}

static void tensors_settle_the_format_of_each_bank(void **state) {
    (void)state;
    exported_block b =
        block_export((block_plan){exporter_named("gptq"), .shared = exporter_named("bf16")});
    assert_int_equal(assert_exact(&b).shared_weights.format, MOE_FORMAT_BF16);

    b = block_of("ct int4 channel"); /* quantized, though the list says otherwise */
    json_object_object_add(moe_json_member(b.files.config, "quantization_config"), "ignore",
                           parse_quoted("['re:.*experts', 're:(?i)(a)\\\\1']"));
    assert_int_equal(assert_exact(&b).weights.format, MOE_FORMAT_INT4);

    b = block_of("fp8 static"); /* and with no declaration at all */
    files_configure(&b.files, "{'quantization_config': null}");
    assert_int_equal(assert_exact(&b).weights.input_scaling, MOE_INPUT_STATIC);

    b = block_of("gptq");
    files_configure(&b.files, "{'quantization_config': null}");
    assert_load_refused(&b, MOE_BAD_FILE, "qweight is packed by GPTQ or AWQ, but no config");
}

static void deepseek_v4_has_fp4_experts_beside_an_fp8_shared_one(void **state) {
    (void)state;
    exporter fp4 = *exporter_named("fp8 block e8m0");
    fp4.encoding = (moe_encoding){.format = MOE_FORMAT_MXFP4};
    fp4.weight_dtype = "I8";
    exported_block b = block_export(
        (block_plan){&fp4, exporter_named("fp8 block e8m0"), .model_type = "deepseek_v4"});
    files_configure(&b.files, "{'expert_dtype': 'fp4', 'num_hash_layers': 1, 'swiglu_limit': 0}");
    files_add(&b.files, "I64", SHAPE(10, 2), BLOCK_PREFIX "gate.tid2eid");
    static const char *const names[][2] = {{"model.layers.0.mlp", "layers.0.ffn"},
                                           {"gate_proj", "w1"},
                                           {"up_proj", "w3"},
                                           {"down_proj", "w2"}};
    for (int i = 0; i < MOE_COUNT(names); i++)
        files_rename(&b.files, names[i][0], names[i][1]);
    const moe_desc desc = assert_exact(&b);
    assert_int_equal(desc.weights.format, MOE_FORMAT_MXFP4);
    assert_int_equal(desc.shared_weights.format, MOE_FORMAT_FP8_BLOCK);
    assert_true(desc.external_router);
}

static void mistral_names_its_files_and_scales_differently(void **state) {
    (void)state;
    exporter native = *exporter_named("fp8 static");
    native.settings = NULL;
    native.scale = "qscale_weight";
    native.input_scale = "qscale_act";
    exported_block b = block_export((block_plan){&native, .shared = &native});
    files_put_text(&b.files, "config.json", "{'model_type': 'mistral3'}");
    b.files.config_name = "params.json";
    b.files.stem = "consolidated";
    files_configure(&b.files, "{'model_type': null, 'hidden_size': null, 'dim': 64, "
                              "'quantization': {'qformat_weight': 'fp8_e4m3'}, 'moe': "
                              "{'expert_hidden_dim': 96, 'num_shared_experts': 1}}");
    files_rename(&b.files, "model.layers.0.mlp", "layers.0");
    assert_int_equal(assert_exact(&b).weights.input_scaling, MOE_INPUT_STATIC);
}

static void one_scale_serves_a_whole_integer_matrix(void **state) {
    (void)state;
    exported_block b = block_of("ct int4 channel");
    const uint16_t *scales = data_of(&b, EXPERT_1 "down_proj.weight_scale"), first = scales[0];
    for (int32_t i = 0; i < b.plan.hidden * b.plan.width; i++)
        b.down[2][i] *= moe_bf16_decode(first) / moe_bf16_decode(scales[i / b.plan.width]);
    memcpy(files_add(&b.files, "BF16", SHAPE(1), EXPERT_1 "down_proj.weight_scale"), &first, 2);
    assert_exact(&b);
}

static void stored_zeros_and_order_beat_the_config(void **state) {
    (void)state;
    exporter liar = *exporter_named("gptq");
    liar.encoding.zero_points = liar.encoding.act_order = true;
    exported_block b = block_export((block_plan){.routed = &liar});
    moe_desc hopeful;
    files_write(&b.files, 0);
    ASSERT_OK(describe_model(FOLDER(b), &(int32_t){0}, &hopeful));
    files_write(&b.files, 1);
    ASSERT_REFUSED(load_model(FOLDER(b), 0, &hopeful, NULL), MOE_INVALID, "weights.zero_points");
    hopeful.weights.zero_points = true;
    ASSERT_REFUSED(load_model(FOLDER(b), 0, &hopeful, NULL), MOE_INVALID, "weights.act_order");
    assert_exact(&b);

    b = block_of("gptq"); /* one zero point, in the last word of the last tensor */
    ((uint32_t *)data_of(&b, BLOCK_PREFIX "experts.2.up_proj.qzeros"))[2 * 12 - 1] ^= 1U << 28;
    assert_true(block_describe(&b).weights.zero_points);
    block_destroy(&b);

    b = block_of("gptq"); /* a layer may be more general than the tensors need */
    hopeful.weights.act_order = true;
    files_write(&b.files, 1);
    assert_true(block_error_as(&b, hopeful, 1, 1) < BLOCK_EXACT);
    block_destroy(&b);
}

static void symmetric_weights_with_one_wrong_zero_point_are_not_guessed_at(void **state) {
    (void)state;
    exported_block b = block_of("gptq");
    json_object_object_add(moe_json_member(b.files.config, "quantization_config"),
                           "checkpoint_format", json_object_new_string("gptq_v2"));
    assert_load_refused(&b, MOE_BAD_FILE, "is checkpoint_format right?");

    b = block_of("gptq");
    files_add(&b.files, "I32", SHAPE(2, 12), EXPERT_1 "up_proj.qzeros");
    assert_load_refused(&b, MOE_BAD_FILE, EXPERT_1 "up_proj.qzeros is 0x00 throughout");

    b = block_of("ct int4 channel");
    files_add(&b.files, "I32", SHAPE(12, 1), EXPERT_1 "up_proj.weight_zero_point");
    assert_load_refused(&b, MOE_BAD_FILE, "need 0x88");
}

static bool is_optional(const exporter *e, const char *name) {
    return moe_ends_with(name, "weight_shape|input_scale|input_global_scale") ||
           (moe_ends_with(name, "g_idx") && !e->encoding.act_order);
}

/* Walks the tensors of the router and of one expert. */
static void each_missing_or_misshapen_tensor_is_named(void **state) {
    (void)state;
    for (const exporter *e = exporters; e < exporters + exporter_count; e++) {
        exported_block b = block_export((block_plan){e, NULL, 32, .width = 96});
        for (int i = 0; i < b.files.count; i++) {
            stored_tensor *t = &b.files.tensors[i];
            const stored_tensor kept = *t;
            if (is_optional(e, kept.name) || (i && !strstr(kept.name, "experts.0.")))
                continue;
            t->name[0] = 'X';
            files_write(&b.files, 1);
            ASSERT_REFUSED(load_model(FOLDER(b), 0, NULL, NULL), MOE_BAD_FILE, kept.name);
            uint8_t nothing[7 * 5 * 4] = {0};
            *t = kept;
            t->shape = SHAPE(7, 5);
            t->data = nothing;
            files_write(&b.files, 1);
            ASSERT_REFUSED(load_model(FOLDER(b), 0, NULL, NULL), MOE_BAD_FILE, kept.name);
            assert_non_null(strstr(moe_last_error(), "shape [7, 5]"));
            *t = kept;
        }
        block_destroy(&b);
    }
}

static void bad_group_indices_are_named(void **state) {
    (void)state;
    static const int32_t outside[] = {-1, 3, INT32_MAX};
    for (int i = 0; i < MOE_COUNT(outside); i++) {
        exported_block b = block_of("gptq actorder");
        ((int32_t *)data_of(&b, EXPERT_1 "down_proj.g_idx"))[95] = outside[i];
        assert_load_refused(&b, MOE_BAD_FILE, EXPERT_1 "down_proj.g_idx");
    }
    exported_block b = block_of("gptq actorder");
    draw_order(&(chance){9}, data_of(&b, EXPERT_1 "up_proj.g_idx"), 64);
    assert_load_refused(&b, MOE_UNSUPPORTED, EXPERT_1 "up_proj.g_idx differ");

    b = block_of("gptq actorder");
    files_add(&b.files, "I32", SHAPE(96), EXPERT_1 "down_proj.g_idx");
    assert_load_refused(&b, MOE_BAD_FILE, "too many columns");
}

static void bad_values_are_named(void **state) {
    (void)state;
    exported_block b = block_of("fp8 block");
    *(float *)data_of(&b, EXPERT_1 "up_proj.weight_scale_inv") = NAN;
    assert_load_refused(&b, MOE_BAD_FILE, EXPERT_1 "up_proj");

    b = block_of("ct nvfp4");
    files_add(&b.files, "F32", SHAPE(1), EXPERT_1 "up_proj.weight_global_scale");
    assert_load_refused(&b, MOE_BAD_FILE, EXPERT_1 "up_proj.weight_global_scale holds 0");

    b = block_of("ct int4 channel");
    ((uint16_t *)data_of(&b, EXPERT_1 "up_proj.weight_scale"))[5] = moe_bf16_encode(-0x1p28f);
    assert_load_refused(&b, MOE_BAD_FILE, "scale 5 of " EXPERT_1 "up_proj.weight_packed is -2.6");

    b = block_of("mxfp8");
    ((uint8_t *)data_of(&b, EXPERT_1 "down_proj.weight"))[64 * 96 - 1] = 0xff;
    assert_load_refused(&b, MOE_BAD_FILE, "element 6143 of " EXPERT_1 "down_proj.weight is NaN");

    b = block_of("ct int4 channel");
    *(int64_t *)data_of(&b, EXPERT_1 "up_proj.weight_shape") = 95;
    assert_load_refused(&b, MOE_BAD_FILE, "weight_shape says [95, 64]");
}

static void input_scales_matter_only_to_fp8_activations(void **state) {
    (void)state;
    exported_block b = block_of("fp8 static");
    files_remove(&b.files, EXPERT_1 "up_proj.input_scale");
    moe_desc desc = block_describe(&b);
    desc.activation_precision = 8;
    ASSERT_REFUSED(load_model(FOLDER(b), 0, &desc, NULL), MOE_BAD_FILE,
                   EXPERT_1 "up_proj.input_scale is missing");
    files_add(&b.files, "F32", SCALAR, EXPERT_1 "up_proj.input_scale");
    files_write(&b.files, 1);
    ASSERT_REFUSED(load_model(FOLDER(b), 0, &desc, NULL), MOE_BAD_FILE, "up_proj.weight is 0");
    assert_exact(&b);

    b = block_of("modelopt nvfp4");
    files_remove(&b.files, EXPERT_1 "up_proj.input_scale");
    assert_exact(&b);
}

static void nothing_that_changes_the_output_is_dropped(void **state) {
    (void)state;
    static const char *const strays[] = {
        EXPERT_1 "up_proj.bias",
        EXPERT_1 "up_proj.pre_quant_scale",
        BLOCK_PREFIX "gate.bias",
        BLOCK_PREFIX "expert_bias",
        BLOCK_PREFIX "share_expert.up_proj.weight",
        BLOCK_PREFIX "act.scales",
        BLOCK_PREFIX "gate.e_score_correction_bias",
        BLOCK_PREFIX "experts.3.up_proj.qweight",
        BLOCK_PREFIX "shared_experts.up_proj.weight",
        "layers.0.gate.weight",
    };
    for (int i = 0; i < MOE_COUNT(strays); i++) {
        exported_block b = block_of("gptq");
        ((float *)files_add(&b.files, "F32", SHAPE(96), "%s", strays[i]))[95] = 1e-3f;
        assert_load_refused(&b, MOE_BAD_FILE, strays[i]);
    }
    exported_block b = block_of("gptq");
    *(uint16_t *)files_add(&b.files, "F16", SHAPE(96), "%s", strays[0]) = moe_f16_encode(-0.0f);
    files_add(&b.files, "F16", SHAPE(8, 8), "model.layers.0.self_attn.q_proj.weight");
    assert_exact(&b);
}

static void unusable_types_are_named(void **state) {
    (void)state;
    exported_block b = block_of("fp8 dynamic");
    files_add(&b.files, "F8_E5M2", SHAPE(96, 64), EXPERT_1 "up_proj.weight");
    assert_load_refused(&b, MOE_UNSUPPORTED, EXPERT_1 "up_proj.weight has dtype F8_E5M2");

    b = block_of("fp8 dynamic");
    files_add(&b.files, "BF16", SHAPE(96, 64), EXPERT_1 "up_proj.weight");
    assert_load_refused(&b, MOE_UNSUPPORTED, EXPERT_1 "up_proj.weight as bf16");

    b = block_of("gptq");
    files_rename(&b.files, "gate.weight", "gate.qweight");
    assert_load_refused(&b, MOE_BAD_FILE, "gate.qweight has dtype BF16");

    b = block_of("ct int4 unpacked");
    *(int8_t *)data_of(&b, EXPERT_1 "up_proj.weight") = 8;
    assert_load_refused(&b, MOE_BAD_FILE, "up_proj.weight holds 8");
}

static void f32_weights_load_only_by_being_quantized(void **state) {
    (void)state;
    exporter wide = *exporter_named("bf16");
    wide.weight_dtype = "F32";
    exported_block b = block_export((block_plan){&wide, .shared = &wide});
    files_configure(&b.files, "{'torch_dtype': 'float32'}");
    moe_desc desc = block_describe(&b);
    assert_int_equal(desc.dtype, MOE_BF16);
    ASSERT_OK(moe_desc_quantize(&desc, "int8"));
    assert_true(block_error_as(&b, desc, 1, 1) < 0.02);
    assert_load_refused(&b, MOE_UNSUPPORTED, "gate_proj.weight is F32");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_exporter_loads_exactly),
        cmocka_unit_test(the_config_alone_gives_the_same_encoding),
        cmocka_unit_test(stacked_experts_load_exactly),
        cmocka_unit_test(either_orientation_is_recognised_when_a_matrix_is_square),
        cmocka_unit_test(gpt_oss_interleaves_rows_and_biases),
        cmocka_unit_test(tensors_settle_the_format_of_each_bank),
        cmocka_unit_test(deepseek_v4_has_fp4_experts_beside_an_fp8_shared_one),
        cmocka_unit_test(mistral_names_its_files_and_scales_differently),
        cmocka_unit_test(one_scale_serves_a_whole_integer_matrix),
        cmocka_unit_test(stored_zeros_and_order_beat_the_config),
        cmocka_unit_test(symmetric_weights_with_one_wrong_zero_point_are_not_guessed_at),
        cmocka_unit_test(each_missing_or_misshapen_tensor_is_named),
        cmocka_unit_test(bad_group_indices_are_named),
        cmocka_unit_test(bad_values_are_named),
        cmocka_unit_test(input_scales_matter_only_to_fp8_activations),
        cmocka_unit_test(nothing_that_changes_the_output_is_dropped),
        cmocka_unit_test(unusable_types_are_named),
        cmocka_unit_test(f32_weights_load_only_by_being_quantized),
    };
    omp_set_num_threads(1); /* the matrices are too small to share */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
