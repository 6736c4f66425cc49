/* A layer whose experts the test makes and multiplies itself, so that its answers owe nothing to
 * the reference back end. It has no router: it runs from logits or ids. */
#ifndef MOE_TESTS_SUPPORT_HANDMADE_H
#define MOE_TESTS_SUPPORT_HANDMADE_H

#include "formats/view.h"
#include "support/pool.h"
#include "support/stored.h"

/* How gate and up share arrays. */
typedef enum fusion { APART, GATE_THEN_UP, UP_THEN_GATE, INTERLEAVED } fusion;

typedef struct recipe {
    moe_layout layout; /* of the routed experts, and of a shared one in their format */
    fusion fusion;
    moe_dtype source_dtype, scale_dtype, bias_dtype; /* defaults as in moe_matrix */
    value_style style;
    int skew; /* up is 2^skew times too large, and down as much too small */
    bool on_device;
} recipe;

typedef struct handmade_expert {
    stored matrices[MOE_MATRICES]; /* weights and bias are each matrix's own rows */
    bool gated;
} handmade_expert;

/* It lives in scratch memory. */
typedef struct handmade {
    moe_desc desc; /* in normal form */
    recipe recipe;
    handmade_expert *experts; /* from MOE_SHARED_EXPERT on */
} handmade;

handmade *handmade_create(const moe_desc *desc, recipe how);
handmade_expert handmade_draw(const handmade *h, int32_t expert, uint64_t seed);

/* The description's activation, or its shared expert's, by its definition. */
double exact_activation(const moe_desc *d, bool shared, double g, double u);

/* A pool whose answers come from the experts as they are at the time. */
pool handmade_pool(const handmade *h);

moe_status handmade_set(moe_layer *layer, int32_t id, const handmade_expert *expert);

bool handmade_load(moe_layer *layer, const handmade *h);

/* Checks every kernel at a few token counts. */
void check_handmade(const char *label, const handmade *h);

#endif
