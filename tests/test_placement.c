/* Experts that are missing, on another rank, moved or replaced, and routing that is replayed. */
#include "moekit_experimental.h"
#include "support/handmade.h"
#include "support/replay.h"
#include "support/rig.h"

static void a_missing_expert_is_named(void) {
    const moe_desc desc = plain_layer(128, 96, 4, 2);
    const handmade *h = handmade_create(&desc, (recipe){.fusion = GATE_THEN_UP});
    pool p = handmade_pool(h);
    batch b = batch_create(&p, (trial){.tokens = 3, .entry = MOE_FROM_LOGITS});
    for (walk w = walk_over("", &h->desc); walk_next(&w);) {
        for (int32_t e = 0; e < 4; e++)
            if (e != 2)
                succeeded(handmade_set(w.layer, e, &h->experts[e]));
        if (rig_load(main_rig(), w.layer, &b.call))
            refused(moe_forward(w.layer, &main_rig()->call), MOE_INVALID, "expert 2");
        if (succeeded(handmade_set(w.layer, 2, &h->experts[2])))
            run_batch(&p, w.layer, &b);
    }
    batch_destroy(&b);
    pool_destroy(&p);
}

static void a_rank_holds_only_its_share(void) {
    moe_desc desc = plain_layer(256, 128, 512, 8);
    desc.external_router = true;
    desc.ep_size = 8;
    desc.ep_rank = 3;
    for (walk w = walk_over("", &desc); walk_next(&w);) {
        moe_desc whole = w.desc;
        size_t part = 0, all = 0;
        whole.ep_size = 1;
        whole.ep_rank = 0;
        succeeded(moe_packed_size(&w.desc, suite_device(), &part));
        succeeded(moe_packed_size(&whole, suite_device(), &all));
        EXPECT(8 * part == all, "it holds %zu of %zu bytes", part, all);
        for (int32_t e = 0; e < 512; e++)
            EXPECT(moe_layer_holds(w.layer, e) == (e / 64 == 3), "it is wrong about expert %d", e);
        /* No matrix is looked at. */
        succeeded(moe_layer_set_expert(w.layer, 0, NULL, NULL, NULL, main_rig()->stream));
    }
}

/* Everything derived from an expert's scales must move with it. */
static void swapped_experts_give_the_same_output(void) {
    const moe_desc desc = layer_of(MOE_FORMAT_NVFP4, 64, 64, 8, 2);
    const handmade *h = handmade_create(&desc, (recipe){0});
    pool p = handmade_pool(h);
    batch b = batch_create(&p, (trial){.tokens = 24, .entry = MOE_FROM_IDS});
    for (int32_t *id = (int32_t *)b.call.ids, n = 0; n < 24 * 2; n++, id++)
        *id = *id == 0 || *id == 7 ? 7 - *id : *id;
    for (walk w = walk_over("", &h->desc); walk_next(&w);)
        if (!w.monolithic && handmade_load(w.layer, h) &&
            succeeded(handmade_set(w.layer, 0, &h->experts[7])) &&
            succeeded(handmade_set(w.layer, 7, &h->experts[0])))
            run_batch(&p, w.layer, &b);
    batch_destroy(&b);
    pool_destroy(&p);
}

static void a_graph_sees_replaced_weights(void) {
    for (int f = 0; f < MOE_COUNT(common_formats); f++) {
        moe_desc desc = layer_of(f ? common_formats[f] : MOE_FORMAT_FP8_TENSOR, 128, 64, 4, 2);
        handmade *h = handmade_create(&desc, (recipe){0});
        pool p = handmade_pool(h);
        batch b = batch_create(&p, (trial){.tokens = f % 2 ? 24 : 8, .entry = MOE_FROM_LOGITS});
        uint64_t seed = 0;
        for (walk w = walk_over("", &h->desc); walk_next(&w);) {
            graph g = {0};
            bool good = handmade_load(w.layer, h) && replay_batch(&p, w.layer, &b, &g);
            for (int32_t e = 0; good && e < 4; e++) {
                h->experts[e] = handmade_draw(h, e, ++seed);
                pool_forget(&p);
                good = succeeded(handmade_set(w.layer, e, &h->experts[e])) &&
                       (e % 2 == 0 || replay_batch(&p, w.layer, &b, &g));
            }
            graph_destroy(&g);
        }
        batch_destroy(&b);
        pool_destroy(&p);
    }
}

static void check_fed_back(pool *p, const moe_layer *layer, const batch *b) {
    moe_call back = b->call;
    back.entry = MOE_FROM_IDS;
    back.ids = b->call.ids_out;
    back.weights = b->call.weights_out;
    back.ids_out = NULL;
    back.weights_out = NULL;
    step("T%d fed back", (int)back.tokens);
    if (forward_on_device(layer, &back))
        check_batch(p, layer, b);
}

/* The rank keeps its half of the experts, and they change places under a captured graph. */
static void check_rebalanced(pool *p, const walk *w, const batch *b) {
    static const int32_t before[] = {0, 1, 2, 3, 7, 4, 6, 5}, after[] = {3, 2, 1, 0, 5, 6, 4, 7};
    const moe_parallel parallel = {.size = sizeof parallel, .placement = before, .slots = 4};
    moe_layer *layer = NULL;
    graph g = {0};
    if (succeeded(moe_parallel_create(&w->desc, suite_device(), &parallel, NULL, 0, &layer)) &&
        load_dummy(layer) && replay_batch(p, layer, b, &g) &&
        succeeded(moe_layer_set_placement(layer, after, main_rig()->stream)) && load_dummy(layer) &&
        replay_batch(p, layer, b, &g))
        check_fed_back(p, layer, b);
    graph_destroy(&g);
    moe_layer_destroy(layer);
}

static void exported_routing_can_be_fed_back(void) {
    moe_desc desc = layer_of(MOE_FORMAT_NVFP4, 128, 64, 8, 4);
    desc.routed_scaling = 2.5f;
    desc.ep_size = 2;
    desc.ep_rank = 1;
    pool p = pool_create(&desc, 0);
    for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
        for (int64_t tokens = 4; !w.monolithic && tokens < 100; tokens *= 9) {
            batch b = batch_create(&p, (trial){.tokens = tokens, .export_routing = true});
            graph g = {0};
            if (replay_batch(&p, w.layer, &b, &g))
                check_fed_back(&p, w.layer, &b);
            graph_destroy(&g);
            check_rebalanced(&p, &w, &b);
            batch_destroy(&b);
        }
    pool_destroy(&p);
}

int main(int argc, char **argv) {
    static const suite_test tests[] = {
        SUITE_TEST(a_missing_expert_is_named),
        SUITE_TEST(a_rank_holds_only_its_share),
        SUITE_TEST(swapped_experts_give_the_same_output),
        SUITE_TEST(a_graph_sees_replaced_weights),
        SUITE_TEST(exported_routing_can_be_fed_back),
    };
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
