/* The block is two specs, neither of them latent, and the projections between them:
 *
 *     ids, weights, output = outer(hidden)        the router and the shared expert, at width H
 *     sums = inner(to_latent hidden, ids, weights)    the routed experts, at width Z
 *     output += from_latent norm(sums)
 *
 * Without the norm the last line is linear, so each rank projects its own part of the sums. */
#include "layer/latent.h"
#include "core/error.h"
#include "layer/forward.h"

typedef struct buffers {
    int32_t *ids;
    float *weights;
    void *states, *sums; /* dtype [T, Z] */
    void *workspace;     /* each spec's in turn */
    size_t workspace_size, bytes;
} buffers;

typedef struct latent_split {
    moe_layer_spec outer; /* the router and the shared expert */
    moe_layer_spec inner; /* the routed experts */
} latent_split;

static latent_split split(const moe_layer_spec *whole) {
    latent_split p = {*whole, *whole};
    p.outer.desc.latent_size = p.inner.desc.latent_size = 0;
    p.outer.routed.experts = 0;
    p.outer.adds_identity = false;
    p.outer.routed.hidden = whole->desc.hidden_size;
    p.inner.desc.hidden_size = whole->routed.hidden;
    p.inner.desc.shared_intermediate_size = 0;
    p.inner.desc.external_router = true;
    p.inner.desc.router_bias = p.inner.desc.shared_gate = false;
    p.inner.shared = moe_shared_bank(&p.inner.desc);
    p.inner.router = (moe_router_matrix){0};
    return p;
}

static buffers place(const moe_backend *backend, const latent_split *p, int64_t tokens,
                     void *memory) {
    const moe_desc *inner = &p->inner.desc;
    const size_t slots = (size_t)tokens * (size_t)inner->top_k;
    const size_t states = (size_t)(tokens * inner->hidden_size) * moe_dtype_size(inner->dtype);
    moe_arena arena = {.base = memory};
    buffers b;
    b.ids = moe_arena_take(&arena, slots * sizeof *b.ids);
    b.weights = moe_arena_take(&arena, slots * sizeof *b.weights);
    b.states = moe_arena_take(&arena, states);
    b.sums = moe_arena_take(&arena, states);
    b.workspace_size = (size_t)moe_max((int64_t)backend->workspace(&p->outer, tokens),
                                       (int64_t)backend->workspace(&p->inner, tokens));
    b.workspace = moe_arena_take(&arena, b.workspace_size);
    b.bytes = arena.used;
    return b;
}

size_t moe_latent_workspace(const moe_layer *layer, int64_t tokens) {
    const latent_split p = split(&layer->chosen.spec);
    return place(layer->chosen.backend, &p, tokens, NULL).bytes;
}

moe_status moe_latent_route(const moe_layer *layer, const moe_pass *pass) {
    const latent_split p = split(&layer->chosen.spec);
    return layer->chosen.backend->route(&p.outer, pass);
}

/* Routes, unless the call brings ids, and runs any shared expert into the output. */
static moe_status run_outer(const moe_layer *layer, const latent_split *p, const moe_pass *pass) {
    if (p->outer.shared.experts)
        return layer->chosen.modular->forward(&p->outer, pass);
    return pass->call.entry == MOE_FROM_IDS ? MOE_OK
                                            : layer->chosen.backend->route(&p->outer, pass);
}

/* `array` is MOE_ROUTER_TO_LATENT, or MOE_ROUTER_FROM_LATENT, which adds to the shared expert's
 * output if there is one. */
static moe_status project(const moe_layer *layer, const moe_call *call, int array,
                          const void *input, void *output) {
    const moe_layer_spec *spec = &layer->chosen.spec;
    const moe_desc *desc = &spec->desc;
    const bool inward = array == MOE_ROUTER_TO_LATENT;
    const moe_projection projection = {.tokens = call->tokens,
                                       .rows = inward ? desc->latent_size : desc->hidden_size,
                                       .cols = inward ? desc->hidden_size : desc->latent_size,
                                       .input = input,
                                       .weight = layer->router[array],
                                       .output = output,
                                       .dtype = desc->dtype,
                                       .weight_dtype = desc->latent_dtype,
                                       .add = !inward && spec->shared.experts};
    return layer->chosen.backend->project(spec, &projection, call->stream);
}

/* Does nothing in a block without the norm. */
static moe_status normalize(const moe_layer *layer, const moe_call *call, void *sums) {
    const moe_layer_spec *spec = &layer->chosen.spec;
    const moe_rms_norm norm = {.tokens = call->tokens,
                               .width = spec->desc.latent_size,
                               .states = sums,
                               .weight = layer->router[MOE_ROUTER_LATENT_NORM],
                               .dtype = spec->desc.dtype,
                               .epsilon = spec->desc.latent_norm_epsilon};
    return norm.weight ? layer->chosen.backend->normalize(spec, &norm, call->stream) : MOE_OK;
}

moe_status moe_latent_forward(const moe_layer *layer, const moe_pass *pass) {
    const moe_kernel *kernel = layer->chosen.modular;
    const moe_call *call = &pass->call;
    const latent_split p = split(&layer->chosen.spec);
    if (!p.inner.routed.experts)
        return kernel->forward(&p.outer, pass);

    const buffers b = place(kernel->backend, &p, call->tokens, call->workspace);
    moe_pass step = *pass;
    step.call.workspace = b.workspace;
    step.call.workspace_size = b.workspace_size;
    moe_keep_routing(&step.call, b.ids, b.weights);
    MOE_TRY(run_outer(layer, &p, &step));
    MOE_TRY(project(layer, call, MOE_ROUTER_TO_LATENT, call->hidden, b.states));
    if (call->entry != MOE_FROM_IDS)
        step.call = moe_call_from_ids(step.call, step.call.ids_out, step.call.weights_out, MOE_F32);
    step.call.hidden = b.states;
    step.call.output = b.sums;
    MOE_TRY(kernel->forward(&p.inner, &step));
    MOE_TRY(normalize(layer, call, b.sums));
    return project(layer, call, MOE_ROUTER_FROM_LATENT, b.sums, call->output);
}
