/* The inside of a moe_tensorfile. */
#ifndef MOE_CHECKPOINT_FILES_SAFETENSORS_H
#define MOE_CHECKPOINT_FILES_SAFETENSORS_H

#include "checkpoint/files/file.h"
#include "moekit_experimental.h"

typedef struct moe_named_tensor {
    char *name;
    moe_tensor tensor;
} moe_named_tensor;

struct moe_tensorfile {
    char *path;
    moe_mapping mapping;
    moe_named_tensor *tensors; /* sorted by name */
    size_t count;
};

/* NULL if the file has no such tensor. */
const moe_named_tensor *moe_tensorfile_lookup(const moe_tensorfile *file, const char *name);

#endif
