/* The steps of moe_forward, for a wrapper to put its own stages between. They take a call whose
 * defaults are filled in. */
#ifndef MOE_LAYER_FORWARD_H
#define MOE_LAYER_FORWARD_H

#include "layer/layer.h"

/* The entry and the arrays. */
moe_status moe_call_check_tokens(const moe_layer *layer, const moe_call *call);

/* The weights, the context and the current device. */
moe_status moe_call_check_layer(const moe_layer *layer, const moe_call *call, bool experts_run);

/* Some of a call's tokens, with the workspace aligned to 256 bytes. */
moe_call moe_call_slice(const moe_layer_spec *spec, moe_call c, int64_t first, int64_t tokens);

/* Has a call that routes report its choice: to `ids` and `weights`, unless its caller asked too. */
void moe_keep_routing(moe_call *call, int32_t *ids, float *weights);

/* The same call through the ids entry. */
moe_call moe_call_from_ids(moe_call call, const int32_t *ids, const void *weights,
                           moe_dtype weights_dtype);

/* The size of the fewest even passes of at most `most` tokens, so that the last is not a sliver
 * that reads all the weights again. */
static inline int64_t moe_even_pass(int64_t tokens, int64_t most) {
    return moe_ceil_div(tokens, moe_ceil_div(tokens, most));
}

/* moe_workspace_size and moe_forward of the layer without its wrapper. */
size_t moe_passes_workspace(const moe_layer *layer, int64_t tokens);
moe_status moe_passes_forward(const moe_layer *layer, const moe_call *call);

#endif
