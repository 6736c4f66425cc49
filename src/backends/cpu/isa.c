#include "backends/cpu/isa.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

static bool always(void) {
    return true;
}

#ifdef __x86_64__
/* Every processor with AVX2 and FMA has F16C too. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

static bool has_vnni(void) {
    return __builtin_cpu_supports("avx512vnni");
}

/* On AMD a BF16 dot product issues as often as an FMA, and so does twice the work. Intel's cores
 * split it into several operations, and have a second FMA unit instead. */
static bool has_fast_bf16(void) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
           __builtin_cpu_is("amd");
}
#elif defined(__aarch64__)
static bool has_dot_product(void) {
#if defined(__linux__)
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
    return true;
#else
    return false;
#endif
}
#endif

static const moe_cpu_isa table[] = {
    {"generic", always, &moe_generic_stages, &moe_generic_f32, &moe_generic_int8},
#ifdef __x86_64__
    {"avx2", has_avx2, &moe_avx2_stages, &moe_avx2_f32, &moe_avx2_int8},
    {"avx512", has_avx512, &moe_avx512_stages, &moe_avx512_f32, NULL},
    {"avx512_vnni", has_vnni, NULL, NULL, &moe_avx512_int8},
    {"avx512_bf16", has_fast_bf16, NULL, &moe_avx512_bf16, NULL},
#elif defined(__aarch64__)
    {"neon", always, &moe_neon_stages, &moe_neon_f32, NULL},
    {"neon_dotprod", has_dot_product, NULL, NULL, &moe_neon_int8},
#endif
};

static int32_t limit = MOE_COUNT(table);

static const moe_cpu_isa *best(void) {
    int32_t level = 0;
    while (level < limit && level + 1 < MOE_COUNT(table) && table[level + 1].present())
        level++;
    return &table[level];
}

const moe_cpu_stages *moe_cpu_best_stages(void) {
    const moe_cpu_isa *isa = best();
    while (!isa->stages)
        isa--;
    return isa->stages;
}

static bool suits(const moe_cpu_engine *engine, const moe_bank *bank) {
    /* F16 and F32 hidden states would lose bits as BF16. */
    return engine && engine->codecs >> moe_cpu_codec_of(&bank->format) & 1 &&
           (engine->arithmetic != MOE_CPU_BF16_PAIRS || bank->dtype == MOE_BF16);
}

const moe_cpu_engine *moe_cpu_engine_for(const moe_bank *bank) {
    for (ptrdiff_t level = best() - table; level >= 0; level--) {
        const moe_cpu_engine *engine =
            bank->activation_bits == 8 ? table[level].integers : table[level].floats;
        if (suits(engine, bank))
            return engine;
    }
    return NULL;
}

const char *moe_cpu_isa_of(const moe_cpu_engine *engine) {
    const moe_cpu_isa *isa = table;
    while (isa->floats != engine && isa->integers != engine)
        isa++;
    return isa->name;
}

const char *moe_cpu_limit_isa(int32_t level) {
    limit = level;
    if (best() - table == level)
        return table[level].name;
    limit = MOE_COUNT(table);
    return NULL;
}
