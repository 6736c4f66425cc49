/* Matrices of integers: GPTQ, AWQ and compressed-tensors. Their tensors do not say how many bits a
 * code has or what a zero point means, so the config must. */
#include "checkpoint/layouts/module.h"

static int code_bits(const moe_module *m) {
    return moe_format_of(&m->encoding).bits;
}

/* The I32s that hold `count` codes. */
static int64_t words(const moe_module *m, int64_t count) {
    return moe_ceil_div(count * code_bits(m), 32);
}

static moe_status adopt_scheme(moe_module *m, const moe_item *weight, bool by_rows) {
    m->encoding = m->scheme->encoding;
    m->matrix.layout = m->scheme->layout;
    if (moe_format_of(&m->encoding).element != MOE_ELEMENT_INT ||
        by_rows != (m->matrix.layout == MOE_LAYOUT_ROWS))
        return MOE_FAIL(MOE_BAD_FILE,
                        "the tensor %s is packed by %s, but no config declares that for it",
                        weight->name, by_rows ? "compressed-tensors" : "GPTQ or AWQ");
    return MOE_OK;
}

/* An unpacked code has a byte to itself, however few bits it should use. */
static moe_status check_range(const moe_module *m, const moe_item *item, const int8_t *codes,
                              int64_t count) {
    const bool narrow = m->examine && code_bits(m) == 4;
    for (int64_t i = 0; narrow && i < count; i++)
        if (codes[i] < -8 || codes[i] > 7)
            return MOE_FAIL(MOE_BAD_FILE, "the tensor %s holds %d, which does not fit in 4 bits",
                            item->name, codes[i]);
    return MOE_OK;
}

/* Whatever the config says, zero points are needed unless all of them are 2^(bits - 1). But one
 * other value throughout is a placeholder, or has the other GPTQ format's offset: readers that skip
 * the tensor and readers that apply it then give different weights. */
static moe_status read_zeros(moe_module *m, const moe_item *zeros, int64_t rows, int64_t cols) {
    MOE_TRY(moe_module_array(m, zeros, m->signed_zeros ? "I8" : "I32", rows, cols,
                             &m->matrix.zero_points));
    const int middle = (1 << (code_bits(m) - 1)) - (m->matrix.layout == MOE_LAYOUT_GPTQ);
    const int byte = m->signed_zeros ? 0 : code_bits(m) == 4 ? middle * 0x11 : middle;
    const int64_t bytes = m->examine ? rows * cols * (m->signed_zeros ? 1 : 4) : 0;
    const uint8_t *stored = m->matrix.zero_points;
    if (bytes && !m->encoding.zero_points) {
        m->encoding.zero_points = memcmp(stored, stored + 1, (size_t)bytes - 1) != 0;
        if (!m->encoding.zero_points && *stored != byte)
            return MOE_FAIL(
                MOE_BAD_FILE,
                "the tensor %s is 0x%02x throughout, but the config's symmetric weights "
                "need 0x%02x%s",
                zeros->name, *stored, byte,
                m->matrix.layout == MOE_LAYOUT_ROWS ? "" : ": is checkpoint_format right?");
    }
    return m->signed_zeros ? check_range(m, zeros, m->matrix.zero_points, bytes) : MOE_OK;
}

/* Likewise, g_idx is needed unless it counts up group by group. */
static moe_status read_group_index(moe_module *m, const char *part) {
    const moe_item *index = moe_module_find(m, part);
    if (!index)
        return MOE_OK;
    MOE_TRY(moe_module_array(m, index, "I32", m->cols, 1, &m->matrix.group_index));
    m->group_index_name = index->name;
    const int32_t groups = moe_module_groups(m), size = moe_format_of(&m->encoding).scale_cols;
    for (int32_t k = 0; m->examine && k < m->cols; k++) {
        const int32_t group = (int32_t)moe_load_u32(m->matrix.group_index, k);
        if (group < 0 || group >= groups)
            return MOE_FAIL(MOE_BAD_FILE, "element %d of the tensor %s is %d, outside 0 to %d", k,
                            index->name, group, groups - 1);
        m->encoding.act_order |= group != k / size;
    }
    return MOE_OK;
}

static moe_status read_scales(moe_module *m, const moe_item *scales, int64_t rows, int64_t cols) {
    m->matrix.scale_dtype = m->encoding.scale_dtype = moe_item_float_type(scales);
    return moe_module_array(m, scales, MOE_FLOAT_DTYPES, rows, cols, &m->matrix.scales);
}

moe_status moe_read_gptq_or_awq(moe_module *m, const moe_item *weight) {
    const moe_item *scales = NULL, *zeros = NULL;
    MOE_TRY(adopt_scheme(m, weight, false));
    const bool awq = m->matrix.layout == MOE_LAYOUT_AWQ;
    MOE_TRY(moe_module_array(m, weight, "I32", awq ? m->cols : words(m, m->cols),
                             awq ? words(m, m->rows) : m->rows, &m->matrix.data));
    MOE_TRY(moe_module_require(m, "scales", &scales));
    MOE_TRY(read_scales(m, scales, moe_module_groups(m), m->rows));
    MOE_TRY(moe_module_require(m, "qzeros", &zeros));
    MOE_TRY(read_zeros(m, zeros, moe_module_groups(m), words(m, m->rows)));
    return read_group_index(m, "g_idx");
}

/* Packing pads each row, so only this tensor has the matrix's exact width. */
static moe_status check_stated_shape(const moe_module *m) {
    const moe_item *shape = moe_module_find(m, "weight_shape");
    const void *data = NULL;
    if (!shape)
        return MOE_OK;
    MOE_TRY(moe_module_array(m, shape, "I32|I64", 2, 1, &data));
    const int step = moe_is_one_of("I64", shape->tensor.dtype) ? 2 : 1;
    if (!m->examine || (moe_load_u32(data, 0) == (uint32_t)m->rows &&
                        moe_load_u32(data, step) == (uint32_t)m->cols))
        return MOE_OK;
    return MOE_FAIL(MOE_BAD_FILE, "the tensor %s says [%u, %u], but the config implies [%d, %d]",
                    shape->name, moe_load_u32(data, 0), moe_load_u32(data, step), m->rows, m->cols);
}

moe_status moe_read_compressed_integers(moe_module *m, const moe_item *weight) {
    const moe_item *scales = NULL;
    MOE_TRY(adopt_scheme(m, weight, true));
    m->signed_codes = moe_is_one_of("I8", weight->tensor.dtype);
    MOE_TRY(moe_module_array(m, weight, m->signed_codes ? "I8" : "I32", m->rows,
                             m->signed_codes ? m->cols : words(m, m->cols), &m->matrix.data));
    if (m->signed_codes && m->loading)
        MOE_TRY(check_range(m, weight, m->matrix.data, (int64_t)m->rows * m->cols));
    MOE_TRY(check_stated_shape(m));
    MOE_TRY(moe_module_require(m, "weight_scale", &scales));
    m->one_scale = m->encoding.group_size < 0 && moe_module_fits(m, scales, 1, 1);
    MOE_TRY(read_scales(m, scales, m->one_scale ? 1 : m->rows, moe_module_groups(m)));
    const moe_item *zeros = m->one_scale ? NULL : moe_module_find(m, "weight_zero_point");
    m->signed_zeros = zeros && moe_is_one_of("I8", zeros->tensor.dtype);
    if (zeros)
        MOE_TRY(read_zeros(m, zeros, m->signed_zeros ? m->rows : words(m, m->rows),
                           moe_module_groups(m)));
    return read_group_index(m, "weight_g_idx");
}
