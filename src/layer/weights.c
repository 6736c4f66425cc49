/* Setting a layer's experts and router. */
#include "core/error.h"
#include "layer/layer.h"
#include "layer/matrix.h"
#include "moekit_experimental.h"

typedef struct stager {
    const moe_layer *layer;
    void *stream;
    moe_arena arena; /* without a base, nothing is copied or changed */
} stager;

/* Copies bytes `first` to `end` of an array, and points `array` at the copy. */
static moe_status stage(stager *s, const void **array, size_t first, size_t end) {
    if (!*array || first == end)
        return MOE_OK;
    uint8_t *copy = moe_arena_take(&s->arena, end - first);
    if (!copy)
        return MOE_OK;
    MOE_TRY(s->layer->ops->copy(copy, (const uint8_t *)*array + first, end - first, s->stream));
    *array = copy;
    return MOE_OK;
}

static moe_status stage_view(stager *s, moe_view *view) {
    const moe_view_sizes sizes = moe_view_stored_sizes(view);
    const moe_byte_range data = moe_view_data_range(view);
    if (data.first && s->arena.base)
        view->data_row = moe_view_stored_row(view, 0);
    MOE_TRY(stage(s, &view->data, data.first, data.end));
    MOE_TRY(stage(s, &view->scales, 0, sizes.scales));
    MOE_TRY(stage(s, &view->zeros, 0, sizes.zeros));
    return stage(s, &view->bias, 0, sizes.bias);
}

static moe_status stage_expert(stager *s, const moe_bank *bank, moe_expert_views *views) {
    for (int i = bank->gated ? MOE_GATE : MOE_UP; i < MOE_MATRICES; i++)
        MOE_TRY(stage_view(s, &views->matrix[i]));
    const void *inputs = views->matrix[MOE_UP].col_order;
    const void *features = views->matrix[MOE_DOWN].col_order;
    MOE_TRY(stage(s, &inputs, 0, (size_t)bank->hidden * sizeof(int32_t)));
    MOE_TRY(stage(s, &features, 0, (size_t)bank->full_width * sizeof(int32_t)));
    moe_views_set_orders(views, inputs, features);
    return MOE_OK;
}

static void release_staging(moe_layer *layer) {
    if (layer->staging)
        layer->ops->release(layer->staging, layer->staging_bytes);
    layer->staging = NULL;
    layer->staging_bytes = 0;
}

/* Even arrays that are on a GPU are copied: they may be unaligned, or on another one. */
static moe_status stage_on_gpu(moe_layer *layer, const moe_bank *bank, moe_expert_views *views,
                               void *stream) {
    stager s = {.layer = layer, .stream = stream};
    MOE_TRY(stage_expert(&s, bank, views));
    if (s.arena.used > layer->staging_bytes) {
        MOE_TRY(layer->ops->wait(stream));
        release_staging(layer);
        MOE_TRY(layer->ops->allocate(s.arena.used, &layer->staging));
        layer->staging_bytes = s.arena.used;
    }
    s.arena = (moe_arena){.base = layer->staging};
    return stage_expert(&s, bank, views);
}

moe_status moe_layer_pack(moe_layer *layer, int32_t expert, moe_expert_views *views, void *stream) {
    const moe_bank *bank = moe_layer_bank(layer, expert);
    const size_t local =
        expert == MOE_SHARED_EXPERT ? 0 : (size_t)moe_layer_position(layer, expert);
    if (layer->chosen.backend->on_gpu)
        MOE_TRY(stage_on_gpu(layer, bank, views, stream));
    uint8_t *packed = bank->packed + local * bank->expert_bytes;
    /* Packers skip the gaps in their layouts, and engines take checksums of all the bytes. */
    if (!layer->chosen.backend->sparse)
        MOE_TRY(layer->ops->clear(packed, bank->expert_bytes, stream));
    MOE_TRY(layer->chosen.backend->pack(bank, views, packed, stream));
    layer->experts_missing -= !layer->expert_set[expert + 1];
    layer->expert_set[expert + 1] = true;
    return MOE_OK;
}

moe_status moe_layer_finish_packing(moe_layer *layer, moe_status status, void *stream) {
    const moe_status waited = layer->ops->wait(stream);
    if (!layer->experts_missing)
        release_staging(layer);
    return status != MOE_OK ? status : waited;
}

typedef struct expert_request {
    moe_layer *layer;
    int32_t expert;
    const moe_matrix *matrices[MOE_MATRICES];
    void *stream;
} expert_request;

static moe_status set_expert(void *argument) {
    const expert_request *r = argument;
    moe_import import = {
        .bank = moe_layer_bank(r->layer, r->expert), .ops = r->layer->ops, .stream = r->stream};
    moe_status status = moe_import_expert(&import, r->matrices);
    if (status == MOE_OK)
        status = moe_layer_pack(r->layer, r->expert, &import.views, r->stream);
    status = moe_layer_finish_packing(r->layer, status, r->stream);
    moe_import_release(&import);
    return status;
}

moe_status moe_layer_set_expert(moe_layer *layer, int32_t expert, const moe_matrix *gate,
                                const moe_matrix *up, const moe_matrix *down, void *stream) {
    if (!layer)
        return MOE_FAIL(MOE_INVALID, "layer is NULL");
    const moe_layer_spec *spec = &layer->chosen.spec;
    if (expert == MOE_SHARED_EXPERT && !spec->desc.shared_intermediate_size)
        return MOE_FAIL(MOE_INVALID, "the layer has no shared expert");
    if (expert < MOE_SHARED_EXPERT || expert >= spec->desc.num_experts)
        return MOE_FAIL(MOE_INVALID, "expert is %d, and num_experts is %d", expert,
                        spec->desc.num_experts);
    if (!moe_layer_bank(layer, expert))
        return MOE_OK;
    return moe_on_device(layer->ops, spec->device.index, set_expert,
                         &(expert_request){layer, expert, {gate, up, down}, stream});
}

