// Weight formats as the mainloops see them, and the bit patterns that the packer writes for them.
//
// An expanding codec turns a thread's codes into A fragments: for quarter j of a step, 16 columns,
// four registers r of two neighbouring columns, of (lower row, upper row) x (first 8, last 8). A
// thread's codes for a block and step are 16-byte vectors; vector v of thread t is at (128 v + t)
// x 16.
#pragma once

#include "backends/cuda/layout.h"
#include "backends/cuda/numbers.cuh"

#include <type_traits>

namespace moe {

template <class H>
struct Dense {
    using Half = H;
    static constexpr bool expands = false, fp8 = false, split_scale = false;
    static constexpr int bits = 16, step_bytes = MOE_WARPGROUP_ROWS * MOE_STEP_BYTES;
};

struct Fp8 : Dense<BF16> {
    static constexpr bool fp8 = true;
    static constexpr int bits = 8;
};

template <class H, int Bits>
struct Expanding {
    using Half = H;
    static constexpr bool expands = true, fp8 = false, split_scale = false,
                          bf16 = H::dtype == MOE_BF16;
    static constexpr int bits = Bits, step_bytes = MOE_WARPGROUP_ROWS * 64 * Bits / 8;

    struct Codes {
        uint32_t words[2][Bits]; // by block
    };

    // `first` is the address of the thread's first vector.
    static MOE_DEVICE Codes load(uint32_t first) {
        Codes codes;
#pragma unroll
        for (int v = 0; v < Bits / 2; v++) {
            const uint4 w = load_shared_4(first + v * 128 * 16);
            uint32_t *words = codes.words[4 * v / Bits] + 4 * v % Bits;
            words[0] = w.x, words[1] = w.y, words[2] = w.z, words[3] = w.w;
        }
        return codes;
    }

    // A byte table's word has the block's two rows in bytes `block` and `block` + 2. As a 16-bit
    // float, an E5M3 scale is 2^127 (BF16) or 2^15 (F16) times its ratio to the row's power of two.
    static MOE_DEVICE uint32_t byte_scales(uint32_t word, int block) {
        if constexpr (bf16)
            return mask_or(block ? word >> 4 : word << 4, 0x0ff00ff0, 0x70007000);
        return (block ? word >> 1 : word << 7) & 0x7f807f80;
    }
};

// Scales that change at most once within a step, each register holding a block's two rows. Unless
// SplitScale, the record cannot be MOE_RECORD_SPLIT_SCALE.
template <class H, bool SplitScale>
struct HalfStepScales {
    uint32_t high[2][2], low[2][2]; // [block][half of the step]

    MOE_DEVICE void fill(uint32_t value) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            high[i / 2][i % 2] = value, low[i / 2][i % 2] = 0;
    }
    MOE_DEVICE void load(const moe_gpu_layout &layout, uint32_t split, int quad, int part) {
        const uint2 first = load_shared_2(split + quad * 8);
        high[0][part] = first.x, high[1][part] = first.y;
        if (SplitScale && layout.record == MOE_RECORD_SPLIT_SCALE) {
            const uint2 second = load_shared_2(split + MOE_HALF_TABLE + quad * 8);
            low[0][part] = second.x, low[1][part] = second.y;
        }
    }
    MOE_DEVICE uint32_t apply(uint32_t values, int block, int j, int r) const {
        return SplitScale ? H::scaled(values, high[block][j / 2], low[block][j / 2], r % 2)
                          : H::times(values, high[block][j / 2], r % 2);
    }
};

// The address of the tables for one half of a step.
MOE_DEVICE uint32_t half_step(const moe_gpu_layout &layout, uint32_t record, int part) {
    return record + part * (layout.record_bytes - layout.split_bytes);
}

enum class Offsets { symmetric, stored, stored_and_split };

