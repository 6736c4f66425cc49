/* CUDA errors as moekit statuses. */
#ifndef MOE_BACKENDS_CUDA_CHECK_H
#define MOE_BACKENDS_CUDA_CHECK_H

#include "core/error.h"

#include <cuda_runtime_api.h>

static inline moe_status moe_cuda_check(cudaError_t error, const char *action) {
    if (error == cudaSuccess)
        return MOE_OK;
    (void)cudaGetLastError(); /* reported here, so no later call is blamed */
    return MOE_FAIL(error == cudaErrorMemoryAllocation ? MOE_OUT_OF_MEMORY : MOE_DEVICE_ERROR,
                    "CUDA failed to %s: %s", action, cudaGetErrorString(error));
}

#endif
