/* What an engine does for weeks: graphs replayed with changing routing over one workspace and one
 * context, from several threads, and beside other work. Every output is checked. */
#include "core/error.h"
#include "support/replay.h"
#include "support/rig.h"

#include <stdio.h>

enum { PLANS = 3 };

/* A monolithic kernel meets each of its token counts. A modular one changes between its decode
 * launch and its grouped stages, which lay the workspace out differently. */
static const int64_t plans[2][PLANS][GRAPH_CALLS] = {{{1, 8, 3}, {9, 2, 40}, {70, 4, 17}},
                                                     {{1, 2, 3}, {6, 5, 4}, {7, 1, 8}}};

static const struct {
    moe_format format;
    int32_t hidden, width, experts, top_k, shared, latent;
} layers[] = {
    {MOE_FORMAT_BF16, 512, 256, 16, 4, 256, 0},      {MOE_FORMAT_F16, 1024, 192, 8, 2, 0, 0},
    {MOE_FORMAT_FP8_BLOCK, 512, 256, 32, 4, 384, 0}, {MOE_FORMAT_FP8_TENSOR, 384, 512, 8, 2, 0, 0},
    {MOE_FORMAT_INT4, 768, 128, 64, 8, 128, 0},      {MOE_FORMAT_MXFP4, 320, 320, 32, 4, 0, 0},
    {MOE_FORMAT_NVFP4, 512, 128, 128, 6, 192, 0},    {MOE_FORMAT_BF16, 512, 256, 16, 4, 128, 256},
};

static moe_desc layer_at(int index) {
    const int32_t shrink = on_gpu() ? 1 : 8;
    moe_desc desc = plain_layer(layers[index].hidden / shrink, layers[index].width / shrink,
                                layers[index].experts, layers[index].top_k);
    desc.weights = desc.shared_weights = encodings[layers[index].format];
    desc.dtype = layers[index].format == MOE_FORMAT_F16 ? MOE_F16 : MOE_BF16;
    desc.expert_bias = layers[index].format == MOE_FORMAT_MXFP4;
    desc.shared_intermediate_size = layers[index].shared / shrink;
    desc.shared_gate = true;
    desc.latent_size = layers[index].latent / shrink;
    desc.latent_norm_epsilon = 1e-5f;
    return desc;
}

/* Experts of several token tiles, for which blocks are launched in clusters. */
static const int64_t prefill[GRAPH_CALLS] = {1300, 5, 700};

/* The layers take the neighbours in turn. */
static void soak(int streams, int replays, neighbour *const neighbours[2]) {
    int right = 0;
    for (int i = 0; i < MOE_COUNT(layers); i++) {
        const moe_desc desc = layer_at(i);
        pool p = pool_create(&desc, 17);
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);) {
            for (int n = 0; n < (w.reference ? 1 : PLANS); n++) {
                const moe_entry entry = (i + n) % (w.monolithic ? MOE_FROM_IDS : ENTRIES);
                right += check_replays(&p, w.layer,
                                       (replay_plan){entry, plans[w.monolithic][n], streams,
                                                     on_gpu() ? replays : 4, neighbours[i % 2]});
            }
            if (on_gpu() && !w.monolithic)
                right += check_replays(&p, w.layer,
                                       (replay_plan){MOE_FROM_HIDDEN, prefill, streams,
                                                     replays / 20, neighbours[i % 2]});
        }
        pool_destroy(&p);
    }
    printf("             %d replays of %d calls were right\n", right, GRAPH_CALLS);
}

static void one_stream_alone(void) {
    soak(1, 700, (neighbour *[2]){NULL});
}

static void threads_share_a_layer(void) {
    soak(MOST_STREAMS, 40, (neighbour *[2]){NULL});
}

static void beside_other_work(void) {
    neighbour *const neighbours[2] = {neighbour_create(4), neighbour_create(7)};
    soak(1, 180, neighbours);
    neighbour_destroy(neighbours[0]);
    neighbour_destroy(neighbours[1]);
}

/* Three calls, each of which reads the output of the one before and overwrites its input. */
typedef struct chain {
    const moe_layer *layer;
    bool waits; /* for each call, so that no launch overlaps another call's */
} chain;

static moe_status run_chain(void *argument) {
    const chain *c = argument;
    moe_call call = main_rig()->call;
    for (int i = 0; i < GRAPH_CALLS; i++) {
        MOE_TRY(moe_forward(c->layer, &call));
        if (c->waits)
            MOE_TRY(suite_memory()->wait(call.stream));
        void *input = (void *)call.hidden;
        call.hidden = call.output;
        call.output = input;
    }
    return MOE_OK;
}

static bool fetch_output(const batch *b, void *to) {
    const rig *r = main_rig();
    return succeeded(suite_memory()->copy(to, r->call.output, b->output_bytes, r->stream)) &&
           succeeded(suite_memory()->wait(r->stream));
}

/* Two batches take turns, so that whatever a launch reads too early belongs to the other. */
static void replay_chain(pool *p, const moe_layer *layer, int64_t tokens, int replays) {
    batch batches[2];
    bool good = true;
    step("T%d", (int)tokens);
    for (int i = 0; i < 2; i++) {
        const int32_t *picks = in_turn(p->count, tokens + 1) + i;
        batches[i] = batch_create(p, (trial){.tokens = tokens, .picks = picks});
        good = good && rig_load(main_rig(), layer, &batches[i].call) &&
               succeeded(run_chain(&(chain){layer, true})) &&
               fetch_output(&batches[i], batches[i].call.output);
    }
    const size_t bytes = batches[0].output_bytes;
    void *output = scratch(1, bytes);
    EXPECT(!good || memcmp(batches[0].call.output, batches[1].call.output, bytes) != 0,
           "the two batches end alike");
    graph g = {run_chain, &(chain){layer, false}, main_rig()->stream, NULL};
    good = good && succeeded(graph_capture(&g));
    for (int i = 0; good && i < replays; i++) {
        const batch *b = &batches[i % 2];
        good = rig_load(main_rig(), layer, &b->call) && succeeded(graph_replay(&g)) &&
               fetch_output(b, output) && check_same_bits(p, output, b->call.output, tokens);
    }
    graph_destroy(&g);
    batch_destroy(&batches[0]);
    batch_destroy(&batches[1]);
}

static void each_output_is_the_next_input(void) {
    for (int i = 0; i < MOE_COUNT(layers); i++) {
        const moe_desc desc = layer_at(i);
        pool p = pool_create(&desc, 17);
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);) {
            replay_chain(&p, w.layer, 3, on_gpu() ? 150 : 2);
            replay_chain(&p, w.layer, w.monolithic ? 8 : 40, on_gpu() ? 150 : 2);
        }
        pool_destroy(&p);
    }
}

int main(int argc, char **argv) {
    static const suite_test tests[] = {
        SUITE_TEST(one_stream_alone),
        SUITE_TEST(threads_share_a_layer),
        SUITE_TEST(beside_other_work),
        SUITE_TEST(each_output_is_the_next_input),
    };
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
