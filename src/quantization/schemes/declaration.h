/* What the readers of each quant_method share. */
#ifndef MOE_QUANTIZATION_SCHEMES_DECLARATION_H
#define MOE_QUANTIZATION_SCHEMES_DECLARATION_H

#include "quantization/schemes/scheme.h"

/* One module's scheme, while it is being read. `config` points at the method's settings. */
typedef struct moe_declaration {
    moe_config config;
    const json_object *model; /* the language model's own config */
    const moe_subject *subject;
    bool has_tensors;
    moe_matcher matcher;
    moe_scheme scheme;
} moe_declaration;

/* Whether the pattern matches any name of the subject. */
bool moe_names_subject(moe_declaration *d, moe_pattern_kind kind, const char *pattern);

/* Whether a list, which may hold lists, names the subject by `kind`, or by "re:" and a regex. */
bool moe_lists_subject(moe_declaration *d, moe_pattern_kind kind, const json_object *list);

/* Whether a list of exempt modules under one of `keys` has the subject. Never, if it has tensors.
 */
bool moe_exempts_subject(moe_declaration *d, moe_pattern_kind kind, const char *keys);

/* The keys that most tools give such a list. */
#define MOE_IGNORE_KEYS "ignore|ignored_layers|modules_to_not_convert|exclude_modules"

/* In a map from patterns to settings, those of the first pattern that matches, or NULL. With
 * `exact_first`, a key that is one of the subject's names wins wherever it stands. */
const json_object *moe_entry_of_subject(moe_declaration *d, const json_object *map,
                                        moe_pattern_kind kind, bool exact_first);

/* Points the config at other settings, alone. */
void moe_enter(moe_declaration *d, const json_object *settings);

/* Reads [rows, columns] into the scheme's scale_rows and scale_cols. */
void moe_declare_block(moe_declaration *d, const char *key);

/* Sets the FP8 format that holds blocks of that size, if their scales are as `powers_of_two` says.
 */
void moe_declare_fp8_block(moe_declaration *d, const char *key, bool powers_of_two);

/* Sets an integer format from its keys. Where they are absent, the current one stands. `widths`
 * lists the bits that the exporter packs in a known way, as "2|3|4|8". */
void moe_declare_integers(moe_declaration *d, const char *bits_key, const char *widths,
                          const char *group_key);

/* One for each quant_method. */
void moe_declare_fp8(moe_declaration *d);
void moe_declare_mistral(moe_declaration *d);
void moe_declare_mxfp8(moe_declaration *d);
void moe_declare_mxfp4(moe_declaration *d);
void moe_declare_w4afp8(moe_declaration *d);
void moe_declare_blockwise_int8(moe_declaration *d);
void moe_declare_gptq(moe_declaration *d);
void moe_declare_awq(moe_declaration *d);
void moe_declare_auto_round(moe_declaration *d);
void moe_declare_modelopt(moe_declaration *d);
void moe_declare_quark(moe_declaration *d);
void moe_declare_compressed_tensors(moe_declaration *d);

#endif
