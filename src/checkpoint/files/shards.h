/* A checkpoint's tensors, in one safetensors file or in several under an index. */
#ifndef MOE_CHECKPOINT_FILES_SHARDS_H
#define MOE_CHECKPOINT_FILES_SHARDS_H

#include "checkpoint/files/safetensors.h"

typedef struct moe_shard {
    char *name;
    _Atomic(moe_tensorfile *) file; /* opened on first use, by whichever thread comes first */
} moe_shard;

typedef struct moe_listing {
    char *name;
    moe_shard *shard;
} moe_listing;

typedef struct moe_shards {
    const char *folder;
    moe_listing *listings; /* sorted by name */
    size_t count;
    moe_shard *shards;
    size_t shard_count;
} moe_shards;

/* Lists the tensors of `stem`.safetensors or its index. Close `shards` even after a failure. */
moe_status moe_shards_open(const char *folder, const char *stem, moe_shards *shards);

/* The same for the file or index that a config's transformers_weights names. */
moe_status moe_shards_open_named(const char *folder, const char *name, moe_shards *shards);
void moe_shards_close(moe_shards *shards);

moe_status moe_shards_tensor(const moe_shards *shards, size_t position,
                             const moe_named_tensor **tensor);

#endif
