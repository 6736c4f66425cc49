#include "backends/cuda/plan.h"

#include "backends/cuda/engine.h"
#include "core/error.h"

enum {
    ENOUGH_KIB = 96,         /* of weights in a block's ring, to keep memory busy between tasks */
    MEMORY_BOUND_ROWS = 192, /* an expert with fewer is read more slowly than it is multiplied */
    TILE_SUM_BYTES = sizeof(float) * 2 * MOE_WARPGROUP_ROWS,
};

moe_gpu_bank moe_gpu_bank_of(const moe_bank *bank) {
    const moe_cached_bank *c = bank->cache;
    return (moe_gpu_bank){.layout = moe_gpu_layout_of(bank),
                          .packed = bank->packed,
                          .copies = c && c->state ? c->copies + c->first_entry : NULL,
                          .first_expert = bank->first_expert,
                          .experts = bank->experts,
                          .hidden = bank->hidden,
                          .activation = bank->activation,
                          .weight_on_input = bank->weight_on_input};
}

moe_ring_shape moe_ring_for(const moe_gpu_layout *layout, int32_t tokens, int32_t bytes) {
    moe_ring_shape ring = {.tokens = 2 * layout->step_bytes};
    ring.token_scales = ring.tokens + tokens * MOE_STEP_BYTES;
    ring.scales = ring.token_scales +
                  (moe_has_fp8_inputs(layout) ? 4 * (int32_t)moe_round_up(tokens, 16) : 0);
    ring.row_terms = ring.scales + 2 * layout->record_bytes;
    /* The swizzle repeats every 1024 bytes. */
    ring.stage_bytes = (int32_t)moe_round_up(ring.row_terms + 2 * layout->term_bytes, 1024);
    ring.stages = (int32_t)moe_min(bytes / ring.stage_bytes, MOE_MAX_STAGES);
    return ring;
}

/* Wider tiles leave fewer stages. Tiles are as wide as the usual expert needs, so that its weights
 * are read once, and wider while enough weights stay in flight to cover the memory's latency. */
int32_t moe_tile_rows(const moe_gpu_layout *layout, int64_t mean_rows, int64_t most_rows,
                      int32_t limit, int32_t bytes) {
    const int32_t in_flight = ENOUGH_KIB * 1024;
    const int64_t usual = mean_rows + (int64_t)(4.0 * sqrt((double)mean_rows));
    const int32_t fewest_stages = (int32_t)moe_max(2, moe_min(4, bytes / (48 * 1024)));
    int32_t rows = (int32_t)moe_min(limit, moe_round_up(most_rows, most_rows > 64 ? 64 : 16));
    for (; rows > 16; rows -= 16) {
        const int32_t stages = moe_ring_for(layout, rows, bytes).stages;
        if (stages >= fewest_stages &&
            (rows - 16 < usual || stages * 2 * layout->step_bytes >= in_flight))
            break;
    }
    return rows;
}

/* Where memory is the limit, a deeper ring only lengthens its queues, and costs 1 to 2%. But a
 * product with tiles for only a few blocks needs all that those can have in flight, unless they
 * are busy expanding weights. */
moe_ring_shape moe_grouped_ring(const moe_gpu_bank *bank, const moe_rows *rows, int64_t mean_rows,
                                int32_t blocks, int32_t bytes) {
    const moe_gpu_layout *layout = &bank->layout;
    const int64_t tiles =
        moe_min(bank->experts, rows->capacity) *
        moe_min(layout->gemm[MOE_GEMM_UP].tiles, layout->gemm[MOE_GEMM_DOWN].tiles);
    moe_ring_shape ring = moe_ring_for(layout, rows->tile_rows, bytes);
    if (mean_rows < MEMORY_BOUND_ROWS && (4 * tiles > blocks || layout->codec != MOE_CODEC_DENSE))
        ring.stages = (int32_t)moe_min(ring.stages, ENOUGH_KIB * 1024 / (2 * layout->step_bytes));
    return ring;
}

moe_ring_shape moe_decode_ring(const moe_gpu_layout *layout, int32_t bytes) {
    moe_ring_shape ring = moe_ring_for(layout, MOE_DECODE_TOKENS, bytes);
    /* So that the stagers take strict turns. */
    if (ring.stages > MOE_DECODE_STAGERS)
        ring.stages -= ring.stages % MOE_DECODE_STAGERS;
    return ring;
}

moe_status moe_check_routing_scratch(const moe_gpu_layout *layout, const moe_layer_spec *spec) {
    const moe_ring_shape ring =
        moe_decode_ring(layout, spec->device.shared_memory - MOE_DECODE_CONTROL);
    const int needed = MOE_DECODE_TOKENS * moe_routing_bytes(moe_router_rows(&spec->desc));
    if (needed <= ring.stages * ring.stage_bytes)
        return MOE_OK;
    return MOE_FAIL(MOE_UNSUPPORTED,
                    "routing among %d experts needs %d bytes of shared memory, and %s leaves %d",
                    moe_router_rows(&spec->desc), needed, spec->device.name,
                    ring.stages * ring.stage_bytes);
}

