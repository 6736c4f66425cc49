#include "backends/cuda/runtime.h"
#include "backends/cuda/check.h"

#include <stdio.h>

moe_status moe_cuda_query(int32_t index, moe_device *device) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        (void)cudaGetLastError();
        return MOE_FAIL(MOE_UNSUPPORTED, "no usable CUDA device: %s", cudaGetErrorString(error));
    }
    if (index < 0)
        MOE_TRY(moe_cuda_check(cudaGetDevice(&index), "name the current device"));
    if (index >= count)
        return MOE_FAIL(MOE_INVALID, "there is no cuda:%d; the device count is %d", index, count);
    struct cudaDeviceProp facts;
    MOE_TRY(moe_cuda_check(cudaGetDeviceProperties(&facts, index), "describe the device"));
    device->arch = facts.major * 10 + facts.minor;
    device->index = index;
    device->multiprocessors = facts.multiProcessorCount;
    device->shared_memory = (int32_t)facts.sharedMemPerBlockOptin;
    (void)snprintf(device->name, sizeof device->name, "%.95s", facts.name);
    return MOE_OK;
}

static moe_status allocate(size_t bytes, void **memory) {
    const moe_status status = moe_cuda_check(cudaMalloc(memory, bytes ? bytes : 1), "allocate");
    if (status != MOE_OUT_OF_MEMORY)
        return status;
    size_t available = 0, total = 0;
    (void)cudaMemGetInfo(&available, &total);
    return MOE_FAIL(status, "out of device memory: %zu bytes are needed, and %zu of %zu are free",
                    bytes, available, total);
}

static void release(void *memory, size_t bytes) {
    (void)bytes;
    (void)cudaFree(memory);
}

static moe_status wait_for(void *stream) {
    return moe_cuda_check(cudaStreamSynchronize(stream), "finish the stream's work");
}

static bool on_host(const void *memory) {
    struct cudaPointerAttributes facts;
    return cudaPointerGetAttributes(&facts, memory) != cudaSuccess ||
           facts.type == cudaMemoryTypeUnregistered;
}

static moe_status copy(void *to, const void *from, size_t bytes, void *stream) {
    /* Pageable memory is done with when this returns. Pinned memory is not, so it counts as being
     * on the device, and its owner waits for the stream. */
    return moe_cuda_check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy");
}

static moe_status clear(void *memory, size_t bytes, void *stream) {
    return moe_cuda_check(cudaMemsetAsync(memory, 0, bytes, stream), "clear memory");
}

static moe_status select_device(int32_t index, int32_t *previous) {
    MOE_TRY(moe_cuda_check(cudaGetDevice(previous), "name the current device"));
    if (index < 0 || index == *previous)
        return MOE_OK;
    return moe_cuda_check(cudaSetDevice(index), "select the device");
}

moe_status moe_cuda_memory(const moe_memory_ops **ops) {
    static const moe_memory_ops cuda = {allocate, release, copy,         clear,
                                        wait_for, on_host, select_device};
    *ops = &cuda;
    return MOE_OK;
}
