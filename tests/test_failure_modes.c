/* Ways in which MoE layers are known to go wrong: bad shards, drifting routing, rows that leak into
 * one another, misread scales, 32-bit offsets, stale state and results that vary. */
#include "support/replay.h"
#include "support/rig.h"
#include "support/shards.h"

#include <stdlib.h>

static const moe_format common_formats[] = {MOE_FORMAT_BF16, MOE_FORMAT_FP8_BLOCK, MOE_FORMAT_INT4,
                                            MOE_FORMAT_MXFP4};

static moe_desc layer_of(moe_format format, int32_t hidden, int32_t width, int32_t experts,
                         int32_t top_k) {
    moe_desc desc = plain_layer(hidden, width, experts, top_k);
    desc.weights = encodings[format];
    return desc;
}

static moe_desc usual_layer(moe_format format) {
    return layer_of(format, 256, 256, 4, 2);
}

/* The pool's tokens in order, over and over. */
static const int32_t *in_turn(int32_t count, int64_t tokens) {
    int32_t *picks = scratch((size_t)tokens, sizeof *picks);
    for (int64_t t = 0; t < tokens; t++)
        picks[t] = (int32_t)(t % count);
    return picks;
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

/* ---- Weights that are missing, moved or replaced ---- */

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

/* ---- Launch limits, 32-bit offsets and the workspace ---- */

/* The last count is more than one pass takes. */
static void more_rows_than_a_grid_has(void) {
    static const int64_t counts[] = {8191, 8192, 66000, 263000};
    const moe_desc desc = plain_layer(32, 32, 16, 8);
    pool p = pool_create(&desc, 0);
    for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
        for (int i = 0; !w.monolithic && !w.reference && i < MOE_COUNT(counts); i++)
            run_trial(&p, w.layer, (trial){.tokens = counts[i], .entry = i % ENTRIES});
    pool_destroy(&p);
}

enum { PERIOD = 13, PERIODS_CHECKED = 48 };

/* The batch repeats a few tokens, and is made and sampled on the device. */
static void check_huge_batch(pool *p, const moe_layer *layer, int64_t tokens, uint8_t *memory) {
    const moe_memory_ops *ops = suite_memory();
    const rig *r = main_rig();
    batch b = batch_create(p, (trial){.tokens = PERIOD, .picks = in_turn(PERIOD, PERIOD)});
    const size_t row = b.output_bytes / PERIOD, bytes = (size_t)tokens * row;
    const moe_call call = {.size = sizeof call,
                           .tokens = tokens,
                           .hidden = memory,
                           .output = memory + bytes,
                           .workspace = memory + 2 * bytes,
                           .workspace_size = moe_workspace_size(layer, tokens),
                           .context = r->context,
                           .stream = r->stream};
    bool good = succeeded(ops->copy(memory, b.call.hidden, b.output_bytes, r->stream));
    for (size_t done = b.output_bytes; good && done < bytes; done *= 2)
        good = succeeded(
            ops->copy(memory + done, memory, done < bytes - done ? done : bytes - done, r->stream));
    good = good &&
           succeeded(stream_fill(call.output, 0xff, bytes + call.workspace_size, r->stream)) &&
           succeeded(moe_forward(layer, &call)) && succeeded(ops->wait(r->stream));
    for (int64_t i = PERIODS_CHECKED; good && i >= 0; i--) {
        const int64_t first = (tokens - PERIOD) * i / PERIODS_CHECKED;
        for (int t = 0; t < PERIOD; t++)
            b.picks[t] = (int32_t)((first + t) % PERIOD);
        step("T%d, rows from %d", (int)tokens, (int)first);
        good = succeeded(ops->copy(b.call.output, memory + bytes + (size_t)first * row,
                                   b.output_bytes, r->stream)) &&
               succeeded(ops->wait(r->stream)) && check_batch(p, layer, &b);
    }
    batch_destroy(&b);
}

/* Over 2^31 values, in turn: of the experts' outputs, of gate and up, and of the activations. */
static void offsets_beyond_32_bits(void) {
    static const int32_t cases[][5] = {{MOE_FORMAT_BF16, 7168, 128, 16, 40000},
                                       {MOE_FORMAT_BF16, 128, 2560, 8, 65536},
                                       {MOE_FORMAT_FP8_BLOCK, 128, 2560, 8, 110000}};
    device_block block = {0};
    for (int i = 0; on_gpu() && i < MOE_COUNT(cases); i++) {
        const moe_desc desc = layer_of(cases[i][0], cases[i][1], cases[i][2], cases[i][3], 8);
        const int64_t tokens = cases[i][4];
        pool p = pool_create(&desc, PERIOD);
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);) {
            const size_t arrays = 2 * (size_t)(tokens * p.width) * moe_dtype_size(p.desc.dtype);
            step("T%d", (int)tokens);
            if (!w.monolithic &&
                block_reserve(&block, arrays + moe_workspace_size(w.layer, tokens)))
                check_huge_batch(&p, w.layer, tokens, block.base);
        }
        pool_destroy(&p);
    }
    block_release(&block);
}

