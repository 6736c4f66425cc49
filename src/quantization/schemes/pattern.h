/* The patterns with which quantization configs name modules. */
#ifndef MOE_QUANTIZATION_SCHEMES_PATTERN_H
#define MOE_QUANTIZATION_SCHEMES_PATTERN_H

#include <stdbool.h>
#include <stdint.h>

enum { MOE_MODULE_NAME_BYTES = 128, MOE_MATCH_STEPS = 100000000 };

typedef struct moe_matcher {
    int64_t steps; /* taken so far, over all patterns */
    bool failed;   /* a pattern was malformed or unsupported, or MOE_MATCH_STEPS ran out */
} moe_matcher;

/* Regexes are Python's, without flags and back-references. */
typedef enum moe_pattern_kind {
    MOE_EXACT,
    MOE_GLOB, /* a shell pattern for the whole name */
    /* A run of whole dotted components: "gate" matches "mlp.gate" and what is under it, but not
     * "mlp.gate_proj". A `*` stands for any text. */
    MOE_COMPONENTS,
    MOE_REGEX,        /* re.match: from the start of the name */
    MOE_REGEX_SEARCH, /* re.search: anywhere in it */
} moe_pattern_kind;

bool moe_pattern_matches(moe_matcher *matcher, moe_pattern_kind kind, const char *pattern,
                         const char *name);

#endif