/* About 32 KB a block saturates an H100's memory, and more only lengthens the queues in front of
 * everything else. One large stage at a time leaves gaps, which matter more in a long run. */
int32_t moe_decode_in_flight(const moe_gpu_layout *layout, const moe_ring_shape *ring,
                             int32_t slots, int32_t blocks) {
    const int64_t stages = moe_ceil_div(32LL * 1024, 2LL * layout->step_bytes);
    const bool long_run = slots * layout->expert_bytes / blocks > 768LL * 1024;
    return (int32_t)moe_min(ring->stages, moe_max(stages, 1 + long_run));
}

/* Blocks that have work must keep in flight what all of them otherwise would. */
void moe_plan_whole_sums(moe_decode_params *p, int32_t blocks) {
    const int64_t slots = (int64_t)p->states.tokens * p->positions;
    int64_t fewest_tiles = blocks;
    for (int gemm = 0; gemm < 2; gemm++) {
        p->halves[gemm] = slots * p->bank.layout.gemm[gemm].warpgroup_tiles <= blocks;
        fewest_tiles = moe_min(fewest_tiles, slots * p->bank.layout.gemm[gemm].tiles);
    }
    p->whole_sums = true;
    p->in_flight =
        (int32_t)moe_min(p->ring.stages, moe_ceil_div((p->in_flight + 1LL) * blocks, fewest_tiles));
}

/* By bytes. The shared expert's take a little longer for each token that they serve, and a step
 * waits for the rank that is hit, however rare that is. */
int32_t moe_decode_shared_blocks(const moe_layer_spec *spec, int32_t tokens) {
    const int32_t blocks = spec->device.multiprocessors;
    if (moe_gpu_code_arch(spec->device.arch) < 90)
        return 0;
    const double hit = spec->routed.experts ? fmax(1.0, moe_experts_hit(spec, tokens)) : 0.0;
    const double routed = hit * (double)spec->routed.expert_bytes;
    const double shared = (0.95 + 0.05 * tokens) * (double)spec->shared.expert_bytes;
    return (int32_t)moe_min(blocks - 1, 1 + (int64_t)(blocks * shared / (shared + routed)));
}

/* A round is about what memory delivers while a launch starts and routes. */
moe_prefetch moe_decode_prefetch(const moe_bank *bank, int32_t blocks, int32_t nth) {
    const int64_t round = 64LL * 1024;
    const moe_gpu_layout layout = moe_gpu_layout_of(bank);
    const moe_gemm_layout *up = &layout.gemm[MOE_GEMM_UP];
    const int64_t share =
        (int64_t)up->warpgroup_tiles * up->steps * layout.step_bytes / blocks / 128 * 128;
    if (!bank->experts || share <= nth * round)
        return (moe_prefetch){0};
    return (moe_prefetch){bank->packed + up->codes + nth * round, share,
                          (uint32_t)moe_min(round, share - nth * round)};
}

/* Writing y back to memory costs over twice what reading as many bytes does, and is wasted. Saying
 * so takes an instruction for each line, which pays while much of y is still in L2. */
bool moe_worth_discarding(const moe_rows *rows) {
    const int64_t bytes = (int64_t)rows->capacity * rows->y_bytes;
    return bytes >= 1 << 20 && bytes <= 96 << 20;
}

static moe_preparation preparation_of(const moe_bank *bank, const moe_gpu_layout *layout) {
    if (bank->weight_on_input || layout->input_order >= 0)
        return MOE_PREPARE_SLOTS;
    if (layout->input_scales >= 0)
        return MOE_PREPARE_BY_SCALE;
    if (moe_has_fp8_inputs(layout) || layout->half != bank->dtype || bank->hidden % 8)
        return MOE_PREPARE_TOKENS;
    return MOE_PREPARE_NOTHING;
}

