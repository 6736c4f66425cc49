/* Writes random matrices as each quantization tool does, sharing no index arithmetic with the
 * library. */
#ifndef MOE_TESTS_SUPPORT_EXPORTERS_H
#define MOE_TESTS_SUPPORT_EXPORTERS_H

#include "support/model_files.h"

typedef enum packing {
    PACK_FLOATS,
    PACK_GPTQ,
    PACK_GPTQMODEL, /* takes the zero points' offset from whole words */
    PACK_GPTQ_V2,
    PACK_AWQ,
    PACK_COMPRESSED,
    PACK_SIGNED,  /* one I8 per code and per zero point */
    PACK_NIBBLES, /* two signed codes in an I8 */
} packing;

typedef struct exporter {
    const char *name;
    const char *side_file; /* where the settings go; NULL for the config's quantization_config */
    const char *settings;  /* or NULL */
    moe_encoding encoding; /* what they come to */
    packing packing;
    const char *weight, *weight_dtype; /* a part's name, and its type */
    const char *scale, *scale_dtype;
    const char *global_scale, *input_scale;
    /* As stored; 0 where they are the encoding's. */
    int32_t bits;
    int16_t block_rows, block_cols;
} exporter;

extern const exporter exporters[];
extern const int exporter_count;

const exporter *exporter_named(const char *name);

void export_settings(model_files *f, const exporter *e);

/* Adds the tensors of `module`, and gives the [rows, cols] values that they stand for. Matrices
 * with one `order_seed` get the same act-order. */
float *export_matrix(model_files *f, const exporter *e, chance *c, const char *module, int32_t rows,
                     int32_t cols, uint32_t order_seed);

#endif
