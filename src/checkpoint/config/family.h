/* Model families: how each one's config and tensor names describe an MoE block. */
#ifndef MOE_CHECKPOINT_CONFIG_FAMILY_H
#define MOE_CHECKPOINT_CONFIG_FAMILY_H

#include "checkpoint/checkpoint.h"
#include "config/values.h"

typedef enum moe_layer_kind {
    MOE_LAYER_DENSE,
    MOE_LAYER_LEARNED,
    MOE_LAYER_HASHED, /* experts follow from the token id */
} moe_layer_kind;

/* What an expert's matrices are called. The last two fuse gate and up. */
typedef enum moe_spelling {
    MOE_SPELL_PROJ,
    MOE_SPELL_W123,
    MOE_SPELL_GATE_UP,
    MOE_SPELL_LINEAR,
    MOE_SPELLINGS
} moe_spelling;

extern const char *const moe_spellings[MOE_SPELLINGS][3]; /* gate, up, down */

/* Names as the family publishes them. Tensors are found under re-exporters' names too; these are
 * what ignore lists are matched against, and what a missing tensor is called. */
typedef struct moe_names {
    const char *layers;                    /* up to the layer's number */
    const char *experts, *shared, *router; /* after that number and its dot */
    const char *selection_bias;
    const char *to_latent, *from_latent, *latent_norm; /* modules; NULL if the family has none */
    moe_spelling spelling;
    bool transposed;  /* stacked matrices may be [E, inputs, outputs] */
    bool interleaved; /* fused gate and up rows alternate */
} moe_names;

/* The options that a family's config may set. Any other must have the family's own value. */
enum {
    MOE_SETS_RENORMALIZE = 1,
    MOE_SETS_GROUPS = 2,
    MOE_SETS_SCALING = 4,
    MOE_SETS_SCORING = 8,
    MOE_SETS_LIMIT = 16,
};

typedef struct moe_family {
    const char *model_types;
    const moe_names *names;
    const moe_names *listed_names; /* if ignore lists use other names than the files do */
    /* Config keys; NULL for the usual one. */
    const char *experts_key, *top_k_key, *width_key;
    /* The shared expert's width is a count times a width, which by default is an expert's. */
    const char *shared_count_key, *shared_width_key;
    int32_t shared_count;
    int32_t first_dense; /* the default of first_k_dense_replace, or of num_hash_layers */
    unsigned sets;
    moe_desc base; /* what is fixed, and the defaults of what the config may set */
    moe_layer_kind (*kind)(moe_config *c, const struct moe_family *family); /* NULL: all learned */
    void (*finish)(moe_config *c, moe_desc *desc); /* the family's own keys; may be NULL */
} moe_family;

extern const moe_family moe_families[];
extern const int moe_family_count;
extern const moe_family moe_native_family; /* Mistral's params.json, which has no model_type */

/* Rules for moe_family.kind. Each judges layer c->layer. */
moe_layer_kind moe_after_dense_layers(moe_config *c, const moe_family *family);
moe_layer_kind moe_after_hashed_layers(moe_config *c, const moe_family *family);
moe_layer_kind moe_by_sparse_step(moe_config *c, const moe_family *family);
moe_layer_kind moe_by_interleave_step(moe_config *c, const moe_family *family);
moe_layer_kind moe_by_index_range(moe_config *c, const moe_family *family);
moe_layer_kind moe_by_block_type(moe_config *c, const moe_family *family);
moe_layer_kind moe_if_enabled(moe_config *c, const moe_family *family);

int32_t moe_layer_count(moe_config *c);

/* The object that holds the language model's keys. */
const json_object *moe_text_config(const moe_checkpoint *checkpoint);

/* Describes layer `*index` (-1: the first with a learned router) from the config alone, in normal
 * form and as if nothing were quantized. */
moe_status moe_family_describe(const moe_checkpoint *checkpoint, int32_t *index,
                               const moe_family **family, moe_desc *desc);

#endif
