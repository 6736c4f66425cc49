/* The tensors of one layer's MoE block.
 *
 * Exporters disagree on what comes before and after the layer's number, so each tensor is filed
 * under a key without that: "model.layers.3.mlp.gate.weight" under "gate.weight". */
#ifndef MOE_CHECKPOINT_INVENTORY_H
#define MOE_CHECKPOINT_INVENTORY_H

#include "checkpoint/config/family.h"
#include "quantization/inventory.h"

/* Opens the shards that hold the block. Close `inventory` even after a failure. */
moe_status moe_inventory_open(const moe_checkpoint *checkpoint, const moe_names *names,
                              int32_t layer, moe_inventory *inventory);
void moe_inventory_close(moe_inventory *inventory);

/* The key of a name that is given from after the layer's number. */
const char *moe_key_of(const char *name);

/* Accounts for the router's tensors, where the caller reads them. */
void moe_inventory_ignore_router(moe_inventory *inventory);

#endif
