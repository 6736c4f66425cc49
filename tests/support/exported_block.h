/* A checkpoint of one MoE block, together with the weights that it stands for. */
#ifndef MOE_TESTS_SUPPORT_EXPORTED_BLOCK_H
#define MOE_TESTS_SUPPORT_EXPORTED_BLOCK_H

#include "support/exporters.h"

#define BLOCK_PREFIX "model.layers.0.mlp."

/* The error that summing in F32 leaves. */
#define BLOCK_EXACT 1e-5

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
    const exporter *odd;    /* for the modules whose names hold this text; or NULL */
    const char *odd_modules;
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

/* Gives the routed experts' exporter these settings instead of its own. */
void block_declare(exported_block *b, const char *settings);

/* Writes the files, and describes them. */
moe_desc block_describe(const exported_block *b);

/* The relative error of the sum of `count` ranks, which must have F32 activations. */
double block_error(const exported_block *b, moe_layer *const *ranks, int count);

/* The relative error of the block, loaded as `desc` on tp x ep ranks. */
double block_error_as(const exported_block *b, moe_desc desc, int tp, int ep);

/* These two consume the block. */
moe_desc assert_exact(exported_block *b);
void assert_load_refused(exported_block *b, moe_status status, const char *words);

#endif
