/* The launches of a pass:
 *
 *     a few tokens     [router] decode [decode: shared]
 *     more             [router] route dispatch [dispatch: shared] [grouped: shared] grouped combine
 *
 * lora_launch.c has those that adapters add.
 */
#include "backends/cuda/cache_launch.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/lora_launch.h"
#include "backends/cuda/plan.h"

_Static_assert(sizeof(moe_counters) <= MOE_COUNTER_BYTES, "the context holds the counters");

typedef struct run {
    const moe_layer_spec *spec;
    const moe_call *call;
    moe_counters *counters;
    moe_buffers buffers;
    moe_states states;
    moe_gpu_stream on;
} run;

size_t moe_gpu_workspace(const moe_layer_spec *spec, int64_t tokens) {
    return moe_buffers_for(spec, tokens, NULL).bytes + moe_waves_workspace(spec, tokens);
}

static run start(const moe_layer_spec *spec, const moe_pass *pass) {
    const moe_call *call = &pass->call;
    return (run){
        spec,
        call,
        pass->counters,
        moe_buffers_for(spec, call->tokens, call->workspace),
        {call->hidden, call->output, spec->desc.dtype, (int32_t)call->tokens, spec->routed.hidden},
        {&spec->device, call->stream}};
}

/* Computes the logits that the call does not bring. */
static moe_status launch_router(const run *r, bool with_gate) {
    const moe_layer_spec *spec = r->spec;
    moe_router_params params = {
        .states = r->states,
        .weight = spec->router.weight,
        .shared_gate = with_gate ? spec->router.shared_gate : NULL,
        .bias = spec->router.bias,
        .dtype = spec->desc.router_dtype,
        .experts = r->call->entry == MOE_FROM_HIDDEN ? spec->routing.experts : 0,
        .logits = r->buffers.logits,
        .logits_dtype = MOE_F32,
        .gate_logits = r->buffers.gate_logits,
    };
    return params.experts || params.shared_gate
               ? moe_launch_router(&r->on, "moekit.router", &params)
               : MOE_OK;
}

static moe_choice routed_choice(const run *r) {
    const moe_call *call = r->call;
    const bool own = call->entry == MOE_FROM_HIDDEN;
    return (moe_choice){.routing = r->spec->routing,
                        .logits = own ? r->buffers.logits : call->logits,
                        .ids = call->ids,
                        .weights = call->weights,
                        .padding = call->padding,
                        .identity_experts =
                            r->spec->adds_identity ? r->spec->desc.num_identity_experts : 0,
                        .logits_dtype = own ? MOE_F32 : call->logits_dtype,
                        .ids_dtype = call->ids_dtype,
                        .weights_dtype = call->weights_dtype,
                        .ids_out = call->ids_out,
                        .weights_out = call->weights_out};
}

static moe_shared_weight shared_weight(const run *r) {
    return (moe_shared_weight){r->buffers.gate_logits, r->spec->shared.scaling};
}

/* Without slots, it only routes. */
static moe_status launch_route(const run *r, moe_slots slots) {
    enum { WARPS = MOE_ROUTE_THREADS / 32 };
    const moe_bank *const banks[] = {&r->spec->routed, &r->spec->shared};
    const moe_bank_buffers *const buffers[] = {&r->buffers.routed, &r->buffers.shared};
    moe_route_params params = {.choice = routed_choice(r),
                               .states = r->states,
                               .first_expert = banks[0]->first_expert,
                               .experts = banks[0]->experts,
                               .slots = slots,
                               .counters = r->counters};
    for (int i = 0; slots.expert && i < MOE_COUNT(banks); i++)
        if (buffers[i]->token_row_bytes)
            params.converted[params.conversions++] = (moe_token_rows){
                moe_gpu_bank_of(banks[i]), buffers[i]->token_rows, buffers[i]->token_row_bytes};
    const int64_t blocks = moe_ceil_div(r->states.tokens, WARPS) *
                           (1 + params.conversions * moe_ceil_div(r->states.width, MOE_SPAN));
    return moe_launch(&r->on, "moekit.route", moe_route_kernel, moe_extent(blocks, 1),
                      MOE_ROUTE_THREADS, WARPS * moe_routing_bytes(r->spec->routing.experts),
                      &params);
}

moe_status moe_gpu_route(const moe_layer_spec *spec, const moe_pass *pass) {
    const run r = start(spec, pass);
    MOE_TRY(launch_router(&r, false));
    return launch_route(&r, (moe_slots){0});
}

