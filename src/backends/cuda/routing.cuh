// Routing by one warp for one token: moe_route_token's results, without its k dependent passes.
#pragma once

#include "backends/cuda/numbers.cuh"
#include "backends/cuda/params.h"

namespace moe {

MOE_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int offset = 16; offset; offset /= 2)
        value += __shfl_xor_sync(all_lanes, value, offset);
    return value;
}

// Lane l owns experts l, l + 32 and so on. One warp runs this alone on a step's critical path, and
// in an engine the layers between two calls have evicted it from every cache. Fetching instructions
// then takes longer than running them, so the usual path is short and unbroken: loops take only
// four experts at a time, and rare cases lie out of line.
class WarpRouter {
    static constexpr int batch = 4;
    const moe_routing &routing;
    const void *logits;
    const moe_dtype dtype;
    const int lane = lane_id(), padded = (routing.experts + 31) / 32 * 32;
    uint32_t *const keys, *const spare = keys + padded, *const lanes = spare + padded;
    float peak = 0.0f, total = 0.0f; // of softmax

    // Without a branch on the type. A 16-bit logit is both its own low and high half.
    MOE_DEVICE float logit(int e) const {
        const int wide = dtype == MOE_F32;
        const uint16_t *low = static_cast<const uint16_t *>(logits) + (e << wide);
        const uint32_t bits = __byte_perm(low[0], low[wide], 0x5410) & (wide ? ~0U : 0xffff0000U);
        return dtype == MOE_F16 ? F16::unpack(bits).y : __uint_as_float(bits);
    }

    MOE_DEVICE float score(float value) const {
        if (seldom(routing.scoring == MOE_SQRT_SOFTPLUS))
            return moe_score(MOE_SQRT_SOFTPLUS, value, peak, total);
        return routing.scoring == MOE_SIGMOID ? moe_score(MOE_SIGMOID, value, peak, total)
                                              : moe_score(MOE_SOFTMAX, value, peak, total);
    }

    // Calls body(expert, its logit) for the lane's experts, and for some past the last.
    template <class Body>
    MOE_DEVICE void for_logits(Body body) const {
#pragma unroll 1
        for (int first = lane; first < padded; first += 32 * batch) {
            float values[batch];
#pragma unroll
            for (int i = 0; i < batch; i++)
                values[i] = logit(min(first + 32 * i, routing.experts - 1));
#pragma unroll
            for (int i = 0; i < batch; i++)
                body(first + 32 * i, values[i]);
        }
    }

    MOE_DEVICE void prepare_softmax() {
        peak = -INFINITY;
        for_logits([&](int, float value) { peak = fmaxf(peak, value); });
        peak = moe_rank_value(__reduce_max_sync(all_lanes, moe_rank_key(peak)));
        for_logits(
            [&](int e, float value) { total += e < routing.experts ? expf(value - peak) : 0.0f; });
        total = warp_sum(total);
    }

    // Replaces the keys of logits with those of what is ranked, and returns the lane's best.
    MOE_DEVICE uint32_t rank_biased() {
        const bool scores = moe_ranks_scores(&routing);
        if (scores && routing.scoring == MOE_SOFTMAX)
            prepare_softmax();
        uint32_t best = 0;
#pragma unroll 1
        for (int e = lane; e < routing.experts; e += 32) {
            const float bias = routing.selection_bias ? routing.selection_bias[e] : 0.0f;
            const float value = moe_rank_value(keys[e]);
            keys[e] = moe_rank_key((scores ? score(value) : value) + bias);
            best = max(best, keys[e]);
        }
        return best;
    }

    // How many keys go before the one at `index`, in a list that zeros pad to a multiple of 4.
    static MOE_DEVICE int rank_of(const uint32_t *list, int count, int index) {
        const uint32_t key = list[index];
        int rank = 0;
#pragma unroll 1
        for (int i = 0; i < count; i += 4) {
            const uint4 four = *reinterpret_cast<const uint4 *>(list + i);
            rank += (four.x > key - (i < index)) + (four.y > key - (i + 1 < index)) +
                    (four.z > key - (i + 2 < index)) + (four.w > key - (i + 3 < index));
        }
        return rank;
    }

    MOE_DEVICE void pad(uint32_t *list, int count) const {
        if (lane < (-count & 3))
            list[count + lane] = 0;
        __syncwarp();
    }

