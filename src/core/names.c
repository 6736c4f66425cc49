/* The names of a description's parts. */
#include "core/desc.h"

#define NAME_OF(names, value) ((unsigned)(value) < MOE_COUNT(names) ? (names)[value] : NULL)

const char *moe_dtype_name(moe_dtype dtype) {
    static const char *const names[] = {"default", "bf16", "f16", "f32", "i32", "i64"};
    return NAME_OF(names, dtype);
}

const char *moe_scoring_name(moe_scoring scoring) {
    static const char *const names[] = {"softmax", "sigmoid", "sqrtsoftplus", "sparsemixer"};
    return NAME_OF(names, scoring);
}

const char *moe_activation_name(moe_activation activation) {
    static const char *const names[] = {"swiglu",         "geglu",      "geglu_erf", "relu2",
                                        "swiglu_clamped", "swiglu_oai", "situ",      "swiglu_step"};
    return NAME_OF(names, activation);
}

static const char *sigmoid_method(const moe_desc *desc) {
    const bool grouped = desc->num_groups > 1;
    if (desc->selection_bias && desc->renormalize)
        return !grouped && desc->routed_scaling == 1.0f ? "MiniMax2" : "DeepSeekV3";
    if (desc->selection_bias || grouped)
        return "Unspecified";
    if (desc->top_k == 1 && desc->weight_on_input && !desc->renormalize)
        return "Llama4";
    return desc->renormalize ? "SigmoidRenorm" : "Sigmoid";
}

const char *moe_routing_method(const moe_desc *desc) {
    moe_desc normal;
    if (moe_desc_read(desc, &normal) != MOE_OK || normal.selection_on_logits)
        return "Unspecified";
    if (normal.scoring == MOE_SOFTMAX && !normal.selection_bias)
        return normal.renormalize ? "Renormalize" : "Default";
    if (normal.scoring == MOE_SIGMOID)
        return sigmoid_method(&normal);
    if (normal.scoring == MOE_SQRT_SOFTPLUS && normal.renormalize)
        return "DeepSeekV4";
    return "Unspecified";
}
