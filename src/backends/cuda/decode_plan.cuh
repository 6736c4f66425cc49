// How the decode kernel divides its work. Every block works this out for itself.
//
// The tokens that go to one expert form a group, and token t is column t of every product. Each
// product's steps, over all groups and tiles, are cut into one equal chunk for each block, so all
// multiprocessors stream the same number of bytes whatever the shape. A sum that spans chunks is
// left in parts, which its reader adds in order.
//
// With `whole_sums`, the kernel gives the grouped path's bits. A chunk then has all of its tiles'
// steps, and tiles are halved where they would be too few for the blocks. Each expert's output
// is stored apart, to be rounded and added as `combine` does.
#pragma once

#include "backends/cuda/pipeline.cuh"
#include "backends/cuda/routing.cuh"

namespace moe {

struct Groups {
    static constexpr int most = MOE_DECODE_TOKENS * MOE_MAX_TOP_K;
    // By token and position among its experts.
    int16_t picked[MOE_DECODE_TOKENS][MOE_MAX_TOP_K];
    float weight[MOE_DECODE_TOKENS][MOE_MAX_TOP_K];
    float identity[MOE_DECODE_TOKENS];   // as in moe_slots
    uint32_t adapter[MOE_DECODE_TOKENS]; // set only if the call has adapters
    // By group: its expert, and each token's position + 1, or 0 for one that is not in it.
    int16_t expert[most];
    alignas(8) uint8_t position[most][MOE_DECODE_TOKENS];
    int16_t of_expert[MOE_MAX_EXPERTS]; // group + 1
    int count;

    MOE_DEVICE void clear() {
        static_assert(sizeof position == 4 * MOE_DECODE_THREADS &&
                      sizeof of_expert == sizeof position);
        reinterpret_cast<uint32_t *>(position)[threadIdx.x] = 0;
        reinterpret_cast<uint32_t *>(of_expert)[threadIdx.x] = 0;
    }

    // By one warp. A token that names an expert twice starts another group.
    MOE_DEVICE int form(int tokens, bool may_repeat) {
        const uint32_t lane = lane_id(), earlier = (1U << lane) - 1;
        int total = 0;
#pragma unroll 1
        for (int t = 0; t < tokens; t++) {
            const int e = picked[t][lane];
            const bool repeat = may_repeat && __match_any_sync(all_lanes, e) & earlier;
            int group = e < 0 || repeat ? -1 : of_expert[e] - 1;
            const uint32_t starting = __ballot_sync(all_lanes, e >= 0 && group < 0);
            if (starting >> lane & 1) {
                group = total + __popc(starting & earlier);
                expert[group] = e;
                if (!repeat)
                    of_expert[e] = group + 1;
            }
            if (group >= 0)
                position[group][t] = lane + 1;
            total += __popc(starting);
            __syncwarp();
        }
        if (lane == 0)
            count = total;
        return total;
    }
};

struct Chunk {
    int gemm, index;
};

// The first product goes group by group. The second goes tile by tile, so that a block can add
// up the groups' weighted outputs in its registers.
struct Division {
    bool whole, halves;
    uint32_t gemm, groups, tiles, steps, total, each;

    MOE_DEVICE Division(const moe_decode_params &p, int product, int group_count, bool whole_sums)
        : whole(whole_sums), halves(whole && p.halves[product]), gemm(product),
          groups(group_count) {
        const moe_gemm_layout &layout = p.bank.layout.gemm[product];
        tiles = halves ? layout.warpgroup_tiles : layout.tiles;
        steps = layout.steps, total = groups * tiles * steps;
        each = max(1U, ((whole ? groups * tiles : total) + gridDim.x - 1) / gridDim.x);
        each *= whole ? steps : 1;
    }

    MOE_DEVICE Segment segment(uint32_t tile, int first, int end) const {
        return {int(gemm), int(tile >> halves), first, end, halves ? int(tile % 2) : -1};
    }

    MOE_DEVICE uint32_t chunks() const { return (total + each - 1) / each; }
    MOE_DEVICE uint32_t begin(uint32_t chunk) const { return min(total, chunk * each); }

