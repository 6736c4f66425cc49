/* Seeded random numbers, the same on every machine. */
#ifndef MOE_TESTS_SUPPORT_CHANCE_H
#define MOE_TESTS_SUPPORT_CHANCE_H

#include "core/numbers.h"

typedef struct chance {
    uint64_t state;
} chance;

static inline uint32_t draw_bits(chance *c) {
    c->state = c->state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (uint32_t)((c->state ^ c->state >> 29) * 0xbf58476d1ce4e5b9ULL >> 32);
}

static inline int32_t draw_below(chance *c, int64_t limit) {
    return (int32_t)((int64_t)draw_bits(c) * limit >> 32);
}

static inline bool one_in(chance *c, int32_t n) {
    return draw_below(c, n) == 0;
}

static inline double draw_between(chance *c, double low, double high) {
    return low + (high - low) * ((double)draw_bits(c) + 0.5) / 4294967296.0;
}

/* Mean 0 and variance 1, and never beyond 3.5. */
static inline double draw_normal(chance *c) {
    double sum = 0.0;
    for (int i = 0; i < 4; i++)
        sum += draw_between(c, -1.0, 1.0);
    return sum * sqrt(0.75);
}

static inline void draw_order(chance *c, int32_t *items, int64_t count) {
    for (int64_t i = count - 1; i > 0; i--) {
        const int32_t other = draw_below(c, i + 1), kept = items[i];
        items[i] = items[other];
        items[other] = kept;
    }
}

#define DRAW_FROM(c, array) ((array)[draw_below(c, MOE_COUNT(array))])

#endif
