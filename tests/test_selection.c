/* Which kernels a layer gets, on every architecture and with no GPU. */
#include "backends/cuda/engine.h"
#include "backends/cuda/plan.h"
#include "moekit_experimental.h"
#include "support/layers.h"
#include "support/unit.h"

#include <stdio.h>

enum { MOST_KERNELS = 32, ROUTINGS = 8 };

static const char *const devices[] = {"cpu",   "sm80",  "sm86",  "sm89",  "sm90",
                                      "sm100", "sm103", "sm110", "sm120", "sm121"};

static moe_device device_named(const char *name) {
    moe_device device = MOE_DEVICE_INIT;
    ASSERT_OK(moe_device_query(name, &device));
    return device;
}

static bool is_of(const char *kernel, const char *request) {
    const size_t length = strlen(request);
    return strncmp(kernel, request, length) == 0 && (!kernel[length] || kernel[length] == '.');
}

static moe_desc asking(moe_desc desc, const char *request) {
    (void)snprintf(desc.backend, sizeof desc.backend, "%s", request);
    return desc;
}

/* What every explanation must satisfy. Gives the selected kernel with the most tokens. */
static moe_verdict explain_all(const moe_desc *desc, const moe_device *device,
                               moe_verdict verdicts[MOST_KERNELS]) {
    moe_verdict last = {.name = ""};
    size_t bytes = 0;
    ASSERT_OK(moe_packed_size(desc, device, &bytes));
    for (int32_t k = 0; k < moe_kernel_count(); k++) {
        moe_verdict *v = &verdicts[k];
        *v = (moe_verdict)MOE_VERDICT_INIT;
        ASSERT_OK(moe_explain(desc, device, k, v));
        assert_true(v->reason[0]);
        if (!v->selected)
            continue;
        assert_true(v->usable && v->packed_size == bytes);
        assert_true(*desc->backend ? is_of(v->name, desc->backend) : !is_of(v->name, "reference"));
        assert_true(!desc->activation_precision ||
                    v->activation_precision == desc->activation_precision);
        assert_false(v->monolithic && desc->batch_invariant);
        /* Token ranges follow one another, within one back end. */
        assert_true(last.max_tokens < INT64_MAX && v->min_tokens == last.max_tokens + 1);
        assert_memory_equal(v->name, last.name, strcspn(last.name, "."));
        last = *v;
    }
    assert_true(last.max_tokens == INT64_MAX);
    return last;
}

static void set_routing(moe_desc *d, int routing) {
    d->scoring = routing / 2;
    d->renormalize = routing % 2;
    d->selection_bias = routing == 3 || routing == 5;
    d->num_groups = routing == 0 || routing == 3 ? 8 : 1;
    d->topk_groups = 4;
    d->group_scoring = routing == 3 ? MOE_GROUP_TOP2_SUM : MOE_GROUP_MAX;
    d->weight_on_input = routing == 2;
    d->expert_scales = d->router_bias = routing == 1;
}

/* A name is served by exactly the kernels that `auto` found usable, or refused with their reason.
 */
static void check_request(const moe_desc *desc, const moe_device *device, const char *request,
                          const moe_verdict unasked[MOST_KERNELS]) {
    const moe_desc asked = asking(*desc, request);
    const moe_verdict *last = NULL;
    bool usable = false;
    for (int32_t k = 0; k < moe_kernel_count(); k++)
        if (is_of(unasked[k].name, request)) {
            last = &unasked[k];
            usable |= last->usable;
        }
    moe_verdict verdicts[MOST_KERNELS];
    if (usable)
        explain_all(&asked, device, verdicts);
    else
        ASSERT_REFUSED(moe_packed_size(&asked, device, &(size_t){0}), MOE_UNSUPPORTED,
                       last ? last->reason : "a kernel");
}

