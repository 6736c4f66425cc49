#include "support/rank_threads.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

/* Once every rank has come here, and its stream has caught up. */
static bool meet(rank_threads *t, void *stream) {
    const bool waited = suite_memory()->wait(stream) == MOE_OK;
    (void)pthread_barrier_wait(&t->barrier);
    return waited;
}

static const char *exchange(const moe_collectives *self, const moe_transfer *transfers,
                            int32_t count, void *stream) {
    rank_threads *t = self->state;
    if (t->failure)
        return t->failure;
    t->posted[self->rank] = transfers;
    bool good = meet(t, stream);
    for (int32_t i = 0; i < count; i++) {
        const size_t bytes = transfers[i].bytes;
        t->bytes_sent[self->rank] += (size_t)(self->ranks - 1) * bytes;
        for (int32_t peer = 0; good && peer < self->ranks; peer++) {
            const moe_transfer *theirs = &t->posted[peer][i];
            const char *from = (const char *)theirs->send + (theirs->same ? 0 : self->rank * bytes);
            good = theirs->bytes == bytes &&
                   suite_memory()->copy((char *)transfers[i].receive + peer * bytes, from, bytes,
                                        stream) == MOE_OK;
        }
    }
    return meet(t, stream) && good ? NULL : "the sizes differ, or a copy failed";
}

static const char *all_reduce(const moe_collectives *self, void *values, int64_t count,
                              moe_dtype dtype, void *stream) {
    const size_t bytes = (size_t)count * moe_dtype_size(dtype);
    void *all = zeroed((size_t)self->ranks, bytes);
    const char *failure = exchange(self, &(moe_transfer){values, all, bytes, true}, 1, stream);
    for (int64_t i = 0; i < count; i++) {
        float sum = 0.0f;
        for (int32_t r = 0; r < self->ranks; r++)
            sum += moe_load_float(all, dtype, r * count + i);
        moe_store_float(all, dtype, i, sum);
    }
    if (suite_memory()->copy(values, all, bytes, stream) != MOE_OK)
        failure = "a copy failed";
    free(all);
    return failure;
}

rank_threads *rank_threads_open(const moe_desc *desc, const spread *s, bool reduces) {
    rank_threads *t = zeroed(1, sizeof *t);
    t->count = s->tp_size * s->ep_size;
    (void)pthread_barrier_init(&t->barrier, NULL, (unsigned)t->count);
    for (int32_t r = 0; r < t->count; r++)
        if (!rank_open(&t->ranks[r], desc, s,
                       (moe_collectives){sizeof(moe_collectives), r, t->count, on_gpu(), t,
                                         exchange, reduces ? all_reduce : NULL}))
            exit(EXIT_FAILURE);
    return t;
}

void rank_threads_close(rank_threads *t) {
    for (int32_t r = 0; r < t->count; r++)
        rank_close(&t->ranks[r]);
    (void)pthread_barrier_destroy(&t->barrier);
    free(t);
}

typedef struct errand {
    rank_threads *all;
    int32_t rank;
    moe_status (*work)(void *rank);
} errand;

static void *run_errand(void *argument) {
    const errand *e = argument;
    rank_threads *t = e->all;
    omp_set_num_threads(1);
    (void)suite_memory()->select(suite_device()->index, &(int32_t){0});
    t->bytes_sent[e->rank] = 0;
    t->statuses[e->rank] = e->work(&t->ranks[e->rank]);
    (void)snprintf(t->errors[e->rank], sizeof t->errors[0], "%s", moe_last_error());
    return NULL;
}

void ranks_do(rank_threads *t, moe_status (*work)(void *rank)) {
    const int32_t count = t->count;
    pthread_t threads[MOST_RANKS];
    errand errands[MOST_RANKS];
    for (int32_t r = 0; r < count; r++) {
        errands[r] = (errand){t, r, work};
        if (pthread_create(&threads[r], NULL, run_errand, &errands[r]) != 0)
            abort();
    }
    for (int32_t r = 0; r < count; r++)
        (void)pthread_join(threads[r], NULL);
}

bool ranks_refuse(rank_threads *t, moe_status (*work)(void *rank), moe_status status,
                  const char *words) {
    ranks_do(t, work);
    for (int32_t r = 0; r < t->count; r++)
        if (t->statuses[r] != status || !strstr(t->errors[r], words))
            return complain("rank %d: status %d (%s), not %d (%s)", r, t->statuses[r], t->errors[r],
                            status, words);
    return true;
}

bool ranks_succeed(rank_threads *t, moe_status (*work)(void *rank)) {
    return ranks_refuse(t, work, MOE_OK, "");
}
