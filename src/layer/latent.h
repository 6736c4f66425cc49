/* A block with latent experts, composed of passes that any back end can run. */
#ifndef MOE_LAYER_LATENT_H
#define MOE_LAYER_LATENT_H

#include "layer/layer.h"

/* Any block, latent or not, as two models that are not. */
typedef struct moe_halves {
    moe_model outer; /* the router and the shared expert */
    moe_model inner; /* the routed experts */
} moe_halves;

moe_halves moe_model_split(const moe_model *whole);

/* Routes, unless the call brings ids, and runs any shared expert into the output. */
moe_status moe_run_outer(const moe_layer *layer, const moe_halves *halves, const moe_pass *pass);

/* `array` is MOE_ROUTER_TO_LATENT, or MOE_ROUTER_FROM_LATENT, which adds to the shared expert's
 * output if there is one. */
moe_status moe_latent_project(const moe_layer *layer, const moe_call *call, int array,
                              const void *input, void *output);

/* Does nothing in a block without the norm. */
moe_status moe_latent_normalize(const moe_layer *layer, const moe_call *call, void *sums);

/* These three stand in for the back end's own, and have their contracts. */
size_t moe_latent_workspace(const moe_layer *layer, int64_t tokens);
moe_status moe_latent_route(const moe_layer *layer, const moe_pass *pass);
moe_status moe_latent_forward(const moe_layer *layer, const moe_pass *pass);

#endif
