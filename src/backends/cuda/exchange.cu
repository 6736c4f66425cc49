// The stages before and after an exchange between ranks.
#include "backends/cuda/numbers.cuh"
#include "core/exchange.h"

namespace moe {
namespace {

constexpr int threads = MOE_EXCHANGE_THREADS;

MOE_DEVICE int64_t start_thread() {
    pdl_launch_dependents();
    pdl_wait();
    return int64_t{blockIdx.x} * threads + threadIdx.x;
}

__global__ void __launch_bounds__(threads) assign(const __grid_constant__ moe_assignment a) {
    const int slot = start_thread();
    const int expert = slot < a.tokens * a.top_k ? moe_assign_slot(&a, slot) : -1;
    if (a.counts && expert >= 0)
        atomicAdd(reinterpret_cast<unsigned long long *>(a.counts) + expert, 1ULL);
}

__global__ void __launch_bounds__(threads) sum_elements(const __grid_constant__ moe_rank_sum s) {
    const int64_t i = start_thread();
    if (i < s.count)
        moe_sum_element(&s, i);
}

__global__ void __launch_bounds__(threads) sum_vectors(const __grid_constant__ moe_rank_sum s) {
    const int64_t i = start_thread();
    if (8 * i >= s.count)
        return;
    Vec16<8> *output = static_cast<Vec16<8> *>(s.output) + i;
    const Vec16<8> *parts = static_cast<const Vec16<8> *>(s.parts) + i;
    float sums[8] = {-0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f}, values[8];
#pragma unroll 4
    for (int r = 0; r < s.ranks; r++) {
        const Vec16<8> part = parts[r * (s.count / 8)];
        part.unpack(s.dtype, values);
#pragma unroll
        for (int j = 0; j < 8; j++)
            sums[j] += values[j];
    }
    *output = Vec16<8>::pack(s.dtype, sums);
}

} // namespace
} // namespace moe

const void *const moe_assign_kernel = reinterpret_cast<const void *>(moe::assign);
const void *const moe_sum_kernels[2] = {reinterpret_cast<const void *>(moe::sum_elements),
                                        reinterpret_cast<const void *>(moe::sum_vectors)};
