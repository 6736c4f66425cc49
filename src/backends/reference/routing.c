#include "backends/reference/routing.h"

/* The first of the largest keys. */
static int32_t best_of(const uint32_t *keys, int32_t count) {
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++)
        best = keys[i] > keys[best] ? i : best;
    return best;
}

static uint32_t group_key(const moe_routing *routing, const uint32_t *keys, int32_t members) {
    uint32_t first = 0, second = 0;
    for (int32_t i = 0; i < members; i++) {
        second = (uint32_t)moe_max(second, moe_min(first, keys[i]));
        first = (uint32_t)moe_max(first, keys[i]);
    }
    if (routing->group_scoring == MOE_GROUP_MAX)
        return first;
    return moe_rank_key(moe_rank_value(first) + moe_rank_value(second));
}

static void drop_groups(const moe_routing *routing, uint32_t *keys) {
    const int32_t members = routing->experts / routing->groups;
    uint32_t groups[MOE_MAX_EXPERTS] = {0};
    for (int32_t g = 0; g < routing->groups; g++)
        groups[g] = group_key(routing, keys + (ptrdiff_t)g * members, members);
    for (int32_t kept = 0; kept < routing->kept_groups; kept++)
        groups[best_of(groups, routing->groups)] = 0;
    for (int32_t g = 0; g < routing->groups; g++)
        if (groups[g])
            memset(keys + (ptrdiff_t)g * members, 0, (size_t)members * sizeof *keys);
}

/* `keys` still holds the winner, and no longer the earlier ones. */
static float sparsemixer_score(const moe_routing *routing, const float *logits,
                               const uint32_t *keys, int32_t winner) {
    float total = 0.0f;
    for (int32_t e = 0; e < routing->experts; e++)
        total += keys[e] ? moe_sparsemixer_term(logits[e], logits[winner], routing->noise) : 0.0f;
    return 1.0f / total;
}

void moe_route_token(const moe_routing *routing, const float *logits, int32_t *ids,
                     float *weights) {
    float peak = -INFINITY, total = 0.0f, sum = 0.0f;
    for (int32_t e = 0; e < routing->experts; e++)
        peak = fmaxf(peak, logits[e]);
    for (int32_t e = 0; routing->scoring == MOE_SOFTMAX && e < routing->experts; e++)
        total += expf(logits[e] - peak);

    uint32_t keys[MOE_MAX_EXPERTS] = {0};
    for (int32_t e = 0; e < routing->experts; e++) {
        const float rank = moe_ranks_scores(routing)
                               ? moe_score(routing->scoring, logits[e], peak, total)
                               : logits[e];
        keys[e] =
            moe_rank_key(rank + (routing->selection_bias ? routing->selection_bias[e] : 0.0f));
    }
    if (routing->groups > 1)
        drop_groups(routing, keys);

    for (int32_t j = 0; j < routing->top_k; j++) {
        const int32_t e = ids[j] = best_of(keys, routing->experts);
        weights[j] = routing->scoring == MOE_SPARSEMIXER
                         ? sparsemixer_score(routing, logits, keys, e)
                         : moe_score(routing->scoring, logits[e], peak, total);
        sum += weights[j];
        keys[e] = 0;
    }
    for (int32_t j = 0; j < routing->top_k; j++)
        weights[j] = moe_final_weight(routing, ids[j], weights[j], sum);
}
