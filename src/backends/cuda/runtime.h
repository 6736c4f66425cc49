/* What the rest of the library needs of CUDA. A build without it gets these from absent.c. */
#ifndef MOE_BACKENDS_CUDA_RUNTIME_H
#define MOE_BACKENDS_CUDA_RUNTIME_H

#include "core/memory.h"

/* The facts of GPU `index`; -1 is the current one. */
moe_status moe_cuda_query(int32_t index, moe_device *device);

moe_status moe_cuda_memory(const moe_memory_ops **ops);

/* A number that no other capture in the process has, or 0 if the stream is not being captured. */
moe_status moe_cuda_capture_id(void *stream, uint64_t *id);

/* Calls `done`, on a thread of CUDA's, once the graph that `stream` is captured into and all its
 * instances are gone. `done` must not call CUDA. It may run even if this fails. */
moe_status moe_cuda_after_graph(void *stream, void (*done)(void *), void *argument);

#endif
