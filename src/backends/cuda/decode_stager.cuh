// The decode kernel's tokens on their way into the ring: hidden states for the first product, and
// for the second, activations, which each reader computes once their sums are whole.
#pragma once

#include "backends/cuda/activation.cuh"
#include "backends/cuda/decode_plan.cuh"

namespace moe {

// One warp's work on one step of a group, with `count` columns to a lane.
template <class Codec>
class Stager {
    static constexpr int count = Codec::fp8 ? 4 : 2, quads = count / 2;
    // Tokens whose loads go out together. FP8 steps are long enough without.
    static constexpr int batch = Codec::fp8 ? 1 : 4;

    const moe_decode_params &p;
    const Groups &groups;
    const int gemm, group, col;
    const bool gated = p.bank.layout.gated;
    // An ungated tile has a lane's four FP8 columns in one quad, and its second goes unused.
    const int quad = gated ? col / 2 : col / 4, tile = quad / 64;
    const bool exists = quad / MOE_QUADS < p.bank.layout.gemm[MOE_GEMM_UP].pairs;
    const PartialSums partial = {p, MOE_GEMM_UP};

    // A token's hidden states, or the first parts of its sums.
    struct Loaded {
        Halves<count> input;
        float4 sums[quads];
    };

    MOE_DEVICE int position(int token) const { return groups.position[group][token] - 1; }

    MOE_DEVICE void load(int token, Loaded &loaded) const {
        if (gemm == MOE_GEMM_UP)
            loaded.input = load_columns<count>(p.states.hidden, token, p.states.width, col,
                                               input_order(p.bank, groups.expert[group]));
        else if (exists)
            partial.load_heads(token * p.positions + position(token), tile, quad % 64, loaded.sums);
    }

    MOE_DEVICE void activate(const float4 (&sums)[quads], float (&values)[count]) const {
        if (gated)
            return with_gated_activation(p.bank.activation, [&](auto activation) {
#pragma unroll
                for (int q = 0; q < quads; q++) {
                    values[2 * q] = activation(sums[q].x, sums[q].z);
                    values[2 * q + 1] = activation(sums[q].y, sums[q].w);
                }
            });
        const float four[4] = {sums[0].x, sums[0].y, sums[0].z, sums[0].w};
#pragma unroll
        for (int i = 0; i < count; i++)
            values[i] = squared_relu(count == 2 && col % 4 ? four[(i + 2) % 4] : four[i]);
    }

    MOE_DEVICE void complete(int token, Loaded &loaded, Division::Parts parts,
                             float (&values)[count]) const {
        if (gemm == MOE_GEMM_DOWN) {
            if (exists)
                partial.add_tails<quads, 8>(token, quad % 64, parts, loaded.sums);
            return activate(loaded.sums, values);
        }
        loaded.input.unpack(p.states.dtype, values);
#pragma unroll
        for (float &value : values)
            value *= p.bank.weight_on_input ? groups.weight[token][position(token)] : 1.0f;
    }

    static MOE_DEVICE void store(const Ring &ring, int token, const float (&values)[count],
                                 float fixed) {
        const uint32_t to = ring.stage() + ring.shape.tokens + moe_swizzled(token, 4 * lane_id());
        if constexpr (Codec::fp8) {
            const float scale = input_scale(values, fixed);
            store_shared(to, pack_e4m3(values, __frcp_rn(scale)));
            if (lane_id() == 0)
                store_shared(ring.stage() + ring.shape.token_scales + token_scale_offset(token),
                             __float_as_uint(scale));
        } else {
            store_shared(to, Codec::Half::pack(values[0], values[1]));
        }
    }

  public:
    MOE_DEVICE Stager(const moe_decode_params &params, const Groups &g, int product, int index,
                      int step)
        : p(params), groups(g), gemm(product), group(index), col((step * 32 + lane_id()) * count) {}

    // Calls `before_loads` as late as it can, since that may wait for the first product.
    template <class Wait>
    MOE_DEVICE void stage(const Ring &ring, const Division &up, Wait before_loads) const {
        const float fixed = Codec::fp8 ? static_scale(p.bank, groups.expert[group], gemm) : 0.0f;
        const Division::Parts parts =
            gemm == MOE_GEMM_DOWN ? up.parts(group * up.tiles + tile) : Division::Parts{};
        uint32_t members =
            __ballot_sync(all_lanes, lane_id() < MOE_DECODE_TOKENS && position(lane_id()) >= 0);
        before_loads();
        while (members) {
            Loaded loaded[batch] = {};
            uint32_t rest = members;
#pragma unroll
            for (int i = 0; i < batch && rest; i++, rest &= rest - 1)
                load(__ffs(rest) - 1, loaded[i]);
#pragma unroll 1
            for (; members != rest; members &= members - 1) {
                float values[count];
                complete(__ffs(members) - 1, loaded[0], parts, values);
                ring.wait_empty();
                store(ring, __ffs(members) - 1, values, fixed);
#pragma unroll
                for (int i = 1; i < batch; i++)
                    loaded[i - 1] = loaded[i];
            }
        }
    }
};

} // namespace moe
