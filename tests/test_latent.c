/* Blocks with latent experts. test_repeatability.c and test_soak.c have more. */
#include "support/batch.h"
#include "support/rig.h"
#include "support/shards.h"

static moe_desc latent_layer(int32_t hidden, int32_t latent, int encoding, int variant) {
    moe_desc desc = plain_layer(hidden, 96, 5, 2);
    desc.latent_size = latent;
    desc.weights = encodings[encoding];
    desc.dtype = variant % 2 ? MOE_F16 : MOE_BF16;
    desc.shared_intermediate_size = variant % 3 ? 80 : 0;
    desc.shared_gate = variant % 3 == 2;
    return desc;
}

/* Runs a layer that is not latent on the reference. Dummy weights depend on the seed and their own
 * shape, so it has those of the block that it is a part of. */
static void run_part(moe_desc desc, moe_call call) {
    const moe_device cpu = the_cpu();
    moe_layer *layer = NULL;
    desc.latent_size = 0;
    desc.dtype = MOE_F32;
    memcpy(desc.backend, "reference", sizeof "reference");
    if (succeeded(moe_layer_create(&desc, &cpu, NULL, 0, &layer)) &&
        succeeded(moe_layer_load_dummy(layer, DUMMY_SEED, NULL)) &&
        succeeded(moe_context_create(&cpu, &call.context))) {
        call.size = sizeof call;
        call.workspace_size = moe_workspace_size(layer, call.tokens);
        call.workspace = scratch(call.workspace_size, 1);
        succeeded(call.output ? moe_forward(layer, &call) : moe_route(layer, &call));
    }
    moe_context_destroy(call.context);
    moe_layer_destroy(layer);
}

static void add_product(const pool *p, const void *matrix, int64_t rows, int64_t cols,
                        const float *in, float *out) {
    for (int64_t i = 0; i < p->count * rows; i++)
        for (int64_t k = 0; k < cols; k++)
            out[i] += in[i / rows * cols + k] *
                      moe_load_float(matrix, p->desc.latent_dtype, i % rows * cols + k);
}

static void norm_row(const moe_desc *d, const float *weight, float *row) {
    float mean = d->latent_norm_epsilon;
    for (int32_t k = 0; k < d->latent_size; k++)
        mean += row[k] * row[k] / (float)d->latent_size;
    for (int32_t k = 0; k < d->latent_size; k++)
        row[k] *= weight[k] / sqrtf(mean);
}

/* The header's formula, as a caller would put it together from ordinary layers. */
static void solve_by_parts(pool *p, int rounding, moe_entry entry, answer *a) {
    const moe_router arrays = moe_router_of(p->references[0]->router);
    const int64_t hidden = p->width, latent = p->desc.latent_size;
    const size_t slots = (size_t)p->count * (size_t)p->desc.top_k;
    float *weights = scratch(slots, sizeof(float));
    float *states = scratch((size_t)(p->count * latent), sizeof(float));
    float *sums = scratch((size_t)(p->count * latent), sizeof(float));
    EXPECT(rounding == 0, "the parts have no FP8 activations");
    if (entry != MOE_FROM_IDS)
        run_part(p->desc, (moe_call){.tokens = p->count,
                                     .entry = entry,
                                     .hidden = p->hidden,
                                     .logits = entry == MOE_FROM_LOGITS ? p->logits : NULL,
                                     .ids_out = a->ids,
                                     .weights_out = weights});
    moe_call call = {.tokens = p->count,
                     .entry = MOE_FROM_IDS,
                     .hidden = p->hidden,
                     .output = a->output,
                     .ids = memset(scratch(slots, sizeof(int32_t)), 0xff, slots * sizeof(int32_t)),
                     .weights = entry == MOE_FROM_IDS ? p->weights : weights};
    run_part(p->desc, call); /* with no routed expert, this is the shared one */

    moe_desc experts = p->desc;
    experts.hidden_size = experts.latent_size;
    experts.shared_intermediate_size = 0;
    call.hidden = states;
    call.output = sums;
    call.ids = entry == MOE_FROM_IDS ? p->ids : a->ids;
    add_product(p, arrays.to_latent, latent, hidden, p->hidden, states);
    run_part(experts, call);
    for (int64_t t = 0; arrays.latent_norm && t < p->count; t++)
        norm_row(&p->desc, arrays.latent_norm, sums + t * latent);
    add_product(p, arrays.from_latent, hidden, latent, sums, a->output);
}

