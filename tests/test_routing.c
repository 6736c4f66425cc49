/* moe_route, and the routing that moe_forward exports, against routing in double precision. */
#include "support/batch.h"
#include "support/exact_routing.h"
#include "support/rig.h"

#include <stdio.h>

/* A pool's tokens take these kinds in turn. From ROW_ALL_NAN on, any distinct experts will do. */
typedef enum row_kind {
    ROW_PLAIN,
    ROW_WIDE,
    ROW_NARROW,
    ROW_TIED,
    ROW_EQUAL,
    ROW_HIGH,
    ROW_LOW,
    ROW_SATURATED,
    ROW_MASKED,
    ROW_RISING,
    ROW_ALL_NAN,
    ROW_ALL_INFINITE,
    ROW_ALL_MASKED,
    ROW_SOME_NAN,
    ROW_SOME_INFINITE,
    ROW_EXTREME,
    ROW_KINDS
} row_kind;

enum { TOKENS = 2 * ROW_KINDS, SOURCES = MOE_F32 + 1 };

typedef struct routing_case {
    pool pool;
    moe_router router;
    /* By the type of the logits; MOE_DTYPE_DEFAULT stands for hidden states. */
    exact_choice choices[SOURCES][TOKENS];
} routing_case;

static float draw_logit(chance *c, row_kind kind, double position) {
    const float x = (float)draw_normal(c);
    switch (kind) {
    case ROW_WIDE: return 4.0f * x;
    case ROW_NARROW: return 1.0f + 0.05f * x;
    case ROW_TIED: return roundf(x); /* with zeros of both signs */
    case ROW_EQUAL: return 0.5f;
    case ROW_HIGH: return 100.0f + x;
    case ROW_LOW: return -12.0f + x;
    case ROW_SATURATED: return 30.0f * x;
    case ROW_MASKED: return one_in(c, 3) ? -INFINITY : x;
    case ROW_RISING: return (float)(4.0 * position - 2.0);
    case ROW_ALL_NAN: return NAN;
    case ROW_ALL_INFINITE: return INFINITY;
    case ROW_ALL_MASKED: return -INFINITY;
    case ROW_SOME_NAN: return one_in(c, 2) ? copysignf(NAN, x) : x;
    case ROW_SOME_INFINITE: return one_in(c, 2) ? x * INFINITY : x;
    case ROW_EXTREME: return 9e37f * x;
    default: return x;
    }
}

static void *draw_array(chance *c, bool wanted, moe_dtype dtype, int64_t count, double mean,
                        double deviation) {
    void *array = wanted ? scratch((size_t)count, moe_dtype_size(dtype)) : NULL;
    for (int64_t i = 0; array && i < count; i++)
        moe_store_float(array, dtype, i, (float)(mean + deviation * draw_normal(c)));
    return array;
}

static moe_router draw_router(const moe_desc *d, chance *c) {
    const int64_t experts = moe_router_rows(d);
    const double unit = 1.0 / sqrt(d->hidden_size);
    const double score = d->scoring == MOE_SOFTMAX ? 2.0 / (double)experts : 0.25;
    moe_router r = MOE_ROUTER_INIT;
    r.weight = draw_array(c, true, d->router_dtype, experts * d->hidden_size, 0.0, unit);
    r.shared_gate = draw_array(c, d->shared_gate, d->router_dtype, d->hidden_size, 0.0, unit);
    r.bias = draw_array(c, d->router_bias, MOE_F32, experts, 0.0, 0.5);
    /* Many ranks are negative, so a dropped group cannot pass as one of zeros. */
    r.selection_bias = draw_array(c, d->selection_bias, MOE_F32, experts,
                                  experts % 3 ? -6.0 * score : 0.0, 0.5 * score);
    r.expert_scales = draw_array(c, d->expert_scales, MOE_F32, experts, 1.0, 0.2);
    const int64_t projection = (int64_t)d->latent_size * d->hidden_size;
    r.to_latent = r.from_latent = draw_array(c, projection, d->latent_dtype, projection, 0.0, unit);
    return r;
}

