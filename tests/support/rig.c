#include "support/rig.h"
#include "support/streams.h"

#include <stdlib.h>

enum { GUARD = 2048, ALIGNED = 256, FIRST_RESULT = 4 };

static const struct {
    const char *name;
    size_t field;
} arrays[RIG_ARRAYS] = {
    {"hidden", offsetof(moe_call, hidden)},
    {"logits", offsetof(moe_call, logits)},
    {"ids", offsetof(moe_call, ids)},
    {"weights", offsetof(moe_call, weights)},
    {"output", offsetof(moe_call, output)},
    {"ids_out", offsetof(moe_call, ids_out)},
    {"weights_out", offsetof(moe_call, weights_out)},
};

static void *array_of(const moe_call *call, int index) {
    void *array;
    memcpy(&array, (const char *)call + arrays[index].field, sizeof array);
    return array;
}

bool block_reserve(device_block *block, size_t bytes) {
    if (block->base && bytes <= block->capacity)
        return true;
    block_release(block);
    const size_t capacity = bytes + (size_t)moe_min((int64_t)bytes, 64 << 20);
    void *base = NULL;
    if (!succeeded(suite_memory()->allocate(capacity, &base)))
        return false;
    *block = (device_block){base, capacity};
    return true;
}

void block_release(device_block *block) {
    if (block->base)
        suite_memory()->release(block->base, block->capacity);
    *block = (device_block){0};
}

bool rig_open(rig *r) {
    *r = (rig){.workspace_byte = 0xff};
    return succeeded(moe_context_create(suite_device(), &r->context)) &&
           succeeded(stream_create(&r->stream));
}

void rig_close(rig *r) {
    moe_context_destroy(r->context);
    stream_destroy(r->stream);
    block_release(&r->memory);
    free(r->sent);
    free(r->received);
    *r = (rig){0};
}

rig *main_rig(void) {
    static rig shared;
    if (!shared.context && !rig_open(&shared))
        exit(EXIT_FAILURE);
    return &shared;
}

static size_t after_guard(size_t used, size_t alignment) {
    return (size_t)moe_round_up((int64_t)used + GUARD, ALIGNED) + alignment;
}

static void lay_out(rig *r, const moe_layer_spec *spec, const moe_call *c) {
    const size_t value = moe_dtype_size(spec->desc.dtype), k = (size_t)spec->desc.top_k;
    const size_t elements[RIG_ARRAYS] = {value,
                                         moe_dtype_size(c->logits_dtype),
                                         moe_dtype_size(c->ids_dtype),
                                         moe_dtype_size(c->weights_dtype),
                                         value,
                                         sizeof *c->ids_out,
                                         sizeof *c->weights_out};
    const size_t hidden = (size_t)spec->desc.hidden_size;
    const size_t widths[RIG_ARRAYS] = {hidden, (size_t)spec->routing.experts, k, k, hidden, k, k};
    size_t used = 0;
    for (int i = 0; i < RIG_ARRAYS; i++) {
        const bool vectors = on_gpu() && (i == 0 || i == FIRST_RESULT);
        r->sizes[i] = array_of(c, i) ? (size_t)c->tokens * widths[i] * elements[i] : 0;
        r->offsets[i] = after_guard(used, vectors ? 16 : elements[i]);
        used = r->sizes[i] ? r->offsets[i] + r->sizes[i] + GUARD : used;
    }
    r->image_bytes = after_guard(used, 16);
}

static void draw_image(rig *r, const moe_call *host) {
    if (r->image_bytes + GUARD > r->host_capacity) {
        free(r->sent);
        free(r->received);
        r->host_capacity = 2 * (r->image_bytes + GUARD);
        r->sent = zeroed(r->host_capacity, 1);
        r->received = zeroed(r->host_capacity, 1);
    }
    uint16_t *words = (uint16_t *)r->sent;
    for (size_t i = 0, count = r->image_bytes / 2; i < count; i++)
        words[i] = UNWRITTEN;
    for (int i = 0; i < FIRST_RESULT; i++)
        if (r->sizes[i])
            memcpy(r->sent + r->offsets[i], array_of(host, i), r->sizes[i]);
}

