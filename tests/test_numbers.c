/* The small float formats: every code, and every point at which rounding changes. */
#include "core/formulas.h"
#include "support/chance.h"
#include "support/exact_numbers.h"
#include "support/unit.h"

#include <float.h>

typedef struct codec {
    small_float format;
    float (*decode)(uint32_t);
    uint32_t (*encode)(float);
    bool has_infinity;
} codec;

static uint32_t encode_bf16(float x) {
    return moe_bf16_encode(x);
}

static uint32_t encode_f16(float x) {
    return moe_f16_encode(x);
}

static uint32_t encode_e4m3(float x) {
    return moe_e4m3_encode(x);
}

static uint32_t encode_e2m1(float x) {
    return moe_e2m1_encode(x);
}

static uint32_t sign_of(const codec *c) {
    return 1U << (c->format.exponent_bits + c->format.mantissa_bits);
}

static void assert_encodes(const codec *c, float x, uint32_t code) {
    if (c->encode(x) != code || c->encode(-x) != (code | sign_of(c)))
        fail_msg("%a gives %#x and its negative %#x, not %#x", x, c->encode(x), c->encode(-x),
                 code);
}

static void check_codes(const codec *c) {
    for (uint32_t code = 0; code < 2 * sign_of(c); code++) {
        const uint32_t size = code % sign_of(c);
        const float value = c->decode(code);
        if (size <= c->format.largest)
            assert_int_equal(moe_f32_bits(value),
                             moe_f32_bits((float)exact_decode(c->format, code)));
        else if (c->has_infinity && size == c->format.largest + 1)
            assert_true(value == (code == size ? INFINITY : -INFINITY));
        else
            assert_true(isnan(value));
    }
}

static void check_rounding(const codec *c) {
    const uint32_t top = c->format.largest + c->has_infinity;
    for (uint32_t code = 0; code <= c->format.largest; code++) {
        const double low = exact_decode(c->format, code);
        const double high = code + 1 < sign_of(c) ? exact_decode(c->format, code + 1) : 8.0;
        const float middle = (float)((low + high) / 2.0);
        assert_encodes(c, (float)low, code);
        assert_encodes(c, nextafterf(middle, 0.0f), code);
        assert_encodes(c, middle, (uint32_t)moe_min(code + code % 2, top));
        assert_encodes(c, nextafterf(middle, INFINITY), (uint32_t)moe_min(code + 1, top));
    }
    assert_encodes(c, FLT_TRUE_MIN, 0);
    assert_encodes(c, FLT_MAX, top);
    assert_encodes(c, INFINITY, top);
    chance random = {1};
    for (int i = 0; i < 200000; i++) {
        const float x = moe_f32_from_bits(draw_bits(&random));
        if (isnan(x))
            assert_true(isnan(c->decode(c->encode(x))) || c->format.mantissa_bits == 1);
        else if (!c->has_infinity || fabsf(x) <= c->decode(c->format.largest))
            assert_true(c->decode(c->encode(x)) == exact_round(c->format, x));
    }
}

static void check_codec(codec c) {
    check_codes(&c);
    check_rounding(&c);
}

static void bf16(void **state) {
    (void)state;
    check_codec((codec){EXACT_BF16, moe_bf16_decode, encode_bf16, true});
    assert_true(moe_bf16_decode(0x3f80) == 1.0f);
    /* Rounding must not carry this NaN into an infinity. */
    assert_true(isnan(moe_round_to(MOE_BF16, moe_f32_from_bits(0x7f800001))));
}

static void f16(void **state) {
    (void)state;
    check_codec((codec){EXACT_F16, moe_f16_decode, encode_f16, true});
    assert_true(moe_f16_decode(0x7bff) == 65504.0f && moe_f16_decode(1) == 0x1p-24f);
}

static void e4m3(void **state) {
    (void)state;
    check_codec((codec){EXACT_E4M3, moe_e4m3_decode, encode_e4m3, false});
    assert_true(moe_e4m3_decode(0x7e) == 448.0f && moe_e4m3_decode(1) == 0x1p-9f);
}

static void e2m1(void **state) {
    static const float values[] = {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f};
    (void)state;
    check_codec((codec){EXACT_E2M1, moe_e2m1_decode, encode_e2m1, false});
    for (uint32_t code = 0; code < 8; code++)
        assert_true(moe_e2m1_decode(code) == values[code]);
}

static void e8m0(void **state) {
    (void)state;
    for (int code = 0; code < 255; code++) {
        const float value = ldexpf(1.0f, code - 127);
        assert_true(moe_e8m0_decode((uint32_t)code) == value);
        assert_int_equal(moe_e8m0_encode_up(value), code);
        assert_int_equal(moe_e8m0_encode_up(nextafterf(value, 0.0f)), code);
        assert_int_equal(moe_e8m0_encode_up(nextafterf(value, INFINITY)), moe_min(code + 1, 254));
    }
    assert_true(isnan(moe_e8m0_decode(255)));
    assert_int_equal(moe_e8m0_encode_up(0.0f), 0);
    assert_int_equal(moe_e8m0_encode_up(INFINITY), 254);
}

static void arrays_of_each_type(void **state) {
    (void)state;
    for (moe_dtype dtype = MOE_BF16; dtype <= MOE_F32; dtype++) {
        float array[3] = {0};
        uint8_t unaligned[sizeof array + 1];
        moe_store_float(array, dtype, 1, 1.2345678f);
        memcpy(unaligned + 1, array, sizeof array);
        const double wanted =
            dtype == MOE_F32 ? 1.2345678f
                             : exact_round(dtype == MOE_F16 ? EXACT_F16 : EXACT_BF16, 1.2345678f);
        assert_true(moe_load_float(unaligned + 1, dtype, 1) == wanted);
        assert_true(moe_round_to(dtype, 1.2345678f) == wanted);
        assert_true(moe_load_float(array, dtype, 0) == 0.0f &&
                    moe_load_float(array, dtype, 2) == 0.0f);
    }
}

static void rank_keys_order_as_values_do(void **state) {
    static const float rising[] = {-INFINITY,    -FLT_MAX, -1.0f,   -FLT_TRUE_MIN, 0.0f,
                                   FLT_TRUE_MIN, 1.0f,     FLT_MAX, INFINITY};
    (void)state;
    uint32_t below = moe_rank_key(NAN);
    assert_true(below > 0 && moe_rank_key(-NAN) == below);
    for (int i = 0; i < MOE_COUNT(rising); i++) {
        assert_true(moe_rank_key(rising[i]) > below);
        below = moe_rank_key(rising[i]);
        assert_true(moe_rank_value(below) == rising[i]);
    }
    assert_int_equal(moe_rank_key(-0.0f), moe_rank_key(0.0f));
}

static void input_scales_have_finite_reciprocals(void **state) {
    static const float maxima[] = {0.0f, FLT_TRUE_MIN, 1.0f, FLT_MAX, INFINITY};
    (void)state;
    for (int i = 0; i < MOE_COUNT(maxima); i++) {
        const float scale = moe_input_scale(maxima[i]);
        assert_true(isnormal(scale) && isnormal(1.0f / scale));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bf16),
        cmocka_unit_test(f16),
        cmocka_unit_test(e4m3),
        cmocka_unit_test(e2m1),
        cmocka_unit_test(e8m0),
        cmocka_unit_test(arrays_of_each_type),
        cmocka_unit_test(rank_keys_order_as_values_do),
        cmocka_unit_test(input_scales_have_finite_reciprocals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