static void draw_token(routing_case *rc, chance *c, int64_t token) {
    const moe_desc *d = &rc->pool.desc;
    const row_kind kind = token % ROW_KINDS;
    float *hidden = rc->pool.hidden + token * d->hidden_size;
    float *logits = rc->pool.logits + token * moe_router_rows(d);
    double exact[MOE_MAX_EXPERTS];
    for (int32_t e = 0; e < moe_router_rows(d); e++)
        logits[e] = draw_logit(c, kind, (double)e / moe_router_rows(d));
    for (moe_dtype type = MOE_BF16; kind < ROW_ALL_NAN && type <= MOE_F32; type++) {
        for (int32_t e = 0; e < moe_router_rows(d); e++)
            exact[e] = moe_round_to(type, logits[e]);
        rc->choices[type][token] = exact_route(d, &rc->router, exact, 0.0);
    }
    if (kind == ROW_EQUAL)
        memset(hidden, 0, (size_t)d->hidden_size * sizeof *hidden);
    if (kind == ROW_ALL_NAN || kind == ROW_ALL_INFINITE) {
        hidden[d->hidden_size / 2] = logits[0];
        return;
    }
    exact_logits(d, &rc->router, hidden, exact);
    rc->choices[MOE_DTYPE_DEFAULT][token] = exact_route(d, &rc->router, exact, LOGIT_ERROR);
}

static void prepare(routing_case *rc, const moe_desc *desc) {
    chance c = {(uint64_t)desc->num_experts << 32 | (uint64_t)desc->hidden_size};
    /* The pool's own tokens need not route beyond doubt, and its logits are replaced. */
    moe_desc unrouted = plain_layer(desc->hidden_size, 1, moe_router_rows(desc), 1);
    unrouted.dtype = desc->dtype;
    unrouted.external_router = true;
    rc->pool = pool_create(&unrouted, TOKENS);
    rc->pool.desc = *desc;
    rc->router = draw_router(&rc->pool.desc, &c);
    int certain[SOURCES] = {0};
    for (int64_t token = 0; token < TOKENS; token++) {
        draw_token(rc, &c, token);
        for (int source = 0; source < SOURCES; source++)
            certain[source] += rc->choices[source][token].certain;
    }
    for (int source = 0; source < SOURCES; source++)
        EXPECT(certain[source] >= 6, "only %d tokens have a certain routing", certain[source]);
}

static bool check_row(const routing_case *rc, const batch *b, moe_dtype source, int64_t row) {
    const int32_t k = rc->pool.desc.top_k, *ids = b->call.ids_out + row * k;
    const int kind = b->picks[row] % ROW_KINDS;
    const exact_choice *wanted = &rc->choices[source][b->picks[row]];
    const float *weights = b->call.weights_out + row * k;
    const double tolerance = source == MOE_DTYPE_DEFAULT ? 5.0 * LOGIT_ERROR : 5e-5;
    if (!check_distinct(ids, k, moe_router_rows(&rc->pool.desc), row))
        return false;
    for (int32_t j = 0; wanted->certain && j < k; j++)
        if (ids[j] != wanted->ids[j] ||
            !(fabs(weights[j] - wanted->weights[j]) <= tolerance * wanted->weights[j] + 1e-12))
            return complain("row %d (kind %d) slot %d: expert %d at %.7g, not %d at %.7g", (int)row,
                            kind, j, ids[j], weights[j], wanted->ids[j], wanted->weights[j]);
    return true;
}

typedef struct routing_trial {
    int64_t tokens, first_token;
    moe_dtype source;
    bool alone; /* moe_route rather than moe_forward */
    int64_t workspace_tokens;
} routing_trial;

