/* Contexts: the caller's own, and those that belong to a CUDA graph. */
#include "backends/cuda/runtime.h"
#include "core/error.h"
#include "layer/layer.h"
#include "moekit_experimental.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

static moe_status allocate_counters(void *argument, void *unused, void *stream) {
    moe_context *context = argument;
    (void)unused;
    MOE_TRY(context->ops->allocate(MOE_COUNTER_BYTES, &context->counters));
    return context->ops->clear(context->counters, MOE_COUNTER_BYTES, stream);
}

/* A capture is often the first that a program sees of a stream, so this must not end one. */
static moe_status make_counters(void *argument) {
    const moe_context *context = argument;
    return context->ops->run_privately(1, allocate_counters, argument);
}

moe_status moe_context_create(const moe_device *device, moe_context **context) {
    moe_device facts;
    const moe_memory_ops *ops = NULL;
    if (!context)
        return MOE_FAIL(MOE_INVALID, "context is NULL");
    *context = NULL;
    MOE_TRY(moe_device_read(device, &facts));
    MOE_TRY(moe_device_memory(&facts, &ops));
    moe_context *made = malloc(sizeof *made);
    if (!made)
        return MOE_FAIL(MOE_OUT_OF_MEMORY, "out of host memory for a context");
    *made = (moe_context){.device_index = facts.index, .ops = ops};
    const moe_status status = moe_on_device(ops, facts.index, make_counters, made);
    if (status == MOE_OK)
        *context = made;
    else
        moe_context_destroy(made);
    return status;
}

void moe_context_destroy(moe_context *context) {
    if (context && context->counters)
        context->ops->release(context->counters, MOE_COUNTER_BYTES);
    free(context);
}

/* A context on loan to one stream of one capture. Loans are reused and never freed, since CUDA
 * forbids calls from the callback that ends one. */
typedef struct loan {
    moe_context *context;
    void *stream;
    _Atomic uint64_t capture; /* 0 once the graph is gone */
    struct loan *next;
} loan;

static pthread_mutex_t loans_lock = PTHREAD_MUTEX_INITIALIZER;
static loan *loans;

static void end_loan(void *argument) {
    atomic_store(&((loan *)argument)->capture, 0);
}

static loan *find_loan(int32_t device, uint64_t capture, const void *stream) {
    loan *l = loans;
    while (l && (l->context->device_index != device || atomic_load(&l->capture) != capture ||
                 (capture && l->stream != stream)))
        l = l->next;
    return l;
}

static moe_status add_loan(const moe_device *device) {
    loan *made = calloc(1, sizeof *made);
    const moe_status status = made
                                  ? moe_context_create(device, &made->context)
                                  : MOE_FAIL(MOE_OUT_OF_MEMORY, "out of host memory for a context");
    if (status != MOE_OK) {
        free(made);
        return status;
    }
    made->next = loans;
    loans = made;
    return MOE_OK;
}

static moe_status lend(const moe_device *device, uint64_t capture, void *stream,
                       moe_context **context) {
    loan *l = find_loan(device->index, capture, stream);
    if (!l) {
        l = find_loan(device->index, 0, NULL);
        if (!l) {
            MOE_TRY(add_loan(device));
            l = loans;
        }
        l->stream = stream;
        atomic_store(&l->capture, capture);
        MOE_TRY(moe_cuda_after_graph(stream, end_loan, l));
    }
    *context = l->context;
    return MOE_OK;
}

moe_status moe_context_of_capture(const moe_device *device, void *stream, moe_context **context) {
    moe_device facts;
    uint64_t capture = 0;
    if (!context)
        return MOE_FAIL(MOE_INVALID, "context is NULL");
    *context = NULL;
    MOE_TRY(moe_device_read(device, &facts));
    if (facts.arch)
        MOE_TRY(moe_cuda_capture_id(stream, &capture));
    if (!capture)
        return MOE_OK;
    (void)pthread_mutex_lock(&loans_lock);
    const moe_status status = lend(&facts, capture, stream, context);
    (void)pthread_mutex_unlock(&loans_lock);
    return status;
}
