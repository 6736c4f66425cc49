/* Sizes that the host settles for the GPU kernels, on every architecture and without one. */
#include "backends/cuda/plan.h"
#include "layer/layer.h"
#include "support/layers.h"
#include "support/unit.h"

static moe_status check_scratch(const moe_device *device, const moe_encoding *encoding,
                                int32_t shared_memory) {
    moe_desc desc = plain_layer(512, 256, MOE_MAX_EXPERTS, MOE_MAX_TOP_K);
    moe_selection selection;
    desc.weights = *encoding;
    ASSERT_OK(moe_select(&desc, device, &selection));
    selection.spec.device.shared_memory = shared_memory;
    const moe_gpu_layout layout = moe_gpu_layout_of(&selection.spec.routed);
    return moe_check_routing_scratch(&layout, &selection.spec);
}

static void decode_can_route_among_the_most_experts(void **state) {
    static const char *const architectures[] = {"sm80", "sm86", "sm89", "sm90", "sm100", "sm120"};
    (void)state;
    for (int a = 0; a < MOE_COUNT(architectures); a++) {
        moe_device device = MOE_DEVICE_INIT;
        ASSERT_OK(moe_device_query(architectures[a], &device));
        for (int i = 0; i < ALL_ENCODINGS; i++)
            ASSERT_OK(check_scratch(&device, &encodings[i], device.shared_memory));
        ASSERT_REFUSED(check_scratch(&device, &encodings[0], 64 * 1024), MOE_UNSUPPORTED,
                       "routing among 1024 experts");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(decode_can_route_among_the_most_experts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
