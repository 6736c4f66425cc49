#include "checkpoint/inventory.h"

#include <stdlib.h>

static const char layer_prefixes[] =
    "model.layers.|layers.|backbone.layers.|model.language_model.layers.|language_model.layers.|"
    "language_model.model.layers.|language_model.backbone.layers.|"
    "model.language_model.model.layers.|thinker.model.layers.|thinker.model.language_model.layers.|"
    "model.llm.layers.|model.decoder.layers.|decoder.layers.|transformer.blocks.|blocks.";
static const char block_prefixes[] = "mlp.|block_sparse_moe.|feed_forward.|mixer.|ffn.|moe.";
static const char router_keys[] = "gate.|router.";
static const char other_keys[] =
    "experts.|shared_expert|share_expert.|shared_mlp.|input_linear.|output_linear.|"
    "e_score_correction_bias|moe_statics.|fc1_latent_proj.|fc2_latent_proj.|routed_expert_";

const char *moe_key_of(const char *name) {
    const char *key = moe_after(name, block_prefixes);
    return key ? key : name;
}

/* Where the family's block is a module of its own, all that is in there counts, known or not.
 * Elsewhere, such a module is a dense MLP beside the block. */
static bool is_of_block(const moe_names *names, const char *name) {
    const char *key = moe_key_of(name);
    return moe_after(key, other_keys) || moe_after(key, router_keys) ||
           (key != name && moe_key_of(names->experts) != names->experts);
}

/* Counts the block's tensors, and files them too once there is room. */
static moe_status gather(const moe_shards *shards, const moe_names *names, int32_t layer,
                         moe_inventory *inventory) {
    inventory->count = 0;
    for (moe_words w = {.rest = layer_prefixes}; moe_next_word(&w);) {
        char prefix[MOE_KEY_BYTES];
        const size_t length = (size_t)snprintf(prefix, sizeof prefix, "%s%d.", w.word, layer);
        for (size_t i =
                 moe_lower_bound(shards->listings, shards->count, sizeof(moe_listing), prefix);
             i < shards->count && strncmp(shards->listings[i].name, prefix, length) == 0; i++) {
            const char *name = shards->listings[i].name, *key = moe_key_of(name + length);
            const moe_named_tensor *found = NULL;
            if (!is_of_block(names, name + length))
                continue;
            if (inventory->items) {
                MOE_TRY(moe_shards_tensor(shards, i, &found));
                inventory->items[inventory->count] = (moe_item){key, name, found->tensor, false};
            }
            inventory->count++;
        }
    }
    return MOE_OK;
}

moe_status moe_inventory_open(const moe_checkpoint *checkpoint, const moe_names *names,
                              int32_t layer, moe_inventory *inventory) {
    *inventory = (moe_inventory){0};
    if (checkpoint->weights_status != MOE_OK)
        return MOE_FAIL(checkpoint->weights_status, "%s", checkpoint->weights_error);
    MOE_TRY(gather(&checkpoint->shards, names, layer, inventory));
    if (!inventory->count)
        return MOE_FAIL(MOE_BAD_FILE, "%s has no tensors of layer %d's MoE block, such as %s%d.%s*",
                        checkpoint->folder.text, layer, names->layers, layer, names->experts);
    inventory->items = calloc(inventory->count, sizeof *inventory->items);
    if (!inventory->items)
        return MOE_NO_MEMORY();
    MOE_TRY(gather(&checkpoint->shards, names, layer, inventory));
    return moe_inventory_sort(inventory);
}

void moe_inventory_close(moe_inventory *inventory) {
    free(inventory->items);
    inventory->items = NULL;
    inventory->count = 0;
}

void moe_inventory_ignore_router(moe_inventory *inventory) {
    for (size_t i = 0; i < inventory->count; i++)
        inventory->items[i].taken |= moe_after(inventory->items[i].key, router_keys) != NULL;
}