    // Returns the best of the lane's keys that are left.
    MOE_DEVICE uint32_t drop_groups() const {
        __syncwarp();
        const int members = routing.experts / routing.groups;
#pragma unroll 1
        for (int g = lane; g < routing.groups; g += 32) {
            uint32_t first = 0, second = 0;
#pragma unroll 8
            for (int i = 0, at = g % members; i < members; i++) {
                // Each lane starts elsewhere in its group, which spreads them over the banks.
                const uint32_t key = keys[g * members + at];
                at = at + 1 == members ? 0 : at + 1;
                second = max(second, min(first, key));
                first = max(first, key);
            }
            spare[g] = routing.group_scoring == MOE_GROUP_MAX
                           ? first
                           : moe_rank_key(moe_rank_value(first) + moe_rank_value(second));
        }
        pad(spare, routing.groups);
        uint32_t dropped = 0; // bit i: group 32 i + lane
#pragma unroll 1
        for (int g = lane; g < routing.groups; g += 32)
            dropped |= uint32_t{rank_of(spare, routing.groups, g) >= routing.kept_groups} << g / 32;
        uint32_t best = 0;
#pragma unroll 4
        for (int e = lane; e < padded; e += 32) {
            const int g = min(e / members, routing.groups - 1);
            if (__shfl_sync(all_lanes, dropped, g % 32) >> g / 32 & 1)
                keys[e] = 0;
            best = max(best, keys[e]);
        }
        return best;
    }

    // The k-th largest of the lanes' own best keys is a floor for the k best of all, and leaves
    // few more than k candidates, which are then ranked by counting.
    MOE_DEVICE int select(uint32_t best) const {
        lanes[lane] = best;
        __syncwarp();
        int above = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint4 four = reinterpret_cast<const uint4 *>(lanes)[i];
            above += (four.x > best) + (four.y > best) + (four.z > best) + (four.w > best);
        }
        const uint32_t floor =
            max(1U, __reduce_min_sync(all_lanes, above < routing.top_k ? best : ~0U));
        int count = 0;
#pragma unroll 1
        for (int first = lane; first < padded; first += 32 * batch) {
            uint32_t own[batch];
#pragma unroll
            for (int i = 0; i < batch; i++)
                own[i] = first + 32 * i < padded ? keys[first + 32 * i] : 0;
            __syncwarp();
#pragma unroll
            for (int i = 0; i < batch; i++) {
                const uint32_t kept = __ballot_sync(all_lanes, own[i] >= floor);
                const int at = count + __popc(kept & ((1U << lane) - 1));
                if (own[i] >= floor)
                    keys[at] = own[i], spare[at] = first + 32 * i;
                count += __popc(kept);
            }
        }
        pad(keys, count);
        uint32_t *chosen = lanes + 32;
#pragma unroll 1
        for (int c = lane; c < count; c += 32) {
            const int rank = rank_of(keys, count, c);
            if (rank < routing.top_k)
                chosen[rank] = spare[c];
        }
        __syncwarp();
        return lane < routing.top_k ? static_cast<int>(chosen[lane]) : -1;
    }

    MOE_DEVICE float sparsemixer_score(int id) const {
        float score = 0.0f;
        uint32_t taken = 0; // bit i: expert 32 i + lane
#pragma unroll 1
        for (int j = 0; j < routing.top_k; j++) {
            const int winner = max(0, __shfl_sync(all_lanes, id, j));
            float sum = 0.0f;
#pragma unroll 1
            for (int e = lane; e < routing.experts; e += 32)
                if (!(taken >> e / 32 & 1))
                    sum += moe_sparsemixer_term(logit(e), logit(winner), routing.noise);
            sum = warp_sum(sum);
            score = lane == j ? 1.0f / sum : score;
            taken |= uint32_t{winner % 32 == lane} << winner / 32;
        }
        return score;
    }

  public:
    // `scratch` is moe_routing_bytes of shared memory, used by choose alone.
    MOE_DEVICE WarpRouter(const moe_choice &c, int64_t token, void *scratch)
        : routing(c.routing), logits(static_cast<const uint8_t *>(c.logits) +
                                     token * c.routing.experts * moe_dtype_size(c.logits_dtype)),
          dtype(c.logits_dtype), keys(static_cast<uint32_t *>(scratch)) {}

    // Lane j < k gets the token's j-th expert, and the others -1.
    MOE_DEVICE int choose() {
        const int bytes = routing.experts * moe_dtype_size(dtype);
        if (lane * 128 < bytes)
            prefetch_to_l1(static_cast<const uint8_t *>(logits) + lane * 128);
        if (routing.selection_bias && lane * 32 < routing.experts)
            prefetch_to_l1(routing.selection_bias + lane * 32);
        uint32_t best = 0;
        const auto set_key = [&](int e, float value) {
            const uint32_t key = e < routing.experts ? moe_rank_key(value) : 0;
            best = max(best, key);
            if (e < padded)
                keys[e] = key;
        };
        const bool scores = moe_ranks_scores(&routing);
        if (scores && routing.scoring == MOE_SIGMOID && routing.selection_bias) {
            // This division is within two ulps and has no branch, so a batch's sigmoids overlap.
            for_logits([&](int e, float value) {
                set_key(e, __fdividef(1.0f, 1.0f + expf(-value)) +
                               routing.selection_bias[min(e, routing.experts - 1)]);
            });
        } else {
            for_logits(set_key);
            if (seldom(scores || routing.selection_bias))
                best = rank_biased();
        }
        return select(seldom(routing.groups > 1) ? drop_groups() : best);
    }

    MOE_DEVICE float weigh(int id) {
        const float own = logit(max(id, 0));
        if (routing.scoring == MOE_SOFTMAX)
            prepare_softmax();
        float chosen =
            seldom(routing.scoring == MOE_SPARSEMIXER) ? sparsemixer_score(id) : score(own);
        chosen = id < 0 ? 0.0f : chosen;
        return moe_final_weight(&routing, max(id, 0), chosen, warp_sum(chosen));
    }
};

