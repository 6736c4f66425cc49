/* F32 arithmetic: every format, on every instruction set. */
#ifndef MOE_BACKENDS_CPU_SIMD_F32_H
#define MOE_BACKENDS_CPU_SIMD_F32_H

enum {
    ARITHMETIC = MOE_CPU_F32,
    CODECS = (1 << MOE_CODECS) - 1,
    PLAIN_CODEC = MOE_CODEC_EXPANDED,
};

typedef vfloat vsum;

INLINE vbits decode(moe_cpu_codec codec, const uint8_t *word, int lane, int part) {
    const int position = moe_cpu_code_position(MOE_CPU_F32, codec, 0, part);
    const uint8_t *plane = word + position / 8, *own = word + lane * sizeof(uint32_t);
    switch (codec) {
    case MOE_CODEC_BF16: return part ? load_bits(own) & 0xffff0000U : load_bits(own) << 16;
    case MOE_CODEC_F16: return (vbits)load_as(MOE_F16, plane, lane);
    case MOE_CODEC_E4M3: return (vbits)load_e4m3(plane + lane);
    case MOE_CODEC_INT8: return (vbits)to_float(load_i8(plane + lane));
    default: return (vbits)nibble_value(codec, load_bits(own), position);
    }
}

INLINE vfloat dot(moe_cpu_codec codec, vfloat sums, vbits weights, vbits input) {
    (void)codec;
    return multiply_add((vfloat)weights, (vfloat)input, sums);
}

INLINE moe_cpu_block encode_block(const moe_cpu_matrix *m, const float *values, int count,
                                  uint8_t *to, int64_t stride) {
    vfloat sum = {0};
    UNROLL for (int k = 0; k < count; k += LANES) {
        const vfloat value = load(values + k);
        store(to + k / MOE_CPU_STEP * stride + k % MOE_CPU_STEP * sizeof(float), value);
        sum += value;
    }
    return (moe_cpu_block){.sum = m->zeros ? sum_of(sum) : 0.0f};
}

#include "backends/cpu/simd/tile.h"

#endif
