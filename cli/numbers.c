#include "numbers.h"

#include <math.h>
#include <string.h>

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float widen_f16(uint16_t code) {
    const int exponent = code >> 10 & 31, fraction = code & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? ldexpf((float)fraction, -24)
                                       : ldexpf((float)(fraction + 1024), exponent - 25);
    return code >> 15 ? -size : size;
}

static uint16_t narrow_to_f16(float value) {
    const int sign = signbit(value) ? 0x8000 : 0;
    const float size = fminf(fabsf(value), 65536.0f); /* which encodes as infinity */
    const int exponent = ilogbf(fmaxf(size, 0x1p-14f));
    /* The leading 1, and any carry from rounding, add themselves to the exponent field. */
    const int code = (exponent + 14) * 1024 + (int)lrintf(ldexpf(size, 10 - exponent));
    return (uint16_t)(isnan(value) ? 0x7e00 : sign | code);
}

static uint16_t narrow_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const uint32_t kept = bits >> 16, dropped = bits & 0xffff;
    return (uint16_t)(isnan(value) ? 0x7fc0 : kept + (dropped + kept % 2 > 0x8000));
}

float element_get(const void *array, moe_dtype dtype, int64_t index) {
    if (dtype == MOE_F32) {
        float value;
        memcpy(&value, (const char *)array + index * 4, sizeof value);
        return value;
    }
    uint16_t code;
    memcpy(&code, (const char *)array + index * 2, sizeof code);
    return dtype == MOE_BF16 ? from_bits((uint32_t)code << 16) : widen_f16(code);
}

void element_set(void *array, moe_dtype dtype, int64_t index, float value) {
    if (dtype == MOE_F32) {
        memcpy((char *)array + index * 4, &value, sizeof value);
        return;
    }
    const uint16_t code = dtype == MOE_BF16 ? narrow_to_bf16(value) : narrow_to_f16(value);
    memcpy((char *)array + index * 2, &code, sizeof code);
}

void convert(void *to, moe_dtype to_dtype, const void *from, moe_dtype from_dtype, int64_t count) {
#pragma omp parallel for if (count > 65536)
    for (int64_t i = 0; i < count; i++)
        element_set(to, to_dtype, i, element_get(from, from_dtype, i));
}

/* SplitMix64's output function. */
static uint64_t random_bits(uint32_t seed, int64_t index) {
    uint64_t x = (((uint64_t)seed << 40) + (uint64_t)index + 1) * 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

/* Strictly between 0 and 1. */
static float uniform(uint64_t bits) {
    return ((float)(bits & 0x7fffff) + 0.5f) * 0x1p-23f;
}

float random_normal(uint32_t seed, int64_t index) {
    const uint64_t bits = random_bits(seed, index);
    return sqrtf(-2.0f * logf(uniform(bits))) * cosf(6.2831853f * uniform(bits >> 32));
}

float random_gumbel(uint32_t seed, int64_t index) {
    return -logf(-logf(uniform(random_bits(seed, index))));
}