/* Returns the set of modular kernels that are usable. */
static uint32_t check_requests(const moe_desc *desc, const moe_device *device) {
    moe_verdict verdicts[MOST_KERNELS] = {{0}};
    uint32_t modular = 0;
    assert_false(explain_all(desc, device, verdicts).monolithic);
    for (int32_t k = 0; k < moe_kernel_count(); k++) {
        const char *name = kernel_name(k);
        char backend[sizeof desc->backend];
        (void)snprintf(backend, sizeof backend, "%.*s", (int)strcspn(name, "."), name);
        check_request(desc, device, name, verdicts);
        if (!verdicts[k].monolithic)
            check_request(desc, device, backend, verdicts);
        modular |= (uint32_t)(verdicts[k].usable && !verdicts[k].monolithic) << k;
    }
    return modular;
}

static void walk_layers(const moe_device *device) {
    for (int e = 0; e < MAIN_ENCODINGS; e++)
        for (int a = MOE_SWIGLU; a <= MOE_SWIGLU_STEP; a++) {
            moe_desc desc = plain_layer(a % 2 ? 2880 : 1001, a % 3 ? 1408 : 77, 64, 6);
            desc.weights = encodings[e];
            desc.dtype = (e + a) % 2 ? MOE_F16 : MOE_BF16;
            desc.shared_intermediate_size = a % 3 * 1000;
            desc.shared_weights = encodings[(e + a) % MAIN_ENCODINGS];
            desc.batch_invariant = (e + a) % 5 == 0;
            desc.activation_precision = a % 4 ? 0 : 16;
            desc.latent_size = (e + a) % 4 ? 0 : 520;
            desc.latent_norm_epsilon = (float)(a % 2);
            set_activation(&desc, a);
            /* No modular kernel is refused for its routing. */
            const uint32_t modular = check_requests(&desc, device);
            for (int r = 0; r < ROUTINGS; r++) {
                set_routing(&desc, r);
                assert_int_equal(check_requests(&desc, device), modular);
            }
        }
}

static void every_layer_on_the_cpu(void **state) {
    const moe_device cpu = device_named("cpu");
    (void)state;
    assert_in_range(moe_kernel_count(), 1, MOST_KERNELS);
    walk_layers(&cpu);
}

static void every_layer_on_every_gpu(void **state) {
    (void)state;
    for (int i = 1; i < MOE_COUNT(devices); i++) {
        const moe_device device = device_named(devices[i]);
        walk_layers(&device);
    }
}

static void each_gpu_gets_its_back_end_and_precision(void **state) {
    moe_verdict verdicts[MOST_KERNELS];
    moe_desc desc = plain_layer(7168, 2048, 256, 8);
    (void)state;
    for (int i = 1; i < MOE_COUNT(devices); i++) {
        moe_device device = device_named(devices[i]);
        const bool fp8_mma = device.arch == 89 || device.arch == 90 || device.arch >= 120;
        memcpy(device.name, "a GPU of no known name", sizeof "a GPU of no known name");
        desc.weights = encodings[MOE_FORMAT_FP8_BLOCK];
        const moe_verdict v = explain_all(&desc, &device, verdicts);
        assert_string_equal(v.name, device.arch == 90 ? "hopper.modular" : "portable.modular");
        assert_int_equal(v.activation_precision, fp8_mma ? 8 : 16);
        assert_true(fp8_mma || strstr(v.reason, "weight-only"));
        assert_true(device.arch < 100 || device.arch >= 120 || strstr(v.reason, "native"));
        /* Weights stay at their stored width. */
        assert_true((double)v.packed_size < 1.05 * 3 * 7168 * 2048 * 256);
        desc.weights.input_scaling = MOE_INPUT_UNQUANTIZED;
        assert_int_equal(explain_all(&desc, &device, verdicts).activation_precision, 16);
    }
}

