/* What the rest of the library needs of CUDA. A build without it gets these from absent.c. */
#ifndef MOE_BACKENDS_CUDA_RUNTIME_H
#define MOE_BACKENDS_CUDA_RUNTIME_H

#include "core/memory.h"

/* The facts of GPU `index`; -1 is the current one. */
moe_status moe_cuda_query(int32_t index, moe_device *device);

moe_status moe_cuda_memory(const moe_memory_ops **ops);

#endif
