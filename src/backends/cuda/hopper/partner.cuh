// The other block of a cluster of two, as a producer warp sees it.
//
// Where experts have several token tiles, power limits the clock, and each tile's reading the
// weights from L2 again spends some. So two blocks take consecutive tickets, and where those name
// the same weights, each block fetches half of them for both.
#pragma once

#include "backends/cuda/pipeline.cuh"

namespace moe {

class ClusterPartner {
    const Mailboxes &boxes;
    uint32_t sent = 0;

    static MOE_DEVICE uint32_t remote(uint32_t address) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank() ^ 1));
        return address;
    }

  public:
    static constexpr bool possible = true;

    MOE_DEVICE explicit ClusterPartner(const Mailboxes &own) : boxes(own) {}

    static MOE_DEVICE uint32_t rank() { return blockIdx.x % 2; }

    // By every thread. Afterwards both blocks' barriers are ready.
    static MOE_DEVICE void meet() {
        asm volatile("fence.mbarrier_init.release.cluster;\n"
                     "barrier.cluster.arrive.relaxed.aligned;\n"
                     "barrier.cluster.wait.aligned;" ::
                         : "memory");
    }

    // Waits for the partner's own call, and returns its message. Both blocks make the same number
    // of calls, so neither ends while the other can still write to it.
    MOE_DEVICE uint2 exchange(uint2 message = {}) {
        const uint32_t barrier = shared_address(boxes.delivered + sent % 2),
                       box = shared_address(boxes.message + sent % 2);
        if (elected())
            asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
                         " [%0], {%1, %2}, [%3];\n"
                         "mbarrier.arrive.expect_tx.shared.b64 _, [%4], 8;" ::"r"(remote(box)),
                         "r"(message.x), "r"(message.y), "r"(remote(barrier)), "r"(barrier)
                         : "memory");
        barrier_wait(barrier, sent++ / 2 % 2);
        return load_shared_2(box);
    }

    // This block's half of a copy that both make. It lands at the same place in each, on the same
    // barrier.
    static MOE_DEVICE void copy_half(const Copy &c, uint32_t barrier) {
        const uint32_t bytes = c.bytes / 2, offset = rank() * bytes;
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1], %2, [%3], 3;" ::"r"(c.to + offset),
                     "l"(c.from + offset), "r"(bytes), "r"(barrier)
                     : "memory");
    }
};

} // namespace moe