    // Calls body(group, segment, whether it is the chunk's last).
    template <class Body>
    MOE_DEVICE void for_segments(uint32_t chunk, Body body) const {
        uint32_t left = begin(chunk + 1) - begin(chunk), first = begin(chunk) % steps;
        if (!left)
            return;
        const uint32_t unit = begin(chunk) / steps, inners = gemm == MOE_GEMM_UP ? tiles : groups;
#pragma unroll 1
        for (uint32_t outer = unit / inners, inner = unit % inners; left; first = 0) {
            const uint32_t end = min(steps, first + left);
            left -= end - first;
            body(int(gemm == MOE_GEMM_UP ? outer : inner),
                 segment(gemm == MOE_GEMM_UP ? inner : outer, first, end), left == 0);
            if (++inner == inners)
                inner = 0, outer++;
        }
    }

    // The chunks that hold a part of one sum. A sum of the first product is numbered
    // group x tiles + tile, and one of the second by its tile.
    struct Parts {
        uint32_t first, count;
    };
    MOE_DEVICE uint32_t sum_steps() const {
        return gemm == MOE_GEMM_UP ? steps : groups * steps;
    }
    MOE_DEVICE Parts parts(uint32_t sum) const {
        const uint32_t first = sum * sum_steps() / each;
        return {first, ((sum + 1) * sum_steps() - 1) / each - first + 1};
    }
};

// The parts of sums, each a vector of the four rows of one of a tile's 64 quads. `owner` is the
// slot in the first product, and the token in the second.
//
// A part is its own flag, which saves a fence and two trips to L2 between its writer and its
// reader. Its place is emptied first, and an empty one begins with +0, which a part never does.
struct PartialSums {
    const moe_decode_params &p;
    int gemm;

    MOE_DEVICE float4 *head(int owner, int tile) const {
        return reinterpret_cast<float4 *>(p.heads[gemm]) +
               (int64_t{owner} * p.bank.layout.gemm[gemm].tiles + tile) * 64;
    }
    MOE_DEVICE float4 *tail(int chunk, int token) const {
        return reinterpret_cast<float4 *>(p.tails[gemm]) + (token * gridDim.x + chunk) * 64;
    }

    // By a warp, for a segment's quads.
    static MOE_DEVICE void empty(float4 *part, const Segment &s = {}) {
#pragma unroll
        for (int warpgroup_tile = 0; warpgroup_tile < 2; warpgroup_tile++)
            if (s.has(warpgroup_tile))
                store_whole(part + warpgroup_tile * MOE_QUADS + lane_id(), {});
    }
    static MOE_DEVICE bool is_empty(float4 part) {
        return !__float_as_uint(part.x);
    }
    static MOE_DEVICE void fill(float4 *place, float4 part) {
        part.x = is_empty(part) ? -0.0f : part.x;
        store_whole(place, part);
    }

    // Adds the head and tails of `Count` neighbouring quads in order, once they are there. If
    // `only_half`, the later half of the quads is not waited for. Loads go out `Batch` parts at a
    // time: this is on the critical path, and each round costs a trip to L2.
    template <int Count, int Batch>
    MOE_DEVICE void add(int owner, int tile, int token, int quad, Division::Parts parts,
                        float4 (&sums)[Count], bool only_half = false) const {
        const float4 *first = head(owner, tile) + quad, *later = tail(parts.first, token) + quad;
        uint32_t polls = 0;
#pragma unroll 1
        for (int left = parts.count; left > 0; trap_unless(++polls < most_polls)) {
            float4 next[Count];
            bool missing[2] = {};
            float4 loaded[Batch * Count];
#pragma unroll
            for (int i = 0; i < Batch * Count; i++)
                loaded[i] =
                    i / Count < left
                        ? load_whole((i < Count ? first : later + i / Count * 64) + i % Count)
                        : float4{-0.0f};
#pragma unroll
            for (int i = 0; i < Batch * Count; i++) {
                const float4 sum = i < Count ? sums[i] : next[i % Count], part = loaded[i];
                next[i % Count] = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
                missing[i % Count * 2 / Count] |= is_empty(part);
            }
            if (missing[0] || (missing[1] && !only_half))
                continue;
#pragma unroll
            for (int q = 0; q < Count; q++)
                sums[q] = next[q];
            left -= Batch, first = later += Batch * 64;
        }
    }
};

} // namespace moe