/* A shared expert that is packed just like the routed ones, and right after them in memory or in
 * their cache's table, needs no launch of its own. */
static bool shared_joins_routed(const moe_layer_spec *spec) {
    const moe_bank *routed = &spec->routed, *shared = &spec->shared;
    return shared->experts && routed->experts && shared->width == routed->width &&
           shared->bias == routed->bias && shared->activation.limit == routed->activation.limit &&
           memcmp(&shared->encoding, &routed->encoding, sizeof routed->encoding) == 0 &&
           (routed->cache ||
            shared->packed == routed->packed + (size_t)routed->experts * routed->expert_bytes) &&
           !(routed->weight_on_input && (spec->desc.shared_gate || shared->scaling != 1.0f)) &&
           spec->desc.top_k < MOE_MAX_TOP_K && routed->experts < MOE_MAX_EXPERTS;
}

static moe_status launch_decode(const run *r, moe_engine engine, const moe_bank *bank,
                                bool joined) {
    const moe_device *device = &r->spec->device;
    const moe_buffers *b = &r->buffers;
    const bool shared = bank == &r->spec->shared, two = !joined && r->spec->shared.experts;
    const int32_t beside = two ? moe_decode_shared_blocks(r->spec, r->states.tokens) : 0;
    const int32_t blocks = shared && beside ? beside : device->multiprocessors - beside;
    const moe_decode_buffers *own = &b->decode[shared];
    moe_decode_params params = {
        .bank = moe_gpu_bank_of(bank),
        .states = r->states,
        .choice = shared ? (moe_choice){.routing.top_k = 1} : routed_choice(r),
        .positions = shared ? 1 : r->spec->desc.top_k + joined,
        .heads = {own->heads[0], own->heads[1]},
        .tails = {own->tails[0], own->tails[1]},
        .addend = shared ? b->routed_sums : NULL,
        .sums = two && !shared ? b->routed_sums : NULL,
        .prefetch = moe_decode_prefetch(&r->spec->shared, blocks, shared && !beside),
        .counters = &r->counters->decode[shared],
        .leads = beside && !shared,
        .follows = beside && shared,
        .cache = moe_cache_of(bank),
    };
    params.choice.shared = shared_weight(r);
    params.ring = moe_decode_ring(&params.bank.layout, device->shared_memory - MOE_DECODE_CONTROL);
    params.in_flight = moe_decode_in_flight(&params.bank.layout, &params.ring,
                                            r->states.tokens * params.positions, blocks);
    if (r->spec->desc.batch_invariant)
        moe_plan_whole_sums(&params, blocks);
    const moe_gemm_kernels *kernels = moe_kernels_for(engine, &params.bank.layout);
    const bool adapts = !shared && r->call->lora;
    if (adapts)
        params.lora = moe_lora_for_decode(bank, r->call);
    return moe_launch(&r->on, "moekit.decode",
                      adapts              ? kernels->adapted_decode
                      : params.whole_sums ? kernels->whole_decode
                                          : kernels->decode,
                      moe_extent(blocks, 1), MOE_DECODE_THREADS,
                      params.ring.stages * params.ring.stage_bytes + MOE_DECODE_CONTROL, &params);
}

