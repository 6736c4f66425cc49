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

#define ENGINE portable
#ifdef MOE_CUDA_ARCHS
#define ENGINE_BUILT
#endif
#include "backends/cuda/record.h"
