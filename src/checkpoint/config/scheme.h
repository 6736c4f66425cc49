/* The quantization that a checkpoint's config and side files declare for one module. */
#ifndef MOE_CHECKPOINT_CONFIG_SCHEME_H
#define MOE_CHECKPOINT_CONFIG_SCHEME_H

#include "checkpoint/config/family.h"
#include "checkpoint/config/pattern.h"

typedef struct moe_scheme {
    moe_encoding encoding; /* a 16-bit format if nothing is declared */
    moe_layout layout;
    /* The config's lists leave the module out. Should its tensors be quantized all the same,
     * `encoding` still says how. */
    bool exempt;
} moe_scheme;

enum { MOE_ALIASES = 4 };

/* A module, by every name that the config's lists may use for it. */
typedef struct moe_subject {
    char names[MOE_ALIASES][MOE_MODULE_NAME_BYTES];
    int count;
    bool routed;
} moe_subject;

moe_status moe_scheme_read(const moe_checkpoint *checkpoint, const moe_subject *subject,
                           moe_scheme *scheme);

/* ---- Between the readers of each quant_method ---- */

typedef struct moe_declaration {
    moe_config config;
    const moe_subject *subject;
    moe_matcher matcher;
    moe_scheme scheme;
} moe_declaration;

/* Whether a list, which may hold lists, names the subject by a glob or by "re:" and a regex. */
bool moe_lists_subject(moe_declaration *d, const json_object *list);

/* Sets the FP8 format whose scales cover a block of [rows, columns]. */
void moe_declare_fp8_block(moe_declaration *d, const char *key);

/* Sets an integer format from its keys. Where they are absent, the current one stands. */
void moe_declare_integers(moe_declaration *d, const char *bits_key, const char *group_key);

void moe_declare_compressed_tensors(moe_declaration *d);

#endif
