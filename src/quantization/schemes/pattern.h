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

/* Whether `glob` spans whole dotted components of `name`: "gate" matches "mlp.gate" and what is
 * under it, but not "mlp.gate_proj". A `*` stands for any text. */
bool moe_glob_matches(moe_matcher *matcher, const char *glob, const char *name);

/* Python's re.match, without flags, back-references and look-behind. */
bool moe_regex_matches(moe_matcher *matcher, const char *regex, const char *name);

#endif
