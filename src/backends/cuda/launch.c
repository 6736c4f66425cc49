/* The launches of a pass:
 *
 *     up to 8 tokens   [router] [decode: shared] decode
 *     more             [router] route dispatch [dispatch: shared] [grouped: shared] grouped combine
 *
 * From sm90 on, each kernel may start while its predecessor drains. */
#include "backends/cuda/check.h"
#include "backends/cuda/engine.h"
#include "backends/cuda/plan.h"

_Static_assert(sizeof(moe_counters) <= MOE_COUNTER_BYTES, "the context holds the counters");

typedef struct run {
    const moe_model *model;
    const moe_call *call;
    moe_counters *counters;
    moe_buffers buffers;
    moe_states states;
} run;

static dim3 extent(int64_t x, int64_t y) {
    return (dim3){(unsigned)x, (unsigned)y, 1};
}

static moe_status launch(const run *r, const void *kernel, dim3 grid, int threads, int shared_bytes,
                         void *params) {
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                   .val.programmaticStreamSerializationAllowed = 1};
    const cudaLaunchConfig_t config = {
        .gridDim = grid,
        .blockDim = extent(threads, 1),
        .dynamicSmemBytes = (size_t)shared_bytes,
        .stream = r->call->stream,
        .attrs = &overlap,
        .numAttrs = moe_gpu_code_arch(r->model->device.arch) >= 90,
    };
    return moe_cuda_check(cudaLaunchKernelExC(&config, kernel, &params), "launch a kernel");
}

static const moe_gemm_kernels *kernels_for(moe_engine engine, const moe_gpu_layout *layout) {
    return engine[layout->codec][layout->half == MOE_F16];
}

static const void *const *router_kernels(const moe_desc *desc) {
    const bool same = desc->router_dtype == desc->dtype && desc->hidden_size % 8 == 0;
    return moe_router_kernels[same ? desc->dtype == MOE_F16 : 2];
}

static moe_status load_kernel(const void *kernel, int shared_bytes) {
    struct cudaFuncAttributes facts;
    MOE_TRY(moe_cuda_check(cudaFuncGetAttributes(&facts, kernel), "load a kernel"));
    if (shared_bytes <= facts.maxDynamicSharedSizeBytes)
        return MOE_OK;
    return moe_cuda_check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserve shared memory");
}

moe_status moe_gpu_load(moe_engine engine, const moe_model *model) {
    const void *const *routers = router_kernels(&model->desc);
    const void *const helpers[] = {routers[0], routers[1], moe_route_kernel, moe_dispatch_kernel,
                                   moe_combine_kernel};
    for (int i = 0; i < MOE_COUNT(helpers); i++)
        MOE_TRY(load_kernel(helpers[i], 0));
    const moe_bank *const banks[] = {&model->routed, &model->shared};
    for (int i = 0; i < MOE_COUNT(banks); i++) {
        const moe_gpu_layout layout = moe_gpu_layout_of(banks[i]);
        const moe_gemm_kernels *kernels = kernels_for(engine, &layout);
        MOE_TRY(load_kernel(kernels->grouped, model->device.shared_memory));
        MOE_TRY(load_kernel(kernels->decode, model->device.shared_memory));
    }
    return MOE_OK;
}

moe_status moe_gpu_pack(const moe_bank *bank, const moe_expert_views *views, uint8_t *packed,
                        void *stream) {
    enum { PARTS = 16 };
    moe_pack_params params = {moe_gpu_layout_of(bank), *views, packed};
    const int pairs =
        params.layout.gemm[MOE_GEMM_UP].pairs + params.layout.gemm[MOE_GEMM_DOWN].pairs;
    return moe_cuda_check(cudaLaunchKernel(moe_pack_kernel, extent(pairs, PARTS),
                                           extent(MOE_HELPER_THREADS, 1), (void *[]){&params}, 0,
                                           stream),
                          "pack an expert");
}

size_t moe_gpu_workspace(const moe_model *model, int64_t tokens) {
    return moe_buffers_for(model, tokens, NULL).bytes;
}

static run start(const moe_model *model, const moe_pass *pass) {
    const moe_call *call = &pass->call;
    return (run){model,
                 call,
                 pass->counters,
                 moe_buffers_for(model, call->tokens, call->workspace),
                 {call->hidden, call->output, model->desc.dtype, (int32_t)call->tokens,
                  model->routed.hidden}};
}

