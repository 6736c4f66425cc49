/* One rank of a layer on several, for tests that run ranks as threads or as processes. */
#ifndef MOE_TESTS_SUPPORT_RANKS_H
#define MOE_TESTS_SUPPORT_RANKS_H

#include "moekit_experimental.h"
#include "support/batch.h"
#include "support/rig.h"

enum { MOST_RANKS = 6, MOST_SLOTS = 32 };

typedef struct spread {
    int32_t tp_size, ep_size;
    int32_t slots; /* 0: no placement */
    int32_t placement[MOST_RANKS * MOST_SLOTS];
} spread;

/* Deals the experts at random, about a third of them to several ranks, with gaps in the rows. */
void draw_placement(spread *s, int32_t experts, uint32_t seed);

typedef struct rank {
    moe_desc desc;
    moe_collectives collectives;
    moe_parallel parallel; /* it counts tokens */
    moe_layer *layer;
    rig rig;
    batch batch;
    int64_t expected_counts[MOE_MAX_EXPERTS];
} rank;

/* Close it even if this fails. The rank and `s` must stay where they are. */
bool rank_open(rank *r, const moe_desc *desc, const spread *s, moe_collectives collectives);
void rank_close(rank *r);

/* Puts a new batch on the device. */
bool rank_load(rank *r, const pool *p, trial t);

/* These take a rank, and are what all ranks do together. They may run in any thread. */
moe_status rank_create(void *argument); /* with dummy weights */
moe_status rank_forward(void *argument);

/* Checks one forward's results, and the counts so far, against those of the whole layer. */
bool rank_check(rank *r, pool *p);

#endif