static void unmet_conditions_are_named(void **state) {
    const moe_device sm80 = device_named("sm80"), sm90 = device_named("sm90"),
                     cpu = device_named("cpu");
    moe_desc desc = plain_layer(256, 256, 4, 2), asked;
    size_t bytes;
    (void)state;
    ASSERT_REFUSED(moe_packed_size((asked = asking(desc, "hopper"), &asked), &sm80, &bytes),
                   MOE_UNSUPPORTED, "sm80");
    ASSERT_REFUSED(moe_packed_size(&asked, &cpu, &bytes), MOE_UNSUPPORTED, "needs a GPU");
    asked = asking(desc, "hopper.monolithic");
    asked.batch_invariant = true;
    ASSERT_REFUSED(moe_packed_size(&asked, &sm90, &bytes), MOE_UNSUPPORTED, "batch_invariant");
    desc.activation_precision = 8;
    ASSERT_REFUSED(moe_packed_size(&desc, &sm90, &bytes), MOE_UNSUPPORTED, "precision 8");
    desc.weights = encodings[MOE_FORMAT_FP8_BLOCK];
    desc.shared_intermediate_size = 256; /* in BF16, which is no obstacle */
    ASSERT_OK(moe_packed_size(&desc, &sm90, &bytes));
    ASSERT_REFUSED(moe_packed_size(&desc, &sm80, &bytes), MOE_UNSUPPORTED, "sm80");
    desc.dtype = MOE_F32;
    ASSERT_REFUSED(moe_packed_size(&desc, &sm90, &bytes), MOE_UNSUPPORTED, "f32");
}

static void placements_pass_over_monolithic_kernels(void **state) {
    static const int32_t placement[] = {0, 1, 2, 3};
    const moe_parallel ways[] = {MOE_PARALLEL_INIT,
                                 {.size = sizeof *ways, .placement = placement, .slots = 4}};
    static const char *const reasons[] = {"one launch", "a placement needs"};
    const moe_device sm90 = device_named("sm90");
    const moe_desc desc = plain_layer(256, 256, 4, 2);
    const moe_desc fused = asking(desc, "hopper.monolithic");
    moe_verdict first = MOE_VERDICT_INIT, second = MOE_VERDICT_INIT;
    moe_rank_part part = MOE_RANK_PART_INIT;
    (void)state;
    for (int i = 0; i < MOE_COUNT(ways); i++) {
        ASSERT_OK(moe_parallel_explain(&desc, &sm90, &ways[i], 0, &first));
        ASSERT_OK(moe_parallel_explain(&desc, &sm90, &ways[i], 1, &second));
        assert_true(first.monolithic && first.selected == !i && first.usable == !i);
        assert_non_null(strstr(first.reason, reasons[i]));
        assert_true(second.selected && second.min_tokens == first.max_tokens + 1);
        if (i)
            ASSERT_REFUSED(moe_parallel_part(&fused, &sm90, &ways[i], &part), MOE_UNSUPPORTED,
                           reasons[i]);
    }
}

static void names_are_taken_in_any_case(void **state) {
    const moe_device cpu = device_named("cpu");
    const moe_desc desc = asking(plain_layer(8, 8, 2, 1), "Reference.MODULAR");
    moe_layer *layer = NULL;
    (void)state;
    ASSERT_OK(moe_layer_create(&desc, &cpu, NULL, 0, &layer));
    assert_string_equal(moe_layer_kernel(layer, MOE_FROM_IDS, 1), "reference.modular");
    moe_layer_destroy(layer);
}

static void foreign_names_are_refused_with_a_pointer(void **state) {
    static const char *const names[][2] = {{"triton", "portable"},
                                           {"CUTLASS", "hopper.modular"},
                                           {"deep-gemm", "hopper.modular"},
                                           {"marlin", "portable"},
                                           {"trtllm", "hopper.monolithic"},
                                           {"flashinfer_trtllm", "hopper.monolithic"},
                                           {"flashinfer_cutlass", "hopper.modular"}};
    (void)state;
    for (int d = 0; d < MOE_COUNT(devices); d++)
        for (int i = 0; i < MOE_COUNT(names); i++) {
            const moe_device device = device_named(devices[d]);
            const moe_desc desc = asking(plain_layer(8, 8, 2, 1), names[i][0]);
            ASSERT_REFUSED(moe_packed_size(&desc, &device, &(size_t){0}), MOE_UNSUPPORTED,
                           names[i][1]);
        }
}

