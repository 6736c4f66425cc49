/* The kernels' parameters and shared-memory maps, and their addresses for the host's launches. */
#ifndef MOE_BACKENDS_CUDA_PARAMS_H
#define MOE_BACKENDS_CUDA_PARAMS_H

#include "backends/cuda/layout.h"
#include "backends/cuda/lora_params.h"
#include "core/cache.h"
#include "formats/view.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    MOE_DECODE_TOKENS = 8,
    MOE_DECODE_THREADS = 512,
    MOE_DECODE_STAGERS = 7, /* the warps that bring its tokens */
    MOE_GROUPED_THREADS = 384,
    MOE_ROUTER_THREADS = 512,
    MOE_ROUTE_THREADS = 128,
    MOE_HELPER_THREADS = 256, /* of pack, dispatch, combine and norm */
    MOE_SPAN = 1024,          /* columns that a warp converts at a time */
    MOE_MAX_STAGES = 24,
    /* What follows the ring in shared memory: barriers, the work queue and a kernel's tables. */
    MOE_GROUPED_CONTROL = 1024,
    MOE_FP8_CONTROL = 3072,
    MOE_DECODE_CONTROL = 8192,
    /* The router product's tiles, in tokens and experts. */
    MOE_ROUTER_SMALL_TOKENS = 16,
    MOE_ROUTER_SMALL_EXPERTS = 8,
    MOE_ROUTER_LARGE_TOKENS = 32,
    MOE_ROUTER_LARGE_EXPERTS = 32,
};

typedef struct moe_decode_counters {
    uint32_t ticket[2][32]; /* by product */
    uint32_t chunks_emptied[32], blocks_done[32];
} moe_decode_counters;

/* The context's memory. */
typedef struct moe_counters {
    /* Rows per local expert. A sector each, so that their atomics do not queue on one line. */
    uint32_t rows[MOE_MAX_EXPERTS][8];
    moe_decode_counters decode[2]; /* the routed experts' and the shared one's */
} moe_counters;

typedef struct moe_gpu_bank {
    moe_gpu_layout layout;
    const uint8_t *packed;
    const uint8_t *const *copies; /* with a cache: by expert, where to read it instead, or NULL */
    int32_t first_expert, experts, hidden;
    moe_nonlinearity activation;
    bool weight_on_input;
} moe_gpu_bank;

/* The hidden states, and the output, which has their shape and type. */
typedef struct moe_states {
    const void *hidden;
    void *output;
    moe_dtype dtype;
    int32_t tokens, width;
} moe_states;

/* The shared expert's weight: `scaling`, times the sigmoid of the token's gate logit if any. */
typedef struct moe_shared_weight {
    const float *gate_logits;
    float scaling;
} moe_shared_weight;

/* Where each token's experts come from: logits, the caller's ids, or with neither, the shared
 * expert. */
typedef struct moe_choice {
    moe_routing routing;
    const void *logits, *ids, *weights;
    const bool *padding;      /* or NULL: tokens that get no routed experts */
    int32_t identity_experts; /* how many of the last ids this rank adds as identity experts */
    moe_shared_weight shared;
    moe_dtype logits_dtype, ids_dtype, weights_dtype;
    int32_t *ids_out;
    float *weights_out;
} moe_choice;

/* Shared memory that a warp needs to route a token. */
MOE_INLINE int moe_routing_bytes(int experts) {
    return ((experts + 31) / 32 * 32 * 2 + 64) * 4;
}

/* A ring of stages in shared memory. A stage holds one step: the codes of two warpgroup tiles from
 * offset 0, and at these offsets the rest. */
typedef struct moe_ring_shape {
    int32_t stages, stage_bytes;
    int32_t tokens, token_scales, scales, row_terms;
} moe_ring_shape;

/* Some of an expert's rows. Tiles that read the same weights form a raster group. */
typedef struct __attribute__((aligned(16))) moe_token_tile {
    int32_t expert, first_row, rows;
    int16_t raster_rank, raster_size;
} moe_token_tile;

/* A bank's assignments of tokens to experts, as rows sorted by expert, and the buffers that those
 * index. */