static moe_grouped_launch plan_grouped(const run *r, moe_engine engine, const moe_bank *bank) {
    const moe_layer_spec *spec = r->spec;
    const bool shared = bank == &spec->shared;
    const moe_bank_buffers *buffers = shared ? &r->buffers.shared : &r->buffers.routed;
    moe_grouped_params p = {.bank = moe_gpu_bank_of(bank), .rows = buffers->rows};
    const moe_gpu_layout *layout = &p.bank.layout;
    const moe_gemm_kernels *kernels = moe_kernels_for(engine, layout);
    const int control = MOE_GROUPED_CONTROL + (moe_has_fp8_inputs(layout) ? MOE_FP8_CONTROL : 0);
    const int ring_bytes = spec->device.shared_memory - control;
    const int64_t mean_rows = p.rows.capacity / (shared ? 1 : spec->routing.experts);
    if (buffers->preparation == MOE_PREPARE_NOTHING)
        p.rows.input = r->call->hidden;
    /* Rows beyond full_rows save a pass over the weights, which counts where there are few. */
    const bool long_experts = kernels->full_rows && mean_rows >= 6LL * kernels->full_rows;
    int32_t most_rows = long_experts ? kernels->full_rows : kernels->tile_rows;
    const bool adapts = !shared && moe_call_adapts(r->call);
    if (adapts)
        most_rows = (int32_t)moe_min(most_rows, moe_lora_tile_rows(bank, r->call, kernels));
    const bool has_deltas = adapts && moe_lora_has_deltas(spec, r->call, kernels);
    if (has_deltas)
        most_rows = MOE_DELTA_TILE_ROWS;
    p.rows.tile_rows = moe_tile_rows(layout, mean_rows, r->states.tokens, most_rows, ring_bytes);
    if (p.rows.tile_rows > kernels->swapped_rows)
        p.rows.full_rows = (int32_t)moe_min(p.rows.tile_rows, kernels->full_rows);
    p.ring =
        moe_grouped_ring(&p.bank, &p.rows, mean_rows, spec->device.multiprocessors, ring_bytes);
    /* The adapters' stages bring few bytes, and must not take the place of weights in flight. */
    if (adapts && r->call->lora && !has_deltas)
        p.ring.stages = (int32_t)moe_min(
            p.ring.stages + moe_min(3, r->call->token_adapters ? r->call->lora->adapters : 1),
            moe_ring_for(layout, p.rows.tile_rows, ring_bytes).stages);
    p.clustered = kernels->clusters && mean_rows > p.rows.tile_rows;
    p.tile_parts = layout->gemm[MOE_GEMM_UP].tiles;
    p.prefetches = mean_rows >= 1 && !bank->cache && !adapts;
    p.lookahead = 32 * 1024 / layout->step_bytes;

    int64_t blocks = spec->device.multiprocessors;
    /* The routed experts start beside the shared one, on the multiprocessors that it leaves. */
    if (spec->routed.experts && spec->shared.experts &&
        moe_gpu_code_arch(spec->device.arch) >= 90) {
        p.independent = !shared;
        if (shared)
            blocks = moe_min(blocks, layout->gemm[MOE_GEMM_UP].tiles *
                                         moe_ceil_div(mean_rows, p.rows.tile_rows));
    }
    return (moe_grouped_launch){p, adapts ? kernels->adapted_grouped : kernels->grouped, blocks,
                                p.ring.stages * p.ring.stage_bytes + control, has_deltas};
}

static bool runs_in_waves(const run *r) {
    return moe_gpu_waves(r->spec, r->states.tokens).count;
}

static moe_status launch_dispatch(const run *r, const moe_grouped_params *grouped,
                                  const moe_bank_buffers *buffers, moe_slots slots) {
    enum { MOST_CACHED = 32 * 1024, BLOCKS_EACH = 4 };
    const int row_bytes = (int)moe_round_up(2LL * r->states.width, 16);
    moe_dispatch_params params = {
        .bank = grouped->bank,
        .states = r->states,
        .slots = slots,
        .rows = grouped->rows,
        .preparation = buffers->preparation,
        .token_row_bytes = buffers->token_row_bytes,
        .counters = r->counters,
        .rehearses = moe_gpu_code_arch(r->spec->device.arch) >= 90,
        .caches_row = grouped->bank.layout.input_order >= 0 && row_bytes <= MOST_CACHED,
        .tags = slots.expert && moe_call_adapts(r->call) ? r->buffers.tags : NULL,
        .token_adapters = r->call->token_adapters,
        .adapters = r->call->lora ? r->call->lora->adapters : 0,
    };
    if (slots.expert && !runs_in_waves(r))
        params.cache = moe_cache_of(&r->spec->routed);
    /* A thread for each slot, or a warp for each of its spans where it may have to convert them. */
    const int64_t per_slot = params.preparation >= MOE_PREPARE_BY_SCALE
                                 ? 32 * moe_ceil_div(r->states.width, MOE_SPAN)
                                 : 1;
    const int64_t fewest = params.cache.state ? MOE_COPY_BLOCKS + 1 : 1;
    const int64_t blocks = moe_min(
        moe_max(fewest, moe_ceil_div(grouped->rows.capacity * per_slot, MOE_HELPER_THREADS)),
        (int64_t)BLOCKS_EACH * r->spec->device.multiprocessors);
    return moe_launch(&r->on, "moekit.dispatch", moe_dispatch_kernel, moe_extent(blocks, 1),
                      MOE_HELPER_THREADS, params.caches_row ? row_bytes : 0, &params);
}

static moe_status launch_grouped(const run *r, moe_grouped_launch *g) {
    return moe_launch_grouped(&r->on, g->kernel, g->blocks, g->shared_bytes, &g->params);
}

