/* The primitives on AVX2, with FMA and F16C. */
#ifndef MOE_BACKENDS_CPU_SIMD_AVX2_H
#define MOE_BACKENDS_CPU_SIMD_AVX2_H

/* These passes reorder an unrolled tile's arithmetic until it no longer fits 16 registers. */
#if !defined(__clang__) && defined(__OPTIMIZE__)
#pragma GCC optimize("no-tree-ter", "no-tree-reassoc", "fp-contract=off", "no-trapping-math")
#endif

#define VECTOR_BYTES 32
#include "backends/cpu/simd/vector.h"

#include <immintrin.h>

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vbits repeat(uint32_t bits) {
    return (vbits)_mm256_set1_epi32((int)bits);
}

INLINE float sum_of(vfloat v) {
    __m128 sum = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

INLINE __m128i low_half(vint v) {
    return _mm256_castsi256_si128((__m256i)v);
}

INLINE __m128i high_half(vint v) {
    return _mm256_extracti128_si256((__m256i)v, 1);
}

INLINE int32_t largest_of(vint v) {
    __m128i top = _mm_max_epi32(low_half(v), high_half(v));
    top = _mm_max_epi32(top, _mm_srli_si128(top, 8));
    return _mm_cvtsi128_si32(_mm_max_epi32(top, _mm_srli_si128(top, 4)));
}

INLINE vint load_i8(const void *from) {
    return (vint)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE vbits load_u16(const void *from) {
    return (vbits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE vfloat load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE vfloat load_e4m3(const void *from) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    return _mm256_cvtph_ps(shifted & _mm_set1_epi16(~0x4000));
}

INLINE void store_i8(void *to, vint v) {
    const __m128i halves = _mm_packs_epi32(low_half(v), high_half(v));
    _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
}

INLINE void store_u16(void *to, vbits v) {
    _mm_storeu_si128(to, _mm_packus_epi32(low_half((vint)v), high_half((vint)v)));
}

INLINE void store_f16(void *to, vfloat v) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* A permute looks up three bits. XOR with the whole code then sets the sign, and undoes an XOR
 * that the table has been given beforehand. */
INLINE vfloat nibble_value(moe_cpu_codec codec, vbits word, int shift) {
    if (codec == MOE_CODEC_INT4)
        return signed_nibble(word, shift);
    const vbits table =
        (vbits)(vfloat){0, 0.5f, 1, 1.5f, 2, 3, 4, 6} ^ (vbits) { 0, 1, 2, 3, 4, 5, 6, 7 } << 28;
    const vbits code = word >> shift;
    return (vfloat)((vbits)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)code) ^ code << 28);
}

#endif