/* Computes the logits that the call does not bring. */
static moe_status launch_router(const run *r, bool with_gate) {
    const moe_model *model = r->model;
    moe_router_params params = {
        .states = r->states,
        .weight = model->router.weight,
        .shared_gate = with_gate ? model->router.shared_gate : NULL,
        .bias = model->router.bias,
        .dtype = model->desc.router_dtype,
        .experts = r->call->entry == MOE_FROM_HIDDEN ? model->desc.num_experts : 0,
        .logits = r->buffers.logits,
        .gate_logits = r->buffers.gate_logits,
    };
    const int rows = params.experts + (params.shared_gate != NULL);
    if (!rows)
        return MOE_OK;
    dim3 grid = extent(moe_ceil_div(rows, MOE_ROUTER_SMALL_EXPERTS),
                       moe_ceil_div(r->states.tokens, MOE_ROUTER_SMALL_TOKENS));
    const bool large = grid.x * grid.y > 3U * (unsigned)model->device.multiprocessors;
    if (large)
        grid = extent(moe_ceil_div(rows, MOE_ROUTER_LARGE_EXPERTS),
                      moe_ceil_div(r->states.tokens, MOE_ROUTER_LARGE_TOKENS));
    return launch(r, router_kernels(&model->desc)[large], grid, MOE_ROUTER_THREADS, 0, &params);
}

static moe_choice routed_choice(const run *r) {
    const moe_call *call = r->call;
    const bool own = call->entry == MOE_FROM_HIDDEN;
    return (moe_choice){.routing = r->model->routing,
                        .logits = own ? r->buffers.logits : call->logits,
                        .ids = call->ids,
                        .weights = call->weights,
                        .logits_dtype = own ? MOE_F32 : call->logits_dtype,
                        .ids_dtype = call->ids_dtype,
                        .weights_dtype = call->weights_dtype,
                        .ids_out = call->ids_out,
                        .weights_out = call->weights_out};
}

/* Without slots, it only routes. */
static moe_status launch_route(const run *r, moe_slots slots) {
    enum { WARPS = MOE_ROUTE_THREADS / 32 };
    const moe_bank *const banks[] = {&r->model->routed, &r->model->shared};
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
    const int64_t warps =
        r->states.tokens * (1 + params.conversions * moe_ceil_div(r->states.width, MOE_SPAN));
    return launch(r, moe_route_kernel, extent(moe_ceil_div(warps, WARPS), 1), MOE_ROUTE_THREADS,
                  WARPS * moe_routing_bytes(r->model->desc.num_experts), &params);
}

moe_status moe_gpu_route(const moe_model *model, const moe_pass *pass) {
    const run r = start(model, pass);
    MOE_TRY(launch_router(&r, false));
    return launch_route(&r, (moe_slots){0});
}

static moe_status launch_decode(const run *r, moe_engine engine, const moe_bank *bank) {
    const moe_device *device = &r->model->device;
    const moe_buffers *b = &r->buffers;
    const bool shared = bank == &r->model->shared;
    moe_decode_params params = {
        .bank = moe_gpu_bank_of(bank),
        .states = r->states,
        .choice = shared ? (moe_choice){.routing.top_k = 1, .gate_logits = b->gate_logits}
                         : routed_choice(r),
        .heads = {b->heads[0], b->heads[1]},
        .tails = {b->tails[0], b->tails[1]},
        .addend = !shared && r->model->shared.experts ? b->shared_sums : NULL,
        .sums = shared ? b->shared_sums : NULL,
        .counters = r->counters,
    };
    params.ring = moe_decode_ring(&params.bank.layout, device->shared_memory - MOE_DECODE_CONTROL);
    params.in_flight = moe_decode_in_flight(&params.bank.layout, &params.ring,
                                            r->states.tokens * params.choice.routing.top_k,
                                            device->multiprocessors);
    return launch(r, kernels_for(engine, &params.bank.layout)->decode,
                  extent(device->multiprocessors, 1), MOE_DECODE_THREADS,
                  params.ring.stages * params.ring.stage_bytes + MOE_DECODE_CONTROL, &params);
}

/* A bank's grouped launch, which its dispatch must agree with. */
typedef struct grouped_launch {
    moe_grouped_params params;
    const void *kernel;
    int64_t blocks;
    int shared_bytes;
} grouped_launch;

