/* Ranks as threads of one process, with collectives that copy between them on any device. */
#ifndef MOE_TESTS_SUPPORT_RANK_THREADS_H
#define MOE_TESTS_SUPPORT_RANK_THREADS_H

#include "support/ranks.h"

#include <pthread.h>

typedef struct rank_threads {
    int32_t count;
    rank ranks[MOST_RANKS];
    const char *failure; /* if set, what every collective fails with */
    /* Of the latest ranks_do. */
    moe_status statuses[MOST_RANKS];
    char errors[MOST_RANKS][256];
    size_t bytes_sent[MOST_RANKS]; /* to other ranks, in exchanges */

    pthread_barrier_t barrier;
    const moe_transfer *posted[MOST_RANKS];
} rank_threads;

/* Its layers are yet to be created. The collectives have an all_reduce only if `reduces`. */
rank_threads *rank_threads_open(const moe_desc *desc, const spread *s, bool reduces);
void rank_threads_close(rank_threads *t);

/* Runs `work` on all ranks at once. */
void ranks_do(rank_threads *t, moe_status (*work)(void *rank));

/* The same, and complains unless every rank succeeds, or fails in this way. */
bool ranks_succeed(rank_threads *t, moe_status (*work)(void *rank));
bool ranks_refuse(rank_threads *t, moe_status (*work)(void *rank), moe_status status,
                  const char *words);

#endif
