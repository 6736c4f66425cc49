/* A block with latent experts, composed of passes that any back end can run. */
#ifndef MOE_LAYER_LATENT_H
#define MOE_LAYER_LATENT_H

#include "layer/layer.h"

/* These three stand in for the back end's own, and have their contracts. */
size_t moe_latent_workspace(const moe_layer *layer, int64_t tokens);
moe_status moe_latent_route(const moe_layer *layer, const moe_pass *pass);
moe_status moe_latent_forward(const moe_layer *layer, const moe_pass *pass);

#endif
