// What the grouped and decode kernels share: the ring of stages, the queue of work, and the stream
// of weights.
//
// One warp decides what its block does next, posts that on the queue and streams the weights. Other
// warps bring the tokens. Eight consumer warps, in two warpgroups, multiply. The ring is
// never drained between pieces of work, so weights keep flowing while a result is stored or a
// dependency is awaited.
//
// An Engine (hopper/engine.cuh, portable/engine.cuh) supplies the copies and the products. All its
// members are static, and those marked <Codec> are templates.
//
//   tile_rows<Codec>       the most tokens in a tile, which the consumers' registers limit
//   swapped_rows<Codec>    up to this many, weights are the M side and `multiply` runs the tile
//   TokensAsM              runs wider tiles; needed only where swapped_rows < tile_rows
//   full_rows<Codec>       the tokens that such a tile costs as much as, or 0
//   specializes            whether adapters and whole sums get kernels of their own
//   adapted_rows<Codec>    tile_rows for such calls
//   Partner<Codec>         the other block of a cluster, or NoPartner
//   take_registers<Codec>, give_registers<Codec>
//                          called once, by the consumers and by the other warps
//   fetch(barrier, readers, codes, scales, terms)
//                          by one warp; copies a step's weights to shared memory
//   fetch_arrivals         how many arrivals that makes on the barrier
//   fetch_rows<Threads>(barrier, thread, rows)
//                          copies contiguous token rows; each thread then arrives after its copies
//   before_fetch_rows()    makes other blocks' acquired stores visible to fetch_rows
//   fence_async_proxy()    orders this thread's shared-memory accesses before the engine's
//   prefetch(from, bytes)  by one warp; asks L2 for weights, or does nothing
//   multiply<Codec, N>(ring, layout, coord, segment, gathered, sums)
//                          by all consumers; sets sums to the segment's product with N tokens,
//                          releases each stage but the last, and leaves the ring just past that
#pragma once

#include "backends/cuda/codec.cuh"
#include "backends/cuda/expert.cuh"

namespace moe {

constexpr int consumer_warps = 8, consumer_threads = 32 * consumer_warps;

// A consumer thread's place. Its sums[block][4 j + 2 upper + c] belong to token 8 j + 2 column + c.
struct ConsumerCoord {
    int warpgroup, thread; // which of the two consumer warpgroups, and which of its 128 threads

    MOE_DEVICE ConsumerCoord() : warpgroup(warp_id() / 4), thread(opaque(threadIdx.x % 128)) {}
    MOE_DEVICE int quad() const { return thread / 4; }
    MOE_DEVICE int column() const { return thread % 4; }
};

// A warp initializes its lanes' barriers one after the other, which takes microseconds for a ring.
// So every warp of the block takes a few.
template <class Init>
MOE_DEVICE void init_barriers(int count, Init init) {
#pragma unroll 1
    for (int i = warp_id(); i < count; i += blockDim.x / 32)
        if (lane_id() == 0)
            init(i);
}

struct RingBarriers {
    struct {
        // Copies that a warp must see before it marks the stage full arrive on `landed`.
        uint64_t full, empty, landed;
    } of_stage[MOE_MAX_STAGES];

    MOE_DEVICE void init(int stages, int producer_arrivals, int landing_arrivals = 0) {
        init_barriers(stages, [&](int i) {
            barrier_init(shared_address(&of_stage[i].full), producer_arrivals);
            barrier_init(shared_address(&of_stage[i].empty), consumer_warps * warp_arrivals);
            if (landing_arrivals)
                barrier_init(shared_address(&of_stage[i].landed), landing_arrivals);
        });
    }
};

// One warp's position in the ring. Every warp steps through the same sequence of stages.
class Ring {
    static constexpr uint32_t stride = sizeof(RingBarriers) / MOE_MAX_STAGES;
    const uint32_t first_stage, first_barrier;
    uint32_t at_stage = first_stage, at_barrier = first_barrier;

  public:
    const moe_ring_shape &shape;
    uint32_t parity = 0;

    MOE_DEVICE Ring(const moe_ring_shape &s, const void *stages, const RingBarriers &b)
        : first_stage(uniform(shared_address(stages))), first_barrier(uniform(shared_address(&b))),
          shape(s) {}
    MOE_DEVICE uint32_t slot() const { return (at_barrier - first_barrier) / stride; }
    MOE_DEVICE uint32_t stage() const { return at_stage; }
    MOE_DEVICE uint32_t full() const { return at_barrier; }
    MOE_DEVICE uint32_t empty() const { return at_barrier + 8; }
    MOE_DEVICE uint32_t landed() const { return at_barrier + 16; }
    MOE_DEVICE void wait_full() const { barrier_wait(full(), parity); }
    MOE_DEVICE void wait_empty() const { barrier_sleep(empty(), parity ^ 1); }
    // The same, before the engine writes what consumers have loaded. Their loads may still be
    // queued when they release a stage, and a bulk copy does not go through that queue.
    template <class Engine>
    MOE_DEVICE void wait_empty_for() const {
        wait_empty();
        Engine::fence_async_proxy();
    }
    MOE_DEVICE void advance() {
        at_stage += shape.stage_bytes, at_barrier += stride;
        if (at_barrier == first_barrier + shape.stages * stride)
            at_stage = first_stage, at_barrier = first_barrier, parity ^= 1;
    }
    MOE_DEVICE uint32_t previous_stage() const {
        return at_stage + (at_barrier == first_barrier ? shape.stages - 1 : -1) * shape.stage_bytes;
    }
    MOE_DEVICE void release_previous() const {
        barrier_arrive_warp(empty() +
                            (at_barrier == first_barrier ? shape.stages - 1 : -1) * stride);
    }
};

// Work items from the producer warp to all the others. Each warp counts the items for itself.
template <class Item>
struct Queue {
    static constexpr uint32_t depth = 8;
    uint64_t posted[depth], retired[depth];
    Item items[depth];

