/* The ranks of a layer, run in turn. */
#ifndef MOE_TESTS_SUPPORT_SHARDS_H
#define MOE_TESTS_SUPPORT_SHARDS_H

#include "support/batch.h"
#include "support/handmade.h"

/* For every kernel, checks that the outputs of all ranks sum to the whole layer's. The first takes
 * dummy weights. */
void check_shards(const moe_desc *desc, int32_t tp_size, int32_t ep_size);
void check_handmade_shards(const handmade *h, int32_t tp_size, int32_t ep_size);

#endif
