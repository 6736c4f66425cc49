#include "backends/backends.h"
#include "backends/cuda/engine.h"

#include <stdio.h>

static bool built(const moe_device *device) {
    return moe_gpu_code_arch(device->arch) != 0;
}

static bool accepts(moe_bank *bank, const moe_device *device, int32_t precision,
                    char reason[MOE_REASON_BYTES]) {
    const int32_t arch = device->arch;
    if (arch < 80) {
        (void)snprintf(reason, MOE_REASON_BYTES, "it needs sm80 or later, and the device is sm%d",
                       arch);
        return false;
    }
    /* Elsewhere, mma.sync converts FP8 to F16 first. */
    if (!moe_gpu_accepts(bank, device, precision, arch == 89 || arch / 10 == 12, reason))
        return false;
    const size_t used = strlen(reason);
    if (arch >= 100 && arch < 120)
        (void)snprintf(reason + used, MOE_REASON_BYTES - used,
                       "%smma.sync is not the native MMA of sm%d", used ? "; " : "", arch);
    return true;
}

#ifdef MOE_CUDA_ARCHS
MOE_INSTANCES(MOE_DECLARE_INSTANCE, portable)
static moe_engine engine = {MOE_INSTANCES(MOE_LIST_INSTANCE, portable)};

static moe_status load(const moe_model *model) {
    return moe_gpu_load(engine, model);
}

static moe_status forward(const moe_model *model, const moe_pass *pass) {
    return moe_gpu_forward(engine, model, pass);
}

static moe_status decode(const moe_model *model, const moe_pass *pass) {
    return moe_gpu_decode(engine, model, pass);
}
#define IF_BUILT(function) function
#else
#define IF_BUILT(function) NULL
#endif

static const moe_backend portable = {
    .name = "portable",
    .on_gpu = true,
    .built = built,
    .accepts = accepts,
    .expert_bytes = moe_gpu_expert_bytes,
    .load = IF_BUILT(load),
    .pack = IF_BUILT(moe_gpu_pack),
    .workspace = IF_BUILT(moe_gpu_workspace),
    .route = IF_BUILT(moe_gpu_route),
    .project = IF_BUILT(moe_gpu_project),
    .normalize = IF_BUILT(moe_gpu_normalize),
};

const moe_kernel moe_portable_monolithic = {"portable.monolithic", &portable,
                                            &moe_gpu_fused_routing, IF_BUILT(decode)};
const moe_kernel moe_portable_modular = {"portable.modular", &portable, NULL, IF_BUILT(forward)};