    MOE_DEVICE void init(int retiring_warps) {
        init_barriers(depth, [&](int i) {
            barrier_init(shared_address(posted + i), warp_arrivals);
            barrier_init(shared_address(retired + i), retiring_warps * warp_arrivals);
        });
    }
    MOE_DEVICE void post(uint32_t n, const Item &item) {
        barrier_sleep(shared_address(retired + n % depth), n / depth % 2 ^ 1);
        if (lane_id() == 0)
            items[n % depth] = item;
        barrier_arrive_warp(shared_address(posted + n % depth));
    }
    MOE_DEVICE const Item &read(uint32_t n) {
        barrier_wait(shared_address(posted + n % depth), n / depth % 2);
        return items[n % depth];
    }
    MOE_DEVICE void retire(uint32_t n) { barrier_arrive_warp(shared_address(retired + n % depth)); }
};

// A run of steps within one tile of one of an expert's matrices.
struct Segment {
    int gemm, tile, first, end;
    int only = -1; // if not negative, the one warpgroup tile whose codes are loaded

    MOE_DEVICE bool has(int warpgroup_tile) const { return only < 0 || only == warpgroup_tile; }
};

// Says which steps of a segment come with a scale record: its first, and each that starts a period.
class ScaleClock {
    int until = 0, next;
    const int period;

  public:
    MOE_DEVICE ScaleClock(const moe_gpu_layout &layout, const Segment &s)
        : period(layout.gemm[0].period) {
        next = s.first ? period - s.first % period : period;
        until = layout.record_bytes ? 0 : -1;
    }
    MOE_DEVICE bool tick() {
        const bool due = until == 0;
        until = (due ? next : until) - 1;
        next = due ? period : next;
        return due;
    }
};

// A piece of a stage: where from, where to, and how many bytes (which may be none).
struct Copy {
    const uint8_t *from;
    uint32_t to, bytes;
};

// Where a block gets its partner's messages. There are two, used in turn, because the next may be
// sent before the last has been read.
struct Mailboxes {
    uint64_t delivered[2];
    uint2 message[2];

    MOE_DEVICE void init() {
        init_barriers(2, [&](int i) { barrier_init(shared_address(delivered + i), 1); });
    }
};

// For an engine whose blocks cannot work in clusters as in hopper/partner.cuh.
struct NoPartner {
    static constexpr bool possible = false;

    MOE_DEVICE explicit NoPartner(const Mailboxes &) {}
    static MOE_DEVICE uint32_t rank() { return 0; }
    static MOE_DEVICE void meet() {}
    MOE_DEVICE uint2 exchange(uint2 message = {}) { return message; }
};

// Who else will want a step's weights.
enum class Readers { none, later_blocks, partner };

// A segment's first codes in an expert's data.
MOE_DEVICE const uint8_t *codes_of(const uint8_t *data, const moe_gpu_layout &layout,
                                   const Segment &s) {
    const moe_gemm_layout &gemm = layout.gemm[s.gemm];
    return data + gemm.codes + max(0, s.only) * layout.step_bytes +
           moe_stream_offset(&gemm, s.tile, s.first, gemm.steps, layout.step_bytes);
}

// The producer warp sends a segment's codes and scales, and with the last step its row terms.
// `await_stage` is called with each step. Once its stage may be written, it returns the barrier
// that they arrive on.
template <class Engine, class Await>
MOE_DEVICE void stream_weights(Ring &ring, const moe_gpu_bank &bank, int expert, const Segment &s,
                               Readers others, Await await_stage) {
    const moe_gpu_layout &layout = bank.layout;
    const moe_gemm_layout &gemm = layout.gemm[s.gemm];
    const uint32_t warpgroup_tiles = moe_warpgroup_tiles_in(&gemm, s.tile);
    const uint8_t *data = expert_data(bank, expert);
    const uint8_t *codes = codes_of(data, layout, s);
    const uint8_t *scales = data + gemm.scales +
                            moe_stream_offset(&gemm, s.tile, s.first ? s.first / gemm.period : 0,
                                              gemm.records, layout.record_bytes);
    const uint8_t *terms =
        data + gemm.row_terms + moe_stream_offset(&gemm, s.tile, 0, 1, layout.term_bytes);
    const uint32_t skipped = max(0, s.only) * layout.step_bytes,
                   code_bytes = (s.only < 0 ? warpgroup_tiles : 1) * layout.step_bytes;
    ScaleClock clock(layout, s);
    for (int step = s.first; step < s.end; step++) {
        const uint32_t stage = ring.stage(),
                       scale_bytes = clock.tick() ? warpgroup_tiles * layout.record_bytes : 0;
        Engine::fetch(await_stage(step), others, {codes, stage + skipped, code_bytes},
                      {scales, stage + ring.shape.scales, scale_bytes},
                      {terms, stage + ring.shape.row_terms,
                       step + 1 == s.end ? warpgroup_tiles * layout.term_bytes : 0});
        codes += warpgroup_tiles * layout.step_bytes;
        scales += scale_bytes;
        ring.advance();
    }
}

// A thread's rows' scales and biases, by 2 x block + upper.
struct RowTerms {
    float scale[4], bias[4] = {};

