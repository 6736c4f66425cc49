// The portable engine: cp.async, and mma.sync by each warp on its 16 rows of both blocks. Its
// fragments and sums are laid out as wgmma's are, so everything around it is shared with Hopper.
#pragma once

#include "backends/cuda/mma.cuh"
#include "backends/cuda/pipeline.cuh"

namespace moe {

class Portable {
    template <int Threads>
    static MOE_DEVICE void copy(int thread, const Copy &c) {
#pragma unroll 8
        for (uint32_t offset = thread * 16; offset < c.bytes; offset += Threads * 16)
            copy_16(c.to + offset, c.from + offset);
    }

    static MOE_DEVICE void load_weights(const Ring &ring, const Seat &seat, int block, int j,
                                        uint32_t (&a)[4]) {
        const int row = (2 * seat.pair + block) * 64 + seat.thread / 32 * 16 + lane_id() % 16;
        load_matrices(ring.stage() + moe_swizzled(row, j * 32 + lane_id() / 16 * 16), a);
    }

    // Adds quarter j of a step to the sums of `Blocks` blocks, which share the tokens' fragments.
    template <class Codec, int N, int Blocks, int Size>
    static MOE_DEVICE void multiply_quarter(const Ring &ring, int j, const uint32_t (&a)[Blocks][4],
                                            float (&sums)[Blocks][Size]) {
        constexpr auto mma = Codec::fp8                       ? mma_e4m3
                             : Codec::Half::dtype == MOE_BF16 ? mma_bf16
                                                              : mma_f16;
        const int lane = lane_id(), row = lane % 8 + (N > 8 ? lane / 16 * 8 : 0);
        const uint32_t tokens =
            ring.stage() + ring.shape.tokens + moe_swizzled(row, j * 32 + lane / 8 % 2 * 16);
#pragma unroll
        for (int n = 0; n < N; n += 16) {
            uint32_t b[4];
            load_matrices(tokens + n * MOE_STEP_BYTES, b);
#pragma unroll
            for (int i = 0; i < (N > 8 ? 2 : 1) * Blocks; i++)
                mma(sums[i % Blocks] + n / 2 + i / Blocks * 4, a[i % Blocks], b[i / Blocks * 2],
                    b[i / Blocks * 2 + 1]);
        }
    }

    template <class Codec, int N, int Blocks, int Size>
    static MOE_DEVICE void multiply_step(const Ring &ring, const Seat &seat, int first_block,
                                         float (&sums)[Blocks][Size]) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            uint32_t a[Blocks][4];
#pragma unroll
            for (int b = 0; b < Blocks; b++)
                load_weights(ring, seat, first_block + b, j, a[b]);
            multiply_quarter<Codec, N>(ring, j, a, sums);
        }
    }

    template <class Step>
    static MOE_DEVICE void for_steps(Ring &ring, const Segment &s, Step body) {
#pragma unroll 1
        for (int step = s.first; step < s.end; step++) {
            ring.wait_full();
            body();
            ring.advance();
            if (step + 1 < s.end)
                ring.release_previous();
        }
    }

  public:
    // What 168 registers hold.
    template <class Codec>
    static constexpr int tile_rows = Codec::fp8       ? 64
                                     : Codec::expands ? 80
                                                      : 96;
    static constexpr int fetch_arrivals = 32;

    static MOE_DEVICE void take_registers() {}
    static MOE_DEVICE void give_registers() {}
    static MOE_DEVICE void order_with_engine() {}
    static MOE_DEVICE void before_fetch_rows() {}
    static MOE_DEVICE void prefetch(const uint8_t *, uint32_t) {}

    static MOE_DEVICE void fetch(uint32_t barrier, bool, Copy codes, Copy scales, Copy terms) {
        copy<32>(lane_id(), codes);
        copy<32>(lane_id(), scales);
        copy<32>(lane_id(), terms);
        barrier_arrive_after_copies(barrier);
    }

    template <int Threads>
    static MOE_DEVICE void fetch_rows(uint32_t, int thread, Copy rows) {
        copy<Threads>(thread, rows);
    }

    template <class Codec, int N, int Size>
    static MOE_DEVICE void multiply(Ring &ring, const moe_gpu_layout &layout, const Seat &seat,
                                    const Segment &s, bool, float (&sums)[2][Size]) {
        clear<N>(sums);
        if constexpr (Codec::expands) {
            Expander<Codec> expander(layout, seat, s);
            for_steps(ring, s, [&] {
                Fragments a[2];
                expander.read(ring);
                expander.expand(0, a[0]), expander.expand(1, a[1]);
#pragma unroll
                for (int j = 0; j < 4; j++)
                    multiply_quarter<Codec, N, 2>(
                        ring, j,
                        {{a[0][j][0], a[0][j][1], a[0][j][2], a[0][j][3]},
                         {a[1][j][0], a[1][j][1], a[1][j][2], a[1][j][3]}},
                        sums);
            });
        } else if constexpr (Codec::fp8) {
            for_steps(ring, s, [&] {
#pragma unroll
                for (int block = 0; block < 2; block++) {
                    float partial[1][N / 2] = {};
                    multiply_step<Codec, N>(ring, seat, block, partial);
                    promote<N>(ring, layout, seat, block, partial[0], sums[block]);
                }
            });
        } else {
            for_steps(ring, s, [&] { multiply_step<Codec, N>(ring, seat, 0, sums); });
        }
    }
};

} // namespace moe
