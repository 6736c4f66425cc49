#include "backends/reference/latent.h"

moe_status moe_reference_project(const moe_layer_spec *spec, const moe_projection *p,
                                 void *stream) {
    (void)spec, (void)stream;
#pragma omp parallel for
    for (int64_t n = 0; n < p->rows; n++)
        for (int64_t t = 0; t < p->tokens; t++) {
            double sum = p->add ? moe_load_float(p->output, p->dtype, t * p->rows + n) : 0.0;
            for (int64_t k = 0; k < p->cols; k++)
                sum += (double)moe_load_float(p->input, p->dtype, t * p->cols + k) *
                       moe_load_float(p->weight, p->weight_dtype, n * p->cols + k);
            moe_store_float(p->output, p->dtype, t * p->rows + n, (float)sum);
        }
    return MOE_OK;
}

moe_status moe_reference_normalize(const moe_layer_spec *spec, const moe_rms_norm *norm,
                                   void *stream) {
    (void)spec, (void)stream;
    for (int64_t first = 0; first < norm->tokens * norm->width; first += norm->width) {
        double squares = 0.0;
        for (int64_t k = 0; k < norm->width; k++) {
            const double x = moe_load_float(norm->states, norm->dtype, first + k);
            squares += x * x;
        }
        const float factor = (float)(1.0 / sqrt(squares / norm->width + norm->epsilon));
        for (int64_t k = 0; k < norm->width; k++) {
            const float x = moe_load_float(norm->states, norm->dtype, first + k);
            moe_store_float(norm->states, norm->dtype, first + k, x * factor * norm->weight[k]);
        }
    }
    return MOE_OK;
}
