/* The public headers as a strict caller meets them. initializers.cmake builds this as C and as C++,
 * with warnings as errors. */
#include <moekit_experimental.h>

#include <string.h>

static const char zeros[sizeof(moe_verdict)] = "";

#define HAS_ONLY_ITS_SIZE(made)                                                                    \
    ((made).size == sizeof(made) && !memcmp(&(made).size + 1, zeros, sizeof(made) - sizeof(size_t)))

static const moe_desc desc = MOE_DESC_INIT;

int main(void) {
    const moe_device device = MOE_DEVICE_INIT;
    const moe_verdict verdicts[2] = {MOE_VERDICT_INIT, MOE_VERDICT_INIT};
    const moe_router router = MOE_ROUTER_INIT;
    const moe_call call = (moe_call)MOE_CALL_INIT;
    const moe_collectives collectives = MOE_COLLECTIVES_INIT;
    const moe_parallel parallel = MOE_PARALLEL_INIT;
    const moe_rank_part part = MOE_RANK_PART_INIT;
    moe_matrix matrix = MOE_MATRIX_INIT;
    matrix.global_scale -= 1.0f;
    matrix.row_step -= 1;
    return !(HAS_ONLY_ITS_SIZE(desc) && HAS_ONLY_ITS_SIZE(device) &&
             HAS_ONLY_ITS_SIZE(verdicts[1]) && HAS_ONLY_ITS_SIZE(router) &&
             HAS_ONLY_ITS_SIZE(call) && HAS_ONLY_ITS_SIZE(collectives) &&
             HAS_ONLY_ITS_SIZE(parallel) && HAS_ONLY_ITS_SIZE(part) && HAS_ONLY_ITS_SIZE(matrix));
}
