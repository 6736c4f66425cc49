// Routes every token, and counts each local expert's rows.
#include "backends/cuda/routing.cuh"

namespace moe {
namespace {

// A warp to a token. The atomics order an expert's rows differently from run to run, which no
// result depends on: a row's arithmetic is the same wherever it stands.
__global__ void __launch_bounds__(MOE_ROUTE_THREADS)
    route(const __grid_constant__ moe_route_params p) {
    extern __shared__ __align__(16) uint8_t scratch[];
    let_successor_start();
    wait_for_predecessor();
    const int token = blockIdx.x * (MOE_ROUTE_THREADS / 32) + warp_id();
    if (token >= p.tokens)
        return;
    const Pick pick =
        pick_experts(p.choice, token, p.first_expert, p.experts,
                     scratch + warp_id() * moe_routing_bytes(p.choice.routing.experts), true);
    if (!p.slots.expert || lane_id() >= p.slots.top_k)
        return;
    const int slot = token * p.slots.top_k + lane_id();
    p.slots.expert[slot] = pick.id;
    p.slots.weight[slot] = pick.weight;
    if (pick.id >= 0)
        p.slots.rank[slot] = atomicAdd(p.counters->rows[pick.id], 1);
}

} // namespace
} // namespace moe

const void *const moe_route_kernel = reinterpret_cast<const void *>(moe::route);
