/* The stages for the host, and collectives with statuses. */
#include "parallel/parallel.h"

static moe_status assign(const moe_device *device, const moe_assignment *a, void *stream) {
    (void)device, (void)stream;
    for (int32_t slot = 0; slot < a->tokens * a->top_k; slot++) {
        const int32_t expert = moe_assign_slot(a, slot);
        /* Calls on one layer may overlap. */
        if (a->counts && expert >= 0)
            __atomic_fetch_add(&a->counts[expert], 1, __ATOMIC_RELAXED);
    }
    return MOE_OK;
}

static moe_status sum(const moe_device *device, const moe_rank_sum *s, void *stream) {
    (void)device, (void)stream;
#pragma omp parallel for if (s->count * s->ranks > 1 << 16)
    for (int64_t i = 0; i < s->count; i++)
        moe_sum_element(s, i);
    return MOE_OK;
}

const moe_exchange_stages *moe_stages_for(const moe_device *device) {
    static const moe_exchange_stages host = {NULL, assign, sum};
#ifdef MOE_CUDA_ARCHS
    if (device->arch)
        return &moe_gpu_exchange_stages;
#endif
    (void)device;
    return &host;
}

static moe_status outcome(const moe_collectives *c, const char *name, const char *failure) {
    return failure ? MOE_FAIL(MOE_DEVICE_ERROR, "%s failed on rank %d of %d: %s", name, c->rank,
                              c->ranks, failure)
                   : MOE_OK;
}

moe_status moe_exchange(const moe_collectives *c, const moe_transfer *transfers, int32_t count,
                        void *stream) {
    return outcome(c, "an exchange", c->exchange(c, transfers, count, stream));
}

moe_status moe_all_reduce(const moe_collectives *c, void *values, int64_t count, moe_dtype dtype,
                          void *stream) {
    return outcome(c, "an all-reduce", c->all_reduce(c, values, count, dtype, stream));
}
