/* A rank's part of a layer: what it holds, and its creation together with the other ranks'. */
#include "parallel/parallel.h"

#include <stdlib.h>

typedef struct plan {
    moe_parallel asked;
    moe_selection selection;
    moe_rank rank;
} plan;

static moe_status read_request(const moe_parallel *given, plan *p) {
    *p = (plan){0};
    MOE_TRY(moe_struct_read("moe_parallel", given, &p->asked, sizeof p->asked));
    moe_collectives *c = &p->rank.collectives;
    if (!p->asked.collectives)
        return MOE_OK;
    MOE_TRY(moe_struct_read("moe_collectives", p->asked.collectives, c, sizeof *c));
    if (!c->exchange)
        return MOE_FAIL(MOE_INVALID, "moe_collectives.exchange is NULL");
    if (c->rank < 0 || c->rank >= c->ranks)
        return MOE_FAIL(MOE_INVALID, "moe_collectives.rank is %d, and ranks is %d", c->rank,
                        c->ranks);
    return MOE_OK;
}

/* The ranks' own part of what the description deals: the experts, or the shared expert. */
static moe_status reshape_banks(plan *p, moe_model *model) {
    moe_desc whole = model->desc;
    whole.ep_size = 1;
    whole.ep_rank = 0;
    if (p->asked.placement) {
        int32_t experts = 0;
        MOE_TRY(moe_placement_read(&model->desc, p->asked.placement, p->asked.slots,
                                   p->rank.positions, &experts));
        model->routed = moe_routed_bank(&whole);
        model->routed.experts = model->routed.width ? experts : 0;
        p->rank.slots = p->asked.slots;
    }
    whole.tp_size = 1;
    whole.tp_rank = 0;
    if (p->asked.combine == MOE_ALL_TO_ALL)
        model->shared = moe_shared_bank(&whole);
    return MOE_OK;
}

static moe_status read_demand(const moe_desc *desc, const moe_device *device, plan *p,
                              moe_demand *demand) {
    const moe_parallel *asked = &p->asked;
    const moe_desc *normal = &demand->model.desc;
    MOE_TRY(moe_demand_read(desc, device, demand));
    if ((unsigned)asked->combine > MOE_ALL_TO_ALL)
        return MOE_FAIL(MOE_INVALID, "combine is %d, which is no moe_combine", asked->combine);
    /* With all-to-all, a round has room for at least one token of each rank. */
    const int64_t most_ranks = asked->combine == MOE_ALL_TO_ALL
                                   ? moe_min(MOE_ROUND_ROWS, moe_most_pass_tokens(normal))
                                   : UINT16_MAX + 1;
    if ((int64_t)normal->tp_size * normal->ep_size > most_ranks)
        return MOE_FAIL(MOE_INVALID, "tp_size is %d and ep_size %d, which makes over %lld ranks",
                        normal->tp_size, normal->ep_size, (long long)most_ranks);
    if (asked->placement || asked->combine == MOE_ALL_TO_ALL)
        demand->needs_ids = asked->placement ? "a placement" : "all-to-all";
    return reshape_banks(p, &demand->model);
}

static moe_status select_kernels(const moe_desc *desc, const moe_device *device, plan *p) {
    moe_demand demand;
    MOE_TRY(read_demand(desc, device, p, &demand));
    MOE_TRY(moe_select_for(&demand, &p->selection));
    if (p->asked.placement)
        p->selection.extra_bytes = moe_placement_bytes(&demand.model.desc, p->asked.slots);
    return MOE_OK;
}

moe_status moe_parallel_explain(const moe_desc *desc, const moe_device *device,
                                const moe_parallel *parallel, int32_t kernel,
                                moe_verdict *verdict) {
    plan p;
    moe_demand demand;
    MOE_TRY(read_request(parallel, &p));
    MOE_TRY(read_demand(desc, device, &p, &demand));
    return moe_explain_for(&demand, kernel, verdict);
}

static size_t bytes_per_token(const moe_model *model, moe_combine combine) {
    const moe_desc *desc = &model->desc;
    const int64_t ranks = moe_rank_count(desc), element = (int64_t)moe_dtype_size(desc->dtype);
    if (combine == MOE_ALL_REDUCE)
        return (size_t)moe_ceil_div(2 * (ranks - 1) * desc->hidden_size * element, ranks);
    return (size_t)((ranks - 1) * (2 * element * model->routed.hidden + 8LL * desc->top_k));
}

