/* A module: the tensors that together store one matrix, such as X.qweight, X.qzeros and X.scales.
 * Its "parts" are the names after X, given as alternatives: "this|that". */
#ifndef MOE_CHECKPOINT_LAYOUTS_MODULE_H
#define MOE_CHECKPOINT_LAYOUTS_MODULE_H

#include "checkpoint/config/scheme.h"
#include "checkpoint/inventory.h"
#include "core/format.h"
#include "core/numbers.h"

#define MOE_FLOAT_DTYPES "BF16|F16|F32"
#define MOE_SCALE_PARTS "weight_scale|weight_scale_inv|scale|scales|scale_inv|qscale_weight"
#define MOE_INPUT_SCALE_PARTS "input_scale|activation_scale|qscale_act|act_scale"

typedef struct moe_module {
    /* Where to look, and what to expect. */
    moe_inventory *inventory;
    const moe_scheme *scheme;
    char key[MOE_WORD_BYTES];
    bool bare;          /* the weight is X itself, and other parts are X_part */
    bool examine;       /* read values too, to learn whether zero points and g_idx matter */
    bool loading;       /* and the weights too: describing serves every rank, so it reads none */
    int32_t stack;      /* if not 0, every tensor has this many experts along its first axis */
    int32_t slice;      /* this expert's place there */
    int32_t rows, cols; /* as stored: a fused matrix has the rows of both gate and up */

    /* What was found. The matrix has every array that is stored, and the encoding says which of
     * them are needed. */
    moe_matrix matrix;
    moe_encoding encoding;
    const char *group_index_name;
    /* Forms that a moe_matrix cannot point at, and that moe_module_convert rewrites. */
    bool e8m0_scales, one_scale, signed_codes, signed_zeros;
} moe_module;

/* Chooses a reader by the weight tensor, and runs it. */
moe_status moe_module_read(moe_module *m, bool bias);

/* Rewrites the arrays that need it into `*scratch`, which the caller frees. */
moe_status moe_module_convert(moe_module *m, void **scratch);

/* Fails, naming the part as the module's neighbours spell it. */
moe_status moe_module_missing(const moe_module *m, const char *parts);

/* ---- For the readers ---- */

const moe_item *moe_module_find(const moe_module *m, const char *parts);
moe_status moe_module_require(const moe_module *m, const char *parts, const moe_item **item);

/* Whether this expert's slice is [rows, cols]. At another rank, axes of size 1 do not count. */
bool moe_module_fits(const moe_module *m, const moe_item *item, int64_t rows, int64_t cols);

/* Checks the type and shape, and points at this expert's slice. */
moe_status moe_module_array(const moe_module *m, const moe_item *item, const char *dtypes,
                            int64_t rows, int64_t cols, const void **data);

/* Where the matrix's one value is. Fused and stacked matrices may share it or each have their own.
 * NULL if the tensor has any other shape. */
const void *moe_module_single(const moe_module *m, const moe_item *item);
moe_status moe_module_scalar(const moe_module *m, const moe_item *item, float *value);

/* The scales per row of a normalized encoding. */
int32_t moe_module_groups(const moe_module *m);

moe_status moe_read_unquantized(moe_module *m, const moe_item *weight);
moe_status moe_read_fp8(moe_module *m, const moe_item *weight);
moe_status moe_read_fp4(moe_module *m, const moe_item *weight);
moe_status moe_read_gptq_or_awq(moe_module *m, const moe_item *weight);
moe_status moe_read_compressed_integers(moe_module *m, const moe_item *weight);

#endif
