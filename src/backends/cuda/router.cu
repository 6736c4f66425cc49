// The router's product: F32 logits from hidden states, and the shared expert's gate logit. It also
// serves as the projections around latent experts.
//
// A block's warps split K and read their fragments straight from global memory. A dot product may
// take its columns in any order, so a lane loads 8 consecutive ones of both operands. Both tile
// sizes split K alike, so a token's logits do not depend on its batch.
#include "backends/cuda/mma.cuh"
#include "backends/cuda/numbers.cuh"
#include "backends/cuda/params.h"

namespace moe {
namespace {

constexpr int warps = MOE_ROUTER_THREADS / 32;

// Both operands are of one 16-bit type, in rows of whole vectors.
template <class Half>
struct Same16BitType {
    using Weights = Vec16<8>;
    static constexpr int unroll = 2;
    static MOE_DEVICE Vec16<8> load(const void *line, int width, int col) {
        return col < width ? static_cast<const Vec16<8> *>(line)[col / 8] : Vec16<8>{};
    }
    static MOE_DEVICE Vec16<8> tokens(const moe_states &s, int64_t token, int col) {
        return load(static_cast<const uint16_t *>(s.hidden) + token * s.width, s.width, col);
    }
    static MOE_DEVICE Weights weights(const moe_router_params &p, const void *line, int col) {
        return load(line, p.states.width, col);
    }
    static MOE_DEVICE void multiply(const moe_router_params &, float *sums, const Vec16<8> &lower,
                                    const Vec16<8> &upper, const Weights &w) {
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            (Half::dtype == MOE_BF16 ? mma_bf16 : mma_f16)(
                sums, {lower.words[i], upper.words[i], lower.words[i + 1], upper.words[i + 1]},
                w.words[i], w.words[i + 1]);
    }
};

// TF32 holds both 16-bit types exactly, and an F32 weight as the sum of two terms.
// `Usual` stands for BF16 tokens and F32 weights in rows of whole vectors, which need no branch.
template <bool Usual>
struct ByTf32 {
    static constexpr int unroll = 1;
    struct Weights {
        float values[8];
    };
    static MOE_DEVICE Vec16<8> tokens(const moe_states &s, int64_t token, int col) {
        return Usual ? Same16BitType<BF16>::tokens(s, token, col)
                     : load_columns<8>(s.hidden, token, s.width, col);
    }
    static MOE_DEVICE Weights weights(const moe_router_params &p, const void *line, int col) {
        const bool vectors = Usual || (p.dtype == MOE_F32 && p.states.width % 8 == 0);
        if (vectors && col < p.states.width) {
            const float4 *from = static_cast<const float4 *>(line) + col / 4;
            const float4 a = from[0], b = from[1];
            return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        }
        Weights w;
#pragma unroll
        for (int i = 0; i < 8; i++)
            w.values[i] =
                !Usual && col + i < p.states.width ? load_float(line, p.dtype, col + i) : 0.0f;
        return w;
    }
    static MOE_DEVICE void multiply(const moe_router_params &p, float *sums, const Vec16<8> &lower,
                                    const Vec16<8> &upper, const Weights &w) {
        const auto head = [](float x) { return __float_as_uint(x) & 0xffffe000U; };
        const auto tail = [&](float x) { return __float_as_uint(x - __uint_as_float(head(x))); };
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 l = unpack_16x2(Usual ? MOE_BF16 : p.states.dtype, lower.words[i]);
            const float2 u = unpack_16x2(Usual ? MOE_BF16 : p.states.dtype, upper.words[i]);
            const uint32_t a[4] = {__float_as_uint(l.x), __float_as_uint(u.x), __float_as_uint(l.y),
                                   __float_as_uint(u.y)};
            mma_tf32(sums, a, tail(w.values[2 * i]), tail(w.values[2 * i + 1]));
            mma_tf32(sums, a, head(w.values[2 * i]), head(w.values[2 * i + 1]));
        }
    }
};

MOE_DEVICE const void *weight_line(const moe_router_params &p, int64_t expert) {
    if (expert >= p.experts && p.shared_gate)
        return p.shared_gate;
    return static_cast<const uint8_t *>(p.weight) +
           min(expert, int64_t{p.experts} - 1) * p.states.width * moe_dtype_size(p.dtype);
}

template <class Operands, int Tokens, int Experts>
__global__ void __launch_bounds__(MOE_ROUTER_THREADS, 1)
    router(const __grid_constant__ moe_router_params p) {
    constexpr int M = Tokens / 16, N = Experts / 8, Unroll = M == 1 ? 4 : Operands::unroll;
    __shared__ float partial[warps][16][Experts];
    const int warp = warp_id(), row = lane_id() / 4, part = lane_id() % 4;
    const int first_expert = blockIdx.x * Experts, first_token = blockIdx.y * Tokens;
    const void *lines[N];
#pragma unroll
    for (int n = 0; n < N; n++)
        lines[n] = weight_line(p, first_expert + 8 * n + row);
    // The weights do not come from the kernel before, so they can be on their way while it ends.
    const int line_bytes = blockIdx.y ? 0 : p.states.width * moe_dtype_size(p.dtype);
#pragma unroll
    for (int n = 0; n < N; n++)
        for (int byte = (warp * 4 + part) * 128; byte < line_bytes; byte += warps * 4 * 128)
            prefetch_line(static_cast<const uint8_t *>(lines[n]) + byte);
    pdl_launch_dependents();
    pdl_wait();

    float sums[M][N][4] = {};
    for (int first = warp * 32; first < p.states.width; first += Unroll * warps * 32) {
        typename Operands::Weights w[Unroll][N];
        Vec16<8> x[Unroll][2 * M];
#pragma unroll
        for (int u = 0; u < Unroll; u++) {
            const int col = first + u * warps * 32 + part * 8;
#pragma unroll
            for (int n = 0; n < N; n++)
                w[u][n] = Operands::weights(p, lines[n], col);
#pragma unroll
            for (int m = 0; m < 2 * M; m++)
                x[u][m] = Operands::tokens(
                    p.states, min(first_token + 8 * m + row, p.states.tokens - 1), col);
        }
#pragma unroll
        for (int i = 0; i < Unroll * M * N; i++) {
            const int u = i / (M * N), m = i / N % M, n = i % N;
            Operands::multiply(p, sums[m][n], x[u][2 * m], x[u][2 * m + 1], w[u][n]);
        }
    }

#pragma unroll
    for (int m = 0; m < M; m++) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            partial[warp][row + i / 2 % 2 * 8][i / 4 * 8 + 2 * part + i % 2] =
                sums[m][i / 4][i % 4];
        __syncthreads();
        const int t = threadIdx.x / Experts, e = threadIdx.x % Experts, expert = first_expert + e;
        const int64_t token = first_token + 16 * m + t;
        if (t >= 16 || token >= p.states.tokens)
            continue;
        float sum = 0.0f;
#pragma unroll
        for (int w = 0; w < warps; w++)
            sum += partial[w][t][e];
        const int64_t index = token * p.experts + expert;
        if (expert < p.experts)
            moe_store_float(p.logits, p.logits_dtype, index,
                            sum + (p.add    ? load_float(p.logits, p.logits_dtype, index)
                                   : p.bias ? p.bias[expert]
                                            : 0.0f));
        else if (expert == p.experts && p.shared_gate)
            p.gate_logits[token] = sum;
    }
}

} // namespace
} // namespace moe

#define MOE_TILE_SIZES(Operands)                                                                   \
    {                                                                                              \
        reinterpret_cast<const void *>(                                                            \
            moe::router<Operands, MOE_ROUTER_SMALL_TOKENS, MOE_ROUTER_SMALL_EXPERTS>),             \
            reinterpret_cast<const void *>(                                                        \
                moe::router<Operands, MOE_ROUTER_LARGE_TOKENS, MOE_ROUTER_LARGE_EXPERTS>)          \
    }

const void *const moe_router_kernels[MOE_ROUTERS][2] = {
    MOE_TILE_SIZES(moe::Same16BitType<moe::BF16>), MOE_TILE_SIZES(moe::Same16BitType<moe::F16>),
    MOE_TILE_SIZES(moe::ByTf32<true>), MOE_TILE_SIZES(moe::ByTf32<false>)};
