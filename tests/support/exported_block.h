/* A checkpoint of one MoE block, together with the weights that it stands for. */
#ifndef MOE_TESTS_SUPPORT_EXPORTED_BLOCK_H
#define MOE_TESTS_SUPPORT_EXPORTED_BLOCK_H

#include "support/exporters.h"

#define BLOCK_PREFIX "model.layers.0.mlp."

enum { BLOCK_EXPERTS = 3 };

typedef enum stacking {
    PER_EXPERT,
    STACKED,            /* gate and up fused, and all experts in one tensor */
    STACKED_TRANSPOSED, /* for floats of 8 bits or more */
} stacking;

typedef struct block_plan {
    const exporter *routed, *shared; /* the first gives the settings; the second may be NULL */
    int32_t hidden, width;           /* multiples of 8; by default 64 and 96 */
    stacking stacking;
    const char *model_type; /* by default deepseek_v2; gpt_oss interleaves and has biases */
} block_plan;

typedef struct exported_block {
    model_files files;
    block_plan plan;
    /* By id + 1, so the shared expert is first. Gate's rows come before up's, or alternate. */
    float *gate_up[BLOCK_EXPERTS + 1], *down[BLOCK_EXPERTS + 1];
    float *gate_up_bias[BLOCK_EXPERTS + 1], *down_bias[BLOCK_EXPERTS + 1]; /* or NULL */
} exported_block;

/* Nothing but side files is written until files_write. */
exported_block block_export(block_plan plan);
void block_destroy(exported_block *b);

/* The relative error of the sum of `count` ranks, which must have F32 activations. */
double block_error(const exported_block *b, moe_layer *const *ranks, int count);

#endif
