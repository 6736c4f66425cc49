#ifdef __aarch64__
#include "backends/cpu/simd/neon.h"

enum { COSTLY_CODECS = MOE_HALF_CODECS | MOE_BYTE_CODECS | MOE_NIBBLE_CODECS };

#include "backends/cpu/simd/f32.h"
#include "backends/cpu/simd/stages.h"

const moe_cpu_engine moe_neon_f32 = ENGINE;
const moe_cpu_stages moe_neon_stages = STAGES;
#endif
