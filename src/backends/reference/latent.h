/* The operations around latent experts, on the host. */
#ifndef MOE_BACKENDS_REFERENCE_LATENT_H
#define MOE_BACKENDS_REFERENCE_LATENT_H

#include "core/kernel.h"

moe_status moe_reference_project(const moe_layer_spec *spec, const moe_projection *p, void *stream);
moe_status moe_reference_normalize(const moe_layer_spec *spec, const moe_rms_norm *norm,
                                   void *stream);

#endif
