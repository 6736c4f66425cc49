/* Matrices of floats: unquantized, FP8 and FP4. Their tensors say all but how to scale inputs. */
#include "checkpoint/layouts/module.h"

#define E8M0_DTYPES "U8|F8_E8M0"

static bool is_transposed(const moe_module *m) {
    return m->matrix.layout == MOE_LAYOUT_COLUMNS;
}

static moe_status oriented_array(const moe_module *m, const moe_item *item, const char *dtypes,
                                 int64_t rows, int64_t cols, const void **data) {
    return moe_module_array(m, item, dtypes, is_transposed(m) ? cols : rows,
                            is_transposed(m) ? rows : cols, data);
}

moe_status moe_read_unquantized(moe_module *m, const moe_item *weight) {
    m->matrix.dtype = moe_item_float_type(weight);
    m->encoding.format = m->matrix.dtype == MOE_F16 ? MOE_FORMAT_F16 : MOE_FORMAT_BF16;
    return oriented_array(m, weight, MOE_FLOAT_DTYPES, m->rows, m->cols, &m->matrix.data);
}

static int64_t scale_rows(const moe_module *m) {
    return moe_ceil_div(m->rows, moe_format_of(&m->encoding).scale_rows);
}

static bool scales_fit(moe_module *m, const moe_item *scales, moe_format format) {
    m->encoding.format = format;
    if (format == MOE_FORMAT_FP8_TENSOR)
        return moe_module_single(m, scales);
    if (is_transposed(m))
        return moe_module_fits(m, scales, moe_module_groups(m), scale_rows(m));
    return moe_module_fits(m, scales, scale_rows(m), moe_module_groups(m));
}

/* The scales of a small matrix fit several formats, so the declared one is tried first. If none
 * fits, it is also the one that the error is about. */
static void choose_fp8_format(moe_module *m, const moe_item *scales) {
    static const moe_format formats[] = {MOE_FORMAT_FP8_TENSOR, MOE_FORMAT_MXFP8,
                                         MOE_FORMAT_FP8_CHANNEL, MOE_FORMAT_FP8_BLOCK};
    const moe_encoding *declared = &m->scheme->encoding;
    const bool is_fp8 = moe_format_of(declared).element == MOE_ELEMENT_E4M3;
    if (is_fp8 && scales_fit(m, scales, declared->format))
        return;
    for (int i = 0; i < MOE_COUNT(formats); i++)
        if ((formats[i] != MOE_FORMAT_MXFP8 || !moe_item_float_type(scales)) &&
            scales_fit(m, scales, formats[i]))
            return;
    m->encoding.format = is_fp8 ? declared->format : MOE_FORMAT_FP8_BLOCK;
}

static moe_status read_fp8_scales(moe_module *m, const moe_item *scales) {
    const bool micro = m->encoding.format == MOE_FORMAT_MXFP8;
    m->matrix.scale_dtype = moe_item_float_type(scales);
    m->e8m0_scales = !micro && moe_is_one_of(E8M0_DTYPES, scales->tensor.dtype);
    if (m->encoding.format == MOE_FORMAT_FP8_TENSOR && (m->matrix.scale_dtype || m->e8m0_scales))
        m->matrix.scales = moe_module_single(m, scales);
    if (m->matrix.scales)
        return MOE_OK;
    return oriented_array(m, scales, micro ? E8M0_DTYPES : MOE_FLOAT_DTYPES "|" E8M0_DTYPES,
                          scale_rows(m), moe_module_groups(m), &m->matrix.scales);
}

moe_status moe_read_fp8(moe_module *m, const moe_item *weight) {
    const moe_item *scales = NULL, *input = moe_module_find(m, MOE_INPUT_SCALE_PARTS);
    MOE_TRY(oriented_array(m, weight, "F8_E4M3", m->rows, m->cols, &m->matrix.data));
    MOE_TRY(moe_module_require(m, MOE_SCALE_PARTS, &scales));
    choose_fp8_format(m, scales);
    MOE_TRY(read_fp8_scales(m, scales));
    if (moe_format_is_fp8(m->scheme->encoding.format))
        m->encoding.input_scaling = m->scheme->encoding.input_scaling;
    else if (input)
        m->encoding.input_scaling = MOE_INPUT_STATIC;
    if (input && m->encoding.input_scaling == MOE_INPUT_STATIC)
        return moe_module_scalar(m, input, &m->matrix.input_scale);
    return MOE_OK;
}

/* ModelOpt's global scale multiplies, and that of compressed-tensors divides. */
static moe_status read_global_scale(moe_module *m) {
    const moe_item *global = NULL;
    float value = 0.0f;
    MOE_TRY(moe_module_require(m, "weight_scale_2|weight_global_scale", &global));
    MOE_TRY(moe_module_scalar(m, global, &value));
    m->matrix.global_scale = moe_ends_with(global->key, "_2") ? value : 1.0f / value;
    if (m->examine && (!isfinite(m->matrix.global_scale) || m->matrix.global_scale == 0.0f))
        return MOE_FAIL(MOE_BAD_FILE, "the tensor %s holds %g, which is no scale", global->name,
                        value);
    return MOE_OK;
}

moe_status moe_read_fp4(moe_module *m, const moe_item *weight) {
    const moe_item *scales = NULL;
    moe_item codes = *weight;
    /* gpt-oss gives each block of 32 codes an axis of its own. */
    if (codes.tensor.rank == 3 + (m->stack != 0) &&
        codes.tensor.shape[codes.tensor.rank - 1] == 16 && codes.tensor.bytes)
        codes.tensor.shape[--codes.tensor.rank - 1] *= 16;
    MOE_TRY(
        moe_module_array(m, &codes, "U8|I8", m->rows, moe_ceil_div(m->cols, 2), &m->matrix.data));
    MOE_TRY(moe_module_require(m, MOE_SCALE_PARTS, &scales));
    const bool nvfp4 = moe_is_one_of("F8_E4M3", scales->tensor.dtype) ||
                       moe_module_find(m, "weight_scale_2|weight_global_scale");
    m->encoding.format = nvfp4 ? MOE_FORMAT_NVFP4 : MOE_FORMAT_MXFP4;
    MOE_TRY(moe_module_array(m, scales, nvfp4 ? "F8_E4M3|U8" : E8M0_DTYPES, m->rows,
                             moe_module_groups(m), &m->matrix.scales));
    return nvfp4 ? read_global_scale(m) : MOE_OK;
}
