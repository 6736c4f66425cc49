#include "backends/cuda/layout.h"
#include "formats/window.h"

static moe_codec codec_of(const moe_bank *bank) {
    switch (bank->format.element) {
    case MOE_ELEMENT_E4M3: return bank->activation_bits == 8 ? MOE_CODEC_FP8 : MOE_CODEC_E4M3;
    case MOE_ELEMENT_E2M1: return bank->format.scale_cols == 16 ? MOE_CODEC_NVFP4 : MOE_CODEC_MXFP4;
    case MOE_ELEMENT_INT: return bank->format.bits == 4 ? MOE_CODEC_INT4 : MOE_CODEC_INT8;
    default: return MOE_CODEC_DENSE;
    }
}

/* 16-bit weights are never converted, so their own type wins over the activations'. */
static moe_dtype half_of(const moe_bank *bank) {
    if (bank->format.element == MOE_ELEMENT_F16)
        return MOE_F16;
    return bank->format.element == MOE_ELEMENT_BF16 || bank->activation_bits == 8 ? MOE_BF16
                                                                                  : bank->dtype;
}

static moe_record record_of(const moe_bank *bank, const moe_gpu_layout *layout) {
    /* A tensor's one scale too: it is then fewer bytes than a table of rows, and free to apply. */
    if (layout->codec == MOE_CODEC_FP8 && bank->format.scale_rows > 1)
        return MOE_RECORD_BLOCK;
    if (bank->format.scale_cols == MOE_WHOLE && !layout->zeros)
        return MOE_RECORD_NONE;
    if (bank->format.scale != MOE_SCALE_FLOAT)
        return MOE_RECORD_BYTE;
    return bank->encoding.scale_dtype == layout->half ? MOE_RECORD_HALF : MOE_RECORD_SPLIT_SCALE;
}

static int64_t take(int64_t *used, int64_t bytes) {
    const int64_t offset = *used;
    *used += moe_round_up(bytes, 256);
    return offset;
}

static moe_gemm_layout place_gemm(const moe_bank *bank, moe_gpu_layout *layout,
                                  int64_t warpgroup_tiles, int64_t cols) {
    const int step = moe_step_cols(layout->codec);
    moe_gemm_layout gemm = {.warpgroup_tiles = (int32_t)warpgroup_tiles,
                            .tiles = (int32_t)moe_ceil_div(warpgroup_tiles, 2),
                            .steps = (int32_t)moe_ceil_div(cols, step)};
    gemm.period = layout->splits > 1 || layout->record == MOE_RECORD_BLOCK
                      ? 1
                      : bank->format.scale_cols / step;
    gemm.records = (int32_t)moe_ceil_div(gemm.steps, gemm.period);
    gemm.codes = take(&layout->expert_bytes, warpgroup_tiles * gemm.steps * layout->step_bytes);
    gemm.scales =
        take(&layout->expert_bytes, warpgroup_tiles * gemm.records * layout->record_bytes);
    gemm.row_terms = take(&layout->expert_bytes, warpgroup_tiles * layout->term_bytes);
    return gemm;
}

moe_gpu_layout moe_gpu_layout_of(const moe_bank *bank) {
    static const int32_t table_bytes[] = {[MOE_RECORD_NONE] = 0,
                                          [MOE_RECORD_BLOCK] = 16,
                                          [MOE_RECORD_HALF] = MOE_HALF_TABLE,
                                          [MOE_RECORD_SPLIT_SCALE] = 2 * MOE_HALF_TABLE,
                                          [MOE_RECORD_BYTE] = MOE_BYTE_TABLE};
    moe_gpu_layout l = {.codec = codec_of(bank),
                        .half = half_of(bank),
                        .gated = bank->gated,
                        .zeros = bank->encoding.zero_points,
                        .biases = bank->bias};
    const int step = moe_step_cols(l.codec), group = bank->format.scale_cols;
    l.record = record_of(bank, &l);
    if (l.codec == MOE_CODEC_INT4)
        l.codec = l.record == MOE_RECORD_SPLIT_SCALE ? MOE_CODEC_INT4_SPLIT_SCALE
                  : l.zeros                          ? MOE_CODEC_INT4_ZEROS
                                                     : l.codec;
    if (l.codec == MOE_CODEC_E4M3 && l.record == MOE_RECORD_SPLIT_SCALE)
        l.codec = MOE_CODEC_E4M3_SPLIT_SCALE;
    l.splits = group % step == 0 ? 1 : group % (step / 2) == 0 ? 2 : 4;
    l.split_bytes = table_bytes[l.record] + (l.zeros ? MOE_BYTE_TABLE : 0);
    l.record_bytes = l.splits * l.split_bytes;
    l.step_bytes = MOE_WARPGROUP_ROWS * step * bank->format.bits / 8;
    const bool fixed_power = l.record == MOE_RECORD_HALF && l.half == MOE_BF16;
    l.row_scales = l.codec != MOE_CODEC_DENSE && l.record != MOE_RECORD_BLOCK && !fixed_power;
    l.sum_scale = moe_pow2(fixed_power ? MOE_FIXED_POWER + 1 - moe_codec_gain(l.codec, l.half) : 0);
    l.term_bytes = (l.row_scales + l.biases) * MOE_FLOAT_TABLE;
    l.gemm[MOE_GEMM_UP] = place_gemm(
        bank, &l, moe_ceil_div(bank->width, MOE_WARPGROUP_ROWS / (1 + bank->gated)), bank->hidden);
    l.gemm[MOE_GEMM_DOWN] =
        place_gemm(bank, &l, moe_ceil_div(bank->hidden, MOE_WARPGROUP_ROWS), bank->width);
    l.input_scales = moe_bank_has_static_inputs(bank) ? take(&l.expert_bytes, 8) : -1;
    l.input_order = bank->encoding.act_order ? take(&l.expert_bytes, bank->hidden * 2LL) : -1;
    return l;
}