static moe_bank_buffers place_bank(const moe_bank *bank, size_t tokens, size_t top_k,
                                   moe_arena *arena) {
    if (!bank->experts)
        return (moe_bank_buffers){0};
    const moe_gpu_layout layout = moe_gpu_layout_of(bank);
    const moe_gemm_layout *up = &layout.gemm[MOE_GEMM_UP], *down = &layout.gemm[MOE_GEMM_DOWN];
    const size_t capacity = tokens * top_k, scale_bytes = moe_has_fp8_inputs(&layout) ? 4 : 0;
    const size_t tiles = moe_most_token_tiles(bank->experts, (int64_t)capacity);
    moe_bank_buffers b = {.preparation = preparation_of(bank, &layout)};
    moe_rows *rows = &b.rows;
    rows->capacity = (int32_t)capacity;
    rows->tile_count = moe_arena_take(arena, sizeof *rows->tile_count);
    rows->ticket = moe_arena_take(arena, (MOE_SECOND_TICKET + 1) * sizeof *rows->ticket);
    rows->tiles = moe_arena_take(arena, tiles * sizeof *rows->tiles);
    rows->tiles_done = moe_arena_take(arena, tiles * sizeof *rows->tiles_done);
    rows->source = moe_arena_take(arena, capacity * sizeof *rows->source);
    rows->h = moe_arena_take(arena, capacity * (size_t)down->steps * MOE_STEP_BYTES);
    rows->h_scales = moe_arena_take(arena, capacity * (size_t)down->steps * scale_bytes);
    if (b.preparation == MOE_PREPARE_TOKENS || b.preparation == MOE_PREPARE_BY_SCALE)
        b.token_row_bytes =
            (int32_t)moe_round_up(up->steps * (int64_t)(MOE_STEP_BYTES + scale_bytes), 128);
    /* Converted rows are here, or in y just after. */
    rows->input = b.token_rows = moe_arena_take(arena, tokens * (size_t)b.token_row_bytes);
    rows->input_bytes =
        b.preparation == MOE_PREPARE_NOTHING ? 2 * bank->hidden : up->steps * MOE_STEP_BYTES;
    rows->y_bytes = down->warpgroup_tiles * MOE_WARPGROUP_ROWS * 2;
    rows->y = moe_arena_take(arena, capacity * (size_t)rows->y_bytes);
    return b;
}

/* Stagers read a little past an ungated first product's sums, so those must not come last. */
static moe_decode_buffers place_sums(const moe_layer_spec *spec, const moe_bank *bank,
                                     size_t tokens, size_t positions, moe_arena *arena) {
    const moe_gpu_layout layout = moe_gpu_layout_of(bank);
    moe_decode_buffers b;
    for (int gemm = 0; gemm < 2; gemm++) {
        const bool by_slot = gemm == MOE_GEMM_UP || spec->desc.batch_invariant;
        const size_t sums = (size_t)layout.gemm[gemm].tiles * (by_slot ? positions : 1);
        b.heads[gemm] = moe_arena_take(arena, tokens * sums * TILE_SUM_BYTES);
        b.tails[gemm] =
            moe_arena_take(arena, tokens * (size_t)spec->device.multiprocessors * TILE_SUM_BYTES);
    }
    return b;
}

static void place_decode(const moe_layer_spec *spec, size_t tokens, moe_buffers *b,
                         moe_arena *arena) {
    const size_t tiles = (size_t)moe_ceil_div(spec->routed.hidden, 2LL * MOE_WARPGROUP_ROWS);
    b->decode[0] = place_sums(spec, &spec->routed, tokens, (size_t)spec->desc.top_k + 1, arena);
    if (!spec->shared.experts)
        return;
    b->decode[1] = place_sums(spec, &spec->shared, tokens, 1, arena);
    b->routed_sums = moe_arena_take(arena, tokens * tiles * TILE_SUM_BYTES);
}

moe_buffers moe_buffers_for(const moe_layer_spec *spec, int64_t tokens, void *workspace) {
    const size_t count = (size_t)tokens, top_k = (size_t)spec->desc.top_k;
    const size_t logits = spec->router.weight ? (size_t)moe_router_rows(&spec->desc) : 0;
    moe_buffers b = {.slots.top_k = spec->desc.top_k};
    moe_arena arena = {.base = workspace};
    b.logits = moe_arena_take(&arena, count * logits * sizeof *b.logits);
    b.gate_logits = spec->router.shared_gate ? moe_arena_take(&arena, count * sizeof(float)) : NULL;

    moe_arena decode = arena;
    place_decode(spec, (size_t)moe_min(tokens, MOE_DECODE_TOKENS), &b, &decode);
    b.slots.expert = moe_arena_take(&arena, count * top_k * sizeof *b.slots.expert);
    b.slots.rank = moe_arena_take(&arena, count * top_k * sizeof *b.slots.rank);
    b.slots.row = moe_arena_take(&arena, count * top_k * sizeof *b.slots.row);
    b.slots.weight = moe_arena_take(&arena, count * top_k * sizeof *b.slots.weight);
    b.slots.identity = spec->adds_identity ? moe_arena_take(&arena, count * sizeof(float)) : NULL;
    b.routed = place_bank(&spec->routed, count, top_k, &arena);
    b.shared = place_bank(&spec->shared, count, 1, &arena);
    b.tags = moe_arena_take(&arena, count * top_k * sizeof *b.tags);
    const int64_t slots = tokens * spec->desc.top_k, value = sizeof *b.shrunk;
    const moe_bank *bank = &spec->routed;
    const int64_t deltas = slots * moe_delta_stride(bank->hidden, bank->width, bank->gated) * value;
    b.shrunk = moe_arena_take(&arena, (size_t)moe_max(slots * MOE_LORA_MOST_SHRUNK * value,
                                                      moe_min(deltas, MOE_MOST_DELTA_BYTES)));
    b.bytes = arena.used > decode.used ? arena.used : decode.used;
    return b;
}
