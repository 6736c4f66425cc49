#include "batch.h"
#include "console.h"
#include "numbers.h"

bool batch_create(batch *b, const machine *m, const moe_desc *desc, const moe_layer *layer,
                  int64_t tokens, int64_t calls) {
    *b = (batch){.machine = *m,
                 .dtype = desc->dtype,
                 .width = desc->hidden_size,
                 .experts = desc->num_experts + desc->num_identity_experts,
                 .top_k = desc->top_k,
                 .tokens = tokens,
                 .calls = calls,
                 .rows = tokens * calls,
                 .workspace_bytes = moe_workspace_size(layer, tokens)};
    b->hidden_bytes = (size_t)(b->rows * b->width) * moe_dtype_size(b->dtype);
    b->logits_bytes = (size_t)(b->rows * b->experts) * sizeof *b->logits;
    b->routing_bytes = (size_t)(b->rows * b->top_k) * sizeof *b->ids;
    const size_t total =
        2 * (b->hidden_bytes + b->routing_bytes) + b->logits_bytes + b->workspace_bytes;
    if (total > m->memory_bytes)
        return FAIL("out of memory: %lld tokens need %zu bytes, and %s has %zu", (long long)b->rows,
                    total, m->device.name, m->memory_bytes);
    TRY(b->hidden = m->ops->allocate(b->hidden_bytes));
    TRY(b->output = m->ops->allocate(b->hidden_bytes));
    TRY(b->logits = m->ops->allocate(b->logits_bytes));
    TRY(b->ids = m->ops->allocate(b->routing_bytes));
    TRY(b->weights = m->ops->allocate(b->routing_bytes));
    TRY(b->workspace = m->ops->allocate(b->workspace_bytes));
    return true;
}

void batch_destroy(batch *b) {
    void *arrays[] = {b->hidden, b->output, b->logits, b->ids, b->weights, b->workspace};
    for (int i = 0; i < COUNT(arrays); i++)
        if (arrays[i])
            b->machine.ops->release(arrays[i]);
    *b = (batch){0};
}

static moe_call make_call(const batch *b, int64_t index, moe_entry entry, bool keep_routing) {
    const int64_t row = index * b->tokens;
    const size_t offset = (size_t)(row * b->width) * moe_dtype_size(b->dtype);
    moe_call call = MOE_CALL_INIT;
    call.entry = entry;
    call.tokens = b->tokens;
    call.hidden = (char *)b->hidden + offset;
    call.output = (char *)b->output + offset;
    if (entry == MOE_FROM_LOGITS)
        call.logits = b->logits + row * b->experts;
    if (entry == MOE_FROM_IDS) {
        call.ids = b->ids + row * b->top_k;
        call.weights = b->weights + row * b->top_k;
    } else if (keep_routing) {
        call.ids_out = b->ids + row * b->top_k;
        call.weights_out = b->weights + row * b->top_k;
    }
    call.workspace = b->workspace;
    call.workspace_size = b->workspace_bytes;
    call.context = b->machine.context;
    call.stream = b->machine.stream;
    return call;
}

bool batch_route(const batch *b, const moe_layer *layer, moe_entry entry) {
    for (int64_t i = 0; i < b->calls; i++) {
        const moe_call call =
            make_call(b, i, entry == MOE_FROM_IDS ? MOE_FROM_LOGITS : entry, true);
        TRY(succeeded(moe_route(layer, &call)));
    }
    return true;
}

bool batch_poison(const batch *b) {
    const machine *m = &b->machine;
    return m->ops->poison(m, b->output, b->hidden_bytes) &&
           m->ops->poison(m, b->workspace, b->workspace_bytes);
}

static bool enqueue_forward(void *argument) {
    forward *f = argument;
    for (int64_t i = 0; i < f->per_job; i++, f->next++) {
        const moe_call call =
            make_call(f->batch, f->next % f->batch->calls, f->entry, f->keep_routing);
        const moe_layer *layer = f->layers[f->next % f->layer_count];
        TRY(succeeded(moe_forward(layer, &call)));
    }
    return true;
}

job forward_job(forward *f) {
    return (job){enqueue_forward, f, NULL};
}

const char *entry_name(moe_entry entry) {
    return entry == MOE_FROM_HIDDEN ? "hidden" : entry == MOE_FROM_LOGITS ? "logits" : "ids";
}
