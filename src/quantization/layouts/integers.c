/* Matrices of integers: packed by columns, as GPTQ and AWQ do, or by rows. Their tensors do not say
 * how many bits a code has or what a zero point means, so the config must. */
#include "quantization/layouts/module.h"

static int code_bits(const moe_module *m) {
    return moe_stored_format(&m->stored).bits;
}

/* The I32s that hold `count` codes. */
static int64_t words(const moe_module *m, int64_t count) {
    return moe_ceil_div(count * code_bits(m), 32);
}

static moe_status adopt_scheme(moe_module *m, const moe_item *weight, bool by_rows) {
    moe_scheme_apply(&m->scheme, &m->stored);
    m->stored.borrowed_zeros = m->scheme.borrowed_zeros;
    m->stored.matrix.layout = m->scheme.layout;
    if (moe_format_of(&m->stored.encoding).element != MOE_ELEMENT_INT ||
        by_rows != (m->stored.matrix.layout == MOE_LAYOUT_ROWS))
        return MOE_FAIL(MOE_BAD_FILE,
                        "the tensor %s is packed by %s, but no config declares that for it",
                        weight->name, by_rows ? "compressed-tensors" : "GPTQ or AWQ");
    return MOE_OK;
}

/* Whether all zero points are one value. `first` is then a byte of them, or else one field. */
static bool are_uniform(const moe_grid *grid, uint32_t *first) {
    const moe_fields *zeros = &grid->zeros;
    if (8 % zeros->bits == 0) {
        *first = *zeros->bytes;
        return memcmp(zeros->bytes, zeros->bytes + 1, zeros->size - 1) == 0;
    }
    *first = moe_field(zeros, 0, 0);
    for (int32_t group = 0; group < grid->groups; group++)
        for (int32_t n = 0; n < grid->scale_rows; n++)
            if (moe_field(zeros, n, group) != *first)
                return false;
    return true;
}

/* Whatever the config says, zero points are needed unless all of them are 2^(bits - 1). But one
 * other value throughout is a placeholder, or has the other GPTQ format's offset: readers that skip
 * the tensor and readers that apply it then give different weights. */
static moe_status read_zeros(moe_module *m, const moe_item *zeros, int64_t rows, int64_t cols) {
    moe_stored *s = &m->stored;
    MOE_TRY(moe_module_array(m, zeros, s->signed_zeros ? "I8" : "I32", rows, cols,
                             &s->matrix.zero_points));
    if (!m->examine)
        return MOE_OK;
    const int bits = code_bits(m);
    const int8_t *values = s->matrix.zero_points;
    for (int64_t i = 0; s->signed_zeros && i < rows * cols; i++)
        MOE_TRY(moe_check_code(zeros->name, values[i], bits));
    const moe_grid grid = moe_grid_of(s);
    uint32_t found = 0, wanted = 0;
    s->encoding.zero_points = s->encoding.zero_points || !are_uniform(&grid, &found);
    for (int bit = 0; !s->signed_zeros && bit < (8 % bits ? 1 : 8); bit += bits)
        wanted |= ((1U << (bits - 1)) - (s->matrix.layout == MOE_LAYOUT_GPTQ)) << bit;
    if (s->encoding.zero_points || found == wanted)
        return MOE_OK;
    return MOE_FAIL(
        MOE_BAD_FILE,
        "the tensor %s is 0x%02x throughout, but the config's symmetric weights need 0x%02x%s",
        zeros->name, found, wanted,
        s->matrix.layout == MOE_LAYOUT_ROWS ? "" : ": is checkpoint_format right?");
}

/* Likewise, g_idx is needed unless it counts up group by group. */
static moe_status read_group_index(moe_module *m, const char *part) {
    const moe_item *index = moe_module_find(m, part);
    m->stored.encoding.act_order &= m->stored.encoding.group_size > 0;
    if (!index)
        return m->stored.encoding.act_order ? moe_module_missing(m, part) : MOE_OK;
    MOE_TRY(moe_module_array(m, index, "I32", m->cols, 1, &m->stored.matrix.group_index));
    m->stored.group_index_name = index->name;
    const int32_t groups = moe_module_groups(m),
                  size = moe_format_of(&m->stored.encoding).scale_cols;
    for (int32_t k = 0; m->examine && k < m->cols; k++) {
        const int32_t group = (int32_t)moe_load_u32(m->stored.matrix.group_index, k);
        if (group < 0 || group >= groups)
            return MOE_FAIL(MOE_BAD_FILE, "element %d of the tensor %s is %d, outside 0 to %d", k,
                            index->name, group, groups - 1);
        m->stored.encoding.act_order |= group != k / size;
    }
    return MOE_OK;
}

static moe_status read_scales(moe_module *m, const moe_item *scales, int64_t rows, int64_t cols) {
    m->stored.matrix.scale_dtype = m->stored.encoding.scale_dtype = moe_item_float_type(scales);
    return moe_module_array(m, scales, MOE_FLOAT_DTYPES, rows, cols, &m->stored.matrix.scales);
}

moe_status moe_read_gptq_or_awq(moe_module *m, const moe_item *weight) {
    const moe_item *scales = NULL, *zeros = NULL;
    MOE_TRY(adopt_scheme(m, weight, false));
    const bool awq = m->stored.matrix.layout == MOE_LAYOUT_AWQ;
    MOE_TRY(moe_module_array(m, weight, "I32", awq ? m->cols : words(m, m->cols),
                             awq ? words(m, m->rows) : m->rows, &m->stored.matrix.data));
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

moe_status moe_read_integer_rows(moe_module *m, const moe_item *weight) {
    const moe_item *scales = NULL;
    MOE_TRY(adopt_scheme(m, weight, true));
    const bool nibbles = m->scheme.signed_nibbles,
               bytes = nibbles || moe_is_one_of("I8", weight->tensor.dtype);
    m->stored.signed_codes = bytes;
    m->stored.byte_codes = bytes && !nibbles;
    MOE_TRY(moe_module_array(m, weight, bytes ? "I8" : "I32", m->rows,
                             bytes ? moe_ceil_div(m->cols, nibbles ? 2 : 1) : words(m, m->cols),
                             &m->stored.matrix.data));
    MOE_TRY(check_stated_shape(m));
    MOE_TRY(moe_module_require(m, "weight_scale|weight_scale_inv", &scales));
    if (m->stored.encoding.group_size < 0 && moe_module_fits(m, scales, 1, 1))
        m->stored.scale_rows = MOE_WHOLE;
    const int32_t rows = moe_module_scale_rows(m);
    MOE_TRY(read_scales(m, scales, rows, moe_module_groups(m)));
    const moe_item *zeros = moe_module_find(m, "weight_zero_point");
    m->stored.signed_zeros = zeros && moe_is_one_of("I8", zeros->tensor.dtype);
    if (zeros)
        MOE_TRY(read_zeros(m, zeros, m->stored.signed_zeros ? rows : words(m, rows),
                           moe_module_groups(m)));
    else if (m->stored.encoding.zero_points)
        return moe_module_missing(m, "weight_zero_point");
    return read_group_index(m, "weight_g_idx");
}
