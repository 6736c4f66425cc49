/* Ways in which MoE layers are known to get values wrong: bad shards, drifting routing, rows that
 * leak into one another, and misread scales. */
#include "support/replay.h"
#include "support/rig.h"
#include "support/shards.h"

static moe_desc usual_layer(moe_format format) {
    return layer_of(format, 256, 256, 4, 2);
}

static void set_values(float *values, int64_t count, float value) {
    for (int64_t i = 0; i < count; i++)
        values[i] = value;
}

/* Runs the pool's first `distinct` tokens in turn, at each count up to a 0. */
static void check_pool(pool *p, moe_entry entry, int32_t distinct, const int64_t *counts) {
    for (walk w = walk_over("", &p->desc); walk_next(&w);) {
        const bool loaded = p->solver ? handmade_load(w.layer, p->solver) : load_dummy(w.layer);
        for (const int64_t *t = counts; loaded && *t && takes_entry(w.layer, entry, MOE_F32); t++)
            if (*t <= 64 || !w.reference)
                run_trial(p, w.layer,
                          (trial){.tokens = *t, .entry = entry, .picks = in_turn(distinct, *t)});
    }
}

#define COUNTS(...) ((const int64_t[]){__VA_ARGS__, 0})

/* ---- Sizes that fit no tile, block or shard ---- */

static void uneven_tensor_shards(void) {
    static const int32_t cases[][3] = {{MOE_FORMAT_FP8_BLOCK, 1536, 8}, {MOE_FORMAT_INT4, 768, 4},
                                       {MOE_FORMAT_INT4, 1408, 2},      {MOE_FORMAT_INT4, 1408, 4},
                                       {MOE_FORMAT_INT4, 1408, 8},      {MOE_FORMAT_INT4, 2560, 8}};
    for (int i = 0; i < MOE_COUNT(cases); i++) {
        const moe_desc desc = layer_of(cases[i][0], 256, cases[i][1], 4, 2);
        check_shards(&desc, cases[i][2], 1);
    }
}

static void published_awkward_sizes(void) {
    moe_desc desc = layer_of(MOE_FORMAT_FP8_TENSOR, 2688, 1856, 2, 1);
    desc.activation = MOE_RELU2;
    check_shards(&desc, 2, 1);
    desc = layer_of(MOE_FORMAT_MXFP4, 2880, 2880, 2, 1);
    set_activation(&desc, MOE_SWIGLU_OAI);
    desc.expert_bias = true;
    check_shards(&desc, 2, 2);
}

static void uneven_expert_shards(void) {
    const moe_desc desc = layer_of(MOE_FORMAT_BF16, 64, 64, 30, 4);
    check_shards(&desc, 1, 8);
}

/* ---- Routing and activations that drift from the model's ---- */

static void check_one_routing(const moe_desc *desc, const float *logits, const float *bias,
                              const int32_t ids[2], const float weights[2]) {
    pool p = pool_create(desc, 1);
    memcpy(p.logits, logits, (size_t)desc->num_experts * sizeof *logits);
    batch b =
        batch_create(&p, (trial){.tokens = 1, .entry = MOE_FROM_LOGITS, .export_routing = true});
    const moe_router router = {.size = sizeof router, .selection_bias = bias};
    for (walk w = walk_over("", desc); walk_next_loaded(&w);) {
        if (!succeeded(moe_layer_set_router(w.layer, &router, main_rig()->stream)) ||
            !forward_on_device(w.layer, &b.call))
            continue;
        for (int j = 0; j < 2; j++)
            EXPECT(b.call.ids_out[j] == ids[j] && fabsf(b.call.weights_out[j] - weights[j]) < 1e-4f,
                   "slot %d is expert %d at %g", j, b.call.ids_out[j], b.call.weights_out[j]);
    }
    batch_destroy(&b);
    pool_destroy(&p);
}

static void selection_bias_keeps_its_precision(void) {
    moe_desc desc = plain_layer(64, 64, 8, 2);
    const float logits[8] = {0};
    float bias[8];
    for (int e = 0; e < 8; e++)
        bias[e] = 7.0f + 0.001f * (float)e;
    desc.scoring = MOE_SIGMOID;
    desc.selection_bias = desc.external_router = true;
    check_one_routing(&desc, logits, bias, (int32_t[]){7, 6}, (float[]){0.5f, 0.5f});
}

static void scores_that_underflow_give_no_nan(void) {
    moe_desc desc = plain_layer(64, 64, 4, 2);
    desc.external_router = true;
    desc.scoring = MOE_SIGMOID;
    check_one_routing(&desc, (float[]){-90, -81, -80, -99}, NULL, (int32_t[]){2, 1},
                      (float[]){0.7311f, 0.2689f});
    for (; desc.scoring <= MOE_SQRT_SOFTPLUS; desc.scoring++)
        check_one_routing(&desc, (float[]){-140, -120, -110, -130}, NULL, (int32_t[]){2, 1},
                          (float[]){0.0f, 0.0f});
}