/* Capture fails if a call allocates or waits, as one that compiled or tuned would. */
static void first_calls_need_no_warm_up(void) {
    static const int64_t counts[] = {1, 17, 129, 4097};
    const moe_desc desc = layer_of(MOE_FORMAT_FP8_CHANNEL, 64, 64, 16, 2);
    pool p = pool_create(&desc, 0);
    for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
        for (int i = 0; i < (w.monolithic || w.reference ? 2 : MOE_COUNT(counts)); i++) {
            batch b = batch_create(&p, (trial){.tokens = counts[i]});
            graph g = {0};
            replay_batch(&p, w.layer, &b, &g);
            graph_destroy(&g);
            batch_destroy(&b);
        }
    pool_destroy(&p);
}

static void all_tokens_on_the_same_experts(void) {
    const moe_desc desc = plain_layer(64, 64, 256, 8);
    pool p = pool_create(&desc, 13);
    for (int32_t slot = 0; slot < p.count * 8; slot++)
        p.ids[slot] = 255 - 31 * (slot % 8);
    for (walk w = walk_over("", &desc); walk_next_loaded(&w);) {
        trial t = {.tokens = w.monolithic || w.reference ? 20 : 8192, .entry = MOE_FROM_IDS};
        run_trial(&p, w.layer, t);
        t.workspace_size = moe_workspace_size(w.layer, t.tokens) - 1;
        if (t.workspace_size >= moe_workspace_size(w.layer, 1))
            run_trial(&p, w.layer, t);
    }
    pool_destroy(&p);
}

/* ---- Results that vary ---- */

static void check_repeats(pool *p, const walk *w, int64_t tokens, int repeats) {
    static const uint8_t fills[] = {0x00, 0x7f, 0x01, 0xff};
    batch b = batch_create(p, (trial){.tokens = tokens});
    moe_call again = b.call;
    again.output = scratch(b.output_bytes, 1);
    bool good = run_batch(p, w->layer, &b);
    for (int i = 0; good && i < repeats; i++) {
        main_rig()->workspace_byte = fills[i % MOE_COUNT(fills)];
        step("T%d repeat %d, workspace of 0x%02x", (int)tokens, i, main_rig()->workspace_byte);
        good = forward_on_device(w->layer, &again) &&
               check_same_bits(p, again.output, b.call.output, tokens);
    }
    main_rig()->workspace_byte = 0xff;
    batch_destroy(&b);
}

static void the_same_call_gives_the_same_bits(void) {
    for (int i = 0; i < 2 + MOE_COUNT(common_formats); i++) {
        const int32_t size = i < 2 && on_gpu() ? 1024 : 256;
        moe_desc desc = layer_of(common_formats[i < 2 ? 0 : i - 2], size, size, 8, i ? 8 : 1);
        desc.shared_intermediate_size = i < 2 ? 0 : 128;
        pool p = pool_create(&desc, 0);
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);) {
            const int repeats = w.reference ? 1 : on_gpu() && i < 2 ? 100 : 12;
            check_repeats(&p, &w, 3, repeats);
            if (!w.reference)
                check_repeats(&p, &w, w.monolithic ? 8 : 64, repeats);
        }
        pool_destroy(&p);
    }
}

static void check_invariance(pool *p, const walk *w, moe_entry entry) {
    static const int64_t counts[] = {7, 64, 513, 4096};
    const size_t row = (size_t)p->width * moe_dtype_size(p->desc.dtype);
    uint8_t *alone = scratch((size_t)p->count, row);
    for (int32_t token = 0; token < p->count; token++) {
        batch b = batch_create(p, (trial){.tokens = 1, .entry = entry, .picks = &token});
        run_batch(p, w->layer, &b);
        memcpy(alone + token * row, b.call.output, row);
        batch_destroy(&b);
    }
    for (int i = 0; i < (w->reference ? 1 : MOE_COUNT(counts)); i++) {
        const size_t cap = i == 2 ? moe_workspace_size(w->layer, 200) : 0;
        batch b =
            batch_create(p, (trial){.tokens = counts[i], .entry = entry, .workspace_size = cap});
        uint8_t *wanted = zeroed(b.output_bytes, 1);
        for (int64_t t = 0; t < counts[i]; t++)
            memcpy(wanted + t * row, alone + b.picks[t] * row, row);
        step("T%d entry%d", (int)counts[i], entry);
        if (forward_on_device(w->layer, &b.call))
            check_same_bits(p, b.call.output, wanted, counts[i]);
        free(wanted);
        batch_destroy(&b);
    }
}

