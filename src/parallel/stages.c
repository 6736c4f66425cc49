/* The steps that both ways of combining are made of, and the stages for the host. */
#include "parallel/parallel.h"

static moe_status assign(const moe_device *device, const moe_assignment *a, void *stream) {
    (void)device, (void)stream;
    for (int32_t slot = 0; slot < a->capacity * a->top_k; slot++) {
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

moe_assignment moe_assignment_of(const moe_layer *layer, const moe_call *call) {
    const moe_desc *desc = &layer->chosen.model.desc;
    const bool given = call->entry == MOE_FROM_IDS;
    moe_assignment a = {.ids = given ? call->ids : call->ids_out,
                        .weights = given ? call->weights : call->weights_out,
                        .ids_dtype = given ? call->ids_dtype : MOE_I32,
                        .weights_dtype = given ? call->weights_dtype : MOE_F32,
                        .tokens = (int32_t)call->tokens,
                        .top_k = desc->top_k,
                        .experts = desc->num_experts,
                        .identity_experts = desc->num_identity_experts,
                        .capacity = (int32_t)call->tokens,
                        .tp_size = desc->tp_size,
                        .turn_by_ids = desc->batch_invariant,
                        .counts = moe_rank_of(layer)->counts};
    if (moe_rank_of(layer)->slots)
        moe_placement_attach(layer, &a);
    return a;
}

moe_status moe_check_workspace(const moe_layer *layer, const moe_call *call, int64_t tokens) {
    const size_t needed = moe_workspace_size(layer, tokens);
    if (!call->workspace)
        return MOE_FAIL(MOE_INVALID, "moe_call.workspace is NULL");
    if (call->workspace_size < needed)
        return MOE_FAIL(MOE_INVALID,
                        "workspace_size is %zu, and %lld tokens need %zu bytes: ranks cannot "
                        "choose their own chunks",
                        call->workspace_size, (long long)tokens, needed);
    return MOE_OK;
}