static void softmax_is_not_renormalised_unasked(void) {
    moe_desc desc = plain_layer(64, 64, 4, 2);
    desc.renormalize = false;
    desc.external_router = true;
    check_one_routing(&desc, (float[]){2, 1, 0, -1}, NULL, (int32_t[]){0, 1},
                      (float[]){0.6439f, 0.2369f});
}

static void routed_scaling_spares_the_shared_expert(void) {
    for (int i = 0; i < 4; i++) {
        moe_desc desc = plain_layer(64, 64, 4, 2);
        desc.shared_intermediate_size = 64;
        desc.routed_scaling = i % 2 ? 2.5f : 1.0f;
        check_handmade_shards(handmade_create(&desc, (recipe){0}), 1, 1 + i / 2);
    }
}

static void weight_on_input_is_applied_once(void) {
    moe_desc desc = plain_layer(64, 64, 4, 1);
    desc.scoring = MOE_SIGMOID;
    desc.renormalize = false;
    desc.weight_on_input = true;
    pool p = handmade_pool(handmade_create(&desc, (recipe){0}));
    set_values(p.logits, (int64_t)p.count * desc.num_experts, 0.0f);
    check_pool(&p, MOE_FROM_LOGITS, p.count, COUNTS(1, 12));
    pool_destroy(&p);
}

static void relu2_survives_quantization(void) {
    moe_desc desc = usual_layer(MOE_FORMAT_NVFP4);
    desc.activation = MOE_RELU2;
    check_handmade("", handmade_create(&desc, (recipe){0}));
}

/* ---- Padded rows, odd ids and tiny batches ---- */

static void check_exported_ids(const pool *p, const batch *b) {
    const int32_t k = p->desc.top_k;
    for (int64_t t = 0; t < b->call.tokens; t++)
        if (!check_distinct(b->call.ids_out + t * k, k, p->desc.num_experts, t))
            return;
}

/* Tokens 5 to 7 of each 8 are padding, whose hidden states and logits are not finite. */
static void padded_rows_touch_no_others(void) {
    static const float junk[] = {NAN, INFINITY, -INFINITY};
    for (int f = 0; f < MOE_COUNT(common_formats); f++) {
        moe_desc desc = layer_of(common_formats[f], 128, 64, 128, 8);
        desc.shared_intermediate_size = 64;
        desc.shared_gate = true;
        pool p = pool_create(&desc, 8);
        for (int64_t t = 5; t < 8; t++) {
            set_values(p.hidden + t * p.width, p.width, f % 2 ? junk[t - 5] : NAN);
            set_values(p.logits + t * desc.num_experts, desc.num_experts, junk[t - 5]);
            p.unchecked[t] = true;
        }
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
            for (int i = 0; i < (w.reference ? 2 : 4); i++) {
                const int64_t tokens = i < 2 ? 8 : 40;
                batch b = batch_create(&p, (trial){.tokens = tokens,
                                                   .entry = i % 2,
                                                   .export_routing = true,
                                                   .picks = in_turn(8, tokens)});
                graph g = {0};
                if (replay_batch(&p, w.layer, &b, &g))
                    check_exported_ids(&p, &b);
                graph_destroy(&g);
                batch_destroy(&b);
            }
        pool_destroy(&p);
    }
}

static void foreign_ids_add_nothing(void) {
    static const int32_t ids[] = {-1, 5, -1, -1, 0, 1};
    moe_desc desc = plain_layer(256, 256, 8, 2);
    desc.ep_size = 2;
    desc.ep_rank = 1;
    pool p = pool_create(&desc, 3);
    memcpy(p.ids, ids, sizeof ids);
    /* An engine need not fill in the weight of a slot that it skips. */
    set_values(p.weights + 2, 4, NAN);
    p.weights[0] = INFINITY;
    check_pool(&p, MOE_FROM_IDS, 3, COUNTS(3, 30));
    pool_destroy(&p);
}

static void a_tile_of_skipped_rows(void) {
    moe_desc desc = layer_of(MOE_FORMAT_FP8_BLOCK, 128, 128, 4, 1);
    pool p = pool_create(&desc, 384);
    for (int32_t t = 0; t < p.count; t++)
        p.ids[t] = t / 128 == 1 ? -1 : t % 4;
    check_pool(&p, MOE_FROM_IDS, p.count, COUNTS(384));
    for (int32_t t = 0; t < p.count; t++)
        p.ids[t] = -1;
    pool_forget(&p);
    check_pool(&p, MOE_FROM_IDS, p.count, COUNTS(1, 8, 384));
    pool_destroy(&p);
}

static void a_repeated_id_counts_each_time(void) {
    const moe_desc desc = plain_layer(64, 64, 8, 4);
    pool p = handmade_pool(handmade_create(&desc, (recipe){0}));
    for (int32_t slot = 0; slot < p.count * 4; slot++)
        p.ids[slot] = slot % 4 == 3 ? 5 : 3;
    check_pool(&p, MOE_FROM_IDS, p.count, COUNTS(1, 8, 9, 32));
    pool_destroy(&p);
}