static void batch_invariance(void) {
    for (int e = 0; e < MAIN_ENCODINGS; e++) {
        moe_desc desc = plain_layer(!on_gpu() ? 136
                                    : e % 4   ? 384
                                              : 1024,
                                    on_gpu() ? 256 : 72, 8, 3);
        desc.weights = desc.shared_weights = encodings[e];
        desc.batch_invariant = true;
        desc.shared_intermediate_size = e % 2 ? 0 : 128;
        desc.shared_gate = true;
        desc.ep_size = e % 3 == 2 ? 4 : 1;
        pool p = pool_create(&desc, 7);
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
            check_invariance(&p, &w, e % 3 ? MOE_FROM_HIDDEN : MOE_FROM_IDS);
        pool_destroy(&p);
    }
}

static void latent_batch_invariance(void) {
    for (int i = 0; i < 2; i++) {
        moe_desc desc = plain_layer(1064, 32, 8, 3);
        desc.batch_invariant = true;
        desc.latent_size = 76;
        desc.latent_norm_epsilon = i ? 1e-5f : 0.0f;
        desc.shared_intermediate_size = i ? 32 : 0;
        pool p = pool_create(&desc, 7);
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
            check_invariance(&p, &w, MOE_FROM_HIDDEN);
        pool_destroy(&p);
    }
}

static void exported_routing_can_be_fed_back(void) {
    moe_desc desc = plain_layer(128, 64, 16, 4);
    desc.routed_scaling = 2.5f;
    desc.ep_size = 2;
    desc.ep_rank = 1;
    pool p = pool_create(&desc, 0);
    for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
        for (int64_t tokens = 4; !w.monolithic && tokens < 100; tokens *= 9) {
            batch b = batch_create(&p, (trial){.tokens = tokens, .export_routing = true});
            moe_call back = b.call;
            back.entry = MOE_FROM_IDS;
            back.ids = b.call.ids_out;
            back.weights = b.call.weights_out;
            back.ids_out = NULL;
            back.weights_out = NULL;
            graph g = {0};
            const bool exported = replay_batch(&p, w.layer, &b, &g);
            step("T%d fed back", (int)tokens);
            if (exported && forward_on_device(w.layer, &back))
                check_batch(&p, w.layer, &b);
            graph_destroy(&g);
            batch_destroy(&b);
        }
    pool_destroy(&p);
}

/* Named by its back end alone, a layer has all of that back end's kernels, on one set of weights.
 */
static void kernels_hand_over_as_explained(void) {
    const moe_desc desc = usual_layer(MOE_FORMAT_FP8_BLOCK);
    pool p = pool_create(&desc, 0);
    for (walk w = walk_over("", &desc); walk_next(&w);) {
        moe_desc whole = w.desc;
        whole.backend[strcspn(whole.backend, ".")] = 0;
        moe_layer_destroy(w.layer);
        if (!succeeded(moe_layer_create(&whole, suite_device(), NULL, 0, &w.layer)) || w.monolithic)
            continue;
        for (int32_t k = 0; k < moe_kernel_count(); k++) {
            moe_verdict v = MOE_VERDICT_INIT;
            if (succeeded(moe_explain(&whole, suite_device(), k, &v)) && v.selected)
                EXPECT(moe_layer_kernel(w.layer, MOE_FROM_HIDDEN, v.min_tokens) == v.name &&
                           moe_layer_kernel(w.layer, MOE_FROM_LOGITS, v.max_tokens) == v.name,
                       "%s does not serve its token counts", v.name);
        }
        if (load_dummy(w.layer))
            run_sweep(&p, &w, 0);
    }
    pool_destroy(&p);
}

int main(int argc, char **argv) {
    static const suite_test tests[] = {
        SUITE_TEST(first_calls_need_no_warm_up), /* first, while nothing has run */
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
        SUITE_TEST(a_missing_expert_is_named),
        SUITE_TEST(a_rank_holds_only_its_share),
        SUITE_TEST(swapped_experts_give_the_same_output),
        SUITE_TEST(a_graph_sees_replaced_weights),
        SUITE_TEST(more_rows_than_a_grid_has),
        SUITE_TEST(offsets_beyond_32_bits),
        SUITE_TEST(all_tokens_on_the_same_experts),
        SUITE_TEST(the_same_call_gives_the_same_bits),
        SUITE_TEST(batch_invariance),
        SUITE_TEST(latent_batch_invariance),
        SUITE_TEST(exported_routing_can_be_fed_back),
        SUITE_TEST(kernels_hand_over_as_explained),
    };
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
