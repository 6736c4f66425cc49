#include "backends/cpu/simd/generic.h"

enum {
    TILE_ROWS = 4,
    COSTLY_CODECS = MOE_HALF_CODECS | MOE_BYTE_CODECS | MOE_NIBBLE_CODECS,
    COSTLY_ROWS = 1,
    WIDE_ROWS = 1
};

#include "backends/cpu/simd/f32.h"
#include "backends/cpu/simd/stages.h"

const moe_cpu_engine moe_generic_f32 = ENGINE;
const moe_cpu_stages moe_generic_stages = STAGES;
