#include "checkpoint/inventory.h"
#include "core/numbers.h"

#include <stdlib.h>

static const char layer_prefixes[] =
    "model.layers.|layers.|backbone.layers.|model.language_model.layers.|language_model.layers.|"
    "language_model.model.layers.|language_model.backbone.layers.|"
    "model.language_model.model.layers.";
static const char block_prefixes[] = "mlp.|block_sparse_moe.|feed_forward.|mixer.|ffn.|moe.";
static const char router_keys[] = "gate.|router.";
static const char other_keys[] =
    "experts.|shared_expert|shared_mlp.|input_linear.|output_linear.|"
    "e_score_correction_bias|moe_statics.|fc1_latent_proj.|fc2_latent_proj.|routed_expert_";

/* In sorted records that each begin with a string, the first that does not sort before `text`. */
static size_t lower_bound(const void *records, size_t count, size_t size, const char *text) {
    size_t low = 0, high = count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        const char *string = NULL;
        memcpy(&string, (const char *)records + middle * size, sizeof string);
        if (strcmp(string, text) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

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
static moe_status gather(const moe_shards *shards, moe_inventory *inventory) {
    inventory->count = 0;
    for (moe_words w = {.rest = layer_prefixes}; moe_next_word(&w);) {
        char prefix[MOE_KEY_BYTES];
        const size_t length =
            (size_t)snprintf(prefix, sizeof prefix, "%s%d.", w.word, inventory->layer);
        for (size_t i = lower_bound(shards->listings, shards->count, sizeof(moe_listing), prefix);
             i < shards->count && strncmp(shards->listings[i].name, prefix, length) == 0; i++) {
            const char *name = shards->listings[i].name, *key = moe_key_of(name + length);
            const moe_named_tensor *found = NULL;
            if (!is_of_block(inventory->names, name + length))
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

static int by_key(const void *left, const void *right) {
    return strcmp(((const moe_item *)left)->key, ((const moe_item *)right)->key);
}

moe_status moe_inventory_open(const moe_checkpoint *checkpoint, const moe_names *names,
                              int32_t layer, moe_inventory *inventory) {
    *inventory = (moe_inventory){.names = names, .layer = layer};
    if (checkpoint->weights_status != MOE_OK)
        return MOE_FAIL(checkpoint->weights_status, "%s", checkpoint->weights_error);
    MOE_TRY(gather(&checkpoint->shards, inventory));
    if (!inventory->count)
        return MOE_FAIL(MOE_BAD_FILE, "%s has no tensors of layer %d's MoE block, such as %s%d.%s*",
                        checkpoint->folder.text, layer, names->layers, layer, names->experts);
    moe_item *items = inventory->items = calloc(inventory->count, sizeof *items);
    if (!items)
        return MOE_NO_MEMORY();
    MOE_TRY(gather(&checkpoint->shards, inventory));
    qsort(items, inventory->count, sizeof *items, by_key);
    for (size_t i = 1; i < inventory->count; i++)
        if (by_key(&items[i - 1], &items[i]) == 0)
            return MOE_FAIL(MOE_BAD_FILE, "the checkpoint has both %.200s and %.200s",
                            items[i - 1].name, items[i].name);
    return MOE_OK;
}

void moe_inventory_close(moe_inventory *inventory) {
    free(inventory->items);
    inventory->items = NULL;
    inventory->count = 0;
}

const moe_item *moe_inventory_first(const moe_inventory *inventory, const char *prefix) {
    const size_t at = lower_bound(inventory->items, inventory->count, sizeof(moe_item), prefix);
    const bool found =
        at < inventory->count && strncmp(inventory->items[at].key, prefix, strlen(prefix)) == 0;
    return found ? &inventory->items[at] : NULL;
}

const moe_item *moe_inventory_take(moe_inventory *inventory, const char *key) {
    const moe_item *item = moe_inventory_first(inventory, key);
    if (!item || strcmp(item->key, key) != 0)
        return NULL;
    inventory->items[item - inventory->items].taken = true;
    return item;
}

moe_status moe_inventory_missing(const moe_inventory *inventory, const char *key) {
    char start[MOE_KEY_BYTES];
    (void)snprintf(start, sizeof start, "%.*s", (int)strcspn(key, "."), key);
    const moe_item *neighbour = moe_inventory_first(inventory, start);
    neighbour = neighbour ? neighbour : inventory->items;
    return MOE_FAIL(MOE_BAD_FILE, "the tensor %.*s%s is missing",
                    (int)(neighbour->key - neighbour->name), neighbour->name, key);
}

moe_dtype moe_item_float_type(const moe_item *item) {
    const char *dtype = item->tensor.dtype;
    return strcmp(dtype, "BF16") == 0  ? MOE_BF16
           : strcmp(dtype, "F16") == 0 ? MOE_F16
           : strcmp(dtype, "F32") == 0 ? MOE_F32
                                       : MOE_DTYPE_DEFAULT;
}

static bool is_zero(const moe_item *item) {
    const moe_dtype dtype = moe_item_float_type(item);
    const size_t count = item->tensor.bytes / (dtype ? moe_dtype_size(dtype) : 1);
    for (size_t i = 0; i < count; i++)
        if (dtype ? moe_load_float(item->tensor.data, dtype, (int64_t)i) != 0.0f
                  : ((const uint8_t *)item->tensor.data)[i] != 0)
            return false;
    return true;
}

moe_status moe_inventory_check_leftovers(const moe_inventory *inventory, bool external_router) {
    /* Calibration of activations that stay at 16 bits here, and statistics from training. */
    static const char harmless[] = "input_scale|input_global_scale|input_zero_point|output_scale|"
                                   "output_zero_point|_amax|expert_usage";
    for (size_t i = 0; i < inventory->count; i++) {
        const moe_item *item = &inventory->items[i];
        if (item->taken || moe_ends_with(item->key, harmless) ||
            (external_router && moe_after(item->key, router_keys)))
            continue;
        const bool additive = moe_ends_with(item->key, "bias|zero_point");
        if (!additive || !is_zero(item))
            return MOE_FAIL(MOE_BAD_FILE,
                            "the tensor %.200s %s no place in the block that the config describes",
                            item->name, additive ? "is not zero, and has" : "has");
    }
    return MOE_OK;
}
