/* Reading a view's codes for the packer. Each kind of view gets its own copy of moe_view_code,
 * with the fields that it branches on made constant, which the compiler can then vectorise. */
#ifndef MOE_BACKENDS_CPU_SIMD_CODES_H
#define MOE_BACKENDS_CPU_SIMD_CODES_H

#include "formats/view.h"

INLINE void read_dummy(moe_view view, moe_element element, int32_t row, int32_t first,
                       moe_cpu_codes codes) {
    int32_t columns[MOE_CPU_BLOCK];
    view.format.element = element;
    for (int32_t k = 0; k < MOE_CPU_BLOCK; k++)
        columns[k] = moe_view_stored_col(&view, first + k);
    for (int32_t i = 0; i < MOE_CPU_HALF_PANEL; i++) {
        const int32_t stored = moe_view_stored_row(&view, row + i);
        for (int32_t k = 0; k < MOE_CPU_BLOCK; k++)
            codes[i][k] = moe_dummy_code(view.dummy, &view.format, stored, columns[k]);
    }
}

INLINE void read_stored(moe_view view, int bits, int32_t row, int32_t first, moe_cpu_codes codes) {
    view.format.bits = bits;
    for (int32_t i = 0; i < MOE_CPU_HALF_PANEL; i++)
        for (int32_t k = 0; k < MOE_CPU_BLOCK; k++)
            codes[i][k] = moe_view_code(&view, row + i, first + k);
}

/* Most checkpoints. A window begins on a whole byte. */
INLINE void read_lines(const moe_view *view, int bits, int32_t row, int32_t first,
                       moe_cpu_codes codes) {
    const int64_t line = moe_line_bytes(&view->format, view->stored_cols);
    const uint8_t *start = (const uint8_t *)view->data + (view->first_col + first) * bits / 8;
    for (int32_t i = 0; i < MOE_CPU_HALF_PANEL; i++) {
        uint8_t bytes[MOE_CPU_BLOCK * 2];
        memcpy(bytes, start + (moe_view_stored_row(view, row + i) - view->data_row) * line,
               MOE_CPU_BLOCK * bits / 8);
        _Pragma("GCC unroll 32") for (int32_t k = 0; k < MOE_CPU_BLOCK; k++) {
            codes[i][k] = moe_line_code(bytes, 0, bits, k);
        }
    }
}

INLINE void read_bits(const moe_view *view, int bits, int32_t row, int32_t first,
                      moe_cpu_codes codes) {
    if (view->layout == MOE_LAYOUT_ROWS && !view->col_order)
        read_lines(view, bits, row, first, codes);
    else
        read_stored(*view, bits, row, first, codes);
}

__attribute__((flatten)) static void read_codes(const moe_view *view, int32_t row, int32_t first,
                                                moe_cpu_codes codes) {
    if (view->data) {
        switch (view->format.bits) {
        case 4: read_bits(view, 4, row, first, codes); return;
        case 8: read_bits(view, 8, row, first, codes); return;
        default: read_bits(view, 16, row, first, codes); return;
        }
    }
    switch (view->format.element) {
    case MOE_ELEMENT_BF16: read_dummy(*view, MOE_ELEMENT_BF16, row, first, codes); break;
    case MOE_ELEMENT_F16: read_dummy(*view, MOE_ELEMENT_F16, row, first, codes); break;
    case MOE_ELEMENT_E4M3: read_dummy(*view, MOE_ELEMENT_E4M3, row, first, codes); break;
    case MOE_ELEMENT_E2M1: read_dummy(*view, MOE_ELEMENT_E2M1, row, first, codes); break;
    default: read_dummy(*view, MOE_ELEMENT_INT, row, first, codes); break;
    }
}

#endif
