/* Sizes that the host settles before a launch. */
#ifndef MOE_BACKENDS_CUDA_PLAN_H
#define MOE_BACKENDS_CUDA_PLAN_H

#include "backends/cuda/params.h"
#include "core/kernel.h"

moe_gpu_bank moe_gpu_bank_of(const moe_bank *bank);

/* The ring with the most stages of `tokens` tokens that fit in `bytes`. */
moe_ring_shape moe_ring_for(const moe_gpu_layout *layout, int32_t tokens, int32_t bytes);

/* The most tokens in a tile, for a pass whose experts expect `mean_rows` and rarely have more than
 * `most_rows`. `limit` is the kernel's, and `bytes` the ring's. */
int32_t moe_tile_rows(const moe_gpu_layout *layout, int64_t mean_rows, int64_t most_rows,
                      int32_t limit, int32_t bytes);

moe_ring_shape moe_grouped_ring(const moe_gpu_bank *bank, const moe_rows *rows, int64_t mean_rows,
                                int32_t blocks, int32_t bytes);
moe_ring_shape moe_decode_ring(const moe_gpu_layout *layout, int32_t bytes);

/* Decode routes its tokens in the ring's stages, so those must be large enough. */
moe_status moe_check_routing_scratch(const moe_gpu_layout *layout, const moe_layer_spec *spec);

/* The most stages that a decode block should be loading at once. */
int32_t moe_decode_in_flight(const moe_gpu_layout *layout, const moe_ring_shape *ring,
                             int32_t slots, int32_t blocks);

/* Turns a decode launch, planned as usual, into a batch-invariant one. */
void moe_plan_whole_sums(moe_decode_params *p, int32_t blocks);

/* How many multiprocessors the shared expert's decode launch gets beside the routed experts', or 0
 * if each should have them all in turn. */
int32_t moe_decode_shared_blocks(const moe_layer_spec *spec, int32_t tokens);

/* Round `nth` of asking for the first product's weights of a bank's first expert. */
moe_prefetch moe_decode_prefetch(const moe_bank *bank, int32_t blocks, int32_t nth);

static inline size_t moe_most_token_tiles(int32_t experts, int64_t rows) {
    return (size_t)(rows / 16 + moe_min(experts, rows));
}

bool moe_worth_discarding(const moe_rows *rows);

/* A bank's part of the grouped path's workspace. */
typedef struct moe_bank_buffers {
    moe_rows rows;
    moe_preparation preparation;
    uint8_t *token_rows;
    int32_t token_row_bytes;
} moe_bank_buffers;

/* A bank's part of the decode path's workspace. */
typedef struct moe_decode_buffers {
    float *heads[2], *tails[2];
} moe_decode_buffers;

/* The workspace. The decode and grouped paths share all but the logits. */
typedef struct moe_buffers {
    float *logits, *gate_logits;
    moe_decode_buffers decode[2]; /* as in moe_counters */
    float *routed_sums;
    moe_slots slots;
    moe_bank_buffers routed, shared;
    moe_row_tag *tags; /* these two are for adapters, and the routed experts' rows */
    uint16_t *shrunk;
    size_t bytes;
} moe_buffers;

/* With no workspace, only `bytes` means anything. */
moe_buffers moe_buffers_for(const moe_layer_spec *spec, int64_t tokens, void *workspace);

#endif
