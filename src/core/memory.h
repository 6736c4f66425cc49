/* Memory on a layer's device, whichever kind that is. */
#ifndef MOE_CORE_MEMORY_H
#define MOE_CORE_MEMORY_H

#include "moekit.h"

typedef moe_status moe_private_work(void *argument, void *memory, void *stream);

typedef struct moe_memory_ops {
    /* 256-byte aligned. */
    moe_status (*allocate)(size_t bytes, void **memory);
    void (*release)(void *memory, size_t bytes);
    /* Either side may be the host or the device. A source that is on_host is done with on return.
     */
    moe_status (*copy)(void *to, const void *from, size_t bytes, void *stream);
    moe_status (*clear)(void *memory, size_t bytes, void *stream);
    moe_status (*wait)(void *stream);
    bool (*on_host)(const void *memory);
    /* Makes device `index` the thread's current one; -1 only asks which that is. */
    moe_status (*select)(int32_t index, int32_t *previous);
    moe_status (*is_capturing)(void *stream, bool *capturing);
    /* Runs `work` with a stream and `bytes` of memory of its own, and waits for that stream alone.
     * Graphs that any thread is capturing stay valid. */
    moe_status (*run_privately)(size_t bytes, moe_private_work *work, void *argument);
} moe_memory_ops;

extern const moe_memory_ops moe_host_memory;

/* Refuses more than the machine's memory and swap. Linux may grant that, and then kill the process
 * that fills it. */
moe_status moe_host_can_hold(size_t bytes);

/* Host memory of any size, of which little will be written. Freed by moe_host_memory.release. */
moe_status moe_host_allocate_sparse(size_t bytes, void **memory);

#endif
