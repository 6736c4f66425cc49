// Products by mma.sync, each warp taking its 16 rows of both blocks. Fragments and sums are laid
// out as wgmma's are, and give the same bits. Like Engine::multiply, these set `sums` and leave the
// segment's last stage held.
#pragma once

#include "backends/cuda/weights.cuh"

namespace moe {

template <class Codec>
MOE_DEVICE void mma(float *sums, const uint32_t (&a)[4], const uint32_t *b) {
    (Codec::fp8                       ? mma_e4m3
     : Codec::Half::dtype == MOE_BF16 ? mma_bf16
                                      : mma_f16)(sums, a, b[0], b[1]);
}

// Reads the B fragments of 8 tokens for half a step.
class TokenReader {
    const uint32_t offset;

  public:
    MOE_DEVICE TokenReader(const Ring &ring, const ConsumerCoord &coord)
        : offset(ring.shape.tokens + moe_swizzled(coord.thread % 8, coord.thread / 8 % 4 * 16)) {}
    MOE_DEVICE void read(uint32_t stage, int first_token, int half, uint32_t (&b)[4]) const {
        load_matrices(stage + (offset ^ half * 64) + first_token * MOE_STEP_BYTES, b);
    }
};

// The most tokens for multiply_small_n.
constexpr int small_n_rows = 32;

// With few tokens a step is short, and two warps to a scheduler cannot hide its latencies. So the
// next step's operands are read into registers before this one's are used.
template <class Codec, int N, int Size>
MOE_DEVICE void multiply_small_n(Ring &ring, const moe_gpu_layout &layout,
                                 const ConsumerCoord &coord, const Segment &s,
                                 float (&sums)[2][Size]) {
    WeightReader<Codec> weights(ring, layout, coord, s);
    const TokenReader tokens(ring, coord);
    struct Operands {
        typename WeightReader<Codec>::Codes codes;
        uint32_t b[N / 8][2][4];
    };
    const auto read = [&] {
        Operands next;
        ring.wait_full();
        next.codes = weights.read_codes(ring.stage());
#pragma unroll
        for (int i = 0; i < N / 4; i++)
            tokens.read(ring.stage(), i / 2 * 8, i % 2, next.b[i / 2][i % 2]);
        return next;
    };
    const auto use = [&](const Operands &now) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int j = i / 2, block = i % 2;
            uint32_t a[4];
            weights.expand(now.codes, block, j, a);
#pragma unroll
            for (int n = 0; n < N / 8; n++)
                mma<Codec>(sums[block] + 4 * n, a, now.b[n][j / 2] + j % 2 * 2);
        }
    };
    int left = s.end - s.first;
    // Done with a stage once its scales are read; says whether another step follows.
    const auto advance = [&] {
        const uint32_t empty = ring.empty();
        if (weights.read_scales(ring.stage()))
            weights.template rescale<N>(sums);
        ring.advance();
        if (--left)
            barrier_arrive_in_loop(empty);
        return left != 0;
    };
    clear<N>(sums);
    Operands even = read();
#pragma unroll 1
    while (advance()) {
        const Operands odd = read();
        use(even);
        if (!advance()) {
            even = odd;
            break;
        }
        even = read();
        use(odd);
    }
    use(even);
    weights.template rescale<N>(sums, true);
}

// Adds a step to the sums of `Blocks` blocks, which share the tokens' fragments.
template <class Codec, int N, int Blocks, int Size, class Fragment>
MOE_DEVICE void add_step(uint32_t stage, const TokenReader &tokens, float (&sums)[Blocks][Size],
                         Fragment fragment) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t a[2 * Blocks][4];
#pragma unroll
        for (int i = 0; i < 2 * Blocks; i++)
            fragment(i % Blocks, 2 * half + i / Blocks, a[i]);
#pragma unroll
        for (int n = 0; n < N; n += 8) {
            uint32_t b[4];
            tokens.read(stage, n, half, b);
#pragma unroll
            for (int i = 0; i < 2 * Blocks; i++)
                mma<Codec>(sums[i % Blocks] + n / 2, a[i], b + i / Blocks * 2);
        }
    }
}

template <class Codec, int N, int Size>
MOE_DEVICE void multiply_by_warps(Ring &ring, const moe_gpu_layout &layout,
                                  const ConsumerCoord &coord, const Segment &s,
                                  float (&sums)[2][Size]) {
    WeightReader<Codec> weights(ring, layout, coord, s);
    const TokenReader tokens(ring, coord);
    clear<N>(sums);
#pragma unroll 1
    for (int step = s.first; step < s.end; step++) {
        ring.wait_full();
        const auto codes = weights.read_codes(ring.stage());
        if (weights.read_scales(ring.stage()))
            weights.template rescale<N>(sums);
        if constexpr (Codec::fp8) {
#pragma unroll
            for (int block = 0; block < 2; block++) {
                float partial[1][N / 2] = {};
                add_step<Codec, N>(ring.stage(), tokens, partial, [&](int, int j, uint32_t(&a)[4]) {
                    weights.expand(codes, block, j, a);
                });
                promote<Codec, N>(TokenScales<>(ring, coord), weights.sum_scales(ring, block),
                                  partial[0], sums[block]);
            }
        } else {
            add_step<Codec, N>(ring.stage(), tokens, sums, [&](int block, int j, uint32_t(&a)[4]) {
                weights.expand(codes, block, j, a);
            });
        }
        ring.advance();
        if (step + 1 < s.end)
            ring.release_previous();
    }
    weights.template rescale<N>(sums, true);
}

} // namespace moe