static void an_unknown_name_lists_the_valid_ones(void **state) {
    const moe_device cpu = device_named("cpu");
    const moe_desc desc = asking(plain_layer(8, 8, 2, 1), "refer\033ence");
    (void)state;
    ASSERT_REFUSED(moe_packed_size(&desc, &cpu, &(size_t){0}), MOE_INVALID, "'refer?ence'");
    for (int32_t k = 0; k < moe_kernel_count(); k++)
        assert_non_null(strstr(moe_last_error(), kernel_name(k)));
}

static void devices_by_name(void **state) {
    static const char *const wrong[] = {"",   "gpu",   "sm75",    "sm90a",
                                        "sm", "cuda:", "cuda:-1", "cuda:0x"};
    moe_device device = MOE_DEVICE_INIT;
    (void)state;
    for (int i = 0; i < MOE_COUNT(wrong); i++)
        ASSERT_REFUSED(moe_device_query(wrong[i], &device), MOE_INVALID, "unknown device");
    device = device_named("sm120");
    assert_true(device.arch == 120 && device.index == -1 && device.shared_memory == 99 * 1024);
    ASSERT_REFUSED(moe_context_create(&device, &(moe_context *){NULL}), MOE_INVALID,
                   "only describes");
    device = device_named("cpu");
    assert_true(device.arch == 0 && device.index == -1);
}

static void explain_checks_its_arguments(void **state) {
    const moe_device cpu = device_named("cpu"), blank = MOE_DEVICE_INIT;
    const moe_desc desc = plain_layer(8, 8, 2, 1);
    moe_verdict v = MOE_VERDICT_INIT;
    (void)state;
    ASSERT_REFUSED(moe_explain(&desc, &cpu, -1, &v), MOE_INVALID, "kernel is -1");
    ASSERT_REFUSED(moe_explain(&desc, &cpu, moe_kernel_count(), &v), MOE_INVALID, "kernel is");
    ASSERT_REFUSED(moe_explain(&desc, &blank, 0, &v), MOE_INVALID, "moe_device_query");
    ASSERT_REFUSED(moe_explain(&desc, NULL, 0, &v), MOE_INVALID, "moe_device is NULL");
    ASSERT_REFUSED(moe_explain(&desc, &cpu, 0, NULL), MOE_INVALID, "moe_verdict is NULL");
    ASSERT_REFUSED(moe_packed_size(&desc, &cpu, NULL), MOE_INVALID, "bytes is NULL");
}

/* The outer pass of a latent layer keeps the routed experts' size, but has none. */
static void a_shared_expert_gets_multiprocessors_by_its_bytes(void **state) {
    (void)state;
#ifdef MOEKIT_HAS_CUDA
    if (moe_gpu_code_arch(90) < 90)
        skip();
    moe_layer_spec spec = {.desc = plain_layer(256, 256, 64, 3),
                           .device = device_named("sm90"),
                           .routed = {.experts = 64, .expert_bytes = 1000},
                           .shared = {.experts = 1, .expert_bytes = 1000}};
    const int32_t all = spec.device.multiprocessors;
    assert_in_range(moe_decode_shared_blocks(&spec, 1), all / 4, all / 4 + 1);
    assert_in_range(moe_decode_shared_blocks(&spec, 8), 1, all / 8);
    spec.routed.experts = 0;
    assert_int_equal(moe_decode_shared_blocks(&spec, 1), all - 1);
    spec.device = device_named("sm89");
    assert_int_equal(moe_decode_shared_blocks(&spec, 1), 0);
#else
    skip();
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layer_on_the_cpu),
        cmocka_unit_test(every_layer_on_every_gpu),
        cmocka_unit_test(each_gpu_gets_its_back_end_and_precision),
        cmocka_unit_test(unmet_conditions_are_named),
        cmocka_unit_test(placements_pass_over_monolithic_kernels),
        cmocka_unit_test(names_are_taken_in_any_case),
        cmocka_unit_test(foreign_names_are_refused_with_a_pointer),
        cmocka_unit_test(an_unknown_name_lists_the_valid_ones),
        cmocka_unit_test(devices_by_name),
        cmocka_unit_test(a_shared_expert_gets_multiprocessors_by_its_bytes),
        cmocka_unit_test(explain_checks_its_arguments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
