/* Routing on the host: the definition that the GPU's is tested against. */
#ifndef MOE_BACKENDS_REFERENCE_ROUTING_H
#define MOE_BACKENDS_REFERENCE_ROUTING_H

#include "core/formulas.h"

/* Chooses one token's experts, best first. The ids are distinct and in range for any logits. */
void moe_route_token(const moe_routing *routing, const float *logits, int32_t *ids, float *weights);

#endif
