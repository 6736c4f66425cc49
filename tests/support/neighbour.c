#include "support/neighbour.h"
#include "core/error.h"
#include "support/batch.h"
#include "support/rig.h"
#include "support/streams.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Too many tokens for the decode launch, and too few for the other stages to fill the GPU. */
enum { TOKENS = 32, QUEUED_CALLS = 16 };

struct neighbour {
    moe_layer *layer;
    pool pool;
    batch alone;
    rig rig;
    pthread_t thread;
    atomic_bool running, wanted;
    moe_status status;
};

neighbour *neighbour_create(int eighths) {
    const int32_t size = on_gpu() ? 1024 : 32;
    const moe_desc desc = plain_layer(size, 2 * size, 16, 2);
    moe_device part = *suite_device();
    part.multiprocessors = (int32_t)moe_ceil_div((int64_t)part.multiprocessors * eighths, 8);
    neighbour *n = zeroed(1, sizeof *n);
    n->pool = pool_create(&desc, TOKENS);
    n->alone = batch_create(&n->pool, (trial){.tokens = TOKENS});
    if (!succeeded(moe_layer_create(&desc, &part, NULL, 0, &n->layer)) || !load_dummy(n->layer) ||
        !rig_open(&n->rig) || !rig_load(&n->rig, n->layer, &n->alone.call) ||
        !succeeded(moe_forward(n->layer, &n->rig.call)) || !rig_collect(&n->rig, &n->alone.call))
        exit(EXIT_FAILURE);
    return n;
}

void neighbour_destroy(neighbour *n) {
    rig_close(&n->rig);
    moe_layer_destroy(n->layer);
    batch_destroy(&n->alone);
    pool_destroy(&n->pool);
    free(n);
}

static moe_status keep_running(neighbour *n) {
    const moe_call *call = &n->rig.call;
    MOE_TRY(suite_memory()->select(suite_device()->index, &(int32_t){0}));
    do {
        for (int i = 0; i < QUEUED_CALLS; i++) {
            /* This also keeps a call from starting early, on the multiprocessors that are left. */
            MOE_TRY(stream_fill(call->output, 0xff, n->alone.output_bytes, call->stream));
            MOE_TRY(moe_forward(n->layer, call));
        }
        n->running = true;
        MOE_TRY(suite_memory()->wait(call->stream));
    } while (n->wanted);
    return MOE_OK;
}

static void *run_thread(void *argument) {
    neighbour *n = argument;
    n->status = keep_running(n);
    n->running = true;
    return NULL;
}

void neighbour_start(neighbour *n) {
    n->running = false;
    n->wanted = true;
    if (pthread_create(&n->thread, NULL, run_thread, n) != 0)
        abort();
    while (!n->running)
        (void)sched_yield();
}

void neighbour_stop(neighbour *n) {
    moe_call last = n->alone.call;
    last.output = zeroed(n->alone.output_bytes, 1);
    n->wanted = false;
    (void)pthread_join(n->thread, NULL);
    if (EXPECT(n->status == MOE_OK, "the neighbour failed with status %d", n->status) &&
        rig_collect(&n->rig, &last) &&
        !check_same_bits(&n->pool, last.output, n->alone.call.output, TOKENS))
        complain("that is the neighbour's output");
    free(last.output);
}
