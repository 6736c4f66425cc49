/* Plain loops that the compiler vectorizes, once for each instruction set. */
#include "loads.h"

#define INLINE static inline __attribute__((always_inline))

enum {
    BLOCK_WORDS = (1 << 20) / 4,
    STREAMS = 4, /* one sequential stream does not keep a core's prefetchers busy */
    CHAINS = 12, /* independent vectors of sums: enough to hide latency, and they fit registers */
    ROUNDS = 1 << 20,
};

INLINE uint32_t fold(const uint32_t *block) {
    uint32_t folded = 0;
    for (int i = 0; i < BLOCK_WORDS / STREAMS; i++)
        for (int s = 0; s < STREAMS; s++)
            folded ^= block[s * (BLOCK_WORDS / STREAMS) + i];
    return folded;
}

INLINE float spin(float x, int lanes) {
    float sums[CHAINS * 16], total = 0.0f;
    for (int i = 0; i < CHAINS * lanes; i++)
        sums[i] = (float)i;
    for (int round = 0; round < ROUNDS; round++)
#pragma GCC unroll 12
        for (int chain = 0; chain < CHAINS; chain++)
#pragma omp simd
            for (int i = chain * lanes; i < (chain + 1) * lanes; i++)
                sums[i] = sums[i] * x + x;
    for (int i = 0; i < CHAINS * lanes; i++)
        total += sums[i];
    return total;
}

typedef struct loops {
    int lanes;
    uint32_t (*fold)(const uint32_t *block);
    float (*spin)(float x);
} loops;

static uint32_t fold_128(const uint32_t *block) {
    return fold(block);
}

static float spin_128(float x) {
    return spin(x, 4);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static uint32_t fold_256(const uint32_t *block) {
    return fold(block);
}

__attribute__((target("avx2,fma"))) static float spin_256(float x) {
    return spin(x, 8);
}

__attribute__((target("avx512f"))) static uint32_t fold_512(const uint32_t *block) {
    return fold(block);
}

__attribute__((target("avx512f"))) static float spin_512(float x) {
    return spin(x, 16);
}
#endif

static loops widest(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return (loops){16, fold_512, spin_512};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return (loops){8, fold_256, spin_256};
#endif
    return (loops){4, fold_128, spin_128};
}

bool cpu_read(const machine *m, void *memory, size_t bytes) {
    (void)m;
    const loops chosen = widest();
    uint32_t *words = memory, folded = 0;
#pragma omp parallel for reduction(^ : folded)
    for (size_t first = 0; first < bytes / sizeof *words; first += BLOCK_WORDS)
        folded ^= chosen.fold(words + first);
    *words = folded;
    return true;
}

bool cpu_multiply(const machine *m, int bits, void *sink, double *flops) {
    (void)m, (void)bits;
    const loops chosen = widest();
    float total = 0.0f;
    int threads = 0;
#pragma omp parallel reduction(+ : total, threads)
    {
        total += chosen.spin(0.999f);
        threads++;
    }
    *(float *)sink = total;
    *flops = 2.0 * CHAINS * ROUNDS * chosen.lanes * threads;
    return true;
}
