// The decode kernel's last stage, in which consumers add up the second product's parts.
#pragma once

#include "backends/cuda/decode_plan.cuh"

namespace moe {

// Adds a token's experts' outputs to `sum`, once they are there, with combine.cu's arithmetic.
MOE_DEVICE void add_whole_sums(const moe_decode_params &p, const Groups &groups, int token,
                               int tile, int quad, float (&sum)[4]) {
    constexpr int batch = 9; // the usual top_k, and a shared expert
    const PartialSums sums = {p, MOE_GEMM_DOWN};
    uint32_t polls = 0;
#pragma unroll 1
    for (int first = 0; first < p.positions; trap_unless(++polls < most_polls)) {
        float4 y[batch];
        bool held[batch], missing = false;
#pragma unroll
        for (int i = 0; i < batch; i++) {
            held[i] = first + i < p.positions && groups.picked[token][first + i] >= 0;
            y[i] = held[i] ? load_whole(sums.head(token * p.positions + first + i, tile) + quad)
                           : float4{-0.0f};
        }
#pragma unroll
        for (const float4 &part : y)
            missing |= PartialSums::is_empty(part);
        if (missing)
            continue;
#pragma unroll
        for (int i = 0; i < batch; i++) {
            if (!held[i])
                continue;
            float values[4] = {y[i].x, y[i].y, y[i].z, y[i].w};
            Vec16<4>::pack(p.bank.layout.half, values).unpack(p.bank.layout.half, values);
            const float weight = p.bank.weight_on_input ? 1.0f : groups.weight[token][first + i];
#pragma unroll
            for (int r = 0; r < 4; r++)
                sum[r] = fmaf(weight, values[r], sum[r]);
        }
        first += batch;
    }
}

MOE_DEVICE void write_output(const moe_decode_params &p, const Groups &groups, const Segment &s,
                             Division::Parts parts, bool whole) {
    const int tile = s.tile;
#pragma unroll 1
    for (int item = threadIdx.x; item < p.states.tokens * 64; item += consumer_threads) {
        const int token = item / 64, quad = item % 64, col = (tile * 64 + quad) * 4;
        if (col >= p.states.width || !s.has(quad / MOE_QUADS))
            continue;
        const int index = token * p.bank.layout.gemm[MOE_GEMM_DOWN].tiles * 64 + col / 4;
        float4 sum[1] = {}, more = {};
        if (!whole)
            PartialSums{p, MOE_GEMM_DOWN}.add<1, 18>(token, tile, token, quad, parts, sum);
        if (p.addend) {
            pdl_wait();
            more = __ldcg(reinterpret_cast<const float4 *>(p.addend) + index);
        }
        float values[4] = {sum->x + more.x, sum->y + more.y, sum->z + more.z, sum->w + more.w};
        if (whole)
            add_whole_sums(p, groups, token, tile, quad, values);
        if (seldom(p.choice.identity_experts))
            add_identity(p.states, token, col, groups.identity[token], values);
        if (p.sums)
            reinterpret_cast<float4 *>(p.sums)[index] = {values[0], values[1], values[2],
                                                         values[3]};
        else
            store_columns(p.states.output, token, p.states.width, col,
                          Vec16<4>::pack(p.states.dtype, values));
    }
}

// The tiles whose last step is in a chunk of the second product. Only the first can have parts in
// earlier chunks. They are worked out ahead, to keep the divisions off the critical path.
struct Finished {
    uint32_t first = 0, stride = 1, end = 0;
    Division::Parts parts = {};

    Finished() = default;
    MOE_DEVICE Finished(const Division &down, uint32_t chunk) {
        // With no expert here, nothing is multiplied and the output is still to be written.
        if (seldom(!down.groups)) {
            first = chunk, stride = gridDim.x, end = down.tiles;
            return;
        }
        first = down.begin(chunk) / down.sum_steps();
        end = down.begin(chunk + 1) / down.sum_steps();
        parts = down.parts(first);
    }

    MOE_DEVICE void write(const moe_decode_params &p, const Groups &groups, const Division &down) {
#pragma unroll 1
        for (uint32_t tile = first; tile < end; tile += stride, parts.count = min(parts.count, 1U))
            write_output(p, groups, down.segment(tile, 0, 0), parts, down.whole);
    }
};

} // namespace moe
