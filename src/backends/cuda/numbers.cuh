// Packed 16-bit and 8-bit floats on the device.
#pragma once

#include "backends/cuda/ptx.cuh"
#include "core/formulas.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace moe {

template <class To, class From>
MOE_DEVICE To bit_cast(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

// Arithmetic on two 16-bit floats in a register. Those that take `upper` apply that half of
// their other operands to both halves of the first, which the instructions do for free.
template <class Packed>
struct PackedMath {
    static MOE_DEVICE Packed packed(uint32_t bits) { return bit_cast<Packed>(bits); }
    static MOE_DEVICE uint32_t bits(Packed value) { return bit_cast<uint32_t>(value); }
    static MOE_DEVICE Packed spread(uint32_t both, bool upper) {
        const auto half = upper ? packed(both).y : packed(both).x;
        return Packed(half, half);
    }
    static MOE_DEVICE uint32_t times(uint32_t a, uint32_t b, bool upper) {
        return bits(__hmul2_rn(packed(a), spread(b, upper)));
    }
    static MOE_DEVICE uint32_t minus(uint32_t a, uint32_t b, bool upper) {
        return bits(__hsub2_rn(packed(a), spread(b, upper)));
    }
    // a x (high + low), rounded once but for the small term.
    static MOE_DEVICE uint32_t scaled(uint32_t a, uint32_t high, uint32_t low, bool upper) {
        return bits(__hfma2(packed(a), spread(high, upper), packed(times(a, low, upper))));
    }
    static MOE_DEVICE uint32_t times_plus(uint32_t a, uint32_t b, uint32_t c, bool upper) {
        return bits(__hfma2(packed(a), spread(b, upper), spread(c, upper)));
    }
    static MOE_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
        return bits(__hmul2_rn(packed(a), packed(b)));
    }
    static MOE_DEVICE uint32_t larger_magnitude(uint32_t a, uint32_t b) {
        return bits(__hmax2(__habs2(packed(a)), __habs2(packed(b))));
    }
};

struct BF16 : PackedMath<__nv_bfloat162> {
    static constexpr moe_dtype dtype = MOE_BF16;
    static MOE_DEVICE uint32_t pack(float low, float high) {
        return bits(__floats2bfloat162_rn(low, high));
    }
    static MOE_DEVICE float2 unpack(uint32_t both) {
        return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000U)};
    }
};

struct F16 : PackedMath<__half2> {
    static constexpr moe_dtype dtype = MOE_F16;
    static MOE_DEVICE uint32_t pack(float low, float high) {
        return bits(__floats2half2_rn(low, high));
    }
    static MOE_DEVICE float2 unpack(uint32_t both) { return __half22float2(packed(both)); }
};

MOE_DEVICE uint32_t pack_16x2(moe_dtype dtype, float low, float high) {
    return dtype == MOE_BF16 ? BF16::pack(low, high) : F16::pack(low, high);
}

MOE_DEVICE float2 unpack_16x2(moe_dtype dtype, uint32_t both) {
    return dtype == MOE_BF16 ? BF16::unpack(both) : F16::unpack(both);
}

// Saturates at 448.
MOE_DEVICE uint32_t pack_e4m3(float low, float high) {
    return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
}

MOE_DEVICE uint32_t pack_e4m3(const float *values, float factor) {
    return pack_e4m3(values[0] * factor, values[1] * factor) |
           pack_e4m3(values[2] * factor, values[3] * factor) << 16;
}

MOE_DEVICE float load_half(const void *array, moe_dtype dtype, int64_t index) {
    return unpack_16x2(dtype, static_cast<const uint16_t *>(array)[index]).x;
}

MOE_DEVICE float load_float(const void *array, moe_dtype dtype, int64_t index) {
    return dtype == MOE_F32 ? static_cast<const float *>(array)[index]
                            : load_half(array, dtype, index);
}

// `Count` consecutive 16-bit floats, moved as one vector.
template <int Count>
struct alignas(2 * Count) Vec16 {
    uint32_t words[Count / 2];

    MOE_DEVICE void unpack(moe_dtype dtype, float *values) const {
#pragma unroll
        for (int i = 0; i < Count / 2; i++) {
            const float2 both = unpack_16x2(dtype, words[i]);
            values[2 * i] = both.x, values[2 * i + 1] = both.y;
        }
    }
    static MOE_DEVICE Vec16 pack(moe_dtype dtype, const float (&values)[Count]) {
        Vec16 packed;
#pragma unroll
        for (int i = 0; i < Count / 2; i++)
            packed.words[i] = pack_16x2(dtype, values[2 * i], values[2 * i + 1]);
        return packed;
    }
};

// Columns `col` onwards (a multiple of Count) of a row of a 16-bit matrix; zeros past its end.
// With an `order`, which is padded to whole vectors, column c is read from order[c].
template <int Count>
MOE_DEVICE Vec16<Count> load_columns(const void *matrix, int64_t row, int width, int col,
                                     const uint16_t *order = nullptr) {
    const uint16_t *line = static_cast<const uint16_t *>(matrix) + row * width;
    Vec16<Count> loaded = {}, sources = {};
    if (!seldom(width % 8 || order)) {
        if (col < width)
            loaded = *reinterpret_cast<const Vec16<Count> *>(line + col);
        return loaded;
    }
    if (order && col < width)
        sources = *reinterpret_cast<const Vec16<Count> *>(order + col);
#pragma unroll
    for (int i = 0; i < Count; i++) {
        const int source = order ? sources.words[i / 2] >> i % 2 * 16 & 0xffff : col + i;
        if (col + i < width)
            loaded.words[i / 2] |= uint32_t{line[source]} << i % 2 * 16;
    }
    return loaded;
}

template <int Count>
MOE_DEVICE void store_columns(void *matrix, int64_t row, int width, int col, Vec16<Count> packed) {
    uint16_t *line = static_cast<uint16_t *>(matrix) + row * width;
    if (!seldom(width % 8)) {
        if (col < width)
            *reinterpret_cast<Vec16<Count> *>(line + col) = packed;
        return;
    }
#pragma unroll
    for (int i = 0; i < Count; i++)
        if (col + i < width)
            line[col + i] = static_cast<uint16_t>(packed.words[i / 2] >> i % 2 * 16);
}

// The FP8 scale of a group of MOE_INPUT_GROUP values, of which each lane holds `Count`. `fixed` is
// the static scale, or 0. The whole warp calls it.
template <int Count>
MOE_DEVICE float input_scale(const float (&values)[Count], float fixed) {
    if (fixed > 0.0f)
        return fixed;
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < Count; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    if constexpr (Count * 32 == MOE_INPUT_GROUP)
        largest = __uint_as_float(__reduce_max_sync(all_lanes, __float_as_uint(largest)));
    else
#pragma unroll
        for (int offset = MOE_INPUT_GROUP / Count / 2; offset; offset /= 2)
            largest = fmaxf(largest, __shfl_xor_sync(all_lanes, largest, offset));
    return moe_input_scale(largest);
}

} // namespace moe