MOE_DEVICE float shared_weight(const moe_shared_weight &shared, int64_t token) {
    return shared.scaling * (shared.gate_logits ? moe_sigmoid(shared.gate_logits[token]) : 1.0f);
}

// One warp's view of a token's experts, one to a lane, from wherever the call has them.
class Picker {
    const moe_choice &c;
    const int64_t token, slot = token * c.routing.top_k + lane_id();
    const bool active = lane_id() < c.routing.top_k;

  public:
    MOE_DEVICE Picker(const moe_choice &choice, int64_t t) : c(choice), token(t) {}

    // Asks L2 for what choose and weigh will read, which is safe before pdl_wait.
    MOE_DEVICE void prefetch() const {
        const auto fetch = [](const void *array, int64_t row, int count, moe_dtype dtype) {
            const int bytes = count * moe_dtype_size(dtype);
            if (array && lane_id() * 128 < bytes)
                prefetch_line(static_cast<const uint8_t *>(array) + row * bytes + lane_id() * 128);
        };
        fetch(c.logits, token, c.routing.experts, c.logits_dtype);
        fetch(c.routing.selection_bias, 0, c.routing.experts, MOE_F32);
        if (c.padding && lane_id() == 0)
            prefetch_line(c.padding + token);
        fetch(c.ids, token, c.routing.top_k, c.ids_dtype);
        fetch(c.weights, token, c.routing.top_k, c.weights_dtype);
    }

    // The expert's id, or -1.
    MOE_DEVICE int choose(void *scratch) const {
        // Nothing branches on this, so its load overlaps those of the logits.
        const bool padding = c.padding && c.padding[token];
        const int64_t id = c.logits  ? WarpRouter(c, token, scratch).choose()
                           : !active ? -1
                           : c.ids   ? moe_load_id(c.ids, c.ids_dtype, slot)
                                     : 0;
        return !padding && id >= 0 && id < MOE_MAX_EXPERTS ? static_cast<int>(id) : -1;
    }

    // The weight of what choose gave. Writes the call's ids_out and weights_out if `report`.
    MOE_DEVICE float weigh(int id, bool report) const {
        if (!c.logits)
            return !active ? 0.0f
                   : c.ids ? load_float(c.weights, c.weights_dtype, slot)
                           : shared_weight(c.shared, token);
        const float weight = WarpRouter(c, token, nullptr).weigh(id);
        if (report && active && c.ids_out)
            c.ids_out[slot] = id;
        if (report && active && c.weights_out)
            c.weights_out[slot] = weight;
        return weight;
    }

    // The sum over the warp of the weights of identity experts.
    MOE_DEVICE float identity_weight(int id, float weight) const {
        const int end = c.routing.experts;
        return warp_sum(id >= end - c.identity_experts && id < end ? weight : 0.0f);
    }
};

// Adds the identity experts' output to columns of a token's sums.
template <int Count>
MOE_DEVICE void add_identity(const moe_states &states, int token, int col, float weight,
                             float (&sums)[Count]) {
    float values[Count];
    load_columns<Count>(states.hidden, token, states.width, col).unpack(states.dtype, values);
#pragma unroll
    for (int i = 0; i < Count; i++)
        sums[i] = weight != 0.0f ? fmaf(weight, values[i], sums[i]) : sums[i];
}

// An id counted from this rank's first expert, or -1 for one that is not here.
MOE_DEVICE int local_expert(int id, int first_expert, int experts) {
    return id >= first_expert && id < first_expert + experts ? id - first_expert : -1;
}

} // namespace moe
