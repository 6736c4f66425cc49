/* Every rank has its own tokens:
 *
 *     route and shared expert, assign, exchange, routed experts, exchange, sum
 *
 * A graph fixes the exchanges' sizes before routing is known, and one rank may hold all the chosen
 * experts. So there is a row for every token on every rank, and a token keeps its row number: the
 * states need no sorting or packing, and go out from where they are. Latent experts exchange their
 * narrower states. */
#include "layer/latent.h"
#include "parallel/parallel.h"

typedef struct routed_rows {
    void *states;
    int32_t *ids;
    float *weights;
} routed_rows;

typedef struct exchange_round {
    const moe_layer *layer;
    moe_halves halves;
    int32_t ranks;
    int64_t capacity;
    size_t states_bytes, routing_bytes; /* of `capacity` rows */
    routed_rows own;                    /* [capacity], as routing leaves them */
    int32_t *assigned_ids;              /* [ranks, capacity] */
    float *assigned_weights;
    routed_rows received; /* [ranks, capacity]; the states make way for the results */
    void *results;        /* [ranks, capacity] */
    void *workspace;
    size_t workspace_size, bytes;
} exchange_round;

/* All ranks' rows are one pass of the routed experts. */
static int64_t most_in_round(const moe_layer *layer) {
    const moe_desc *desc = &layer->chosen.model.desc;
    return moe_min(MOE_ROUND_ROWS, moe_most_pass_tokens(desc)) / moe_rank_count(desc);
}

static exchange_round place(const moe_layer *layer, int64_t capacity, void *memory) {
    const moe_model *model = &layer->chosen.model;
    const moe_backend *backend = layer->chosen.backend;
    exchange_round r = {
        .layer = layer,
        .halves = moe_model_split(model),
        .ranks = moe_rank_count(&model->desc),
        .capacity = capacity,
        .states_bytes =
            (size_t)(capacity * model->routed.hidden) * moe_dtype_size(model->desc.dtype),
        .routing_bytes = (size_t)(capacity * model->desc.top_k) * sizeof(int32_t),
    };
    const size_t ranks = (size_t)r.ranks;
    moe_arena arena = {.base = memory};
    /* The first covers the outer half, and moe_route. */
    r.workspace_size =
        (size_t)moe_max((int64_t)moe_passes_workspace(layer, capacity),
                        (int64_t)backend->workspace(&r.halves.inner, capacity * r.ranks));
    r.workspace = moe_arena_take(&arena, r.workspace_size);
    r.own.states = moe_arena_take(&arena, r.states_bytes);
    r.own.ids = moe_arena_take(&arena, r.routing_bytes);
    r.own.weights = moe_arena_take(&arena, r.routing_bytes);
    r.assigned_ids = moe_arena_take(&arena, ranks * r.routing_bytes);
    r.assigned_weights = moe_arena_take(&arena, r.routing_bytes);
    r.received.states = moe_arena_take(&arena, ranks * r.states_bytes);
    r.received.ids = moe_arena_take(&arena, ranks * r.routing_bytes);
    r.received.weights = moe_arena_take(&arena, ranks * r.routing_bytes);
    r.results = moe_arena_take(&arena, ranks * r.states_bytes);
    r.bytes = arena.used;
    return r;
}

static size_t workspace(const moe_layer *layer, int64_t capacity) {
    return 256 + place(layer, moe_min(capacity, most_in_round(layer)), NULL).bytes;
}

/* Routes, runs the shared expert into the output, and finds `capacity` rows of states to send. */
static moe_status prepare(const exchange_round *r, const moe_pass *pass, const void **states) {
    const moe_layer *layer = r->layer;
    const moe_call *call = &pass->call;
    MOE_TRY(moe_run_outer(layer, &r->halves, pass));
    if (layer->chosen.model.desc.latent_size)
        return moe_latent_project(layer, call, MOE_ROUTER_TO_LATENT, call->hidden, r->own.states);
    if (call->tokens < r->capacity)
        return layer->ops->copy(r->own.states, call->hidden,
                                r->states_bytes / (size_t)r->capacity * (size_t)call->tokens,
                                call->stream);
    *states = call->hidden;
    return MOE_OK;
}

static moe_status dispatch(const exchange_round *r, const moe_call *call, const void *states) {
    const moe_rank *rank = moe_rank_of(r->layer);
    moe_assignment a = moe_assignment_of(r->layer, call);
    a.capacity = (int32_t)r->capacity;
    /* Without a placement, all ranks know an expert by its id. */
    a.receivers = rank->slots ? r->ranks : 1;
    a.first_turn = rank->collectives.rank;
    a.assigned_ids = r->assigned_ids;
    a.assigned_weights = r->assigned_weights;
    const moe_transfer transfers[] = {
        {states, r->received.states, r->states_bytes, true},
        {r->assigned_ids, r->received.ids, r->routing_bytes, !rank->slots},
        {r->assigned_weights, r->received.weights, r->routing_bytes, true}};
    MOE_TRY(rank->stages->assign(&r->layer->chosen.model.device, &a, call->stream));
    return moe_exchange(&rank->collectives, transfers, MOE_COUNT(transfers), call->stream);
}

