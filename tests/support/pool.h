/* A pool of tokens with their right outputs.
 *
 * A token's output does not depend on its batch. So a batch of any size is drawn from a few dozen
 * tokens, every one of its rows is checked, and the slow reference runs once for all token counts
 * and kernels. */
#ifndef MOE_TESTS_SUPPORT_POOL_H
#define MOE_TESTS_SUPPORT_POOL_H

#include "support/suite.h"

enum { ENTRIES = MOE_FROM_IDS + 1 };

/* Which experts round their inputs to FP8: a set of these bits. */
enum { FP8_ROUTED = 1, FP8_SHARED = 2, ROUNDINGS = 4 };

typedef struct answer {
    float *output; /* [count, width] */
    int32_t *ids;  /* [count, k], unless the entry brings them */
    double *norms; /* [count]: what each row's error is measured against */
} answer;

typedef struct pool {
    moe_desc desc; /* in normal form */
    int32_t count, width;

    /* A test may change these until the first check. As drawn, they are exact in every type that
     * they are passed as, no routing hangs on a rounding, and a few ids are not experts. */
    float *hidden, *logits, *weights;
    int32_t *ids;
    bool *unchecked; /* tokens whose output may be anything */

    /* Fills output and ids. By default it is the reference back end, with dummy weights. */
    void (*solve)(struct pool *p, int rounding, moe_entry entry, answer *a);
    const void *solver;

    moe_layer *references[ROUNDINGS];
    answer answers[ROUNDINGS][ENTRIES];
} pool;

/* A `count` of 0 is as many tokens as the reference can run quickly. */
pool pool_create(const moe_desc *desc, int32_t count);
void pool_destroy(pool *p);

/* Drops the answers, after the tokens or the solver's weights have changed. */
void pool_forget(pool *p);

/* What `layer` should give, at its precision. */
const answer *pool_answer(pool *p, const moe_layer *layer, moe_entry entry);

/* The multiply-adds of one token. */
int64_t token_cost(const moe_desc *desc);

#endif
