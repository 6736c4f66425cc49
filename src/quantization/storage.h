/* Saying how a set of experts is stored, and what widening them costs. */
#ifndef MOE_QUANTIZATION_STORAGE_H
#define MOE_QUANTIZATION_STORAGE_H

#include "quantization/stored.h"

/* Counts a matrix of [rows, cols] in the form of `stored`. `storage` starts out as zeros. */
void moe_storage_add(moe_storage *storage, const moe_stored *stored, int32_t rows, int32_t cols);

/* Compares what was counted with the encoding that holds it all, in experts of this shape. */
void moe_storage_finish(moe_storage *storage, const moe_encoding *common, int32_t hidden,
                        int32_t width, int32_t experts);

#endif
