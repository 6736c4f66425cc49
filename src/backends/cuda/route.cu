// Routes every token and counts each local expert's rows. Further blocks meanwhile convert the
// hidden states for the banks that cannot gather them as they are.
#include "backends/cuda/convert.cuh"
#include "backends/cuda/routing.cuh"

namespace moe {
namespace {

constexpr int warps = MOE_ROUTE_THREADS / 32;

// The atomics order an expert's rows differently from run to run, which no result depends on: a
// row's arithmetic is the same wherever it stands.
MOE_DEVICE void route_token(const moe_route_params &p, int token, void *scratch) {
    const bool recorded = p.slots.expert && lane_id() < p.slots.top_k;
    const int slot = token * p.slots.top_k + lane_id();
    const Picker picker(p.choice, token);
    const int id = picker.choose(scratch), expert = local_expert(id, p.first_expert, p.experts);
    const uint32_t rank = recorded && expert >= 0 ? take_ticket(p.counters->rows[expert]) : 0;
    const float weight = picker.weigh(id, true);
    if (recorded)
        p.slots.expert[slot] = expert, p.slots.weight[slot] = weight, p.slots.rank[slot] = rank;
    if (seldom(p.slots.identity)) {
        const float identity = picker.identity_weight(id, weight);
        if (lane_id() == 0)
            p.slots.identity[token] = identity;
    }
}

// For each token, a warp routes it and one converts each span. Mixed like that, routing's
// arithmetic hides under the conversion's loads.
__global__ void __launch_bounds__(MOE_ROUTE_THREADS)
    route(const __grid_constant__ moe_route_params p) {
    extern __shared__ __align__(16) uint8_t scratch[];
    const uint32_t spans = (p.states.width + MOE_SPAN - 1) / MOE_SPAN;
    const uint32_t warp = warp_id(), parts = 1 + p.conversions * spans;
    const uint32_t token = blockIdx.x / parts * warps + warp, part = blockIdx.x % parts;
    pdl_launch_dependents();
    if (token < p.states.tokens && part == 0)
        Picker(p.choice, token).prefetch();
    if (blockIdx.x == 0 && p.slots.expert)
        for (int e = 4 * threadIdx.x; e < p.experts; e += 4 * MOE_ROUTE_THREADS)
            prefetch_line(p.counters->rows[e]);
    pdl_wait();
    if (token >= p.states.tokens)
        return;
    if (part == 0) {
        route_token(p, token, scratch + warp * moe_routing_bytes(p.choice.routing.experts));
    } else {
        const moe_token_rows &to = p.converted[(part - 1) / spans];
        convert(to.bank, p.states, token, (part - 1) % spans * MOE_SPAN, 0, 1.0f,
                to.rows + int64_t{token} * to.row_bytes);
    }
}

} // namespace
} // namespace moe

const void *const moe_route_kernel = reinterpret_cast<const void *>(moe::route);