static void run_routing(const routing_case *rc, const moe_layer *layer, routing_trial t) {
    const moe_entry entry = t.source ? MOE_FROM_LOGITS : MOE_FROM_HIDDEN;
    int32_t picks[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        picks[i] = (int32_t)(t.first_token + i) % TOKENS;
    if (!t.alone && !takes_entry(layer, entry, t.source))
        return;
    batch b = batch_create(&rc->pool,
                           (trial){.tokens = t.tokens,
                                   .entry = entry,
                                   .float_dtype = t.source,
                                   .export_routing = true,
                                   .workspace_size = moe_workspace_size(layer, t.workspace_tokens),
                                   .picks = t.tokens <= TOKENS ? picks : NULL});
    moe_call call = b.call;
    call.output = t.alone ? NULL : call.output;
    call.hidden = t.alone && t.source ? NULL : call.hidden;
    step("%s T%d %s%s", t.alone ? "route" : "forward", (int)t.tokens,
         t.source ? moe_dtype_name(t.source) : "hidden", t.workspace_tokens ? " capped" : "");
    bool good = t.alone ? route_on_device(layer, &call) : forward_on_device(layer, &call);
    for (int64_t row = 0; good && row < t.tokens; row++)
        good = check_row(rc, &b, t.source, row);
    batch_destroy(&b);
}

static void check_routing(const char *label, const moe_desc *desc) {
    static const routing_trial trials[] = {{1, 0, MOE_DTYPE_DEFAULT, false, 0},
                                           {1, 1, MOE_F32, false, 0},
                                           {8, 0, MOE_F32, false, 0},
                                           {8, 8, MOE_BF16, false, 0},
                                           {8, 4, MOE_DTYPE_DEFAULT, false, 0},
                                           {5, 2, MOE_F16, false, 0},
                                           {19, 13, MOE_DTYPE_DEFAULT, false, 0},
                                           {16, 16, MOE_F32, false, 0},
                                           {1, 2, MOE_DTYPE_DEFAULT, true, 0},
                                           {7, 0, MOE_BF16, true, 0},
                                           {32, 0, MOE_F32, true, 0},
                                           {32, 0, MOE_F16, true, 5},
                                           {32, 0, MOE_DTYPE_DEFAULT, true, 0},
                                           {300, 0, MOE_BF16, false, 0},
                                           {300, 0, MOE_DTYPE_DEFAULT, false, 0},
                                           {2100, 0, MOE_DTYPE_DEFAULT, true, 0}};
    routing_case *rc = scratch(1, sizeof *rc);
    for (walk w = walk_over(label, desc); walk_next_loaded(&w);) {
        if (!rc->pool.count)
            prepare(rc, &w.desc);
        if (!succeeded(moe_layer_set_router(w.layer, &rc->router, main_rig()->stream)))
            continue;
        const int64_t most = w.monolithic || w.reference ? TOKENS
                             : on_gpu()                  ? (2 << 20) / desc->hidden_size + 300
                                                         : 300;
        for (int i = 0; i < MOE_COUNT(trials); i++)
            if (trials[i].tokens <= most && !(trials[i].alone && w.monolithic))
                run_routing(rc, w.layer, trials[i]);
    }
    pool_destroy(&rc->pool);
}

static moe_desc router_only(int32_t hidden, int32_t experts, int32_t top_k) {
    moe_desc desc = plain_layer(hidden, 4, experts, top_k);
    desc.activation_precision = 16;
    return desc;
}

static moe_desc biased_sigmoid(int32_t experts, int32_t groups, int32_t kept) {
    moe_desc desc = router_only(64, experts, 8);
    desc.scoring = MOE_SIGMOID;
    desc.selection_bias = true;
    desc.num_groups = groups;
    desc.topk_groups = kept;
    desc.group_scoring = MOE_GROUP_TOP2_SUM;
    desc.renormalize_epsilon = 1e-20f;
    desc.routed_scaling = 2.5f;
    return desc;
}

static void published_routers(void) {
    moe_desc d = router_only(64, 128, 8);
    check_routing("qwen3", &d);
    d.expert_scales = true;
    check_routing("gemma4", &d);
    d = router_only(64, 32, 4);
    d.router_bias = true;
    check_routing("gpt_oss", &d);
    d = router_only(64, 160, 6);
    d.renormalize = false;
    d.num_groups = 8;
    d.topk_groups = 3;
    d.routed_scaling = 16.0f;
    check_routing("deepseek_v2", &d);
    d = biased_sigmoid(256, 8, 4);
    check_routing("deepseek_v3", &d);
    d = biased_sigmoid(384, 1, 1);
    check_routing("kimi_k2", &d);
    d.scoring = MOE_SQRT_SOFTPLUS;
    check_routing("deepseek_v4", &d);
    d = router_only(64, 64, 6);
    d.selection_bias = true;
    d.renormalize_floor = 1e-12f;
    check_routing("ernie", &d);
    d.renormalize = false;
    d.num_identity_experts = 32;
    check_routing("longcat", &d);
    d = biased_sigmoid(128, 1, 1);
    d.selection_on_logits = true;
    check_routing("kolibri", &d);
    d = router_only(64, 16, 2);
    d.renormalize = false;
    d.scoring = MOE_SPARSEMIXER;
    d.sparsemixer_noise = 0.01f;
    check_routing("phi", &d);
    d.scoring = MOE_SIGMOID;
    d.top_k = 1;
    d.weight_on_input = true;
    check_routing("llama4", &d);
}

static void expert_counts(void) {
    static const int32_t shapes[][2] = {{1, 1},   {2, 2},    {3, 1},    {31, 31},
                                        {32, 32}, {33, 5},   {65, 17},  {129, 9},
                                        {257, 3}, {513, 10}, {1023, 1}, {1024, 32}};
    for (int i = 0; i < 2 * MOE_COUNT(shapes); i++) {
        moe_desc desc = router_only(32, shapes[i / 2][0], shapes[i / 2][1]);
        desc.scoring = i % 2 ? 1 + i / 2 % 3 : MOE_SOFTMAX;
        desc.selection_bias = desc.scoring == MOE_SIGMOID;
        desc.sparsemixer_noise = desc.num_experts < 256 ? 0.2f : 0.001f;
        check_routing("", &desc);
    }
}

static void groups(void) {
    static const int32_t shapes[][3] = {{16, 8, 4},   {24, 24, 9},     {66, 2, 1},
                                        {96, 32, 3},  {100, 5, 2},     {330, 33, 32},
                                        {1024, 4, 1}, {1024, 512, 40}, {1024, 1024, 8}};
    for (int i = 0; i < 2 * MOE_COUNT(shapes); i++) {
        moe_desc desc = biased_sigmoid(shapes[i / 2][0], shapes[i / 2][1], shapes[i / 2][2]);
        desc.group_scoring = i % 2;
        desc.selection_bias = i % 3;
        desc.scoring = i % 4 == 3 ? MOE_SOFTMAX : MOE_SIGMOID;
        check_routing("", &desc);
    }
}

/* Rounding an F32 or F16 router to BF16 moves the weights by more than is allowed. */
static void router_product(void) {
    static const int32_t shapes[][2] = {{7, 8},     {72, 60},  {100, 17}, {333, 129},
                                        {512, 256}, {2048, 8}, {7168, 24}};
    for (int s = 0; s < MOE_COUNT(shapes); s++)
        for (moe_dtype type = MOE_BF16; type <= MOE_F32; type++)
            for (moe_dtype dtype = MOE_BF16; dtype <= MOE_F16; dtype++) {
                moe_desc desc = router_only(shapes[s][0], shapes[s][1], 4);
                desc.dtype = dtype;
                desc.router_dtype = type;
                desc.router_bias = (s + type) % 2;
                desc.shared_intermediate_size = (s + dtype) % 2 ? 4 : 0;
                desc.shared_gate = true;
                if (s < 3 || (s + type + dtype) % 2)
                    check_routing("", &desc);
            }
}

/* Ids are those of the whole layer, whichever part of it a rank holds. */
static void on_a_shard(void) {
    moe_desc desc = biased_sigmoid(12, 1, 1);
    desc.ep_size = 16;
    for (desc.ep_rank = 5; desc.ep_rank < 16; desc.ep_rank += 10)
        check_routing("", &desc);
}

/* The router reads the hidden states, not their projection. */
static void with_latent_experts(void) {
    moe_desc desc = biased_sigmoid(64, 1, 1);
    desc.latent_size = 24;
    for (; desc.shared_intermediate_size <= 4; desc.shared_intermediate_size += 4)
        check_routing("", &desc);
}

static void random_routers(void) {
    for (uint64_t seed = 0; seed < 48; seed++) {
        moe_desc desc = router_only(48, 0, 0);
        char label[24];
        draw_routing(&desc, &(chance){seed}, seed % 4 ? 96 : MOE_MAX_EXPERTS,
                     seed % 3 ? 8 : MOE_MAX_TOP_K);
        (void)snprintf(label, sizeof label, "seed%d", (int)seed);
        check_routing(label, &desc);
    }
}

int main(int argc, char **argv) {
    static const suite_test tests[] = {
        SUITE_TEST(published_routers), SUITE_TEST(expert_counts), SUITE_TEST(groups),
        SUITE_TEST(router_product),    SUITE_TEST(on_a_shard),    SUITE_TEST(with_latent_experts),
        SUITE_TEST(random_routers)};
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