typedef struct router_request {
    moe_layer *layer;
    const void *arrays[MOE_ROUTER_ARRAYS];
    void *stream;
} router_request;

static moe_status set_router(void *argument) {
    const router_request *r = argument;
    moe_layer *layer = r->layer;
    for (int i = 0; i < MOE_ROUTER_ARRAYS; i++)
        if (layer->router[i])
            MOE_TRY(layer->ops->copy(layer->router[i], r->arrays[i],
                                     moe_router_bytes(&layer->chosen.spec.desc, i), r->stream));
    MOE_TRY(layer->ops->wait(r->stream));
    layer->router_set = true;
    return MOE_OK;
}

static const char *const router_names[MOE_ROUTER_ARRAYS] = {
    "weight",        "shared_gate", "bias",        "selection_bias",
    "expert_scales", "to_latent",   "from_latent", "latent_norm"};

static moe_status read_router(moe_layer *layer, const moe_router *router, router_request *request) {
    moe_router r;
    if (!layer)
        return MOE_FAIL(MOE_INVALID, "layer is NULL");
    MOE_TRY(moe_struct_read("moe_router", router, &r, sizeof r));
    *request = (router_request){layer,
                                {r.weight, r.shared_gate, r.bias, r.selection_bias, r.expert_scales,
                                 r.to_latent, r.from_latent, r.latent_norm},
                                NULL};
    for (int i = 0; i < MOE_ROUTER_ARRAYS; i++)
        if (!request->arrays[i] != !layer->router[i])
            return MOE_FAIL(MOE_INVALID, "moe_router.%s is %s", router_names[i],
                            layer->router[i] ? "NULL, and the layer needs it"
                                             : "given, and the layer does not use it");
    return MOE_OK;
}

moe_status moe_layer_set_router(moe_layer *layer, const moe_router *router, void *stream) {
    router_request request;
    MOE_TRY(read_router(layer, router, &request));
    request.stream = stream;
    return moe_on_device(layer->ops, layer->chosen.spec.device.index, set_router, &request);
}

moe_status moe_layer_borrow_router(moe_layer *layer, const moe_router *router) {
    router_request request;
    MOE_TRY(read_router(layer, router, &request));
    moe_layer_spec *spec = &layer->chosen.spec;
    if (spec->desc.latent_size)
        return MOE_FAIL(MOE_UNSUPPORTED, "a layer with latent experts cannot borrow its router");
    for (int i = 0; i < MOE_ROUTER_ARRAYS; i++) {
        const void *array = request.arrays[i];
        if ((uintptr_t)array % 16)
            return MOE_FAIL(MOE_INVALID, "moe_router.%s is not aligned to 16 bytes",
                            router_names[i]);
        if (array && spec->device.arch && layer->ops->on_host(array))
            return MOE_FAIL(MOE_INVALID, "moe_router.%s is on the host, and the layer is on a GPU",
                            router_names[i]);
    }
    memcpy(layer->router, request.arrays, sizeof layer->router);
    moe_place_router(spec, layer->router);
    layer->router_set = true;
    return MOE_OK;
}

typedef struct copy_request {
    const moe_layer *source;
    moe_layer *layer;
    void *stream;
} copy_request;

/* Packed weights hold no addresses, so their bytes mean the same anywhere. */
static moe_status copy_weights(void *argument) {
    const copy_request *r = argument;
    const moe_layer *source = r->source;
    moe_layer *layer = r->layer;
    const moe_bank *from[] = {&source->chosen.spec.routed, &source->chosen.spec.shared};
    const moe_bank *to[] = {&layer->chosen.spec.routed, &layer->chosen.spec.shared};
    for (int i = 0; i < MOE_COUNT(from); i++)
        if (from[i]->experts)
            MOE_TRY(layer->ops->copy(to[i]->packed, from[i]->packed,
                                     (size_t)from[i]->experts * from[i]->expert_bytes, r->stream));
    router_request router = {.layer = layer, .stream = r->stream};
    for (int i = 0; i < MOE_ROUTER_ARRAYS; i++)
        router.arrays[i] = source->router[i];
    MOE_TRY(set_router(&router));
    layer->router_set = source->router_set;
    layer->experts_missing = source->experts_missing;
    memcpy(layer->expert_set, source->expert_set, sizeof layer->expert_set);
    return MOE_OK;
}

moe_status moe_layer_clone(const moe_layer *source, void *memory, size_t bytes, void *stream,
                           moe_layer **layer) {
    if (!source || !layer)
        return MOE_FAIL(MOE_INVALID, "%s is NULL", source ? "layer" : "source");
    *layer = NULL;
    if (source->wrapper)
        return MOE_FAIL(MOE_UNSUPPORTED,
                        "a layer with collectives, a placement or token counts cannot be copied");
    copy_request request = {.source = source, .stream = stream};
    MOE_TRY(moe_layer_from(&source->chosen, memory, bytes, &request.layer));
    const moe_status status =
        moe_on_device(source->ops, source->chosen.spec.device.index, copy_weights, &request);
    if (status == MOE_OK)
        *layer = request.layer;
    else
        moe_layer_destroy(request.layer);
    return status;
}
