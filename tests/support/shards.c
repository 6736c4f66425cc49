#include "support/shards.h"
#include "support/rig.h"

#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 2 };

static bool load(const pool *p, moe_layer *layer) {
    return p->solver ? handmade_load(layer, p->solver) : load_dummy(layer);
}

static bool add_rank(const pool *p, const moe_desc *desc, const batch batches[BATCHES],
                     float *const sums[BATCHES]) {
    moe_layer *layer = NULL;
    step("tp%d ep%d load", desc->tp_rank, desc->ep_rank);
    bool good =
        succeeded(moe_layer_create(desc, suite_device(), NULL, 0, &layer)) && load(p, layer);
    for (int i = 0; good && i < BATCHES; i++) {
        const moe_call *call = &batches[i].call;
        step("tp%d ep%d T%d", desc->tp_rank, desc->ep_rank, (int)call->tokens);
        good = forward_on_device(layer, call);
        for (int64_t k = 0; k < call->tokens * p->width; k++)
            sums[i][k] += moe_load_float(call->output, desc->dtype, k);
    }
    moe_layer_destroy(layer);
    return good;
}

/* A shard's groups of FP8 activations start at its own first feature, so where that is not at a
 * group of the whole, its roundings are not the whole's. */
static bool regroups(const moe_bank *bank, int32_t ranks) {
    return ranks > 1 && bank->activation_bits == 8 && bank->format.scale_cols != MOE_INPUT_GROUP &&
           bank->encoding.input_scaling != MOE_INPUT_STATIC;
}

static void check_rank_sum(pool *p, const walk *w, int32_t tp_size, int32_t ep_size) {
    const moe_layer_spec *whole = &w->layer->chosen.spec;
    const int64_t counts[BATCHES] = {w->reference ? 1 : 3, w->reference ? 4 : 37};
    batch batches[BATCHES];
    float *sums[BATCHES];
    for (int i = 0; i < BATCHES; i++) {
        batches[i] = batch_create(p, (trial){.tokens = counts[i], .entry = MOE_FROM_LOGITS});
        sums[i] = zeroed((size_t)(counts[i] * p->width), sizeof(float));
    }
    moe_desc desc = w->desc;
    desc.tp_size = tp_size;
    desc.ep_size = ep_size;
    bool good = true;
    for (int32_t rank = 0; good && rank < tp_size * ep_size; rank++) {
        desc.tp_rank = rank % tp_size;
        desc.ep_rank = rank / tp_size;
        good = add_rank(p, &desc, batches, sums);
    }
    const bool regrouped =
        regroups(&whole->routed, tp_size) || regroups(&whole->shared, tp_size * ep_size);
    for (int i = 0; i < BATCHES; i++) {
        step("T%d sum", (int)counts[i]);
        if (good)
            check_rows(p, pool_answer(p, w->layer, MOE_FROM_LOGITS), batches[i].picks, counts[i],
                       sums[i], MOE_F32, fmax(tolerance_of(w->layer), regrouped ? 0.06 : 0.0));
        batch_destroy(&batches[i]);
        free(sums[i]);
    }
}

/* Destroys the pool. */
static void check_every_kernel(pool p, int32_t tp_size, int32_t ep_size) {
    char label[32];
    (void)snprintf(label, sizeof label, "tp%d ep%d", tp_size, ep_size);
    for (walk w = walk_over(label, &p.desc); walk_next(&w);)
        check_rank_sum(&p, &w, tp_size, ep_size);
    pool_destroy(&p);
}

void check_shards(const moe_desc *desc, int32_t tp_size, int32_t ep_size) {
    check_every_kernel(pool_create(desc, token_cost(desc) > 4 << 20 ? 5 : 0), tp_size, ep_size);
}

void check_handmade_shards(const handmade *h, int32_t tp_size, int32_t ep_size) {
    check_every_kernel(handmade_pool(h), tp_size, ep_size);
}
