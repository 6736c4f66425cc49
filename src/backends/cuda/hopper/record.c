#include "backends/backends.h"
#include "backends/cuda/engine.h"

#include <stdio.h>

static bool built(const moe_device *device) {
    return device->arch == 90 && moe_gpu_code_arch(90) == 90;
}

static bool accepts(moe_bank *bank, const moe_device *device, int32_t precision,
                    char reason[MOE_REASON_BYTES]) {
    if (device->arch == 90)
        return moe_gpu_accepts(bank, device, precision, true, reason);
    (void)snprintf(reason, MOE_REASON_BYTES, "it needs the wgmma of sm90, and the device is sm%d",
                   device->arch);
    return false;
}

#ifdef MOE_BUILD_HOPPER
MOE_INSTANCES(MOE_DECLARE_INSTANCE, hopper)
static moe_engine engine = {MOE_INSTANCES(MOE_LIST_INSTANCE, hopper)};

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

static const moe_backend hopper = {
    .name = "hopper",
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

const moe_kernel moe_hopper_monolithic = {"hopper.monolithic", &hopper, &moe_gpu_fused_routing,
                                          IF_BUILT(decode)};
const moe_kernel moe_hopper_modular = {"hopper.modular", &hopper, NULL, IF_BUILT(forward)};