// The low byte of a 16-bit float counts in steps of its smallest subnormal, so a mask alone makes
// floats of codes, and the scale brings them back up. Register r of an 8-bit word is bytes r and
// r + 2. That of a 4-bit word is nibbles r and r + 4, so an upper row's codes stand 16 times as
// high; its zero points do too, and its scales are divided by 16.
template <class H, int Bits, Offsets Kind>
struct Integer : Expanding<H, Bits> {
    using Base = Expanding<H, Bits>;
    static constexpr bool split_scale = Kind == Offsets::stored_and_split;
    static constexpr uint32_t middle = Bits == 4 ? 0x00800008 : 0x00800080, minus = 0x80008000;
    HalfStepScales<H, split_scale> scales;
    // Zero points, or if symmetric, minus their product with the scales. That is exact, since they
    // are powers of two, so one fused multiply-add rounds as a subtraction and a product would.
    uint32_t offsets[2][2];

    MOE_DEVICE void set_middle(int block, int part) {
        offsets[block][part] = Kind == Offsets::symmetric
                                   ? H::multiply(scales.high[block][part], middle | minus)
                                   : middle;
    }

    MOE_DEVICE Integer() {
        scales.fill(Base::byte_scales(Bits == 4 ? 0x00d000f0 : 0x00f000f0, 0));
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_middle(i / 2, i % 2);
    }

    MOE_DEVICE void load_scales(const moe_gpu_layout &layout, uint32_t record, int quad) {
#pragma unroll
        for (int part = 0; part < 2; part++) {
            const uint32_t split = half_step(layout, record, part);
            scales.load(layout, split, quad, part);
            if (Kind == Offsets::symmetric) {
                set_middle(0, part), set_middle(1, part);
            } else if (layout.zeros) {
                const uint32_t word =
                    load_shared_1(split + layout.split_bytes - MOE_BYTE_TABLE + quad * 4);
                offsets[0][part] = word & 0x00ff00ff, offsets[1][part] = word >> 8 & 0x00ff00ff;
            }
        }
    }

    MOE_DEVICE uint32_t expand(const typename Base::Codes &codes, int block, int j, int r) const {
        const uint32_t values =
            Bits == 4 ? codes.words[block][j] >> r / 2 * 8 & 0x000f000f << r % 2 * 4
                      : codes.words[block][j * Bits / 4 + r / 2] >> r % 2 * 8 & 0x00ff00ff;
        if constexpr (Kind == Offsets::symmetric)
            return H::times_plus(values, scales.high[block][j / 2], offsets[block][j / 2], r % 2);
        return scales.apply(H::minus(values, offsets[block][j / 2], r % 2), block, j, r);
    }
};

// Where the packer puts bit `bit` of register r's E4M3 code, within each half of a word. The first
// register's bits are where the floats need them, and the second's fill the gaps.
MOE_DEVICE int e4m3_position(bool bf16, int r, int bit) {
    const uint64_t nibbles = bf16 ? 0xbedc'3210'fa98'7654ULL : 0xe654'3210'fdcb'a987ULL;
    return nibbles >> (32 * r + 4 * bit) & 15;
}

// Sign, exponent and mantissa moved into a 16-bit float's fields give the value times 2^-120
// (BF16) or 2^-8 (F16), subnormals included. The scale undoes that.
template <class H, bool SplitScale>
struct E4m3 : Expanding<H, 8> {
    using Base = Expanding<H, 8>;
    static constexpr bool split_scale = SplitScale;
    HalfStepScales<H, split_scale> scales;

    MOE_DEVICE E4m3() { scales.fill(Base::byte_scales(0xf0f0f0f0, 0)); }

    MOE_DEVICE void load_scales(const moe_gpu_layout &layout, uint32_t record, int quad) {
#pragma unroll
        for (int part = 0; part < 2; part++) {
            const uint32_t split = half_step(layout, record, part);
            if (!SplitScale && layout.record == MOE_RECORD_BYTE) {
                const uint32_t word = load_shared_1(split + quad * 4);
                scales.high[0][part] = Base::byte_scales(word, 0);
                scales.high[1][part] = Base::byte_scales(word, 1);
            } else {
                scales.load(layout, split, quad, part);
            }
        }
    }

