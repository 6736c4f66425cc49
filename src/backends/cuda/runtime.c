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

static moe_status is_capturing(void *stream, bool *capturing) {
    enum cudaStreamCaptureStatus state = cudaStreamCaptureStatusNone;
    MOE_TRY(moe_cuda_check(cudaStreamIsCapturing(stream, &state), "ask about the stream"));
    *capturing = state != cudaStreamCaptureStatusNone;
    return MOE_OK;
}

/* cudaFree would wait for every stream of the device, so the memory is stream-ordered. Some virtual
 * GPUs have no such memory. */
static moe_status run_on(cudaStream_t stream, size_t bytes, moe_private_work *work,
                         void *argument) {
    void *memory = NULL;
    const bool ordered = cudaMallocAsync(&memory, bytes, stream) == cudaSuccess;
    if (!ordered) {
        (void)cudaGetLastError();
        MOE_TRY(allocate(bytes, &memory));
    }
    const moe_status status = work(argument, memory, stream);
    (void)(ordered ? cudaFreeAsync(memory, stream) : cudaFree(memory));
    const cudaError_t finished = cudaStreamSynchronize(stream);
    return status != MOE_OK ? status : moe_cuda_check(finished, "finish the stream's work");
}

static moe_status run_privately(size_t bytes, moe_private_work *work, void *argument) {
    /* In the default mode, this thread's allocations and waits would invalidate others' captures.
     */
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaStream_t stream = NULL;
    MOE_TRY(moe_cuda_check(cudaThreadExchangeStreamCaptureMode(&mode), "set the capture mode"));
    moe_status status =
        moe_cuda_check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
    if (status == MOE_OK) {
        status = run_on(stream, bytes, work, argument);
        (void)cudaStreamDestroy(stream);
    }
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    return status;
}

moe_status moe_cuda_memory(const moe_memory_ops **ops) {
    static const moe_memory_ops cuda = {allocate,      release,      copy,
                                        clear,         wait_for,     on_host,
                                        select_device, is_capturing, run_privately};
    *ops = &cuda;
    return MOE_OK;
}

static moe_status capture_of(void *stream, unsigned long long *id, cudaGraph_t *graph) {
    enum cudaStreamCaptureStatus capturing = cudaStreamCaptureStatusNone;
    /* CUDA 13 added the edges' data to the arguments, and dropped the older form. */
#if CUDART_VERSION >= 13000
    const cudaError_t error =
        cudaStreamGetCaptureInfo(stream, &capturing, id, graph, NULL, NULL, NULL);
#else
    const cudaError_t error = cudaStreamGetCaptureInfo(stream, &capturing, id, graph, NULL, NULL);
#endif
    if (capturing != cudaStreamCaptureStatusActive)
        *graph = NULL;
    return moe_cuda_check(error, "describe the stream's capture");
}

moe_status moe_cuda_capture_id(void *stream, uint64_t *id) {
    unsigned long long number = 0;
    cudaGraph_t graph = NULL;
    MOE_TRY(capture_of(stream, &number, &graph));
    *id = graph ? number + 1 : 0;
    return MOE_OK;
}

moe_status moe_cuda_after_graph(void *stream, void (*done)(void *), void *argument) {
    unsigned long long number = 0;
    cudaGraph_t graph = NULL;
    cudaUserObject_t object = NULL;
    MOE_TRY(capture_of(stream, &number, &graph));
    MOE_TRY(moe_cuda_check(
        cudaUserObjectCreate(&object, argument, done, 1, cudaUserObjectNoDestructorSync),
        "create a user object"));
    const cudaError_t error = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
    if (error != cudaSuccess)
        (void)cudaUserObjectRelease(object, 1);
    return moe_cuda_check(error, "tie memory to a graph");
}
