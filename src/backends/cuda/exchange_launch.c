#include "backends/cuda/launch.h"
#include "core/exchange.h"

static moe_status load(void) {
    const void *const kernels[] = {moe_assign_kernel, moe_sum_kernels[0], moe_sum_kernels[1]};
    struct cudaFuncAttributes facts;
    for (int i = 0; i < MOE_COUNT(kernels); i++)
        MOE_TRY(moe_cuda_check(cudaFuncGetAttributes(&facts, kernels[i]), "load a kernel"));
    return MOE_OK;
}

static dim3 blocks_for(int64_t threads) {
    return moe_extent(moe_ceil_div(threads, MOE_EXCHANGE_THREADS), 1);
}

static moe_status assign(const moe_device *device, const moe_assignment *a, void *stream) {
    return moe_launch(&(moe_gpu_stream){device, stream}, "moekit.assign", moe_assign_kernel,
                      blocks_for((int64_t)a->tokens * a->top_k), MOE_EXCHANGE_THREADS, 0, a);
}

static moe_status sum(const moe_device *device, const moe_rank_sum *s, void *stream) {
    const bool vectors = ((uintptr_t)s->parts | (uintptr_t)s->output) % 16 == 0;
    return moe_launch(&(moe_gpu_stream){device, stream}, "moekit.sum_ranks",
                      moe_sum_kernels[vectors], blocks_for(vectors ? s->count / 8 : s->count),
                      MOE_EXCHANGE_THREADS, 0, s);
}

const moe_exchange_stages moe_gpu_exchange_stages = {load, assign, sum};
