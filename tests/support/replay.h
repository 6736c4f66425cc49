/* Calls that run from a captured graph. */
#ifndef MOE_TESTS_SUPPORT_REPLAY_H
#define MOE_TESTS_SUPPORT_REPLAY_H

#include "support/batch.h"
#include "support/neighbour.h"
#include "support/streams.h"

/* A step: runs the batch from `g`, and checks it. A `g` that is all zero captures the call first;
 * later batches must have the same shape. */
bool replay_batch(pool *p, const moe_layer *layer, const batch *b, graph *g);

enum { GRAPH_CALLS = 3, MOST_STREAMS = 4 };

typedef struct replay_plan {
    moe_entry entry;
    const int64_t *tokens; /* of each of the graph's calls */
    int streams, replays;  /* the second is for each stream */
    neighbour *beside;     /* or NULL */
} replay_plan;

/* On each stream, in a thread of its own and with its own context and workspace, replays a graph
 * of calls that share that workspace. The tokens and their routing change between replays and
 * nothing is waited for. Every replay must give the bits of a plain run, which is checked against
 * the pool's answers. Returns how many did. */
int check_replays(pool *p, const moe_layer *layer, replay_plan plan);

#endif