moe_status moe_parallel_part(const moe_desc *desc, const moe_device *device,
                             const moe_parallel *parallel, moe_rank_part *part) {
    plan p;
    MOE_TRY(read_request(parallel, &p));
    MOE_TRY(select_kernels(desc, device, &p));
    const moe_model *model = &p.selection.model;
    const moe_rank_part found = {.packed_size = moe_selection_bytes(&p.selection),
                                 .bytes_per_token = bytes_per_token(model, p.asked.combine),
                                 .first_expert = p.rank.slots ? -1 : model->routed.first_expert,
                                 .experts = model->routed.experts,
                                 .first_feature = model->routed.first_feature,
                                 .features = model->routed.width,
                                 .first_shared_feature = model->shared.first_feature,
                                 .shared_features = model->shared.width};
    return moe_struct_write("moe_rank_part", part, &found, sizeof found);
}

static moe_status check_collectives(const plan *p) {
    const moe_model *model = &p->selection.model;
    const moe_collectives *c = &p->rank.collectives;
    if (!c->exchange)
        return p->asked.combine == MOE_ALL_REDUCE
                   ? MOE_OK
                   : MOE_FAIL(MOE_INVALID, "all-to-all needs collectives, and there are none");
    if (c->on_gpu != (model->device.arch != 0))
        return MOE_FAIL(MOE_UNSUPPORTED, "the collectives take %s memory, and the layer is on %s",
                        c->on_gpu ? "GPU" : "host", c->on_gpu ? "the CPU" : "a GPU");
    if (c->ranks != moe_rank_count(&model->desc) || c->rank != moe_rank_index(&model->desc))
        return MOE_FAIL(MOE_INVALID,
                        "the description's tp and ep fields make this rank %d of %d, and in the "
                        "collectives it is %d of %d",
                        moe_rank_index(&model->desc), moe_rank_count(&model->desc), c->rank,
                        c->ranks);
    return MOE_OK;
}

static moe_status load_stages(void *argument) {
    const moe_layer *layer = argument;
    const moe_rank *rank = moe_rank_of(layer);
    if ((uintptr_t)rank->counts % sizeof *rank->counts)
        return MOE_FAIL(MOE_INVALID, "token_counts is not aligned to 8 bytes");
    if (rank->counts && layer->chosen.model.device.arch && layer->ops->on_host(rank->counts))
        return MOE_FAIL(MOE_INVALID, "token_counts is on the host, and the layer is on a GPU");
    return rank->stages->load ? rank->stages->load() : MOE_OK;
}

static moe_status wrap(moe_layer *layer, const plan *p) {
    const moe_device *device = &layer->chosen.model.device;
    moe_rank *rank = malloc(sizeof *rank);
    if (!rank)
        return MOE_FAIL(MOE_OUT_OF_MEMORY, "out of host memory for a layer");
    *rank = p->rank;
    rank->combine = p->asked.combine;
    rank->wrapper = rank->combine ? moe_all_to_all_wrapper : moe_all_reduce_wrapper;
    rank->wrapper.positions = rank->slots ? rank->positions : NULL;
    rank->stages = moe_stages_for(device);
    rank->counts = p->asked.token_counts;
    layer->wrapper = &rank->wrapper;
    MOE_TRY(moe_on_device(layer->ops, device->index, load_stages, layer));
    return rank->slots ? moe_placement_upload(layer, p->asked.placement, NULL) : MOE_OK;
}

static moe_status create_alone(const moe_desc *desc, const moe_device *device, plan *p,
                               void *memory, size_t bytes, moe_layer **layer) {
    MOE_TRY(select_kernels(desc, device, p));
    MOE_TRY(check_collectives(p));
    MOE_TRY(moe_layer_from(&p->selection, memory, bytes, layer));
    const moe_parallel *asked = &p->asked;
    return asked->collectives || asked->placement || asked->token_counts ? wrap(*layer, p) : MOE_OK;
}

moe_status moe_parallel_create(const moe_desc *desc, const moe_device *device,
                               const moe_parallel *parallel, void *memory, size_t bytes,
                               moe_layer **layer) {
    plan p;
    if (!layer)
        return MOE_FAIL(MOE_INVALID, "layer is NULL");
    *layer = NULL;
    MOE_TRY(read_request(parallel, &p));
    moe_status status = create_alone(desc, device, &p, memory, bytes, layer);
    status = moe_ranks_agree(&p.rank.collectives, status, *layer, p.asked.placement, NULL);
    if (status != MOE_OK) {
        moe_layer_destroy(*layer);
        *layer = NULL;
    }
    return status;
}
