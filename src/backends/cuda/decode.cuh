// The decode kernel: a whole layer for up to 8 tokens in one launch, routing included.
//
// Every block routes for itself, which is quicker than sharing the result. It then runs one chunk
// of each product (decode_plan.cuh). A step of the second polls for the sums that it needs of the
// first, while its weights already fill the ring. The block that has a tile's last step polls for
// the tile's other parts, and writes its output. Chunks are claimed by ticket, and a block waits
// only for chunks that were claimed before its own, so the waits are safe even when some blocks are
// not resident.
//
//   warps   role        work
//   0-7     consumers   route a token each, multiply, store partial sums, and write the output
//   8       producer    forms the groups, posts chunks on the queue, and loads their weights
//   9-15    stagers     write hidden states or activations into the stages, in turn
//
//   barrier             arrivals                   awaited by
//   ring landed         producer's copies          the stage's stager; the producer, to pace itself
//   ring full           the stage's stager         consumers
//   ring empty          consumers                  producer, the stage's stager
//   queue posted        producer                   all others
//   queue retired       consumers, stagers         producer
//   named barrier 1     consumers                  consumers
//   named barrier 2     consumers, stagers         all that poll for activations, before they do
//
// Shared memory is the ring's stages (moe_ring_shape), then Control. Routing borrows the stages.
// lora_decode.cuh has what adapters add.
#pragma once

#include "backends/cuda/decode_cache.cuh"
#include "backends/cuda/decode_output.cuh"
#include "backends/cuda/decode_stager.cuh"
#include "backends/cuda/lora_decode.cuh"
#include "backends/cuda/warp_product.cuh"

