/* What compiled callers depend on. A released line of these tables never changes: structs gain
 * fields at their end, and enums gain values. exports.cmake checks the symbols. */
#include "support/layers.h"
#include "support/unit.h"

typedef struct fact {
    const char *name;
    long long value, wanted;
} fact;

#define IS(expression, wanted)                                                                     \
    { #expression, (long long)(expression), wanted }
#define AT(field, offset) IS(offsetof(pinned, field), offset)

static void check_facts(const fact *facts, int count) {
    for (int i = 0; i < count; i++)
        if (facts[i].value != facts[i].wanted)
            fail_msg("%s is %lld, not %lld", facts[i].name, facts[i].value, facts[i].wanted);
}

#define CHECK(...)                                                                                 \
    do {                                                                                           \
        const fact facts[] = {__VA_ARGS__};                                                        \
        check_facts(facts, MOE_COUNT(facts));                                                      \
    } while (0)

#define CHECK_STRUCT(type, bytes, ...)                                                             \
    do {                                                                                           \
        typedef type pinned;                                                                       \
        CHECK(IS(sizeof(type), bytes), __VA_ARGS__);                                               \
    } while (0)

static void structs(void **state) {
    (void)state;
    CHECK_STRUCT(moe_encoding, 32, AT(format, 0), AT(input_scaling, 4), AT(group_size, 8),
                 AT(scale_dtype, 12), AT(zero_points, 16), AT(act_order, 17), AT(quantize, 18),
                 AT(reserved, 19));
    CHECK_STRUCT(
        moe_desc, 216, AT(size, 0), AT(hidden_size, 8), AT(intermediate_size, 12),
        AT(num_experts, 16), AT(top_k, 20), AT(dtype, 24), AT(scoring, 28), AT(num_groups, 32),
        AT(topk_groups, 36), AT(group_scoring, 40), AT(renormalize_epsilon, 44),
        AT(renormalize_floor, 48), AT(routed_scaling, 52), AT(sparsemixer_noise, 56),
        AT(router_dtype, 60), AT(renormalize, 64), AT(selection_bias, 65), AT(router_bias, 66),
        AT(expert_scales, 67), AT(weight_on_input, 68), AT(external_router, 69),
        AT(expert_bias, 70), AT(shared_gate, 71), AT(activation, 72), AT(activation_alpha, 76),
        AT(activation_limit, 80), AT(shared_intermediate_size, 84), AT(weights, 88),
        AT(shared_weights, 120), AT(latent_size, 152), AT(tp_size, 156), AT(tp_rank, 160),
        AT(ep_size, 164), AT(ep_rank, 168), AT(activation_precision, 172), AT(backend, 176),
        AT(batch_invariant, 207), AT(latent_dtype, 208), AT(latent_norm_epsilon, 212));
    CHECK_STRUCT(moe_device, 120, AT(size, 0), AT(arch, 8), AT(index, 12), AT(multiprocessors, 16),
                 AT(shared_memory, 20), AT(name, 24));
    CHECK_STRUCT(moe_verdict, 304, AT(size, 0), AT(name, 8), AT(min_tokens, 16), AT(max_tokens, 24),
                 AT(packed_size, 32), AT(activation_precision, 40), AT(monolithic, 44),
                 AT(built, 45), AT(usable, 46), AT(selected, 47), AT(reason, 48));
    CHECK_STRUCT(moe_matrix, 96, AT(size, 0), AT(name, 8), AT(data, 16), AT(scales, 24),
                 AT(zero_points, 32), AT(group_index, 40), AT(bias, 48), AT(layout, 56),
                 AT(dtype, 60), AT(scale_dtype, 64), AT(bias_dtype, 68), AT(global_scale, 72),
                 AT(input_scale, 76), AT(stored_rows, 80), AT(first_row, 88), AT(row_step, 92));
    CHECK_STRUCT(moe_router, 72, AT(size, 0), AT(weight, 8), AT(shared_gate, 16), AT(bias, 24),
                 AT(selection_bias, 32), AT(expert_scales, 40), AT(to_latent, 48),
                 AT(from_latent, 56), AT(latent_norm, 64));
    CHECK_STRUCT(moe_call, 120, AT(size, 0), AT(tokens, 8), AT(hidden, 16), AT(output, 24),
                 AT(logits, 32), AT(ids, 40), AT(weights, 48), AT(ids_out, 56), AT(weights_out, 64),
                 AT(entry, 72), AT(logits_dtype, 76), AT(ids_dtype, 80), AT(weights_dtype, 84),
                 AT(workspace, 88), AT(workspace_size, 96), AT(context, 104), AT(stream, 112));
}

static void constants(void **state) {
    (void)state;
    CHECK(IS(MOE_OK, 0), IS(MOE_INVALID, 1), IS(MOE_UNSUPPORTED, 2), IS(MOE_BAD_FILE, 3),
          IS(MOE_OUT_OF_MEMORY, 4), IS(MOE_DEVICE_ERROR, 5));
    CHECK(IS(MOE_DTYPE_DEFAULT, 0), IS(MOE_BF16, 1), IS(MOE_F16, 2), IS(MOE_F32, 3), IS(MOE_I32, 4),
          IS(MOE_I64, 5));
    CHECK(IS(MOE_SOFTMAX, 0), IS(MOE_SIGMOID, 1), IS(MOE_SQRT_SOFTPLUS, 2), IS(MOE_SPARSEMIXER, 3));
    CHECK(IS(MOE_GROUP_MAX, 0), IS(MOE_GROUP_TOP2_SUM, 1));
    CHECK(IS(MOE_SWIGLU, 0), IS(MOE_GEGLU, 1), IS(MOE_GEGLU_ERF, 2), IS(MOE_RELU2, 3),
          IS(MOE_SWIGLU_CLAMPED, 4), IS(MOE_SWIGLU_OAI, 5), IS(MOE_SITU, 6));
    CHECK(IS(MOE_FORMAT_BF16, 0), IS(MOE_FORMAT_F16, 1), IS(MOE_FORMAT_FP8_TENSOR, 2),
          IS(MOE_FORMAT_FP8_CHANNEL, 3), IS(MOE_FORMAT_FP8_BLOCK, 4), IS(MOE_FORMAT_MXFP8, 5),
          IS(MOE_FORMAT_INT4, 6), IS(MOE_FORMAT_INT8, 7), IS(MOE_FORMAT_MXFP4, 8),
          IS(MOE_FORMAT_NVFP4, 9));
    CHECK(IS(MOE_INPUT_UNQUANTIZED, 0), IS(MOE_INPUT_DYNAMIC, 1), IS(MOE_INPUT_STATIC, 2));
    CHECK(IS(MOE_LAYOUT_ROWS, 0), IS(MOE_LAYOUT_COLUMNS, 1), IS(MOE_LAYOUT_GPTQ, 2),
          IS(MOE_LAYOUT_GPTQ_V2, 3), IS(MOE_LAYOUT_AWQ, 4));
    CHECK(IS(MOE_FROM_HIDDEN, 0), IS(MOE_FROM_LOGITS, 1), IS(MOE_FROM_IDS, 2));
    CHECK(IS(MOE_SHARED_EXPERT, -1), IS(sizeof(moe_status), 4));
    assert_string_equal(moe_version(), MOE_VERSION);
}

/* A caller built against a later header has a longer struct. */
static void a_longer_struct_works_while_its_tail_is_zero(void **state) {
    struct {
        moe_desc desc;
        int64_t later_field;
    } newer = {plain_layer(8, 8, 2, 1), 0};
    (void)state;
    newer.desc.size = sizeof newer;
    ASSERT_OK(moe_desc_normalize(&newer.desc));
    assert_true(newer.desc.size == sizeof newer && newer.desc.dtype == MOE_BF16);
    newer.later_field = 1;
    ASSERT_REFUSED(moe_desc_normalize(&newer.desc), MOE_UNSUPPORTED, "does not have");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(structs),
        cmocka_unit_test(constants),
        cmocka_unit_test(a_longer_struct_works_while_its_tail_is_zero),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
