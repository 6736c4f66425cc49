/* The primitives on AArch64's NEON. */
#ifndef MOE_BACKENDS_CPU_SIMD_NEON_H
#define MOE_BACKENDS_CPU_SIMD_NEON_H

#define VECTOR_BYTES 16
#include "backends/cpu/simd/vector.h"

#include <arm_neon.h>

enum { TILE_ROWS = 6, COSTLY_ROWS = 4, WIDE_ROWS = 6 };

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) {
    return (vfloat)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vbits repeat(uint32_t bits) {
    return (vbits)vdupq_n_u32(bits);
}

INLINE float sum_of(vfloat v) {
    return vaddvq_f32((float32x4_t)v);
}

INLINE int32_t largest_of(vint v) {
    return vmaxvq_s32((int32x4_t)v);
}

INLINE int8x8_t four_bytes(const void *from) {
    return vreinterpret_s8_u32(vdup_n_u32(moe_load_u32(from, 0)));
}

INLINE vint load_i8(const void *from) {
    return (vint)vmovl_s16(vget_low_s16(vmovl_s8(four_bytes(from))));
}

INLINE vbits load_u16(const void *from) {
    return (vbits)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)));
}

INLINE vfloat load_f16(const void *from) {
    return (vfloat)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE vfloat load_e4m3(const void *from) {
    const int16x4_t shifted = vget_low_s16(vshll_n_s8(four_bytes(from), 7));
    return (vfloat)vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(shifted, vdup_n_s16(0x4000))));
}

INLINE void store_i8(void *to, vint v) {
    const int16x4_t halves = vmovn_s32((int32x4_t)v);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES);
}

INLINE void store_u16(void *to, vbits v) {
    vst1_u8(to, vreinterpret_u8_u16(vmovn_u32((uint32x4_t)v)));
}

INLINE void store_f16(void *to, vfloat v) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)v)));
}

INLINE vbits look_up(const uint8_t table[16], vbits indices) {
    return (vbits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

/* One look-up doubles the E2M1 values of four columns into signed bytes, and is shared by them. */
INLINE vfloat nibble_value(moe_cpu_codec codec, vbits word, int shift) {
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    if (codec == MOE_CODEC_INT4)
        return signed_nibble(word, shift);
    const vbits bytes = look_up((const uint8_t *)doubled, word >> shift % 8 & 0x0f0f0f0f);
    return (vfloat)vcvtq_n_f32_s32((int32x4_t)((vint)(bytes << (24 - shift / 8 * 8)) >> 24), 1);
}

#endif
