// Routing by one warp for one token: moe_route_token's results, without its k dependent passes.
#pragma once

#include "backends/cuda/numbers.cuh"
#include "backends/cuda/params.h"

namespace moe {

// Lane j < k holds a token's j-th expert; the others hold id -1.
struct Pick {
    int id;
    float weight;
};

MOE_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int offset = 16; offset; offset /= 2)
        value += __shfl_xor_sync(all_lanes, value, offset);
    return value;
}

// Lane l owns experts l, l + 32 and so on.
class WarpRouter {
    const moe_routing &routing;
    const int lane = lane_id(), padded = (routing.experts + 31) / 32 * 32;
    uint32_t *const keys, *const spare = keys + padded, *const lanes = spare + padded;

    // How many of `count` keys go before the one at `index`.
    static MOE_DEVICE int rank_of(const uint32_t *list, int count, int index) {
        const uint32_t key = list[index];
        int rank = 0;
#pragma unroll 4
        for (int i = 0; i < count; i++)
            rank += list[i] > key || (list[i] == key && i < index);
        return rank;
    }

    MOE_DEVICE void drop_groups() const {
        const int members = routing.experts / routing.groups;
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
        __syncwarp();
        uint32_t dropped = 0; // bit i: group 32 i + lane
        for (int g = lane; g < routing.groups; g += 32)
            dropped |= uint32_t{rank_of(spare, routing.groups, g) >= routing.kept_groups} << g / 32;
        for (int e = lane; e < padded; e += 32) {
            const int g = min(e / members, routing.groups - 1);
            if (__shfl_sync(all_lanes, dropped, g % 32) >> g / 32 & 1)
                keys[e] = 0;
        }
    }

    // The k-th largest of the lanes' own best keys is a floor for the k best of all, and leaves
    // few more than k candidates, which are then ranked by counting.
    MOE_DEVICE int select() const {
        uint32_t best = 0;
#pragma unroll 4
        for (int e = lane; e < padded; e += 32)
            best = max(best, keys[e]);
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
        for (int e = lane; e < padded; e += 32) {
            const uint32_t key = keys[e], kept = __ballot_sync(all_lanes, key >= floor);
            const int at = count + __popc(kept & ((1U << lane) - 1));
            __syncwarp();
            if (key >= floor)
                keys[at] = key, spare[at] = e;
            count += __popc(kept);
        }
        __syncwarp();
        uint32_t *chosen = lanes + 32;
        for (int c = lane; c < count; c += 32) {
            const int rank = rank_of(keys, count, c);
            if (rank < routing.top_k)
                chosen[rank] = spare[c];
        }
        __syncwarp();
        return lane < routing.top_k ? static_cast<int>(chosen[lane]) : -1;
    }

    template <class Logit>
    MOE_DEVICE float sparsemixer_score(Logit logit, int id) const {
        float score = 0.0f;
        uint32_t taken = 0; // bit i: expert 32 i + lane
        for (int j = 0; j < routing.top_k; j++) {
            const int winner = __shfl_sync(all_lanes, id, j);
            float total = 0.0f;
            for (int e = lane; e < routing.experts; e += 32)
                if (!(taken >> e / 32 & 1))
                    total += moe_sparsemixer_term(logit(e), logit(winner), routing.noise);
            total = warp_sum(total);
            score = lane == j ? 1.0f / total : score;
            taken |= uint32_t{winner % 32 == lane} << winner / 32;
        }
        return score;
    }

  public:
    // `scratch` is moe_routing_bytes of shared memory.
    MOE_DEVICE WarpRouter(const moe_routing &r, void *scratch)
        : routing(r), keys(static_cast<uint32_t *>(scratch)) {}

    MOE_DEVICE Pick route(const void *logits, moe_dtype dtype, int64_t token) const {
        const auto logit = [&](int e) {
            return load_float(logits, dtype, token * routing.experts + e);
        };
        const bool by_score = moe_ranks_scores(&routing);
        // Loads go out eight at a time, since their latency is most of a decode step's routing.
        uint32_t top = 0;
        for (int first = lane; first < padded; first += 256) {
            float values[8], biases[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int e = min(first + 32 * i, routing.experts - 1);
                values[i] = logit(e);
                biases[i] = routing.selection_bias ? routing.selection_bias[e] : 0.0f;
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int e = first + 32 * i;
                const uint32_t key = e < routing.experts ? moe_rank_key(values[i]) : 0;
                top = max(top, key);
                if (e < padded)
                    keys[e] = key, spare[e] = __float_as_uint(biases[i]);
            }
        }
        float peak = 0.0f, total = 0.0f;
        if (routing.scoring == MOE_SOFTMAX) {
            peak = moe_rank_value(__reduce_max_sync(all_lanes, top));
#pragma unroll 4
            for (int e = lane; e < routing.experts; e += 32)
                total += expf(moe_rank_value(keys[e]) - peak);
            total = warp_sum(total);
        }
        for (int e = lane; by_score && e < routing.experts; e += 32)
            keys[e] =
                moe_rank_key(moe_score(routing.scoring, moe_rank_value(keys[e]), peak, total) +
                             __uint_as_float(spare[e]));
        __syncwarp();
        if (routing.groups > 1)
            drop_groups();

        const int id = select();
        float score = routing.scoring == MOE_SPARSEMIXER
                          ? sparsemixer_score(logit, id)
                          : moe_score(routing.scoring, logit(max(id, 0)), peak, total);
        score = id < 0 ? 0.0f : score;
        return {id, moe_final_weight(&routing, max(id, 0), score, warp_sum(score))};
    }
};

MOE_DEVICE float shared_weight(const float *gate_logits, int64_t token) {
    return gate_logits ? moe_sigmoid(gate_logits[token]) : 1.0f;
}

// A token's experts, from wherever the call has them, with ids counted from `first_expert` and -1
// for one that is not here. Writes the call's ids_out and weights_out if `report`.
MOE_DEVICE Pick pick_experts(const moe_choice &c, int64_t token, int first_expert, int experts,
                             void *scratch, bool report) {
    const bool active = lane_id() < c.routing.top_k;
    const int64_t slot = token * c.routing.top_k + lane_id();
    int64_t id = -1;
    float weight = 0.0f;
    if (c.logits) {
        const Pick pick = WarpRouter(c.routing, scratch).route(c.logits, c.logits_dtype, token);
        id = pick.id, weight = pick.weight;
        if (report && active && c.ids_out)
            c.ids_out[slot] = pick.id;
        if (report && active && c.weights_out)
            c.weights_out[slot] = weight;
    } else if (active && c.ids) {
        id = moe_load_id(c.ids, c.ids_dtype, slot);
        weight = load_float(c.weights, c.weights_dtype, slot);
    } else if (active) {
        id = 0, weight = shared_weight(c.gate_logits, token);
    }
    const bool here = id >= first_expert && id < first_expert + experts;
    return {here ? static_cast<int>(id) - first_expert : -1, weight};
}

} // namespace moe
