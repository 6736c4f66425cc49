/* moe_activate on vectors, to within a few units in the last place. A NaN passes through. */
#ifndef MOE_BACKENDS_CPU_SIMD_ACTIVATION_H
#define MOE_BACKENDS_CPU_SIMD_ACTIVATION_H

INLINE vfloat at_most(vfloat v, float high) {
    return pick(v > high, splat(high), v);
}

INLINE vfloat at_least(vfloat v, float low) {
    return pick(v < low, splat(low), v);
}

INLINE vfloat polynomial(vfloat x, const float *coefficients, int count) {
    vfloat sum = splat(coefficients[count - 1]);
    UNROLL for (int i = count - 2; i >= 0; i--) {
        sum = multiply_add(sum, x, splat(coefficients[i]));
    }
    return sum;
}

/* exp(x) - minus, for x <= 0. With minus = 1 it keeps its precision near 0. */
INLINE vfloat decay(vfloat x, float minus) {
    static const float taylor[] = {1.0f,       1.0f / 2,   1.0f / 6,   1.0f / 24,
                                   1.0f / 120, 1.0f / 720, 1.0f / 5040};
    x = at_least(x, -88.0f); /* there the power's exponent field is 0, and so is the result */
    const vfloat shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER));
    const vfloat n = shifted - ROUNDER, power = (vfloat)(((vbits)shifted + 127) << 23);
    /* x - n ln 2, with ln 2 in two parts so that the first product is exact. */
    const vfloat rest =
        multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    return multiply_add(rest * polynomial(rest, taylor, MOE_COUNT(taylor)), power, power - minus);
}

INLINE vfloat sigmoid(vfloat x) {
    const vfloat small = decay(-magnitude(x), 0.0f);
    return pick(x < 0.0f, small, splat(1.0f)) / (1.0f + small);
}

/* limit x tanh(x / limit). */
INLINE vfloat soft_clamp(vfloat x, float limit) {
    const vfloat less_one = decay(magnitude(x) * (-2.0f / limit), 1.0f);
    const vfloat size = -limit * less_one / (2.0f + less_one);
    return pick(x < 0.0f, -size, size);
}

/* The normal distribution function, by Abramowitz and Stegun's 7.1.26: within 1e-7. */
INLINE vfloat normal_cdf(vfloat x) {
    static const float series[] = {0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f,
                                   1.061405429f};
    const vfloat z = magnitude(x) * 0.7071067812f, t = 1.0f / (1.0f + 0.3275911f * z);
    const vfloat tail = 0.5f * t * polynomial(t, series, MOE_COUNT(series)) * decay(-z * z, 0.0f);
    return pick(x < 0.0f, tail, 1.0f - tail);
}

INLINE vfloat gated(moe_nonlinearity f, vfloat gate, vfloat up) {
    switch (f.kind) {
    case MOE_SWIGLU: return gate * sigmoid(gate) * up;
    case MOE_GEGLU:
        return gate * sigmoid(1.5957691216f * gate * (1.0f + 0.044715f * gate * gate)) * up;
    case MOE_GEGLU_ERF: return gate * normal_cdf(gate) * up;
    case MOE_SITU: return soft_clamp(gate, f.alpha) * sigmoid(gate) * soft_clamp(up, f.limit);
    default: break;
    }
    up = at_least(at_most(up, f.limit), -f.limit);
    if (f.kind == MOE_SWIGLU_STEP)
        return at_most(gate * sigmoid(gate), f.limit) * up;
    gate = at_most(gate, f.limit);
    if (f.kind == MOE_SWIGLU_OAI)
        return gate * sigmoid(f.alpha * gate) * (up + 1.0f);
    return gate * sigmoid(gate) * up;
}

static void activate(moe_nonlinearity f, float *totals, int64_t rows) {
    for (float *row = totals; row < totals + rows * MOE_CPU_PANEL; row += MOE_CPU_PANEL) {
        for (int k = 0; f.kind == MOE_RELU2 && k < MOE_CPU_PANEL; k += LANES) {
            const vfloat positive = at_least(load(row + k), 0.0f);
            store(row + k, positive * positive);
        }
        for (int k = 0; f.kind != MOE_RELU2 && k < MOE_CPU_HALF_PANEL; k += LANES)
            store(row + k, gated(f, load(row + k), load(row + MOE_CPU_HALF_PANEL + k)));
    }
}

#endif
