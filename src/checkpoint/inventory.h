/* The tensors of one layer's MoE block.
 *
 * Exporters disagree on what comes before and after the layer's number, so each tensor is filed
 * under a key without that: "model.layers.3.mlp.gate.weight" under "gate.weight". */
#ifndef MOE_CHECKPOINT_INVENTORY_H
#define MOE_CHECKPOINT_INVENTORY_H

#include "checkpoint/config/family.h"

enum { MOE_KEY_BYTES = 128 };

typedef struct moe_item {
    const char *key, *name; /* `key` is the end of `name` */
    moe_tensor tensor;
    bool taken; /* something has accounted for it */
} moe_item;

typedef struct moe_inventory {
    const moe_names *names;
    int32_t layer;
    moe_item *items; /* sorted by key */
    size_t count;
} moe_inventory;

/* Opens the shards that hold the block. Close `inventory` even after a failure. */
moe_status moe_inventory_open(const moe_checkpoint *checkpoint, const moe_names *names,
                              int32_t layer, moe_inventory *inventory);
void moe_inventory_close(moe_inventory *inventory);

/* The key of a name that is given from after the layer's number. */
const char *moe_key_of(const char *name);

/* The first item whose key starts with `prefix`, or NULL. */
const moe_item *moe_inventory_first(const moe_inventory *inventory, const char *prefix);

/* Marks the item as taken. NULL if there is none. */
const moe_item *moe_inventory_take(moe_inventory *inventory, const char *key);

/* Fails, naming the tensor as its neighbours suggest that it would be called. */
moe_status moe_inventory_missing(const moe_inventory *inventory, const char *key);

/* Fails if a tensor that was not taken would change the block's output. */
moe_status moe_inventory_check_leftovers(const moe_inventory *inventory, bool external_router);

/* MOE_DTYPE_DEFAULT unless the tensor is BF16, F16 or F32. */
moe_dtype moe_item_float_type(const moe_item *item);

#endif
