/* Batches drawn from a pool, and the checking of their outputs. */
#ifndef MOE_TESTS_SUPPORT_BATCH_H
#define MOE_TESTS_SUPPORT_BATCH_H

#include "support/layers.h"
#include "support/pool.h"

typedef struct trial {
    int64_t tokens;
    moe_entry entry;
    moe_dtype float_dtype, ids_dtype; /* the first is that of logits or weights */
    bool export_routing;              /* ask for ids_out and weights_out */
    size_t workspace_size;            /* 0: enough for one pass */
    const int32_t *picks;             /* each row's token; NULL to draw them */
    uint32_t seed;                    /* of that draw */
} trial;

typedef struct batch {
    moe_call call; /* its arrays are on the host */
    int32_t *picks;
    size_t output_bytes;
} batch;

/* Picks for a trial: the first `count` tokens in order, over and over. They are scratch memory. */
const int32_t *in_turn(int32_t count, int64_t tokens);

batch batch_create(const pool *p, trial t);
void batch_destroy(batch *b);

/* The relative L2 error that the layer's precision allows a batch. One row may have four times
 * that, and one value ten times, against its row's RMS. */
double tolerance_of(const moe_layer *layer);

/* Compares `tokens` rows of `dtype` with their tokens' answers. */
bool check_rows(const pool *p, const answer *a, const int32_t *picks, int64_t tokens,
                const void *output, moe_dtype dtype, double tolerance);

/* Whether one row's ids are experts, each at most once. */
bool check_distinct(const int32_t *ids, int32_t top_k, int32_t experts, int64_t row);

/* Whether two outputs have the same bits. */
bool check_same_bits(const pool *p, const void *output, const void *wanted, int64_t tokens);

bool check_batch(pool *p, const moe_layer *layer, const batch *b);

/* A step: runs the batch, and checks it. */
bool run_batch(pool *p, const moe_layer *layer, const batch *b);

/* The same with a batch of its own. If the layer lacks the entry, F32 logits stand in. */
bool run_trial(pool *p, const moe_layer *layer, trial t);

/* Trials over token counts, entries and their types. `variant` varies how those are paired. */
void run_sweep(pool *p, const walk *w, uint32_t variant);

/* That sweep for every kernel, with dummy weights. */
void check_layer(const char *label, const moe_desc *desc);

#endif
