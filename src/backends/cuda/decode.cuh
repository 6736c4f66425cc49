// The decode kernel: a whole layer for up to 8 tokens in one launch, routing included.
//
// Every block routes for itself, which is quicker than sharing the result. It then runs one chunk
// of each product (decode_plan.cuh). Between the two, all blocks wait for all of the first product,
// while the second's weights already fill the ring. Chunks of the first are claimed by ticket, so
// that wait is safe even when some blocks are not resident. The block that stores a tile's last
// part writes its output.
#pragma once

#include "backends/cuda/activation.cuh"
#include "backends/cuda/decode_plan.cuh"
#include "backends/cuda/warp_product.cuh"

namespace moe {
namespace decoding {

// The warps after the consumers.
enum { deciding_warp = consumer_warps, first_stager };
constexpr int stagers = MOE_DECODE_THREADS / 32 - first_stager;
static_assert(MOE_DECODE_TOKENS <= consumer_warps, "a consumer warp routes each token");

struct Control {
    // Weights land on barriers of their own, which lets the deciding warp pace them. A stage's
    // stager waits for them before it marks the stage full.
    RingBarriers ring, landed;
    Queue<Chunk> queue;
    Groups groups;
    bool finishes[consumer_threads];
};
static_assert(sizeof(Control) <= MOE_DECODE_CONTROL);
constexpr uint32_t landing = sizeof(RingBarriers);

template <class Engine>
MOE_DEVICE void decide(const moe_decode_params &p, Ring ring, Control &control, uint32_t ticket) {
    const int groups = control.groups.form(p.states.tokens, p.choice.ids);
    // More in flight would only queue in the memory system, ahead of everything that is urgent.
    Ring oldest = ring;
    int in_flight = 0;
    const auto pace = [&](int) {
        if (in_flight < p.in_flight) {
            in_flight++;
        } else {
            barrier_wait(oldest.full() + landing, oldest.parity);
            oldest.advance();
        }
    };
    const Division up(p.bank.layout, MOE_GEMM_UP, groups);
    for (uint32_t n = 0;; n++) {
        ticket = uniform(ticket);
        const Chunk chunk = up.begin(ticket) < up.total ? Chunk{MOE_GEMM_UP, int(ticket)}
                                                        : Chunk{MOE_GEMM_DOWN, int(blockIdx.x)};
        control.queue.post(n, chunk);
        (chunk.gemm == MOE_GEMM_UP ? up : Division(p.bank.layout, MOE_GEMM_DOWN, groups))
            .for_segments(chunk.index, [&](int group, const Segment &s, bool) {
                stream_weights<Engine>(ring, p.bank, uniform(control.groups.expert[group]), s,
                                       landing, false, pace);
            });
        if (chunk.gemm == MOE_GEMM_DOWN)
            return wait_for_copies();
        if (lane_id() == 0)
            ticket = take_ticket(p.counters->ticket);
    }
}

// Writes one step of a group's tokens into the ring, with `count` columns to a lane.
template <class Codec>
struct Stager {
    static constexpr int count = Codec::fp8 ? 4 : 2;
    const moe_decode_params &p;
    const Groups &groups;
    const Division &up;
    int group, col;

    MOE_DEVICE void read_input(int token, int position, float (&values)[count]) const {
        load_columns<count>(p.states.hidden, token, p.states.width, col,
                            input_order(p.bank, groups.expert[group]))
            .unpack(p.states.dtype, values);
#pragma unroll
        for (float &value : values)
            value *= p.bank.weight_on_input ? groups.weight[token][position] : 1.0f;
    }

