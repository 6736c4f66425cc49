#ifdef __x86_64__
#include "backends/cpu/simd/avx512.h"

enum { COSTLY_CODECS = 0 };

#include "backends/cpu/simd/f32.h"
#include "backends/cpu/simd/stages.h"

const moe_cpu_engine moe_avx512_f32 = ENGINE;
const moe_cpu_stages moe_avx512_stages = STAGES;
#endif
