#include "support/exact_routing.h"
#include "core/desc.h"

#include <stdlib.h>

/* An expert or a group, with how far F32 arithmetic might move its rank. */
typedef struct candidate {
    int32_t id;
    double rank, doubt;
} candidate;

void exact_logits(const moe_desc *desc, const moe_router *router, const float *hidden,
                  double *logits) {
    const int64_t width = desc->hidden_size;
    for (int32_t e = 0; e < moe_router_rows(desc); e++) {
        double sum = router->bias ? router->bias[e] : 0.0;
        for (int64_t k = 0; k < width; k++)
            sum += (double)hidden[k] *
                   moe_load_float(router->weight, desc->router_dtype, e * width + k);
        logits[e] = sum;
    }
}

static int best_first(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return a->rank != b->rank ? (a->rank < b->rank) - (a->rank > b->rank) : a->id - b->id;
}

static void sort(candidate *list, int32_t count) {
    qsort(list, (size_t)count, sizeof *list, best_first);
}

static bool is_near(const candidate *a, const candidate *b) {
    return a->rank != b->rank && fabs(a->rank - b->rank) <= a->doubt + b->doubt;
}

/* Whether this place in a sorted list is beyond doubt. An exact tie is: it goes to the lower id. */
static bool is_settled(const candidate *list, int32_t count, int32_t place) {
    int32_t above = place, below = place;
    while (above > 0 && list[above].rank == list[place].rank)
        above--;
    while (below < count - 1 && list[below].rank == list[place].rank)
        below++;
    return !is_near(&list[above], &list[place]) && !is_near(&list[place], &list[below]);
}

static void score_all(const moe_desc *desc, const double *logits, double *scores) {
    double peak = -INFINITY, total = 0.0;
    for (int32_t e = 0; e < moe_router_rows(desc); e++)
        peak = fmax(peak, logits[e]);
    for (int32_t e = 0; e < moe_router_rows(desc); e++)
        total += exp(logits[e] - peak);
    for (int32_t e = 0; e < moe_router_rows(desc); e++) {
        const double x = logits[e];
        if (desc->scoring == MOE_SIGMOID)
            scores[e] = 1.0 / (1.0 + exp(-x));
        else if (desc->scoring == MOE_SQRT_SOFTPLUS)
            scores[e] = sqrt(fmax(x, 0.0) + log1p(exp(-fabs(x))));
        else
            scores[e] = exp(x - peak) / total;
    }
}

/* Moves the members of the best groups to the front, and returns how many they are. */
static int32_t keep_groups(const moe_desc *desc, candidate *experts, bool *certain) {
    const int32_t members = moe_router_rows(desc) / desc->num_groups;
    candidate groups[MOE_MAX_EXPERTS], kept[MOE_MAX_EXPERTS];
    for (int32_t g = 0; g < desc->num_groups; g++) {
        candidate *group = experts + (ptrdiff_t)g * members;
        sort(group, members);
        groups[g] = (candidate){g, group[0].rank, group[0].doubt};
        if (desc->group_scoring == MOE_GROUP_TOP2_SUM) {
            groups[g].rank += group[1].rank;
            groups[g].doubt += group[1].doubt;
        }
    }
    sort(groups, desc->num_groups);
    *certain = is_settled(groups, desc->num_groups, desc->topk_groups - 1);
    const int32_t count = desc->topk_groups * members;
    for (int32_t i = 0; i < count; i++)
        kept[i] = experts[groups[i / members].id * members + i % members];
    memcpy(experts, kept, (size_t)count * sizeof *kept);
    return count;
}

/* The first candidate's softmax over those that are near it. */
static double sparsemixer(const candidate *left, int32_t count, double noise, bool *certain) {
    double total = 0.0;
    for (int32_t i = 0; i < count && isfinite(left[i].rank); i++) {
        const double gap = left[0].rank - left[i].rank;
        const double reach = 2.0 * noise * fmax(fabs(left[i].rank), left[0].rank);
        if (gap > 0.0 && fabs(gap - reach) < 4.0 * left[i].doubt + 1e-5 * gap)
            *certain = false;
        total += gap <= reach ? exp(-gap) : 0.0;
    }
    return 1.0 / total;
}

exact_choice exact_route(const moe_desc *desc, const moe_router *router, const double *logits,
                         double error) {
    double scores[MOE_MAX_EXPERTS] = {0};
    candidate experts[MOE_MAX_EXPERTS] = {{0}};
    exact_choice choice = {.certain = true};
    score_all(desc, logits, scores);
    /* Where nothing is added to scores their order is that of the logits, which do not saturate. */
    const bool sums = router->selection_bias || desc->group_scoring == MOE_GROUP_TOP2_SUM;
    for (int32_t e = 0; e < moe_router_rows(desc); e++) {
        const double ranked = desc->selection_on_logits ? logits[e] : scores[e];
        const double sum = ranked + (router->selection_bias ? router->selection_bias[e] : 0.0);
        const double moved = desc->selection_on_logits ? error : scores[e] * (2.0 * error + 2e-5);
        const double doubt = moved + fabs(sum) * 2e-7 + 1e-37;
        experts[e] = sums ? (candidate){e, sum, doubt} : (candidate){e, logits[e], error};
    }
    const int32_t count =
        desc->num_groups > 1 ? keep_groups(desc, experts, &choice.certain) : moe_router_rows(desc);
    sort(experts, count);

    double total = 0.0;
    for (int32_t j = 0; j < desc->top_k; j++) {
        choice.certain &= is_settled(experts, count, j);
        choice.ids[j] = experts[j].id;
        choice.weights[j] =
            desc->scoring == MOE_SPARSEMIXER
                ? sparsemixer(experts + j, count - j, desc->sparsemixer_noise, &choice.certain)
                : scores[experts[j].id];
        total += choice.weights[j];
    }
    /* Scores that underflow in F32 have no ratio. */
    choice.certain &= isfinite(total) && (!desc->renormalize || total > 1e-25);
    const double divisor =
        desc->renormalize ? fmax(total + desc->renormalize_epsilon, desc->renormalize_floor) : 1.0;
    for (int32_t j = 0; j < desc->top_k; j++)
        choice.weights[j] *= desc->routed_scaling / divisor *
                             (router->expert_scales ? router->expert_scales[choice.ids[j]] : 1.0);
    return choice;
}