    // The activation is computed here, by each reader, once the sums are whole.
    MOE_DEVICE void read_h(int token, int position, float (&values)[count]) const {
        const bool gated = p.bank.layout.gated;
        const int quad = gated ? col / 2 : col / 4, tile = quad / 64;
        float4 sums[count / 2] = {};
        if (quad / MOE_QUADS < p.bank.layout.gemm[MOE_GEMM_UP].pairs) {
            const PartialSums partial = {p, MOE_GEMM_UP};
            const int slot = token * p.choice.routing.top_k + position;
            // An ungated tile has a lane's four columns in one quad, and the second goes unused.
            partial.add_up<count / 2, 8>(slot, token, tile, quad % 64,
                                         up.parts(group * up.tiles + tile), sums);
        }
        if (gated)
            return with_gated_activation(p.bank.activation, [&](auto activation) {
#pragma unroll
                for (int q = 0; q < count / 2; q++) {
                    values[2 * q] = activation(sums[q].x, sums[q].z);
                    values[2 * q + 1] = activation(sums[q].y, sums[q].w);
                }
            });
        const float four[4] = {sums[0].x, sums[0].y, sums[0].z, sums[0].w};
#pragma unroll
        for (int i = 0; i < count; i++)
            values[i] = squared_relu(count == 2 && col % 4 ? four[(i + 2) % 4] : four[i]);
    }

