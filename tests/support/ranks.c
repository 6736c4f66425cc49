#include "support/ranks.h"
#include "core/error.h"

void draw_placement(spread *s, int32_t experts, uint32_t seed) {
    chance c = {seed};
    s->slots = experts + 1;
    memset(s->placement, 0xff, sizeof s->placement);
    for (int32_t e = 0; e < experts; e++) {
        const int32_t owner = draw_below(&c, s->ep_size);
        const bool hot = one_in(&c, 3);
        for (int32_t r = 0; r < s->ep_size; r++)
            if (r == owner || (hot && !one_in(&c, 3)))
                s->placement[r * s->slots + e] = e;
    }
    for (int64_t r = 0; r < s->ep_size; r++)
        draw_order(&c, s->placement + r * s->slots, s->slots);
}

bool rank_open(rank *r, const moe_desc *desc, const spread *s, moe_collectives collectives) {
    const moe_memory_ops *ops = suite_memory();
    void *counts = NULL;
    *r = (rank){.desc = *desc, .collectives = collectives};
    r->desc.tp_size = s->tp_size;
    r->desc.ep_size = s->ep_size;
    r->desc.tp_rank = collectives.rank % s->tp_size;
    r->desc.ep_rank = collectives.rank / s->tp_size;
    const bool opened = rig_open(&r->rig) &&
                        succeeded(ops->allocate(sizeof r->expected_counts, &counts)) &&
                        succeeded(ops->clear(counts, sizeof r->expected_counts, r->rig.stream));
    r->parallel = (moe_parallel){.size = sizeof r->parallel,
                                 .collectives = &r->collectives,
                                 .placement = s->slots ? s->placement : NULL,
                                 .token_counts = counts,
                                 .slots = s->slots};
    return opened;
}

void rank_close(rank *r) {
    moe_layer_destroy(r->layer);
    batch_destroy(&r->batch);
    suite_memory()->release(r->parallel.token_counts, sizeof r->expected_counts);
    rig_close(&r->rig);
}

bool rank_load(rank *r, const pool *p, trial t) {
    batch_destroy(&r->batch);
    t.workspace_size = moe_workspace_size(r->layer, t.tokens);
    r->batch = batch_create(p, t);
    return rig_load(&r->rig, r->layer, &r->batch.call);
}

moe_status rank_create(void *argument) {
    rank *r = argument;
    MOE_TRY(moe_parallel_create(&r->desc, suite_device(), &r->parallel, NULL, 0, &r->layer));
    return moe_layer_load_dummy(r->layer, DUMMY_SEED, r->rig.stream);
}

moe_status rank_forward(void *argument) {
    const rank *r = argument;
    return moe_forward(r->layer, &r->rig.call);
}

static bool check_counts(rank *r, pool *p) {
    const moe_memory_ops *ops = suite_memory();
    const moe_call *call = &r->batch.call;
    const int32_t *ids =
        call->entry == MOE_FROM_IDS ? p->ids : pool_answer(p, r->layer, call->entry)->ids;
    const int64_t k = p->desc.top_k;
    for (int64_t slot = 0; slot < call->tokens * k; slot++) {
        const int32_t id = ids[r->batch.picks[slot / k] * k + slot % k];
        if (id >= 0 && id < p->desc.num_experts)
            r->expected_counts[id]++;
    }
    int64_t counts[MOE_MAX_EXPERTS];
    if (!succeeded(ops->copy(counts, r->parallel.token_counts, sizeof counts, r->rig.stream)) ||
        !succeeded(ops->wait(r->rig.stream)))
        return false;
    for (int e = 0; e < MOE_MAX_EXPERTS; e++)
        if (counts[e] != r->expected_counts[e])
            return complain("COUNTED %d tokens for expert %d, not %d", (int)counts[e], e,
                            (int)r->expected_counts[e]);
    return true;
}

bool rank_check(rank *r, pool *p) {
    return rig_collect(&r->rig, &r->batch.call) && check_batch(p, r->layer, &r->batch) &&
           check_counts(r, p);
}
