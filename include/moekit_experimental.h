/* moekit: the parts that are not frozen. SPDX-License-Identifier: Apache-2.0
 *
 * Anything in this header may change or go away in any release. */
#ifndef MOEKIT_EXPERIMENTAL_H
#define MOEKIT_EXPERIMENTAL_H

#include "moekit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Reading safetensors files ---- */

#define MOE_MAX_RANK 8

typedef struct moe_tensorfile moe_tensorfile;

/* Its pointers are valid until the file is closed. */
typedef struct moe_tensor {
    const char *dtype; /* as the file spells it: "BF16", "F8_E4M3", ... */
    int32_t rank;
    int64_t shape[MOE_MAX_RANK];
    const void *data; /* read-only, and not always aligned */
    size_t bytes;
} moe_tensor;

/* Maps the file and checks every tensor's type, shape and offsets. The file must not shrink while
 * it is open. */
MOE_API moe_status moe_tensorfile_open(const char *path, moe_tensorfile **file);

/* MOE_BAD_FILE if the file has no tensor of this name. */
MOE_API moe_status moe_tensorfile_find(const moe_tensorfile *file, const char *name,
                                       moe_tensor *tensor);

/* NULL is allowed. */
MOE_API void moe_tensorfile_close(moe_tensorfile *file);

#ifdef __cplusplus
}
#endif
#endif
