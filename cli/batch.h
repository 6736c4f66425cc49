/* The arrays of one or more calls of a layer, in a machine's memory. */
#ifndef CLI_BATCH_H
#define CLI_BATCH_H

#include "machine.h"

/* Each call has its own run of `tokens` rows. All share the workspace. */
typedef struct batch {
    machine machine; /* a copy, with which the arrays can be freed after it has closed */
    moe_dtype dtype;
    int64_t width, experts, top_k; /* the lengths of rows */
    int64_t tokens, calls, rows;
    void *hidden, *output;
    float *logits, *weights;
    int32_t *ids;
    void *workspace;
    size_t hidden_bytes, logits_bytes, routing_bytes, workspace_bytes;
} batch;

/* `layer` was made from `desc`. Destroy the batch even if this fails; a zeroed one may be too. */
bool batch_create(batch *b, const machine *m, const moe_desc *desc, const moe_layer *layer,
                  int64_t tokens, int64_t calls);
void batch_destroy(batch *b);

/* Routes every call into `ids` and `weights`. The ids entry gets them from the logits. */
bool batch_route(const batch *b, const moe_layer *layer, moe_entry entry);

/* Fills the output and the workspace with NaN. */
bool batch_poison(const batch *b);

/* A job's argument: `per_job` calls, going round the batch's calls and the layers. */
typedef struct forward {
    const batch *batch;
    moe_layer *const *layers;
    int64_t layer_count, per_job, next;
    moe_entry entry;
    bool keep_routing; /* in the batch's ids and weights */
} forward;

job forward_job(forward *f);

const char *entry_name(moe_entry entry);

#endif