static void no_tokens_need_no_arrays(void) {
    const moe_desc desc = usual_layer(MOE_FORMAT_BF16);
    const moe_call call = MOE_CALL_INIT;
    for (walk w = walk_over("", &desc); walk_next_loaded(&w);) {
        succeeded(moe_forward(w.layer, &call));
        succeeded(moe_route(w.layer, &call));
    }
}

static void rows_around_tile_edges(void) {
    static const int rows[8] = {0, 1, 8, 16, 32, 63, 64, 65};
    const moe_desc desc = layer_of(MOE_FORMAT_FP8_BLOCK, 128, 128, 8, 1);
    pool p = pool_create(&desc, 249);
    for (int e = 0, t = 0; e < 8; e++)
        for (int row = 0; row < rows[e]; row++)
            p.ids[t++] = e;
    check_pool(&p, MOE_FROM_IDS, p.count, COUNTS(10, 249));
    pool_destroy(&p);
}

/* ---- Scales ---- */

static void gate_and_up_keep_their_global_scales(void) {
    const moe_desc desc = usual_layer(MOE_FORMAT_NVFP4);
    check_handmade("", handmade_create(&desc, (recipe){.skew = 2}));
}

static void block_scales_are_not_rounded(void) {
    const moe_desc desc = usual_layer(MOE_FORMAT_FP8_BLOCK);
    check_handmade("", handmade_create(&desc, (recipe){.style = VALUES_EQUAL_SCALES}));
}

/* Either the expert is refused by name, or the layer has said that it needs no input scale. */
static void a_missing_input_scale_is_not_guessed(void) {
    static const moe_format formats[] = {MOE_FORMAT_FP8_TENSOR, MOE_FORMAT_NVFP4};
    for (int f = 0; f < MOE_COUNT(formats); f++) {
        const moe_desc desc = layer_of(formats[f], 64, 64, 4, 2);
        const handmade *h = handmade_create(&desc, (recipe){0});
        handmade_expert lacking = h->experts[2];
        lacking.matrices[MOE_DOWN].matrix.input_scale = 0.0f;
        lacking.matrices[MOE_DOWN].matrix.name = "experts.2.down_proj";
        pool p = handmade_pool(h);
        for (walk w = walk_over("", &h->desc); walk_next(&w);) {
            if (!handmade_load(w.layer, h))
                continue;
            const moe_status status = handmade_set(w.layer, 2, &lacking);
            if (w.precision == 8 && formats[f] == MOE_FORMAT_FP8_TENSOR)
                refused(status, MOE_INVALID, "input_scale of experts.2.down_proj");
            else
                succeeded(status);
            run_trial(&p, w.layer, (trial){.tokens = 20, .entry = MOE_FROM_LOGITS});
        }
        pool_destroy(&p);
    }
}

static void fp8_never_makes_nan(void) {
    static const moe_format formats[] = {MOE_FORMAT_FP8_TENSOR, MOE_FORMAT_FP8_CHANNEL,
                                         MOE_FORMAT_FP8_BLOCK};
    for (int i = 0; i < 2 * MOE_COUNT(formats); i++) {
        const moe_desc desc = layer_of(formats[i / 2], 256, 192, 4, 2);
        const recipe how = {.style = i % 2 ? VALUES_ZERO_SCALES : VALUES_PLAIN};
        pool p = handmade_pool(handmade_create(&desc, how));
        float *row = p.hidden;
        set_values(row, p.width, 0.0f);
        set_values(row += p.width, 128, 0.0f); /* one group of zeros */
        set_values(row += p.width, p.width, 0x1p-130f);
        (row += p.width)[3] = 0x1p14f;
        (row + p.width)[200] = -0x1p40f;
        check_pool(&p, MOE_FROM_LOGITS, p.count, COUNTS(8, 24));
        pool_destroy(&p);
    }
}

int main(int argc, char **argv) {
    static const suite_test tests[] = {
        SUITE_TEST(uneven_tensor_shards),
        SUITE_TEST(published_awkward_sizes),
        SUITE_TEST(uneven_expert_shards),
        SUITE_TEST(selection_bias_keeps_its_precision),
        SUITE_TEST(scores_that_underflow_give_no_nan),
        SUITE_TEST(softmax_is_not_renormalised_unasked),
        SUITE_TEST(routed_scaling_spares_the_shared_expert),
        SUITE_TEST(weight_on_input_is_applied_once),
        SUITE_TEST(relu2_survives_quantization),
        SUITE_TEST(padded_rows_touch_no_others),
        SUITE_TEST(foreign_ids_add_nothing),
        SUITE_TEST(a_tile_of_skipped_rows),
        SUITE_TEST(a_repeated_id_counts_each_time),
        SUITE_TEST(no_tokens_need_no_arrays),
        SUITE_TEST(rows_around_tile_edges),
        SUITE_TEST(gate_and_up_keep_their_global_scales),
        SUITE_TEST(block_scales_are_not_rounded),
        SUITE_TEST(a_missing_input_scale_is_not_guessed),
        SUITE_TEST(fp8_never_makes_nan),
    };
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
