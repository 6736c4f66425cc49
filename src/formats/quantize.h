/* Rounding an unquantized matrix to a weight format. */
#ifndef MOE_FORMATS_QUANTIZE_H
#define MOE_FORMATS_QUANTIZE_H

#include "formats/view.h"

/* A dense float matrix on the host: weight (n, k) is element n x row_stride + k x col_stride. */
typedef struct moe_floats {
    const void *data;
    moe_dtype dtype;
    int64_t row_stride, col_stride;
} moe_floats;

/* Fills `data` and `scales`, in MOE_LAYOUT_ROWS and with the view's stored shape, rounding to
 * nearest, and multiplies any global scale into the view's. Integers are symmetric. The whole
 * matrix is rounded, so its shards do not depend on how it is cut. False if a weight is not
 * finite. */
bool moe_quantize(const moe_floats *source, moe_view *view, uint8_t *data, void *scales);

#endif