    // Reads them from the stage that a segment's product left held.
    MOE_DEVICE RowTerms(const Ring &ring, const moe_gpu_layout &layout, int warpgroup_tile,
                        int quad) {
        const uint32_t table = ring.previous_stage() + ring.shape.row_terms +
                               warpgroup_tile * layout.term_bytes + quad * 16;
        scale[0] = scale[1] = scale[2] = scale[3] = layout.sum_scale;
        if (layout.row_scales)
            load_shared_floats(table, scale);
        if (layout.biases)
            load_shared_floats(table + layout.term_bytes - MOE_FLOAT_TABLE, bias);
    }
    MOE_DEVICE float apply(int block, int upper, float sum) const {
        return fmaf(sum, scale[2 * block + upper], bias[2 * block + upper]);
    }
};

// Where a token's FP8 scale stands in a stage: a thread's four of every 16 are side by side.
MOE_DEVICE uint32_t token_scale_offset(int token) {
    return (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * 4;
}

MOE_DEVICE float2 block_scales(const Ring &ring, uint32_t stage, const moe_gpu_layout &layout,
                               int warpgroup_tile) {
    if (!layout.record_bytes)
        return {1.0f, 1.0f};
    const uint2 both = load_shared_2(stage + ring.shape.scales + warpgroup_tile * 16);
    return {__uint_as_float(both.x), __uint_as_float(both.y)};
}

// The same for the two rows that a thread has of one block.
MOE_DEVICE float2 block_row_scales(const Ring &ring, const moe_gpu_layout &layout,
                                   int warpgroup_tile, int block) {
    const float2 both = block_scales(ring, ring.stage(), layout, warpgroup_tile);
    return {block ? both.y : both.x, block ? both.y : both.x};
}

// A thread's token scales in the current stage, four for every 16 tokens. Those of the first
// `Ahead` tokens are loaded at once, and the others when they are used.
template <int Ahead = 0>
class TokenScales {
    const uint32_t address;
    float held[Ahead / 16 + 1][4];

  public:
    MOE_DEVICE TokenScales(const Ring &ring, const ConsumerCoord &coord, int first_token = 0)
        : address(ring.stage() + ring.shape.token_scales + coord.column() * 16 + first_token * 4) {
#pragma unroll
        for (int token = 0; token < Ahead; token += 16)
            load_shared_floats(address + token * 4, held[token / 16]);
    }
    MOE_DEVICE void get(int token, float (&scales)[4]) const {
        if (token >= Ahead)
            return load_shared_floats(address + token * 4, scales);
#pragma unroll
        for (int i = 0; i < 4; i++)
            scales[i] = held[token / 16][i];
    }
};

// Tensor cores keep only about 13 bits of an FP8 sum. So each step starts from zero, and is added
// here in F32, times its tokens' scales and those of its lower and upper row.
template <class Codec, int N, int Ahead, int Size>
MOE_DEVICE void promote(const TokenScales<Ahead> &token_scales, float2 row_scales,
                        const float (&step)[N / 2], float (&sums)[Size]) {
#pragma unroll
    for (int first = 0; first < N / 2; first += 8) {
        float scales[4];
        token_scales.get(2 * first, scales);
#pragma unroll
        for (int i = 0; i < 8 && first + i < N / 2; i++) {
            float scale = scales[i / 4 * 2 + i % 2];
            if constexpr (Codec::scales_sums)
                scale = __fmul_rn(scale, i / 2 % 2 ? row_scales.y : row_scales.x);
            sums[first + i] = fmaf(step[first + i], scale, sums[first + i]);
        }
    }
}

template <int N, int Size>
MOE_DEVICE void clear(float (&sums)[2][Size]) {
#pragma unroll
    for (int i = 0; i < N / 2; i++)
        sums[0][i] = sums[1][i] = 0.0f;
}

} // namespace moe