    static MOE_DEVICE uint32_t to_halves(uint32_t w, int r) {
        if constexpr (Base::bf16)
            return r ? mask_or(w << 4, 0x80f080f0, w >> 4 & 0x07000700) : w & 0x87f087f0;
        return r ? mask_or(w << 1, 0x80008000, w << 7 & 0x3f803f80) : w & 0xbf80bf80;
    }

    MOE_DEVICE uint32_t expand(const typename Base::Codes &codes, int block, int j, int r) const {
        return scales.apply(to_halves(codes.words[block][2 * j + r / 2], r % 2), block, j, r);
    }
};

// Where the packer puts bit `bit` of register r's E2M1 code, within each half of a word: scattered
// so that shifts and masks alone rebuild the floats.
MOE_DEVICE int e2m1_position(bool bf16, int r, int bit) {
    const uint64_t nibbles = bf16 ? 0xedba'9210'c543'f876ULL : 0xd210'e543'c876'fba9ULL;
    return nibbles >> (16 * r + 4 * bit) & 15;
}

// As E4m3, with the value times 2^-126 (BF16) or 2^-14 (F16). Its product with a scale is exact.
template <class H, int Splits>
struct E2m1 : Expanding<H, 4> {
    using Base = Expanding<H, 4>;
    uint32_t scales[Splits] = {};

    MOE_DEVICE void load_scales(const moe_gpu_layout &, uint32_t record, int quad) {
#pragma unroll
        for (int s = 0; s < Splits; s++)
            scales[s] = load_shared_1(record + s * MOE_BYTE_TABLE + quad * 4);
    }

    static MOE_DEVICE uint32_t to_halves(uint32_t w, int r) {
        constexpr uint32_t sign = 0x80008000, size = Base::bf16 ? 0x01c001c0 : 0x0e000e00;
        if (r < 2 || (r == 2 && Base::bf16))
            return w << 3 * r & (sign | size);
        if constexpr (Base::bf16)
            return mask_or(w << 1, sign, mask_or(w >> 5, 0x01000100, w >> 4 & 0x00c000c0));
        return mask_or(w << (r - 1), sign, w << 3 * r & size);
    }

    MOE_DEVICE uint32_t expand(const typename Base::Codes &codes, int block, int j, int r) const {
        return H::times(to_halves(codes.words[block][j], r),
                        Base::byte_scales(scales[j * Splits / 4], block), r % 2);
    }
};

// The codec for a moe_codec and 16-bit type.
template <moe_codec C, class H>
constexpr auto codec_tag() {
    if constexpr (C == MOE_CODEC_DENSE)
        return static_cast<Dense<H> *>(nullptr);
    else if constexpr (C == MOE_CODEC_FP8)
        return static_cast<Fp8 *>(nullptr);
    else if constexpr (C == MOE_CODEC_INT4)
        return static_cast<Integer<H, 4, Offsets::symmetric> *>(nullptr);
    else if constexpr (C == MOE_CODEC_INT4_ZEROS)
        return static_cast<Integer<H, 4, Offsets::stored> *>(nullptr);
    else if constexpr (C == MOE_CODEC_INT4_SPLIT_SCALE || C == MOE_CODEC_INT8)
        return static_cast<Integer<H, C == MOE_CODEC_INT8 ? 8 : 4, Offsets::stored_and_split> *>(
            nullptr);
    else if constexpr (C >= MOE_CODEC_E4M3)
        return static_cast<E4m3<H, C == MOE_CODEC_E4M3_SPLIT_SCALE> *>(nullptr);
    else
        return static_cast<E2m1<H, C == MOE_CODEC_NVFP4 ? 4 : 2> *>(nullptr);
}

template <moe_codec C, class H>
using CodecFor = std::remove_pointer_t<decltype(codec_tag<C, H>())>;

} // namespace moe
