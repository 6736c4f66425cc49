// moe_activate in as few instructions as the epilogues allow: each sigmoid is one tanh.approx.
#pragma once

#include "backends/cuda/ptx.cuh"
#include "core/formulas.h"

namespace moe {

// g sigmoid(2 t), which is g (1 + tanh t) / 2.
MOE_DEVICE float gated_by(float g, float t) {
    const float half = __fmul_rn(0.5f, g);
    return fmaf(half, fast_tanh(t), half);
}

// Calls `body` with a function (gate, up) -> h, so that it is compiled once for each form, with no
// branch left in its loops.
template <class Body>
MOE_DEVICE void with_gated_activation(const moe_nonlinearity &f, Body body) {
    if (f.kind == MOE_SWIGLU) {
        body([](float g, float u) { return __fmul_rn(gated_by(g, __fmul_rn(0.5f, g)), u); });
    } else if (seldom(f.kind == MOE_SITU)) {
        const float a = f.alpha, limit = f.limit;
        const float over_a = __fdividef(1.0f, a), over_limit = __fdividef(1.0f, limit);
        body([=](float g, float u) {
            return __fmul_rn(gated_by(a * fast_tanh(g * over_a), 0.5f * g),
                             limit * fast_tanh(u * over_limit));
        });
    } else {
        // The rest differ in a polynomial. That of the exact GELU is a minimax fit, off by under
        // 3e-5; past g^2 = 36 every one has saturated the tanh.
        const bool exact = f.kind == MOE_GEGLU_ERF, gelu = exact || f.kind == MOE_GEGLU;
        const bool oai = f.kind == MOE_SWIGLU_OAI;
        const float c1 = exact ? 0.797508f : gelu ? 0.79788456f : oai ? 0.5f * f.alpha : 0.5f;
        const float c3 = exact ? 0.0370056f : gelu ? 0.035677408f : 0.0f;
        const float c5 = exact ? -0.000351517f : 0.0f;
        const float limit = gelu ? INFINITY : f.limit, offset = oai ? 1.0f : 0.0f;
        const bool step = f.kind == MOE_SWIGLU_STEP;
        const float before = step ? INFINITY : limit, after = step ? limit : INFINITY;
        body([=](float g, float u) {
            g = at_most(g, before);
            const float square = fminf(g * g, 36.0f);
            return __fmul_rn(
                at_most(gated_by(g, g * fmaf(square, fmaf(square, c5, c3), c1)), after),
                at_least(at_most(u, limit), -limit) + offset);
        });
    }
}

MOE_DEVICE float squared_relu(float u) {
    u = at_least(u, 0.0f);
    return __fmul_rn(u, u);
}

} // namespace moe