static grouped_launch plan_grouped(const run *r, moe_engine engine, const moe_bank *bank) {
    const moe_model *model = r->model;
    const bool shared = bank == &model->shared;
    const moe_bank_buffers *buffers = shared ? &r->buffers.shared : &r->buffers.routed;
    moe_grouped_params p = {.bank = moe_gpu_bank_of(bank), .rows = buffers->rows};
    const moe_gpu_layout *layout = &p.bank.layout;
    const moe_gemm_kernels *kernels = kernels_for(engine, layout);
    const int control =
        MOE_GROUPED_CONTROL + (layout->codec == MOE_CODEC_FP8 ? MOE_FP8_CONTROL : 0);
    const int ring_bytes = model->device.shared_memory - control;
    const int64_t mean_rows = p.rows.capacity / (shared ? 1 : model->desc.num_experts);
    if (buffers->preparation == MOE_PREPARE_NOTHING)
        p.rows.input = r->call->hidden;
    p.rows.tile_rows =
        moe_tile_rows(layout, mean_rows, r->states.tokens, kernels->tile_rows, ring_bytes);
    p.rows.full_tiles = p.rows.tile_rows > kernels->swapped_rows;
    p.ring = moe_grouped_ring(layout, p.rows.tile_rows, mean_rows, ring_bytes);
    p.lookahead = 32 * 1024 / layout->step_bytes;
    p.prefetch_bytes = mean_rows >= 2 ? 256 * 1024 : 0;

    int64_t blocks = model->device.multiprocessors;
    /* The routed experts start beside the shared one, on the multiprocessors that it leaves. */
    if (model->routed.experts && model->shared.experts &&
        moe_gpu_code_arch(model->device.arch) >= 90) {
        p.independent = !shared;
        if (shared)
            blocks = moe_min(blocks, layout->gemm[MOE_GEMM_UP].tiles *
                                         moe_ceil_div(mean_rows, p.rows.tile_rows));
    }
    return (grouped_launch){p, kernels->grouped, blocks,
                            p.ring.stages * p.ring.stage_bytes + control};
}

static moe_status launch_dispatch(const run *r, const moe_grouped_params *grouped,
                                  const moe_bank_buffers *buffers, moe_slots slots) {
    moe_dispatch_params params = {grouped->bank,
                                  r->states,
                                  slots,
                                  grouped->rows,
                                  buffers->preparation,
                                  buffers->token_row_bytes,
                                  r->counters};
    /* A thread for each slot, and a warp for each span that it may have to convert. */
    const int64_t spans =
        params.preparation >= MOE_PREPARE_BY_SCALE ? moe_ceil_div(r->states.width, MOE_SPAN) : 0;
    const int64_t threads = r->states.tokens * moe_max(slots.top_k, 32 * spans);
    const int64_t blocks =
        moe_min(moe_ceil_div(threads, MOE_HELPER_THREADS), 4LL * r->model->device.multiprocessors);
    return launch(r, moe_dispatch_kernel, extent(blocks, 1), MOE_HELPER_THREADS, 0, &params);
}

static moe_status launch_grouped(const run *r, grouped_launch *g) {
    return launch(r, g->kernel, extent(g->blocks, 1), MOE_GROUPED_THREADS, g->shared_bytes,
                  &g->params);
}

static moe_status forward_grouped(const run *r, moe_engine engine) {
    const moe_model *model = r->model;
    const moe_buffers *b = &r->buffers;
    grouped_launch routed = {0}, shared = {0};
    MOE_TRY(launch_route(r, b->slots));
    if (model->routed.experts) {
        routed = plan_grouped(r, engine, &model->routed);
        MOE_TRY(launch_dispatch(r, &routed.params, &b->routed, b->slots));
    }
    if (model->shared.experts) {
        shared = plan_grouped(r, engine, &model->shared);
        MOE_TRY(launch_dispatch(r, &shared.params, &b->shared, (moe_slots){.top_k = 1}));
        MOE_TRY(launch_grouped(r, &shared));
    }
    if (model->routed.experts)
        MOE_TRY(launch_grouped(r, &routed));
    moe_combine_params params = {
        .states = r->states,
        .slots = b->slots,
        .weighted = !model->routed.weight_on_input,
        .y = b->routed.rows.y,
        .shared_y = b->shared.rows.y,
        .y_dtype = routed.params.bank.layout.half,
        .shared_dtype = shared.params.bank.layout.half,
        .y_bytes = (int32_t)moe_max(b->routed.rows.y_bytes, b->shared.rows.y_bytes),
        .gate_logits = b->gate_logits,
        .counters = r->counters,
        .experts = model->routed.experts,
    };
    const int64_t warps = r->states.tokens * moe_ceil_div(r->states.width, 256);
    return launch(r, moe_combine_kernel, extent(moe_ceil_div(warps, MOE_HELPER_THREADS / 32), 1),
                  MOE_HELPER_THREADS, 0, &params);
}

static moe_status forward(moe_engine engine, const moe_model *model, const moe_pass *pass,
                          bool decode) {
    const run r = start(model, pass);
    MOE_TRY(launch_router(&r, model->shared.experts));
    if (!decode || !model->routed.experts)
        return forward_grouped(&r, engine);
    if (model->shared.experts)
        MOE_TRY(launch_decode(&r, engine, &model->shared));
    return launch_decode(&r, engine, &model->routed);
}

moe_status moe_gpu_forward(moe_engine engine, const moe_model *model, const moe_pass *pass) {
    const int64_t tokens = pass->call.tokens;
    return forward(engine, model, pass,
                   tokens <= MOE_DECODE_TOKENS && !model->desc.batch_invariant &&
                       tokens <= moe_gpu_fused_routing.best_tokens(model));
}

moe_status moe_gpu_decode(moe_engine engine, const moe_model *model, const moe_pass *pass) {
    return forward(engine, model, pass, true);
}