bool rig_load(rig *r, const moe_layer *layer, const moe_call *host) {
    const moe_memory_ops *ops = suite_memory();
    const size_t workspace =
        host->workspace_size ? host->workspace_size : moe_workspace_size(layer, host->tokens);
    lay_out(r, &layer->chosen.spec, host);
    draw_image(r, host);
    if (!block_reserve(&r->memory, r->image_bytes + workspace + GUARD))
        return false;
    uint8_t *base = r->memory.base;
    r->call = *host;
    for (int i = 0; i < RIG_ARRAYS; i++) {
        void *array = r->sizes[i] ? base + r->offsets[i] : NULL;
        memcpy((char *)&r->call + arrays[i].field, &array, sizeof array);
    }
    r->call.workspace = base + r->image_bytes;
    r->call.workspace_size = workspace;
    r->call.context = r->context;
    r->call.stream = r->stream;
    return succeeded(ops->copy(base, r->sent, r->image_bytes, r->stream)) &&
           succeeded(stream_fill(r->call.workspace, r->workspace_byte, workspace, r->stream)) &&
           succeeded(ops->copy(base + r->image_bytes + workspace, r->sent, GUARD, r->stream));
}

static void check_unchanged(const uint8_t *now, const uint8_t *before, size_t bytes,
                            const char *where, const char *name) {
    if (memcmp(now, before, bytes) == 0)
        return;
    size_t first = 0;
    while (now[first] == before[first])
        first++;
    complain("WROTE %s %s (byte %zu of %zu)", where, name, first, bytes);
}

static void check_guards(const rig *r) {
    const uint8_t *end = r->received + r->image_bytes;
    check_unchanged(end - GUARD, r->sent, GUARD, "before", "workspace");
    check_unchanged(end, r->sent, GUARD, "after", "workspace");
    for (int i = 0; i < RIG_ARRAYS; i++) {
        const uint8_t *array = r->received + r->offsets[i];
        const char *name = arrays[i].name;
        if (!r->sizes[i])
            continue;
        check_unchanged(array - GUARD, r->sent, GUARD, "before", name);
        check_unchanged(array + r->sizes[i], r->sent, GUARD, "after", name);
        if (i < FIRST_RESULT)
            check_unchanged(array, r->sent + r->offsets[i], r->sizes[i], "into", name);
    }
}

/* Dirty ones are cleared, so that the next call is judged by itself. */
static void check_counters(const rig *r, const uint32_t *counters) {
    for (size_t i = 0; i < MOE_COUNTER_BYTES / sizeof *counters; i++)
        if (counters[i]) {
            complain("COUNTER %zu was left at %u", i, counters[i]);
            succeeded(suite_memory()->clear(r->context->counters, MOE_COUNTER_BYTES, r->stream));
            return;
        }
}

bool rig_collect(rig *r, const moe_call *host) {
    const moe_memory_ops *ops = suite_memory();
    const uint8_t *last_guard = r->memory.base + r->image_bytes + r->call.workspace_size;
    uint32_t counters[MOE_COUNTER_BYTES / sizeof(uint32_t)];
    if (!succeeded(ops->copy(r->received, r->memory.base, r->image_bytes, r->stream)) ||
        !succeeded(ops->copy(r->received + r->image_bytes, last_guard, GUARD, r->stream)) ||
        !succeeded(ops->copy(counters, r->context->counters, sizeof counters, r->stream)) ||
        !succeeded(ops->wait(r->stream)))
        return false;
    for (int i = FIRST_RESULT; i < RIG_ARRAYS; i++)
        if (r->sizes[i])
            memcpy(array_of(host, i), r->received + r->offsets[i], r->sizes[i]);
    /* The step has failed if these do, but its results are still worth a look. */
    check_guards(r);
    check_counters(r, counters);
    return true;
}

bool forward_on_device(const moe_layer *layer, const moe_call *host) {
    rig *r = main_rig();
    return rig_load(r, layer, host) && succeeded(moe_forward(layer, &r->call)) &&
           rig_collect(r, host);
}

bool route_on_device(const moe_layer *layer, const moe_call *host) {
    rig *r = main_rig();
    return rig_load(r, layer, host) && succeeded(moe_route(layer, &r->call)) &&
           rig_collect(r, host);
}