namespace moe {
namespace decoding {

// The warps after the consumers.
enum { producer_warp = consumer_warps, first_stager };
constexpr int stagers = MOE_DECODE_STAGERS;
static_assert(MOE_DECODE_THREADS == 32 * (first_stager + stagers));
static_assert(MOE_DECODE_TOKENS <= consumer_warps, "a consumer warp routes each token");

struct Control {
    RingBarriers ring;
    Queue<Chunk> queue;
    Groups groups;
    LoraScratch lora;
};
static_assert(sizeof(Control) <= MOE_DECODE_CONTROL);

template <class Engine>
MOE_DEVICE void schedule_and_load_weights(const moe_decode_params &p, Ring ring, Control &control,
                                          uint32_t ticket, bool whole) {
    const int groups = control.groups.form(p.states.tokens, p.choice.ids);
    // More in flight would only queue in the memory system, ahead of everything that is urgent.
    Ring oldest = ring;
    int sent = 0;
    const auto pace = [&](int) {
        if (sent >= p.ring.stages) // an unused stage needs no wait, and was fenced after routing
            ring.wait_empty_for<Engine>();
        // Whole sums may have the whole ring in flight, and an empty stage has landed already.
        if (sent++ >= p.in_flight && !(whole && p.in_flight == p.ring.stages)) {
            barrier_wait(oldest.landed(), oldest.parity);
            oldest.advance();
        }
        return ring.landed();
    };
    const Division up(p, MOE_GEMM_UP, groups, whole);
    uint32_t second = __shfl_sync(all_lanes, ticket, MOE_GEMM_DOWN);
    for (uint32_t n = 0;; n++) {
        ticket = uniform(ticket);
        // Whole sums may leave blocks without a chunk. Those then get the second product's first.
        if (whole && up.begin(ticket) == up.total)
            second = uniform(lane_id() ? 0 : take_ticket(p.counters->ticket[MOE_GEMM_DOWN]));
        trap_unless(second < gridDim.x);
        const Chunk chunk = up.begin(ticket) < up.total ? Chunk{MOE_GEMM_UP, int(ticket)}
                                                        : Chunk{MOE_GEMM_DOWN, int(second)};
        control.queue.post(n, chunk);
        (chunk.gemm == MOE_GEMM_UP ? up : Division(p, MOE_GEMM_DOWN, groups, whole))
            .for_segments(chunk.index, [&](int group, const Segment &s, bool) {
                stream_weights<Engine>(ring, p.bank, uniform(control.groups.expert[group]), s,
                                       Readers::none, pace);
            });
        if (chunk.gemm == MOE_GEMM_DOWN) {
            if (seldom(p.cache.state))
                warm_picked(p, control.groups);
            return wait_for_copies();
        }
        if (lane_id() == 0)
            ticket = take_ticket(p.counters->ticket[MOE_GEMM_UP]);
    }
}

// The last block to get here is past every use of the counters.
MOE_DEVICE void leave_counters_clean(moe_decode_counters *counters) {
    if (add_acquire_release(counters->blocks_done, 1) + 1 == gridDim.x)
        counters->ticket[MOE_GEMM_UP][0] = counters->ticket[MOE_GEMM_DOWN][0] =
            counters->chunks_emptied[0] = counters->blocks_done[0] = 0;
}

// Each stager keeps to its own slots of the ring, so it sees every phase of their barriers.
template <class Engine, class Codec, bool Adapts>
MOE_DEVICE void stage_tokens(const moe_decode_params &p, Ring ring, Control &control, int stager,
                             bool whole) {
    uint32_t own_slots = 0;
#pragma unroll 1
    for (int slot = stager; slot < MOE_MAX_STAGES; slot += stagers)
        own_slots |= 1U << slot;
    for (uint32_t n = 0;; n++) {
        const Chunk chunk = control.queue.read(n);
        control.queue.retire(n);
        const Division up(p, MOE_GEMM_UP, control.groups.count, whole);
        const Division division(p, chunk.gemm, control.groups.count, whole);
        const uint32_t ups = up.chunks();
        bool waiting = chunk.gemm == MOE_GEMM_DOWN;
        // Polling any sooner than this block's own sums are stored would only slow the weights.
        const auto wait_for_ups = [&] {
            if (waiting && stager == stagers - 1)
                wait_for_count(p.counters->chunks_emptied, ups);
            if (waiting)
                sync_threads<2, consumer_threads + 32 * stagers>();
            waiting = false;
        };
        division.for_segments(chunk.index, [&](int group, const Segment &s, bool) {
            if (Adapts)
                prefetch_segment<Codec>(p, control.groups, group, s, stager);
#pragma unroll 1
            for (int step = s.first; step < s.end; step++, ring.advance()) {
                if (!(own_slots >> ring.slot() & 1))
                    continue;
                stage_step<Codec>(p, control.groups, s, group, step, ring, up, wait_for_ups);
                if constexpr (Codec::fp8)
                    Engine::fence_async_proxy();
                barrier_sleep(ring.landed(), ring.parity);
                barrier_arrive_warp(ring.full());
            }
        });
        wait_for_ups();
        if (chunk.gemm == MOE_GEMM_DOWN)
            break;
    }
    if (stager == stagers - 1 && lane_id() == 0)
        leave_counters_clean(p.counters);
}

// Empties the places of a first product's chunk's parts, and its share of the second product's. A
// warp takes a token. It happens while the first weights are on their way.
MOE_DEVICE void empty_places(const moe_decode_params &p, const Groups &groups, const Division &up,
                             uint32_t chunk) {
    const PartialSums first = {p, MOE_GEMM_UP}, second = {p, MOE_GEMM_DOWN};
    const int token = warp_id();
    if (token < p.states.tokens) {
        up.for_segments(chunk, [&](int group, const Segment &s, bool) {
            const int position = groups.position[group][token] - 1;
            if (position >= 0)
                PartialSums::empty(s.first ? first.tail(chunk, token)
                                           : first.head(token * p.positions + position, s.tile),
                                   s);
        });
        // A token's heads are contiguous.
        const uint32_t tails = up.whole ? 0 : gridDim.x, owners = up.whole ? p.positions : 1;
        const uint32_t places = tails + owners * p.bank.layout.gemm[MOE_GEMM_DOWN].tiles;
#pragma unroll 1
        for (uint32_t i = chunk; i < places; i += up.chunks())
            PartialSums::empty(i < tails ? second.tail(i, token)
                                         : second.head(token * owners, i - tails));
    }
    sync_threads<1, consumer_threads>();
    if (threadIdx.x == consumer_threads - 1)
        add_release(p.counters->chunks_emptied, 1);
}

// For the warpgroup that has no rows in a segment, and so leaves the issue slots to the other.
MOE_DEVICE void pass_over(Ring &ring, const Segment &s) {
#pragma unroll 1
    for (int step = s.first; step < s.end; step++, ring.advance()) {
        barrier_sleep(ring.full(), ring.parity);
        barrier_arrive_in_loop(ring.empty());
    }
}

template <class Engine, class Codec, bool Adapts>
MOE_DEVICE void consume_chunk(const moe_decode_params &p, Ring &ring, Control &control,
                              const Division &division, int chunk) {
    const Groups &groups = control.groups;
    const ConsumerCoord coord;
    const PartialSums partial = {p, int(division.gemm)};
    const bool by_slot = division.gemm == MOE_GEMM_UP || division.whole;
    bool starts_sum = division.whole || division.begin(chunk) % max(1U, division.sum_steps()) == 0;
    float totals[2][4] = {}; // by token of the thread's two, then by row
    division.for_segments(chunk, [&](int group, const Segment &s, bool last) {
        if (!s.has(coord.warpgroup))
            return pass_over(ring, s);
        if (Adapts)
            adapt_segment<Codec>(p, groups, group, s, control.lora, totals);
        float sums[2][4] = {};
        if constexpr (Codec::fp8)
            Engine::template multiply<Codec, 8>(ring, p.bank.layout, coord, s, false, sums);
        else
            multiply_small_n<Codec, 8>(ring, p.bank.layout, coord, s, sums);
        RowTerms terms(ring, p.bank.layout, coord.warpgroup, coord.quad());
        ring.release_previous();
#pragma unroll
        for (float &bias : terms.bias)
            bias = s.first ? 0.0f : bias;
        const bool stores = by_slot || last || group + 1 == division.groups;
#pragma unroll
        for (int c = 0; c < 2; c++) {
            const int token = 2 * coord.column() + c, position = groups.position[group][token] - 1;
            float *total = totals[c];
            // Other tokens' columns hold stale memory, so they are skipped, not weighted by zero.
            if (position >= 0) {
                const float weight =
                    by_slot || p.bank.weight_on_input ? 1.0f : groups.weight[token][position];
#pragma unroll
                for (int r = 0; r < 4; r++)
                    total[r] = fmaf(weight, terms.apply(r / 2, r % 2, sums[r / 2][r % 2 * 2 + c]),
                                    total[r]);
            }
            if (stores && (by_slot ? position >= 0 : token < p.states.tokens)) {
                const int owner = by_slot ? token * p.positions + position : token;
                float4 *to = starts_sum ? partial.head(owner, s.tile) : partial.tail(chunk, token);
                PartialSums::fill(to + coord.warpgroup * MOE_QUADS + coord.quad(),
                                  {total[0], total[1], total[2], total[3]});
                total[0] = total[1] = total[2] = total[3] = 0.0f;
            }
        }
        starts_sum = starts_sum || stores;
        __syncwarp();
    });
}

// Whether this lane's position is that of a shared expert that runs with the routed ones.
MOE_DEVICE bool holds_shared(const moe_decode_params &p) {
    return lane_id() >= p.choice.routing.top_k && lane_id() < p.positions;
}

// By the warp that chose a token's experts.
MOE_DEVICE void weigh(const moe_decode_params &p, Groups &groups, int id) {
    const int token = warp_id();
    const Picker picker(p.choice, token);
    const float weight = picker.weigh(id, blockIdx.x == 0);
    if (seldom(p.choice.identity_experts)) {
        const float identity = picker.identity_weight(id, weight);
        if (lane_id() == 0)
            groups.identity[token] = identity;
    }
    groups.weight[token][lane_id()] =
        holds_shared(p) ? shared_weight(p.choice.shared, token) : weight;
}

template <class Engine, class Codec, bool Adapts>
MOE_DEVICE void consume(const moe_decode_params &p, Ring ring, Control &control, int id,
                        bool whole) {
    for (uint32_t n = 0;; n++) {
        const Chunk &posted = control.queue.read(n);
        const int gemm = uniform(posted.gemm), chunk = uniform(posted.index);
        control.queue.retire(n);
        const bool polls = Adapts && p.lora.products[MOE_GEMM_DOWN].chunks; // for activations
        if (polls && n == 0 && threadIdx.x == consumer_threads - 1)
            control.lora.first_product = Division(p, MOE_GEMM_UP, control.groups.count, false);
        if (gemm == MOE_GEMM_DOWN && polls)
            sync_threads<2, consumer_threads + 32 * stagers>();
        else if (gemm == MOE_GEMM_DOWN)
            arrive_threads<2, consumer_threads + 32 * stagers>();
        // Only the second product needs the routing weights. They hide in its wait for the first,
        // unless adapters do.
        if ((polls ? n == 0 : gemm == MOE_GEMM_DOWN) && !p.bank.weight_on_input) {
            if (warp_id() < p.states.tokens)
                weigh(p, control.groups, id);
            sync_threads<1, consumer_threads>();
        }
        const Division division(p, gemm, uniform(control.groups.count), whole);
        Finished finished;
        if (gemm == MOE_GEMM_UP)
            empty_places(p, control.groups, division, chunk);
        else
            finished = Finished(division, chunk);
        consume_chunk<Engine, Codec, Adapts>(p, ring, control, division, chunk);
        if (gemm == MOE_GEMM_DOWN)
            return finished.write(p, control.groups, division);
    }
}

// Inputs that were written long ago have left L2.
MOE_DEVICE void prefetch_inputs(const moe_decode_params &p) {
    const int64_t line = threadIdx.x * gridDim.x + blockIdx.x;
    if (line * 64 < p.states.tokens * p.states.width)
        prefetch_line(static_cast<const uint16_t *>(p.states.hidden) + line * 64);
    if (blockIdx.x == 0 && threadIdx.x < 4)
        prefetch_line(reinterpret_cast<const uint8_t *>(p.counters) + 128 * threadIdx.x);
    if (threadIdx.x / 32 < p.states.tokens)
        Picker(p.choice, threadIdx.x / 32).prefetch();
}

} // namespace decoding

template <class Engine, class Codec, bool Adapts, bool Whole>
__global__ void __launch_bounds__(MOE_DECODE_THREADS, 1)
    decode(const __grid_constant__ moe_decode_params p) {
    using namespace decoding;
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &control = *reinterpret_cast<Control *>(memory + p.ring.stages * p.ring.stage_bytes);
    const Ring ring(p.ring, memory, control.ring);
    const int warp = warp_id();
    const bool whole = Whole && (Engine::specializes || p.whole_sums);
    if (!p.leads)
        pdl_launch_dependents();
    prefetch_inputs(p);
    if (Adapts && p.lora.call.token_adapters && threadIdx.x == 0)
        prefetch_line(p.lora.call.token_adapters);
    if (warp == first_stager && p.prefetch.bytes)
        Engine::prefetch(p.prefetch.first + blockIdx.x * p.prefetch.stride, p.prefetch.bytes);
    const bool cached = p.cache.state, looks_up = seldom(cached && warp == first_stager + 1);
    if (looks_up)
        prefetch_tables(p.cache, prefetch_line);
    control.ring.init(p.ring.stages, warp_arrivals, Engine::fetch_arrivals);
    control.queue.init(consumer_warps + stagers);
    control.groups.clear();
    Engine::fence_async_proxy();
    if (p.follows)
        acquire_earlier_results();
    else
        pdl_wait();
    if (p.leads)
        pdl_launch_dependents();

    uint32_t ticket = 0;
    int id = -1;
    if (looks_up)
        prefetch_tables(p.cache, prefetch_to_l1);
    if (warp == decoding::producer_warp && lane_id() < 2 - whole)
        ticket = take_ticket(p.counters->ticket[lane_id()]);
    if (Adapts && warp == first_stager && lane_id() < p.states.tokens)
        control.groups.adapter[lane_id()] =
            moe_adapter_of(p.lora.call.token_adapters, p.lora.call.adapters, lane_id());
    if (warp < p.states.tokens) {
        // The ring is free until the experts are known.
        id = Picker(p.choice, warp)
                 .choose(memory + warp * moe_routing_bytes(p.choice.routing.experts));
        control.groups.picked[warp][lane_id()] =
            holds_shared(p) ? p.bank.experts
                            : local_expert(id, p.bank.first_expert, p.bank.experts);
        if (seldom(p.bank.weight_on_input))
            weigh(p, control.groups, id);
        Engine::fence_async_proxy();
    }
    __syncthreads();
    if (seldom(cached))
        fetch_picked<Engine>(p, control.groups, memory);

    if (warp < consumer_warps)
        decoding::consume<Engine, Codec, Adapts>(p, ring, control, id, whole);
    else if (warp == decoding::producer_warp)
        decoding::schedule_and_load_weights<Engine>(p, ring, control, ticket, whole);
    else
        stage_tokens<Engine, Codec, Adapts>(p, ring, control, warp - first_stager, whole);
}

} // namespace moe
