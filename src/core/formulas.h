/* The scalar formulas of routing and activation, the same on the host and the device. */
#ifndef MOE_CORE_FORMULAS_H
#define MOE_CORE_FORMULAS_H

#include "core/numbers.h"

/* Dynamic FP8 activations share a scale over this many columns. */
#define MOE_INPUT_GROUP 128

typedef struct moe_nonlinearity {
    moe_activation kind;
    float alpha, limit;
} moe_nonlinearity;

/* A description's routing, with its arrays in the memory of whoever routes. */
typedef struct moe_routing {
    int32_t experts, top_k; /* the first counts identity experts too */
    int32_t groups, kept_groups;
    moe_scoring scoring;
    moe_group_scoring group_scoring;
    bool renormalize, selection_on_logits;
    float epsilon, floor, scale, noise;
    const float *selection_bias, *expert_scales; /* or NULL */
} moe_routing;

MOE_INLINE float moe_sigmoid(float x) {
    return 1.0f / (1.0f + expf(-x));
}

/* Written as comparisons so that a NaN passes through. */
MOE_INLINE float moe_clamp(float x, float low, float high) {
    return x < low ? low : x > high ? high : x;
}

MOE_INLINE float moe_activate(moe_nonlinearity f, float gate, float up) {
    switch (f.kind) {
    case MOE_SWIGLU: return gate * moe_sigmoid(gate) * up;
    case MOE_GEGLU: /* (1 + tanh x) / 2 is sigmoid 2x */
        return gate * moe_sigmoid(1.5957691216f * gate * (1.0f + 0.044715f * gate * gate)) * up;
    case MOE_GEGLU_ERF: return 0.5f * gate * (1.0f + erff(0.7071067812f * gate)) * up;
    case MOE_RELU2: return up < 0.0f ? 0.0f : up * up;
    case MOE_SITU:
        return f.alpha * tanhf(gate / f.alpha) * moe_sigmoid(gate) * f.limit * tanhf(up / f.limit);
    default: break;
    }
    up = moe_clamp(up, -f.limit, f.limit);
    if (f.kind == MOE_SWIGLU_STEP)
        return moe_clamp(gate * moe_sigmoid(gate), -INFINITY, f.limit) * up;
    gate = moe_clamp(gate, -INFINITY, f.limit);
    if (f.kind == MOE_SWIGLU_OAI)
        return gate * moe_sigmoid(f.alpha * gate) * (up + 1.0f);
    return gate * moe_sigmoid(gate) * up;
}

/* The dynamic FP8 scale of a group. Its largest magnitude is rounded to BF16 so that kernels can
 * reduce two at a time, and the floor keeps the reciprocal finite for a row of zeros. */
MOE_INLINE float moe_input_scale(float largest) {
    return moe_clamp(moe_round_to(MOE_BF16, largest), 1e-30f, 3e38f) * (1.0f / MOE_E4M3_MAX);
}

/* `peak` and `total` are the row's largest logit and its sum of exp(logit - peak); only softmax
 * uses them. */
MOE_INLINE float moe_score(moe_scoring scoring, float logit, float peak, float total) {
    if (scoring == MOE_SIGMOID)
        return moe_sigmoid(logit);
    if (scoring == MOE_SQRT_SOFTPLUS)
        return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit)));
    return expf(logit - peak) / total;
}

/* Scores rise with logits. So unless something is added to them, ranking the logits gives the same
 * order, without the false ties of saturated scores. A selection bias is added to whichever of the
 * two is ranked. */
MOE_INLINE bool moe_ranks_scores(const moe_routing *routing) {
    return (routing->selection_bias && !routing->selection_on_logits) ||
           (routing->groups > 1 && routing->group_scoring == MOE_GROUP_TOP2_SUM);
}

/* An integer that orders as `value` does. NaN ranks below every number, and 0 is left free to mark
 * an expert that cannot be chosen. */
MOE_INLINE uint32_t moe_rank_key(float value) {
    const uint32_t bits = moe_f32_bits(value + 0.0f);
    return isnan(value) ? 1 : bits >> 31 ? ~bits : bits | 0x80000000U;
}

MOE_INLINE float moe_rank_value(uint32_t key) {
    return moe_f32_from_bits(key >> 31 ? key & 0x7fffffffU : ~key);
}

/* What `logit` adds to the softmax of the winner whose logit is `best`. */
MOE_INLINE float moe_sparsemixer_term(float logit, float best, float noise) {
    return (best - logit) / fmaxf(fabsf(logit), best) > 2.0f * noise ? 0.0f : expf(logit - best);
}

/* A chosen expert's weight, from its score and the sum of the chosen scores. */
MOE_INLINE float moe_final_weight(const moe_routing *routing, int expert, float score, float sum) {
    if (routing->renormalize)
        score /= moe_clamp(sum + routing->epsilon, routing->floor, INFINITY);
    score *= routing->scale;
    return routing->expert_scales ? score * routing->expert_scales[expert] : score;
}

#endif
