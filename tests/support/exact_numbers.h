/* Small floats by their definitions, in double precision and with no bit tricks. */
#ifndef MOE_TESTS_SUPPORT_EXACT_NUMBERS_H
#define MOE_TESTS_SUPPORT_EXACT_NUMBERS_H

#include <math.h>
#include <stdint.h>

typedef struct small_float {
    int exponent_bits, mantissa_bits;
    uint32_t largest; /* the code of the largest finite value */
} small_float;

#define EXACT_BF16 ((small_float){8, 7, 0x7f7f})
#define EXACT_F16 ((small_float){5, 10, 0x7bff})
#define EXACT_E4M3 ((small_float){4, 3, 0x7e})
#define EXACT_E2M1 ((small_float){2, 1, 0x7})

static inline int lowest_exponent(small_float f) {
    return 2 - (1 << (f.exponent_bits - 1));
}

/* As if no code stood for an infinity or NaN. */
static inline double exact_decode(small_float f, uint32_t code) {
    const uint32_t steps = 1U << f.mantissa_bits, exponents = 1U << f.exponent_bits;
    const int exponent = (int)(code / steps % exponents);
    const double fraction = (double)(code % steps) / steps;
    const double size = exponent ? ldexp(1.0 + fraction, lowest_exponent(f) + exponent - 1)
                                 : ldexp(fraction, lowest_exponent(f));
    return code / steps / exponents ? -size : size;
}

/* The nearest finite value, ties to even. */
static inline double exact_round(small_float f, double x) {
    const double top = exact_decode(f, f.largest);
    const int exponent = x == 0.0 || ilogb(x) < lowest_exponent(f) ? lowest_exponent(f) : ilogb(x);
    const double unit = ldexp(1.0, exponent - f.mantissa_bits);
    return fmin(fmax(nearbyint(x / unit) * unit, -top), top);
}

#endif