/* Runs this rank's experts on all ranks' rows, and sends each rank its own back. */
static moe_status serve(const exchange_round *r, moe_pass pass) {
    pass.call = moe_call_from_ids(pass.call, r->received.ids, r->received.weights, MOE_F32);
    pass.call.tokens = r->capacity * r->ranks;
    pass.call.hidden = r->received.states;
    pass.call.output = r->results;
    MOE_TRY(r->layer->chosen.modular->forward(&r->halves.inner, &pass));
    return moe_exchange(&moe_rank_of(r->layer)->collectives,
                        &(moe_transfer){r->results, r->received.states, r->states_bytes, false}, 1,
                        pass.call.stream);
}

static moe_status combine(const exchange_round *r, const moe_call *call) {
    const moe_layer *layer = r->layer;
    const moe_model *model = &layer->chosen.model;
    const bool latent = model->desc.latent_size;
    const moe_rank_sum sum = {.parts = r->received.states,
                              .output = latent ? r->own.states : call->output,
                              .count = call->tokens * model->routed.hidden,
                              .stride = r->capacity * model->routed.hidden,
                              .ranks = r->ranks,
                              .dtype = model->desc.dtype,
                              .add = !latent && model->shared.experts};
    MOE_TRY(moe_rank_of(layer)->stages->sum(&model->device, &sum, call->stream));
    if (!latent)
        return MOE_OK;
    MOE_TRY(moe_latent_normalize(layer, call, sum.output));
    return moe_latent_project(layer, call, MOE_ROUTER_FROM_LATENT, sum.output, call->output);
}

static moe_status run_round(const moe_layer *layer, moe_call call, int64_t capacity) {
    const exchange_round r = place(layer, capacity, call.workspace);
    const void *states = r.own.states;
    call.workspace = r.workspace;
    call.workspace_size = r.workspace_size;
    moe_keep_routing(&call, r.own.ids, r.own.weights);
    const moe_pass pass = {call, call.context->counters};
    if (call.tokens)
        MOE_TRY(prepare(&r, &pass, &states));
    MOE_TRY(dispatch(&r, &call, states));
    MOE_TRY(serve(&r, pass));
    return call.tokens ? combine(&r, &call) : MOE_OK;
}

static moe_status check_tokens(const moe_layer *layer, const moe_call *call, int64_t capacity) {
    if (call->tokens > capacity)
        return MOE_FAIL(MOE_INVALID, "this rank has %lld tokens, and the capacity is %lld",
                        (long long)call->tokens, (long long)capacity);
    return moe_call_check_tokens(layer, call);
}

moe_status moe_forward_all_to_all(const moe_layer *layer, const moe_call *call, int64_t capacity) {
    moe_call c;
    MOE_TRY(moe_call_read(layer, call, &c));
    if (!layer->wrapper || moe_rank_of(layer)->combine != MOE_ALL_TO_ALL)
        return MOE_FAIL(MOE_INVALID, "the layer was not created with MOE_ALL_TO_ALL");
    if (capacity < 0 || capacity > INT32_MAX)
        return MOE_FAIL(MOE_INVALID, "capacity is %lld, outside 0 to 2^31 - 1",
                        (long long)capacity);
    const moe_status own = check_tokens(layer, &c, capacity);
    if (!capacity)
        return own;
    MOE_TRY(moe_call_check_layer(layer, &c, true));
    MOE_TRY(moe_check_workspace(layer, &c, capacity));
    const int64_t tokens = own == MOE_OK ? c.tokens : 0;
    const int64_t step = moe_even_pass(capacity, most_in_round(layer));
    for (int64_t first = 0; first < capacity; first += step) {
        const int64_t done = moe_min(first, tokens), rows = moe_min(step, capacity - first);
        MOE_TRY(run_round(
            layer, moe_call_slice(&layer->chosen.model, c, done, moe_min(rows, tokens - done)),
            rows));
    }
    return own;
}

static moe_status refuse(const moe_layer *layer, const moe_call *call) {
    (void)layer, (void)call;
    return MOE_FAIL(MOE_INVALID,
                    "the layer was created with MOE_ALL_TO_ALL: use moe_forward_all_to_all");
}

const moe_wrapper moe_all_to_all_wrapper = {workspace, refuse, NULL};