typedef struct moe_rows {
    int32_t capacity;
    int32_t tile_rows; /* the most in a token tile */
    /* If not 0, tiles get this many rather than even shares. An expert's last may have fewer, or
     * its last two may have more. */
    int32_t full_rows;
    moe_token_tile *tiles;
    uint32_t *tile_count, *ticket;
    uint32_t *tiles_done; /* for each token tile, its finished tiles of the first product */
    /* The first product reads row r at input + 16 x source[r]: input_bytes, then for FP8 a scale
     * for each step. */
    uint32_t *source;
    const uint8_t *input;
    int32_t input_bytes;
    uint8_t *h;      /* [step][capacity][128 bytes], swizzled within each token tile */
    float *h_scales; /* [step][capacity], for FP8 */
    uint8_t *y;      /* [capacity][y_bytes] */
    int32_t y_bytes;
} moe_rows;

/* For each of the T x k slots: */
typedef struct moe_slots {
    int32_t top_k;
    int32_t *expert; /* local, or -1 */
    int32_t *rank;   /* among its expert's rows */
    int32_t *row;    /* or -1 */
    float *weight;
    float *identity; /* or NULL: for each token, the sum of its identity experts' weights */
} moe_slots;

typedef struct moe_pack_params {
    moe_gpu_layout layout;
    moe_expert_views views;
    uint8_t *packed;
} moe_pack_params;

typedef struct moe_router_params {
    moe_states states;
    const void *weight, *shared_gate; /* the gate is treated as expert number `experts` */
    const float *bias;
    moe_dtype dtype;
    int32_t experts;
    void *logits; /* [T, experts] */
    moe_dtype logits_dtype;
    bool add; /* to what `logits` holds */
    float *gate_logits;
} moe_router_params;

/* The hidden states, converted for a bank. */
typedef struct moe_token_rows {
    moe_gpu_bank bank;
    uint8_t *rows;
    int32_t row_bytes;
} moe_token_rows;

typedef struct moe_route_params {
    moe_choice choice;
    moe_states states;
    int32_t first_expert, experts;
    int32_t conversions;
    moe_token_rows converted[2];
    moe_slots slots; /* without arrays for routing alone */
    moe_counters *counters;
} moe_route_params;

/* What dispatch makes of the hidden states. */
typedef enum moe_preparation {
    MOE_PREPARE_NOTHING,  /* the product gathers them as they are */
    MOE_PREPARE_TOKENS,   /* one converted row for each token */
    MOE_PREPARE_BY_SCALE, /* likewise, and one more for a slot with another static scale */
    MOE_PREPARE_SLOTS,    /* one for each slot, kept in its row of y until that is written */
} moe_preparation;

typedef struct moe_dispatch_params {
    moe_gpu_bank bank;
    moe_states states;
    moe_slots slots; /* without arrays for the shared expert, where row = token */
    moe_rows rows;
    moe_preparation preparation;
    int32_t token_row_bytes;
    const moe_counters *counters;
    bool rehearses;        /* the launch overlaps the one before it, and so has time to spare */
    bool caches_row;       /* the launch has shared memory for a token's hidden states */
    moe_cached_bank cache; /* if it has a state, this launch fetches the missing experts */
    moe_row_tag *tags;     /* or NULL: filled in for each row, from the next two */
    const int32_t *token_adapters;
    int32_t adapters;
} moe_dispatch_params;

typedef struct moe_grouped_params {
    moe_gpu_bank bank;
    moe_rows rows;
    moe_ring_shape ring;
    int32_t lookahead;  /* steps before a tile's end at which the next is claimed */
    bool independent;   /* of the kernel just before it, which had waited for the dispatch */
    bool clustered;     /* its blocks are launched in clusters of two */
    bool prefetches;    /* the weights of the tasks that it is likely to begin with */
    int32_t tile_parts; /* what tiles_done reaches when the second product may read a tile */
    moe_grouped_lora lora;
} moe_grouped_params;

