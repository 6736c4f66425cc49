/* Every kernel's record. Each is defined beside its back end. */
#ifndef MOE_BACKENDS_BACKENDS_H
#define MOE_BACKENDS_BACKENDS_H

#include "core/kernel.h"

extern const moe_kernel moe_hopper_monolithic, moe_hopper_modular;
extern const moe_kernel moe_portable_monolithic, moe_portable_modular;
extern const moe_kernel moe_cpu_modular;
extern const moe_kernel moe_reference_modular;

/* In order of preference, with a back end's kernels together. */
#define MOE_KERNELS                                                                                \
    &moe_hopper_monolithic, &moe_hopper_modular, &moe_portable_monolithic, &moe_portable_modular,  \
        &moe_cpu_modular, &moe_reference_modular

#endif
