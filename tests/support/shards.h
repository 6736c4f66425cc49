/* The ranks of a layer, run in turn. */
#ifndef MOE_TESTS_SUPPORT_SHARDS_H
#define MOE_TESTS_SUPPORT_SHARDS_H

#include "support/batch.h"

typedef bool (*weight_loader)(moe_layer *layer, const void *source);

/* Checks that the outputs of all ranks of the walk's layer sum to the pool's answers. */
void check_rank_sum(pool *p, const walk *w, int32_t tp_size, int32_t ep_size, weight_loader load);

/* The same for every kernel, with dummy weights. */
void check_shards(const moe_desc *desc, int32_t tp_size, int32_t ep_size);

#endif