static void the_block_is_its_parts(void) {
    for (int i = 0; i < 12; i++) {
        moe_desc desc = latent_layer(136, 72, i % 2 ? MOE_FORMAT_MXFP4 : MOE_FORMAT_BF16, i);
        desc.activation_precision = 16;
        desc.dtype = on_gpu() || i % 2 ? desc.dtype : MOE_F32;
        desc.latent_norm_epsilon = i / 6 ? 0.125f : 0.0f;
        desc.routed_scaling = 2.5f;
        desc.selection_bias = desc.router_bias = desc.expert_bias = i % 4 == 1;
        desc.weight_on_input = i % 5 == 2;
        desc.external_router = i % 5 == 3;
        pool p = pool_create(&desc, 0);
        p.solve = solve_by_parts;
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
            for (int t = 0; t < 2 * ENTRIES; t++)
                run_trial(&p, w.layer,
                          (trial){.tokens = t < ENTRIES ? 3 : 21,
                                  .entry = t % ENTRIES,
                                  .float_dtype = t < ENTRIES ? MOE_BF16 : MOE_F32,
                                  .ids_dtype = t < ENTRIES ? MOE_I64 : MOE_I32,
                                  .export_routing = t % 2});
        pool_destroy(&p);
    }
}

static void every_format(void) {
    for (int e = 0; e < MAIN_ENCODINGS; e++) {
        moe_desc desc = latent_layer(320, 128, e, e);
        desc.shared_weights = encodings[e % 2 ? e : MOE_FORMAT_BF16];
        desc.activation = e % 4 ? MOE_SWIGLU : MOE_RELU2;
        desc.latent_norm_epsilon = e % 5 == 3 ? 1e-5f : 0.0f;
        check_layer("", &desc);
    }
}

/* Rows that are no whole vectors or tiles, sums of many spans, and a Z above H. */
static void projection_sizes_and_types(void) {
    static const int32_t shapes[][2] = {{64, 64}, {33, 17},   {101, 250}, {24, 8},
                                        {8, 40},  {2056, 72}, {72, 2051}, {1024, 512}};
    for (int s = 0; s < MOE_COUNT(shapes); s++)
        for (moe_dtype type = MOE_BF16; type <= MOE_F32; type++) {
            moe_desc desc =
                latent_layer(shapes[s][0], shapes[s][1], MOE_FORMAT_BF16, s + (int)type);
            desc.latent_dtype = type;
            desc.latent_norm_epsilon = (s / 2 + type) % 2 ? 1e-5f : 0.0f;
            check_layer("", &desc);
        }
}

/* In the widest splits, some ranks hold no routed expert, no shared one, or neither. */
static void shards_sum_to_the_whole(void) {
    static const int32_t splits[][2] = {{2, 1}, {1, 3}, {2, 2}, {1, 8}, {8, 1}, {3, 7}};
    for (int i = 0; i < 2 * MOE_COUNT(splits); i++) {
        moe_desc desc = latent_layer(136, 64, i % 2 ? MOE_FORMAT_NVFP4 : MOE_FORMAT_BF16, i);
        desc.expert_bias = true;
        check_shards(&desc, splits[i / 2][0], splits[i / 2][1]);
    }
}

static void capped_workspace(void) {
    for (int i = 0; i < 3; i++) {
        const moe_desc desc = latent_layer(101, 51, MOE_FORMAT_BF16, i);
        pool p = pool_create(&desc, 0);
        for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
            for (int t = 0; t < 2 * ENTRIES; t++)
                run_trial(&p, w.layer,
                          (trial){.tokens = 37,
                                  .entry = t % ENTRIES,
                                  .export_routing = (t + i) % 2,
                                  .workspace_size = moe_workspace_size(w.layer, 1 + 8 * (t % 2))});
        pool_destroy(&p);
    }
}

int main(int argc, char **argv) {
    static const suite_test tests[] = {SUITE_TEST(the_block_is_its_parts), SUITE_TEST(every_format),
                                       SUITE_TEST(projection_sizes_and_types),
                                       SUITE_TEST(shards_sum_to_the_whole),
                                       SUITE_TEST(capped_workspace)};
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