    MOE_DEVICE void stage(const Ring &ring, int gemm) const {
        const int lane = lane_id();
        const int own = lane < MOE_DECODE_TOKENS ? groups.position[group][lane] : 0;
        const float fixed = Codec::fp8 ? static_scale(p.bank, groups.expert[group], gemm) : 0.0f;
        for (uint32_t members = __ballot_sync(all_lanes, own); members; members &= members - 1) {
            const int token = __ffs(members) - 1, position = __shfl_sync(all_lanes, own, token) - 1;
            float values[count];
            if (gemm == MOE_GEMM_UP)
                read_input(token, position, values);
            else
                read_h(token, position, values);
            ring.wait_empty();
            const uint32_t to = ring.stage() + ring.shape.tokens + moe_swizzled(token, 4 * lane);
            if constexpr (Codec::fp8) {
                const float scale = input_scale(values, fixed);
                store_shared(to, pack_e4m3(values, __frcp_rn(scale)));
                if (lane == 0)
                    store_shared(ring.stage() + ring.shape.token_scales + token_scale_offset(token),
                                 __float_as_uint(scale));
            } else {
                store_shared(to, Codec::Half::pack(values[0], values[1]));
            }
        }
    }
};

// The last block to get here is past every use of the counters.
MOE_DEVICE void leave_counters_clean(moe_counters *counters) {
    if (add_acquire_release(counters->blocks_done, 1) + 1 == gridDim.x)
        counters->ticket[0] = counters->chunks_done[0] = counters->blocks_done[0] = 0;
}

// Each stager keeps to its own slots of the ring, so it sees every phase of their barriers.
template <class Engine, class Codec>
MOE_DEVICE void stage_tokens(const moe_decode_params &p, Ring ring, Control &control, int stager) {
    uint32_t own_slots = 0;
    for (int slot = stager; slot < MOE_MAX_STAGES; slot += stagers)
        own_slots |= 1U << slot;
    for (uint32_t n = 0;; n++) {
        const Chunk chunk = control.queue.read(n);
        control.queue.retire(n);
        const Division up(p.bank.layout, MOE_GEMM_UP, control.groups.count);
        const Division division(p.bank.layout, chunk.gemm, control.groups.count);
        if (chunk.gemm == MOE_GEMM_DOWN) {
            if (stager == stagers - 1)
                wait_for_count(p.counters->chunks_done, up.chunks());
            sync_threads<2, 32 * stagers>();
        }
        division.for_segments(chunk.index, [&](int group, const Segment &s, bool) {
            for (int step = s.first; step < s.end; step++, ring.advance()) {
                if (!(own_slots >> ring.slot() & 1))
                    continue;
                const int col = (step * 32 + lane_id()) * Stager<Codec>::count;
                Stager<Codec>{p, control.groups, up, group, col}.stage(ring, s.gemm);
                Engine::order_with_engine();
                barrier_wait(ring.full() + landing, ring.parity);
                barrier_arrive_warp(ring.full());
            }
        });
        if (chunk.gemm == MOE_GEMM_DOWN)
            break;
    }
    if (stager == stagers - 1 && lane_id() == 0)
        leave_counters_clean(p.counters);
}

MOE_DEVICE void write_output(const moe_decode_params &p, int tile, Division::Parts parts) {
    for (int item = threadIdx.x; item < p.states.tokens * 64; item += consumer_threads) {
        const int token = item / 64, quad = item % 64, col = (tile * 64 + quad) * 4;
        if (col >= p.states.width)
            continue;
        const int index = token * p.bank.layout.gemm[MOE_GEMM_DOWN].tiles * 64 + col / 4;
        const float4 more = p.addend ? reinterpret_cast<const float4 *>(p.addend)[index] : float4{};
        float4 sum[1] = {};
        if (parts.count)
            PartialSums{p, MOE_GEMM_DOWN}.add_up<1, 17>(token, token, tile, quad, parts, sum);
        const float values[4] = {sum->x + more.x, sum->y + more.y, sum->z + more.z,
                                 sum->w + more.w};
        if (p.sums)
            reinterpret_cast<float4 *>(p.sums)[index] = *sum;
        else
            store_columns(p.states.output, token, p.states.width, col,
                          Halves<4>::pack(p.states.dtype, values));
    }
}

// Counts this chunk's part of each tile that it touched, and writes out those that are now whole.
MOE_DEVICE void finish_tiles(const moe_decode_params &p, Control &control, const Division &down) {
    const uint32_t begin = down.begin(blockIdx.x), end = down.begin(blockIdx.x + 1);
    // With no expert here, nothing was multiplied and the output is still to be written.
    uint32_t first = blockIdx.x * ((down.tiles + gridDim.x - 1) / gridDim.x);
    uint32_t stop = min(down.tiles, first + (down.tiles + gridDim.x - 1) / gridDim.x);
    if (down.groups && begin == end)
        return;
    if (down.groups)
        first = begin / down.sum_steps(), stop = (end - 1) / down.sum_steps() + 1;
    for (; first < stop; first += consumer_threads) {
        const uint32_t tile = first + threadIdx.x;
        const uint32_t parts = down.groups && tile < stop ? down.parts(tile).count : 1;
        sync_threads<1, consumer_threads>();
        const bool whole =
            parts == 1 || add_acquire_release(p.counters->tile_parts + tile, 1) + 1 == parts;
        if (whole && parts > 1)
            p.counters->tile_parts[tile] = 0;
        control.finishes[threadIdx.x] = whole;
        sync_threads<1, consumer_threads>();
        for (uint32_t t = first; t < min(stop, first + consumer_threads); t++)
            if (control.finishes[t - first])
                write_output(p, t, down.groups ? down.parts(t) : Division::Parts{});
    }
}

template <class Engine, class Codec>
MOE_DEVICE void consume_chunk(const moe_decode_params &p, Ring &ring, const Groups &groups,
                              const Division &division, int chunk) {
    const Seat seat;
    const PartialSums partial = {p, int(division.gemm)};
    const bool up = division.gemm == MOE_GEMM_UP;
    bool starts_sum = division.begin(chunk) % max(1U, division.sum_steps()) == 0;
    float totals[2][4] = {}; // by token of the thread's two, then by row
    division.for_segments(chunk, [&](int group, const Segment &s, bool last) {
        float sums[2][4] = {};
        if constexpr (Codec::fp8)
            Engine::template multiply<Codec, 8>(ring, p.bank.layout, seat, s, false, sums);
        else
            multiply_narrow<Codec, 8>(ring, p.bank.layout, seat, s, sums);
        RowTerms terms(ring, p.bank.layout, seat.pair, seat.quad());
        ring.release_previous();
#pragma unroll
        for (float &bias : terms.bias)
            bias = s.first ? 0.0f : bias;
        const bool stores = up || last || group + 1 == division.groups;
#pragma unroll
        for (int c = 0; c < 2; c++) {
            const int token = 2 * seat.column() + c, position = groups.position[group][token] - 1;
            float *total = totals[c];
            // Other tokens' columns hold stale memory, so they are skipped, not weighted by zero.
            if (position >= 0) {
                const float weight =
                    up || p.bank.weight_on_input ? 1.0f : groups.weight[token][position];
#pragma unroll
                for (int r = 0; r < 4; r++)
                    total[r] = fmaf(weight, terms.apply(r / 2, r % 2, sums[r / 2][r % 2 * 2 + c]),
                                    total[r]);
            }
            if (stores && (up ? position >= 0 : token < p.states.tokens)) {
                const int owner = up ? token * p.choice.routing.top_k + position : token;
                float4 *to = starts_sum ? partial.head(owner, s.tile) : partial.tail(chunk, token);
                to[seat.pair * MOE_QUADS + seat.quad()] = {total[0], total[1], total[2], total[3]};
                total[0] = total[1] = total[2] = total[3] = 0.0f;
            }
        }
        starts_sum = starts_sum || stores;
    });
}

// By the warp that chose a token's experts.
MOE_DEVICE void weigh(const moe_decode_params &p, Groups &groups, int id) {
    const int token = warp_id();
    groups.weight[token][lane_id()] = Picker(p.choice, token).weigh(id, blockIdx.x == 0);
}

template <class Engine, class Codec>
MOE_DEVICE void consume(const moe_decode_params &p, Ring ring, Control &control, int id) {
    for (uint32_t n = 0;; n++) {
        const Chunk &posted = control.queue.read(n);
        const int gemm = uniform(posted.gemm), chunk = uniform(posted.index);
        control.queue.retire(n);
        if (gemm == MOE_GEMM_DOWN && !p.bank.weight_on_input) {
            // Only now are the routing weights needed, and there is a wait to hide them in.
            if (warp_id() < p.states.tokens)
                weigh(p, control.groups, id);
            sync_threads<1, consumer_threads>();
        }
        const Division division(p.bank.layout, gemm, uniform(control.groups.count));
        consume_chunk<Engine, Codec>(p, ring, control.groups, division, chunk);
        if (gemm == MOE_GEMM_DOWN)
            return finish_tiles(p, control, division);
        sync_threads<1, consumer_threads>();
        if (threadIdx.x == consumer_threads - 1)
            add_release(p.counters->chunks_done, 1);
    }
}

// Inputs that were written long ago have left L2.
MOE_DEVICE void prefetch_inputs(const moe_decode_params &p) {
    const int64_t offset = (threadIdx.x * int64_t{gridDim.x} + blockIdx.x) * 128;
    const auto prefetch = [&](const void *array, int width, moe_dtype dtype) {
        if (array && offset < int64_t(p.states.tokens * moe_dtype_size(dtype)) * width)
            prefetch_line(static_cast<const uint8_t *>(array) + offset);
    };
    prefetch(p.states.hidden, p.states.width, p.states.dtype);
    prefetch(p.choice.logits, p.choice.routing.experts, p.choice.logits_dtype);
    prefetch(p.choice.routing.selection_bias, p.choice.routing.experts / p.states.tokens, MOE_F32);
    prefetch(p.choice.ids, p.choice.routing.top_k, p.choice.ids_dtype);
    prefetch(p.choice.weights, p.choice.routing.top_k, p.choice.weights_dtype);
}

} // namespace decoding

template <class Engine, class Codec>
__global__ void __launch_bounds__(MOE_DECODE_THREADS, 1)
    decode(const __grid_constant__ moe_decode_params p) {
    using namespace decoding;
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &control = *reinterpret_cast<Control *>(memory + p.ring.stages * p.ring.stage_bytes);
    const Ring ring(p.ring, memory, control.ring);
    const int warp = warp_id();
    let_successor_start();
    prefetch_inputs(p);
    control.ring.init(p.ring.stages, 1);
    control.landed.init(p.ring.stages, Engine::fetch_arrivals);
    control.queue.init(consumer_warps + stagers);
    control.groups.clear();
    Engine::order_with_engine();
    wait_for_predecessor();

    uint32_t ticket = 0;
    int id = -1;
    if (threadIdx.x == 32 * decoding::deciding_warp)
        ticket = take_ticket(p.counters->ticket);
    if (warp < p.states.tokens) {
        // The ring is free until the experts are known.
        id = Picker(p.choice, warp)
                 .choose(memory + warp * moe_routing_bytes(p.choice.routing.experts));
        control.groups.picked[warp][lane_id()] =
            local_expert(id, p.bank.first_expert, p.bank.experts);
        if (p.bank.weight_on_input)
            weigh(p, control.groups, id);
        Engine::order_with_engine();
    }
    __syncthreads();

    if (warp < consumer_warps)
        decoding::consume<Engine, Codec>(p, ring, control, id);
    else if (warp == decoding::deciding_warp)
        decoding::decide<Engine>(p, ring, control, ticket);
    else
        stage_tokens<Engine, Codec>(p, ring, control, warp - first_stager);
}

} // namespace moe
