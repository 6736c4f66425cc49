/* Exact rewrites of the few stored forms that a moe_matrix has no layout for. */
#include "checkpoint/layouts/module.h"
#include "formats/view.h"

#include <stdlib.h>

static void decode_scales(moe_module *m, int64_t count, float *scales) {
    for (int64_t i = 0; i < count; i++)
        scales[i] = moe_e8m0_decode(((const uint8_t *)m->matrix.scales)[i]);
    m->matrix.scale_dtype = MOE_F32;
    m->matrix.scales = scales;
}

static void repeat_scale(moe_module *m, void *scales) {
    const size_t size = moe_dtype_size(m->matrix.scale_dtype);
    for (size_t n = 0; n < (size_t)m->rows; n++)
        memcpy((char *)scales + n * size, m->matrix.scales, size);
    m->matrix.scales = scales;
}

/* Makes a signed code unsigned, and puts it at `position` along a line of words `stride` apart. */
static void pack(uint32_t *line, int64_t stride, int bits, int64_t position, uint8_t code) {
    const uint32_t offset = (code + (1U << (bits - 1))) & ((1U << bits) - 1);
    line[position * bits / 32 * stride] |= offset << position * bits % 32;
}

static void pack_codes(moe_module *m, int bits, int64_t line_words, uint32_t *codes) {
    const uint8_t *stored = m->matrix.data;
    for (int64_t n = 0; n < m->rows; n++)
        for (int64_t k = 0; k < m->cols; k++)
            pack(codes + n * line_words, 1, bits, k, stored[n * m->cols + k]);
    m->matrix.data = codes;
}

static void pack_zeros(moe_module *m, int bits, int64_t groups, uint32_t *zeros) {
    const uint8_t *stored = m->matrix.zero_points;
    for (int64_t n = 0; n < m->rows; n++)
        for (int64_t g = 0; g < groups; g++)
            pack(zeros + g, groups, bits, n, stored[n * groups + g]);
    m->matrix.zero_points = zeros;
}

moe_status moe_module_convert(moe_module *m, void **scratch) {
    const moe_format_info format = moe_format_of(&m->encoding);
    const int64_t groups = moe_module_groups(m), line = moe_line_bytes(&format, m->cols);
    const int64_t scales =
        m->e8m0_scales || m->one_scale ? moe_ceil_div(m->rows, format.scale_rows) * groups : 0;
    const int64_t zeros = m->signed_zeros && m->matrix.zero_points
                              ? moe_line_bytes(&format, m->rows) / 4 * groups
                              : 0;
    const int64_t codes = m->signed_codes ? m->rows * line / 4 : 0;
    if (scales + zeros + codes == 0)
        return MOE_OK;
    uint32_t *words = *scratch = calloc((size_t)(scales + zeros + codes), sizeof *words);
    if (!words)
        return MOE_NO_MEMORY();
    if (m->e8m0_scales)
        decode_scales(m, scales, *scratch);
    if (m->one_scale)
        repeat_scale(m, *scratch);
    if (zeros)
        pack_zeros(m, format.bits, groups, words + scales);
    if (codes)
        pack_codes(m, format.bits, line / 4, words + scales + zeros);
    return MOE_OK;
}
