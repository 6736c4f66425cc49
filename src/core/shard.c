/* Which experts, and which of their features, a rank holds. */
#include "core/desc.h"

typedef struct span {
    int32_t first, count;
} span;

/* Deals `total` items in whole units, the first ranks taking one unit more. */
static span deal(int64_t total, int64_t unit, int64_t ranks, int64_t rank) {
    const int64_t units = moe_ceil_div(total, unit);
    const int64_t first = rank * (units / ranks) + moe_min(rank, units % ranks);
    const int64_t end = first + units / ranks + (rank < units % ranks);
    const int64_t start = moe_min(first * unit, total);
    return (span){(int32_t)start, (int32_t)(moe_min(end * unit, total) - start)};
}

static moe_bank make_bank(const moe_desc *desc, const moe_encoding *encoding, span experts,
                          int32_t width, int64_t ranks, int64_t rank) {
    const moe_format_info format = moe_format_of(encoding);
    /* No scale group straddles a cut, so a shard is a matrix of the same format. */
    const int64_t unit = format.scale_cols == MOE_WHOLE ? 16 : format.scale_cols;
    const span features = deal(width, unit, ranks, rank);
    return (moe_bank){
        .first_expert = experts.first,
        .experts = features.count ? experts.count : 0,
        .hidden = desc->hidden_size,
        .full_width = width,
        .first_feature = features.first,
        .width = features.count,
        .encoding = *encoding,
        .format = format,
        .dtype = desc->dtype,
        .activation = {desc->activation, desc->activation_alpha, desc->activation_limit},
        .scaling = 1.0f,
        .gated = desc->activation != MOE_RELU2,
        .activation_bits = 16,
    };
}

moe_bank moe_routed_bank(const moe_desc *desc) {
    const span experts = deal(desc->num_experts, 1, desc->ep_size, desc->ep_rank);
    moe_bank bank = make_bank(desc, &desc->weights, experts, desc->intermediate_size, desc->tp_size,
                              desc->tp_rank);
    bank.hidden = desc->latent_size ? desc->latent_size : desc->hidden_size;
    bank.bias = desc->expert_bias;
    bank.weight_on_input = desc->weight_on_input;
    return bank;
}

/* The shared expert sees every token, so all ranks of both kinds split its width. */
moe_bank moe_shared_bank(const moe_desc *desc) {
    moe_bank bank =
        make_bank(desc, &desc->shared_weights, (span){0, 1}, desc->shared_intermediate_size,
                  (int64_t)desc->tp_size * desc->ep_size,
                  (int64_t)desc->ep_rank * desc->tp_size + desc->tp_rank);
    if (desc->shared_activation_limit != 0.0f)
        bank.activation.limit = desc->shared_activation_limit;
    if (desc->shared_scaling != 0.0f)
        bank.scaling = desc->shared_scaling;
    return bank;
}
