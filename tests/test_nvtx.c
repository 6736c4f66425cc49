/* GPU stages are named to a profiler. This program is one, linked in statically. */
#include "support/unit.h"

#if defined(MOEKIT_HAS_CUDA) && __has_include(<nvtx3/nvToolsExt.h>)
#include "backends/cuda/launch.h"

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static const char *latest;
static int depth;

static int push(const char *name) {
    latest = name;
    return depth++;
}

static int pop(void) {
    return --depth;
}

static int attach(NvtxGetExportTableFunc_t table_of) {
    const NvtxExportTableCallbacks *callbacks = table_of(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable functions = NULL;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &(unsigned){0}))
        return 0;
    *functions[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
    *functions[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return 1;
}

NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = attach;

/* An empty grid is refused, so this is the same with and without a GPU. */
static void a_failed_launch_names_its_stage_and_ends_its_range(void **state) {
    const moe_layer_spec spec = {.device.arch = 80};
    (void)state;
    ASSERT_REFUSED(moe_gpu_normalize(&spec, &(moe_rms_norm){0}, NULL), MOE_DEVICE_ERROR,
                   "moekit.norm");
    assert_string_equal(latest, "moekit.norm");
    assert_int_equal(depth, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_launch_names_its_stage_and_ends_its_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void) {
    return 77;
}
#endif
