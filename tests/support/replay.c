#include "support/replay.h"
#include "core/error.h"
#include "support/rig.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { VARIANTS = 7 };

static moe_status forward_loaded(void *layer) {
    return moe_forward(layer, &main_rig()->call);
}

bool replay_batch(pool *p, const moe_layer *layer, const batch *b, graph *g) {
    rig *r = main_rig();
    step("T%d %s", (int)b->call.tokens, g->work ? "replayed" : "captured");
    if (!rig_load(r, layer, &b->call))
        return false;
    if (!g->work) {
        *g = (graph){.work = forward_loaded, .argument = (void *)layer, .stream = r->stream};
        if (!succeeded(graph_capture(g)))
            return false;
    }
    return succeeded(graph_replay(g)) && rig_collect(r, &b->call) && check_batch(p, layer, b);
}

typedef struct lane {
    const moe_layer *layer;
    const int64_t *tokens;
    rig rig;
    graph graph;
    batch variants[VARIANTS];
    device_block images, outputs; /* each variant as the rig loaded it; each replay's output */
    pthread_t thread;
    int replays;
    moe_status status;
    char error[200];
} lane;

static void *skip_rows(const void *array, int64_t rows, int64_t row_bytes) {
    return array ? (uint8_t *)array + rows * row_bytes : NULL;
}

/* The calls take consecutive rows of the rig's arrays, and all use its workspace. */
static moe_status run_calls(void *argument) {
    const lane *l = argument;
    const moe_desc *d = &l->layer->chosen.spec.desc;
    const int64_t row = d->hidden_size * (int64_t)moe_dtype_size(d->dtype), word = 4;
    moe_call call = l->rig.call;
    for (int i = 0; i < GRAPH_CALLS; i++) {
        call.tokens = l->tokens[i];
        MOE_TRY(moe_forward(l->layer, &call));
        call.hidden = skip_rows(call.hidden, call.tokens, row);
        call.output = skip_rows(call.output, call.tokens, row);
        call.logits = skip_rows(call.logits, call.tokens, word * moe_router_rows(d));
        call.ids = skip_rows(call.ids, call.tokens, word * d->top_k);
        call.weights = skip_rows(call.weights, call.tokens, word * d->top_k);
    }
    return MOE_OK;
}

/* The last is the one that the rig loaded last, and so expects to find. */
static int variant_of(const lane *l, int replay) {
    return replay == l->replays - 1 ? VARIANTS - 1 : draw_below(&(chance){replay}, VARIANTS);
}

static bool prepare(lane *l, pool *p, trial t) {
    rig *r = &l->rig;
    if (!rig_open(r))
        return false;
    for (int v = 0; v < VARIANTS; v++, t.seed++) {
        const batch *b = &l->variants[v];
        l->variants[v] = batch_create(p, t);
        if (!rig_load(r, l->layer, &b->call) ||
            !block_reserve(&l->images, VARIANTS * r->image_bytes) ||
            !succeeded(suite_memory()->copy(l->images.base + v * r->image_bytes, r->memory.base,
                                            r->image_bytes, r->stream)) ||
            !succeeded(run_calls(l)) || !rig_collect(r, &b->call) || !check_batch(p, l->layer, b))
            return false;
    }
    l->graph = (graph){.work = run_calls, .argument = l, .stream = r->stream};
    return block_reserve(&l->outputs, (size_t)l->replays * l->variants[0].output_bytes) &&
           succeeded(graph_capture(&l->graph));
}

static moe_status enqueue_replays(const lane *l) {
    const moe_memory_ops *ops = suite_memory();
    const rig *r = &l->rig;
    const size_t bytes = l->variants[0].output_bytes;
    MOE_TRY(ops->select(suite_device()->index, &(int32_t){0}));
    for (int i = 0; i < l->replays; i++) {
        const uint8_t *image = l->images.base + variant_of(l, i) * r->image_bytes;
        MOE_TRY(ops->copy(r->memory.base, image, r->image_bytes, r->stream));
        MOE_TRY(graph_replay(&l->graph));
        MOE_TRY(ops->copy(l->outputs.base + i * bytes, r->call.output, bytes, r->stream));
    }
    return ops->wait(r->stream);
}

static void *run_lane(void *argument) {
    lane *l = argument;
    l->status = enqueue_replays(l);
    (void)snprintf(l->error, sizeof l->error, "%.199s", moe_last_error());
    return NULL;
}

/* Returns the number of right outputs. */
static int check_lane(lane *l, const pool *p) {
    const moe_memory_ops *ops = suite_memory();
    const batch *last = &l->variants[VARIANTS - 1];
    const size_t bytes = last->output_bytes;
    uint8_t *outputs = zeroed((size_t)l->replays, bytes);
    moe_call spare = last->call;
    spare.output = outputs;
    moe_set_error("%s", l->error);
    const bool fetched =
        succeeded(l->status) && rig_collect(&l->rig, &spare) &&
        succeeded(ops->copy(outputs, l->outputs.base, l->replays * bytes, l->rig.stream)) &&
        succeeded(ops->wait(l->rig.stream));
    int right = 0;
    for (int i = 0; fetched && i < l->replays; i++) {
        const void *wanted = l->variants[variant_of(l, i)].call.output;
        if (memcmp(outputs + i * bytes, wanted, bytes) == 0)
            right++;
        else if (right == i && !check_same_bits(p, outputs + i * bytes, wanted, spare.tokens))
            complain("that is replay %d", i);
    }
    EXPECT(!fetched || right == l->replays, "%d of %d are right", right, l->replays);
    free(outputs);
    return right;
}

static void release(lane *l) {
    graph_destroy(&l->graph);
    rig_close(&l->rig);
    block_release(&l->images);
    block_release(&l->outputs);
    for (int v = 0; v < VARIANTS; v++)
        batch_destroy(&l->variants[v]);
}

static void run_lanes(lane *lanes, int count) {
    for (int s = 0; s < count; s++)
        if (pthread_create(&lanes[s].thread, NULL, run_lane, &lanes[s]) != 0)
            abort();
    for (int s = 0; s < count; s++)
        (void)pthread_join(lanes[s].thread, NULL);
}

int check_replays(pool *p, const moe_layer *layer, replay_plan plan) {
    const int64_t *tokens = plan.tokens;
    lane lanes[MOST_STREAMS] = {{0}};
    trial t = {.tokens = tokens[0] + tokens[1] + tokens[2], .entry = plan.entry};
    bool good = true;
    int right = 0;
    step("T%d+%d+%d entry%d x%d", (int)tokens[0], (int)tokens[1], (int)tokens[2], plan.entry,
         plan.streams);
    for (int s = 0; s < plan.streams; s++, t.seed += VARIANTS) {
        lanes[s] = (lane){.layer = layer, .tokens = tokens, .replays = plan.replays};
        good = good && prepare(&lanes[s], p, t);
    }
    /* No sooner, since a capture forbids other threads to wait for the device. */
    if (good && plan.beside)
        neighbour_start(plan.beside);
    run_lanes(lanes, good ? plan.streams : 0);
    if (good && plan.beside)
        neighbour_stop(plan.beside);
    for (int s = 0; s < plan.streams; s++) {
        right += good ? check_lane(&lanes[s], p) : 0;
        release(&lanes[s]);
    }
    return right;
}