typedef struct moe_shrink_params {
    moe_gpu_bank bank;
    moe_states states;
    moe_slots slots;
    moe_rows rows;
    moe_grouped_lora lora;
    int32_t parts, slices; /* a tile's blocks: by pieces, and by shrunk values or matrices */
} moe_shrink_params;

typedef struct moe_lora_sort_params {
    moe_rows rows;
    moe_row_tag *tags;
    int32_t *slot_rows;
} moe_lora_sort_params;

typedef struct moe_combine_params {
    moe_states states;
    moe_slots slots;
    bool weighted;
    const uint8_t *y, *shared_y; /* either may be NULL */
    moe_dtype y_dtype, shared_dtype;
    int32_t y_bytes;
    moe_shared_weight shared;
    moe_counters *counters;
    int32_t experts;
    bool discards; /* y, once it has been read */
    /* For moe_adapted_combine_kernel: what down's adapters add to y, in the states' type. */
    const uint8_t *deltas;
    int32_t delta_bytes;
} moe_combine_params;

/* Block b asks L2 for `bytes` at first + b x stride. */
typedef struct moe_prefetch {
    const uint8_t *first;
    int64_t stride;
    uint32_t bytes;
} moe_prefetch;

typedef struct moe_decode_params {
    moe_gpu_bank bank;
    moe_states states;
    moe_choice choice;
    moe_ring_shape ring;
    /* Experts per token: top_k, or one more for a shared expert that follows the bank's last. */
    int32_t positions;
    int32_t in_flight; /* the most stages that are being loaded at once */
    bool whole_sums;   /* as decode_plan.cuh says */
    bool halves[2];    /* with those, by product: each warpgroup tile counts as a tile */
    /* Each product's F32 sums, 256 rows at a time. A sum's first part is at heads[slot][tile], or
     * [token][tile] if it is over all experts, and its later ones at tails[token][chunk]. */
    float *heads[2], *tails[2];
    const float *addend; /* or NULL: [T, H], added to the output */
    float *sums;         /* or NULL: [T, H], written instead of the output */
    /* Of the shared expert, whose weights are the only ones known to be needed before routing. */
    moe_prefetch prefetch;
    moe_decode_counters *counters;
    /* Two launches may run side by side. The first then lets the second start only once their
     * inputs are ready, and the second waits for nothing but `addend`. */
    bool leads, follows;
    moe_cached_bank cache; /* without a state for resident experts */
    moe_decode_lora lora;
} moe_decode_params;

/* A codec's kernels in one back end. */
typedef struct moe_gemm_kernels {
    const void *grouped, *decode;
    int32_t tile_rows; /* the most tokens in a tile that its registers allow */
    /* A tile with more than swapped_rows costs as much as one with full_rows, if that is not 0. */
    int32_t swapped_rows, full_rows;
    bool clusters; /* whether grouped blocks can share their weights in clusters of two */
    /* For calls with adapters or pre-activations. They may be the same as the first two. */
    const void *adapted_grouped, *adapted_decode;
    int32_t adapted_rows;     /* their tile_rows */
    const void *whole_decode; /* for whole_sums; likewise */
} moe_gemm_kernels;

extern const void *const moe_pack_kernel, *const moe_route_kernel;
extern const void *const moe_dispatch_kernel, *const moe_combine_kernel, *const moe_norm_kernel;
/* By what they read. */
enum { MOE_SHRINK_HIDDEN, MOE_SHRINK_H, MOE_SHRINK_FP8_H, MOE_SHRINKS };
extern const void *const moe_shrink_kernels[MOE_SHRINKS], *const moe_lora_sort_kernel;
extern const void *const moe_adapted_combine_kernel;
/* Only with `hopper`: for BF16 and F16, and then as above. */
extern const void *const moe_delta_kernels[2][MOE_SHRINKS];
/* By the types of hidden states and weights, and then for small or large tiles. */
enum { MOE_ROUTER_BF16, MOE_ROUTER_F16, MOE_ROUTER_BF16_F32, MOE_ROUTER_ANY, MOE_ROUTERS };
extern const void *const moe_router_kernels[MOE_ROUTERS][2];

#ifdef __cplusplus
}
#endif
#endif