static moe_status launch_routed(const run *r, moe_grouped_launch *g, const moe_lora_pass *lora) {
    if (!runs_in_waves(r))
        return lora ? moe_lora_launch_grouped(lora, g) : launch_grouped(r, g);
    return moe_launch_waves(&r->on,
                            &(moe_waves_launch){r->spec, r->states.tokens, r->counters,
                                                (uint8_t *)r->call->workspace + r->buffers.bytes,
                                                g->kernel, g->shared_bytes, g->params, lora});
}

static moe_status launch_grouped_stages(const run *r, moe_engine engine) {
    const moe_layer_spec *spec = r->spec;
    const moe_buffers *b = &r->buffers;
    moe_grouped_launch routed = {0}, shared = {0};
    const moe_lora_pass lora = {&r->on, spec, r->call, b, r->states};
    const bool adapts = spec->routed.experts && moe_call_adapts(r->call);
    MOE_TRY(launch_route(r, b->slots));
    if (spec->routed.experts) {
        routed = plan_grouped(r, engine, &spec->routed);
        MOE_TRY(launch_dispatch(r, &routed.params, &b->routed, b->slots));
    }
    if (spec->shared.experts) {
        shared = plan_grouped(r, engine, &spec->shared);
        MOE_TRY(launch_dispatch(r, &shared.params, &b->shared, (moe_slots){.top_k = 1}));
    }
    if (adapts)
        MOE_TRY(moe_lora_shrink_hidden(&lora, &routed));
    if (spec->shared.experts)
        MOE_TRY(launch_grouped(r, &shared));
    if (spec->routed.experts)
        MOE_TRY(launch_routed(r, &routed, adapts ? &lora : NULL));
    moe_combine_params params = {
        .states = r->states,
        .slots = b->slots,
        .weighted = !spec->routed.weight_on_input,
        .y = b->routed.rows.y,
        .shared_y = b->shared.rows.y,
        .y_dtype = routed.params.bank.layout.half,
        .shared_dtype = shared.params.bank.layout.half,
        .y_bytes = (int32_t)moe_max(b->routed.rows.y_bytes, b->shared.rows.y_bytes),
        .shared = shared_weight(r),
        .counters = r->counters,
        .experts = spec->routed.experts,
        .discards = moe_worth_discarding(&b->routed.rows),
    };
    const int64_t warps = r->states.tokens * moe_ceil_div(r->states.width, 256);
    return moe_launch(&r->on, "moekit.combine", moe_lora_combine(&lora, &routed, &params),
                      moe_extent(moe_ceil_div(warps, MOE_HELPER_THREADS / 32), 1),
                      MOE_HELPER_THREADS, 0, &params);
}

/* `route` counts rows and `combine` clears them. If a launch between the two is refused, the
 * context must still serve the next call. */
static moe_status forward_grouped(const run *r, moe_engine engine) {
    const moe_status status = launch_grouped_stages(r, engine);
    if (status != MOE_OK &&
        cudaMemsetAsync(r->counters, 0, sizeof *r->counters, r->call->stream) != cudaSuccess)
        (void)cudaGetLastError();
    return status;
}

static moe_status forward(moe_engine engine, const moe_layer_spec *spec, const moe_pass *pass,
                          bool decode) {
    const run r = start(spec, pass);
    MOE_TRY(launch_router(&r, spec->shared.experts));
    if (!decode || !spec->routed.width || !moe_lora_decodes(spec, r.call))
        return forward_grouped(&r, engine);
    const bool joined = shared_joins_routed(spec);
    MOE_TRY(launch_decode(&r, engine, &spec->routed, joined));
    /* Last, so that both launches can fetch its weights while they start, and since it has no
     * routing to make up for starting later. */
    return spec->shared.experts && !joined ? launch_decode(&r, engine, &spec->shared, false)
                                           : MOE_OK;
}

static bool decodes(const moe_layer_spec *spec, const moe_call *call) {
    /* Decode adds adapters, and identity experts beside a shared one, in another order. */
    if (spec->desc.batch_invariant && (call->lora || (spec->adds_identity && spec->shared.experts)))
        return false;
    return call->tokens <= MOE_DECODE_TOKENS && !call->preactivations &&
           call->tokens <=
               moe_decoded_tokens(&spec->routed, call, moe_gpu_fused_routing.best_tokens(spec));
}

moe_status moe_gpu_forward(moe_engine engine, const moe_layer_spec *spec, const moe_pass *pass) {
    return forward(engine, spec, pass, decodes(spec, &pass->call));
}

moe_status moe_gpu_decode(moe_engine engine, const moe_layer_spec *spec, const moe_pass *pass) {
    return forward(engine, spec, pass, true);
}
