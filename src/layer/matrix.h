/* From the caller's matrices to checked views. */
#ifndef MOE_LAYER_MATRIX_H
#define MOE_LAYER_MATRIX_H

#include "core/memory.h"
#include "formats/window.h"

enum { MOE_IMPORT_BLOCKS = 24 };

/* One expert's import. It owns the host memory that its views point into. */
typedef struct moe_import {
    const moe_bank *bank;
    const moe_memory_ops *ops;
    void *stream;
    moe_expert_views views;
    void *blocks[MOE_IMPORT_BLOCKS];
    int block_count;
    void *piece; /* one of the blocks, for reading codes that are on a GPU; or NULL */
} moe_import;

/* Validates the matrices, quantizes them if the bank asks for that, and fills `views`. */
moe_status moe_import_expert(moe_import *import, const moe_matrix *const given[MOE_MATRICES]);

/* Zeroed host memory that lasts until the import is released. */
moe_status moe_import_allocate(moe_import *import, size_t bytes, void **block);

/* Points `array` at a copy in such memory, unless it is on the host already. */
moe_status moe_import_to_host(moe_import *import, const void **array, size_t bytes);

void moe_import_release(moe_import *import);

#endif
