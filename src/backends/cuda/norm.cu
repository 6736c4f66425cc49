// The RMS norm that some blocks apply to their latent experts' sum. A warp takes a token.
#include "backends/cuda/routing.cuh"
#include "core/kernel.h"

namespace moe {
namespace {

__global__ void __launch_bounds__(MOE_HELPER_THREADS) norm(const __grid_constant__ moe_rms_norm p) {
    const int64_t token = blockIdx.x * (MOE_HELPER_THREADS / 32) + warp_id();
    pdl_launch_dependents();
    pdl_wait();
    if (token >= p.tokens)
        return;
    uint16_t *row = static_cast<uint16_t *>(p.states) + token * p.width;
    float squares = 0.0f;
#pragma unroll 8
    for (int col = lane_id(); col < p.width; col += 32) {
        const float value = load_half(row, p.dtype, col);
        squares = fmaf(value, value, squares);
    }
    const float factor = 1.0f / sqrtf(warp_sum(squares) / p.width + p.epsilon);
#pragma unroll 8
    for (int col = lane_id(); col < p.width; col += 32)
        row[col] = pack_16x2(p.dtype, load_half(row, p.dtype, col) * factor * p.weight[col], 0.0f);
}

} // namespace
} // namespace moe

const void *const moe_norm_kernel = reinterpret_cast<const void *>(moe::norm);
