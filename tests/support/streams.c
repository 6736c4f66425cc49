#include "support/streams.h"
#include "support/suite.h"

#ifdef MOEKIT_HAS_CUDA
#include "backends/cuda/check.h"

/* Returns a CUDA call's status, if the suite is on a GPU. */
#define ON_GPU(call, action)                                                                       \
    if (on_gpu())                                                                                  \
    return moe_cuda_check(call, action)
#else
#define ON_GPU(call, action)
#endif

moe_status stream_create(void **stream) {
    *stream = NULL;
    ON_GPU(cudaStreamCreateWithFlags((cudaStream_t *)stream, cudaStreamNonBlocking),
           "create a stream");
    return MOE_OK;
}

moe_status stream_fill(void *memory, uint8_t byte, size_t bytes, void *stream) {
    (void)stream;
    ON_GPU(cudaMemsetAsync(memory, byte, bytes, stream), "fill memory");
    memset(memory, byte, bytes);
    return MOE_OK;
}

moe_status graph_replay(const graph *g) {
    ON_GPU(cudaGraphLaunch(g->executable, g->stream), "replay a graph");
    return g->work(g->argument);
}

#ifdef MOEKIT_HAS_CUDA
void stream_destroy(void *stream) {
    if (stream)
        (void)cudaStreamDestroy(stream);
}

moe_status graph_capture(graph *g) {
    cudaGraph_t captured = NULL;
    cudaGraphExec_t executable = NULL;
    if (!on_gpu())
        return MOE_OK;
    MOE_TRY(moe_cuda_check(cudaStreamBeginCapture(g->stream, cudaStreamCaptureModeGlobal),
                           "begin a capture"));
    moe_status status = g->work(g->argument);
    const cudaError_t ended = cudaStreamEndCapture(g->stream, &captured);
    if (status == MOE_OK)
        status = moe_cuda_check(ended, "end a capture");
    if (status == MOE_OK)
        status = moe_cuda_check(cudaGraphInstantiateWithFlags(&executable, captured, 0),
                                "instantiate a graph");
    if (captured)
        (void)cudaGraphDestroy(captured);
    (void)cudaGetLastError();
    g->executable = executable;
    return status;
}

void graph_destroy(graph *g) {
    if (g->executable)
        (void)cudaGraphExecDestroy(g->executable);
    g->executable = NULL;
}
#else
void stream_destroy(void *stream) {
    (void)stream;
}

moe_status graph_capture(graph *g) {
    (void)g;
    return MOE_OK;
}

void graph_destroy(graph *g) {
    (void)g;
}
#endif
