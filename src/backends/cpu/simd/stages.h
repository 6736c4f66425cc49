/* The functions of moe_cpu_stages, for the including instruction set. */
#ifndef MOE_BACKENDS_CPU_SIMD_STAGES_H
#define MOE_BACKENDS_CPU_SIMD_STAGES_H

#include "backends/cpu/simd/activation.h"
#include "backends/cpu/simd/codes.h"

enum { ROUTER_TILE = MOE_CPU_ROUTER_TILE };

static void widen(const void *from, moe_dtype dtype, int64_t count, float *to) {
    int64_t k = 0;
    for (; k + LANES <= count; k += LANES)
        store(to + k, load_as(dtype, from, k));
    for (; k < count; k++)
        to[k] = moe_load_float(from, dtype, k);
}

static void narrow(const float *from, int64_t count, void *to, moe_dtype dtype) {
    int64_t k = 0;
    for (; k + LANES <= count; k += LANES) {
        if (dtype == MOE_F32)
            store((float *)to + k, load(from + k));
        else if (dtype == MOE_F16)
            store_f16((uint16_t *)to + k, load(from + k));
        else
            store_u16((uint16_t *)to + k, round_to_bf16(load(from + k)) >> 16);
    }
    for (; k < count; k++)
        moe_store_float(to, dtype, k, from[k]);
}

/* The router's matrix is not packed, so here the lanes run along a row. */
INLINE void dots_as(moe_dtype dtype, int count, const float *tokens, const void *const *weights,
                    int64_t width, float logits[][ROUTER_TILE]) {
    const int64_t whole = width / LANES * LANES;
    vfloat sums[ROUTER_TILE][ROUTER_TILE] = {{{0}}};
    for (int64_t k = 0; k < whole; k += LANES) {
        UNROLL for (int e = 0; e < ROUTER_TILE; e++) {
            const vfloat weight = load_as(dtype, weights[e], k);
            UNROLL for (int t = 0; t < count; t++) {
                sums[t][e] = multiply_add(weight, load(tokens + t * width + k), sums[t][e]);
            }
        }
    }
    UNROLL for (int i = 0; i < count * ROUTER_TILE; i++) {
        logits[i / ROUTER_TILE][i % ROUTER_TILE] = sum_of(sums[i / ROUTER_TILE][i % ROUTER_TILE]);
    }
    for (int64_t k = whole; k < width; k++)
        for (int t = 0; t < count; t++)
            for (int e = 0; e < ROUTER_TILE; e++)
                logits[t][e] += moe_load_float(weights[e], dtype, k) * tokens[t * width + k];
}

INLINE void dots_of(int count, const float *tokens, const void *const *weights, moe_dtype dtype,
                    int64_t width, float logits[][ROUTER_TILE]) {
    if (dtype == MOE_BF16)
        dots_as(MOE_BF16, count, tokens, weights, width, logits);
    else if (dtype == MOE_F16)
        dots_as(MOE_F16, count, tokens, weights, width, logits);
    else
        dots_as(MOE_F32, count, tokens, weights, width, logits);
}

static void dots(const float *tokens, bool one_token, const void *const weights[ROUTER_TILE],
                 moe_dtype dtype, int64_t width, float logits[ROUTER_TILE][ROUTER_TILE]) {
    /* As many tokens at once as there are registers for. */
    const int count = WIDE_ROWS >= (int)ROUTER_TILE ? ROUTER_TILE : ROUTER_TILE / 2;
    if (one_token)
        dots_of(1, tokens, weights, dtype, width, logits);
    for (int t = 0; !one_token && t < ROUTER_TILE; t += count)
        dots_of(count, tokens + t * width, weights, dtype, width, logits + t);
}

static void finish(float *totals, int64_t rows, const float factors[2], const float *weights,
                   const float *bias) {
    if (factors[0] == 1.0f && factors[1] == 1.0f && !weights && !bias)
        return;
    for (int64_t r = 0; r < rows; r++, totals += MOE_CPU_PANEL)
        for (int k = 0; k < MOE_CPU_PANEL; k += LANES) {
            const vfloat total = load(totals + k) * factors[k / MOE_CPU_HALF_PANEL];
            store(totals + k, multiply_add(total, splat(weights ? weights[r] : 1.0f),
                                           bias ? load(bias + k) : splat(0.0f)));
        }
}

static void combine(const float *totals, int64_t rows, const int32_t *tokens, const float *weights,
                    float *sums) {
    for (int64_t r = 0; r < rows; r++, totals += MOE_CPU_PANEL) {
        const vfloat weight = splat(weights ? weights[r] : 1.0f);
        float *sum = sums + (int64_t)tokens[r] * MOE_CPU_PANEL;
        for (int k = 0; k < MOE_CPU_PANEL; k += LANES)
            store(sum + k, multiply_add(load(totals + k), weight, load(sum + k)));
    }
}

#define STAGES                                                                                     \
    { read_codes, widen, narrow, dots, finish, activate, combine }

#endif
