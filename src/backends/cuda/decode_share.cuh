// Which of the decode kernel's two consumer warpgroups multiplies which rows of a segment.
#pragma once

#include "backends/cuda/warp_product.cuh"

namespace moe {
namespace decoding {

// For the warpgroup that has no rows in a segment, and so leaves the issue slots to the other.
MOE_DEVICE void pass_over(Ring &ring, const Segment &s) {
#pragma unroll 1
    for (int step = s.first; step < s.end; step++, ring.advance()) {
        barrier_sleep(ring.full(), ring.parity);
        barrier_arrive_in_loop(ring.empty());
    }
}

// A warpgroup's share of a segment: some blocks of one warpgroup tile. A lone warp on a scheduler
// takes longer to expand a step than memory does to bring it, so where `splits`, the warpgroups
// take a block each of half a tile.
template <class Engine, class Codec>
struct Share {
    static constexpr bool splits = Engine::specializes && Codec::expands && !Codec::fp8;
    ConsumerCoord coord; // with the warpgroup tile as its warpgroup
    uint32_t blocks;

    MOE_DEVICE Share(const ConsumerCoord &own, const Segment &s) : coord(own) {
        const bool by_block = Engine::specializes && (s.cuts == 2 || (s.cuts && splits));
        if (by_block)
            coord.warpgroup = s.piece >> (s.cuts - 1);
        blocks = s.blocks_in(coord.warpgroup) & (by_block ? 1U << own.warpgroup : both_blocks);
    }

    // The other block's sums may be made of stale memory.
    MOE_DEVICE void multiply(Ring &ring, const moe_gpu_layout &layout, const Segment &s,
                             float (&sums)[2][4]) const {
        if constexpr (splits) {
            if (blocks == block_0)
                return multiply_small_n<Codec, 8, block_0>(ring, layout, coord, s, sums);
            if (blocks == block_1)
                return multiply_small_n<Codec, 8, block_1>(ring, layout, coord, s, sums);
        }
        if constexpr (Codec::fp8)
            Engine::template multiply<Codec, 8>(ring, layout, coord, s, false, sums);
        else
            multiply_small_n<Codec, 8>(ring, layout, coord, s, sums);
    }
};

} // namespace decoding
} // namespace moe
