/* From the first call to the largest: launch limits, 32-bit offsets and the workspace. */
#include "support/replay.h"
#include "support/rig.h"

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
    for (int i = 0; i < MOE_COUNT(cases); i++) {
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

/* Named by its back end alone, a layer has all its kernels, on one set of weights. */
static void kernels_hand_over_as_explained(void) {
    const moe_desc desc = layer_of(MOE_FORMAT_FP8_BLOCK, 256, 256, 4, 2);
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
                           moe_layer_kernel(w.layer, MOE_FROM_LOGITS,
                                            moe_min(v.max_tokens, 1LL << 40)) == v.name,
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
        SUITE_TEST(more_rows_than_a_grid_has),      SUITE_TEST_FOR(ON_GPU, offsets_beyond_32_bits),
        SUITE_TEST(all_tokens_on_the_same_experts), SUITE_TEST(kernels_hand_over_as_explained),
    };
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
