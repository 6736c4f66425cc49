/* The two stages that a layer on several ranks adds, as the host and the device both see them. */
#ifndef MOE_CORE_EXCHANGE_H
#define MOE_CORE_EXCHANGE_H

#include "core/numbers.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Where one replica of an expert is. */
typedef struct moe_home {
    uint16_t ep_rank, position;
} moe_home;

/* Counts a call's experts, and turns them into the ids by which this rank knows them. */
typedef struct moe_assignment {
    const void *ids; /* [tokens, top_k] */
    moe_dtype ids_dtype;
    int32_t tokens, top_k, experts;
    int32_t identity_experts; /* their ids follow the others', and stay as they are */
    /* Expert e's replicas are homes[starts[e]] up to homes[starts[e + 1]]. With NULL, there is
     * nothing to do but count. */
    const int32_t *starts;
    const moe_home *homes;
    int32_t ep_rank;
    bool turn_by_ids;      /* so that a token's replica does not depend on its place in the batch */
    int32_t *assigned_ids; /* [tokens, top_k]; -1 where another rank serves */
    int64_t *counts;       /* [experts], or NULL */
} moe_assignment;

/* -1 for an id that is no expert's. */
MOE_INLINE int32_t moe_assignment_expert(const moe_assignment *a, int32_t slot) {
    const int64_t id = moe_load_id(a->ids, a->ids_dtype, slot);
    return id >= 0 && id < a->experts + a->identity_experts ? (int32_t)id : -1;
}

MOE_INLINE moe_home moe_assignment_home(const moe_assignment *a, int32_t token, int32_t expert) {
    int32_t turn = a->turn_by_ids ? 0 : token;
    for (int32_t j = 0; a->turn_by_ids && j < a->top_k; j++)
        turn += 1 + moe_assignment_expert(a, token * a->top_k + j);
    return a->homes[a->starts[expert] + turn % (a->starts[expert + 1] - a->starts[expert])];
}

/* Everything for one of the tokens x top_k slots but the count. Returns the expert to count,
 * or -1. */
MOE_INLINE int32_t moe_assign_slot(const moe_assignment *a, int32_t slot) {
    const int32_t expert = moe_assignment_expert(a, slot);
    const bool has_weights = expert >= 0 && expert < a->experts;
    if (a->starts && has_weights) {
        const moe_home home = moe_assignment_home(a, slot / a->top_k, expert);
        a->assigned_ids[slot] = home.ep_rank == a->ep_rank ? home.position : -1;
    } else if (a->starts) {
        a->assigned_ids[slot] = expert;
    }
    return has_weights ? expert : -1;
}

/* output[i] = the sum over r of parts[r x count + i], in F32 and in that order. The count is a
 * multiple of 8. */
typedef struct moe_rank_sum {
    const void *parts;
    void *output;
    int64_t count;
    int32_t ranks;
    moe_dtype dtype;
} moe_rank_sum;

MOE_INLINE void moe_sum_element(const moe_rank_sum *s, int64_t i) {
    float sum = -0.0f;
    for (int32_t r = 0; r < s->ranks; r++)
        sum += moe_load_float(s->parts, s->dtype, r * s->count + i);
    moe_store_float(s->output, s->dtype, i, sum);
}

/* Each stage is given at least one slot or element. */
typedef struct moe_exchange_stages {
    moe_status (*load)(void); /* may be NULL */
    moe_status (*assign)(const moe_device *device, const moe_assignment *a, void *stream);
    moe_status (*sum)(const moe_device *device, const moe_rank_sum *s, void *stream);
} moe_exchange_stages;

/* These are only in a build with CUDA. */
extern const moe_exchange_stages moe_gpu_exchange_stages;
extern const void *const moe_assign_kernel;
extern const void *const moe_sum_kernels[2]; /* a thread to an element, or to 16 aligned bytes */

enum { MOE_EXCHANGE_THREADS = 256 };

#ifdef __cplusplus
}
#endif
#endif
