/* What moe_forward, moe_route and moe_layer_set_router refuse. No back end sees these calls. */
#include "support/layers.h"
#include "support/unit.h"

#include <pthread.h>

enum { T = 3, H = 8, E = 4, K = 2 };

typedef struct fixture {
    moe_layer *layer;
    moe_call call; /* a good one, from hidden states */
    uint16_t hidden[T * H], output[T * H];
    float logits[T * E], weights[T * K], router[E * H];
    int32_t ids[T * K];
    uint8_t workspace[1 << 16];
} fixture;

static fixture f;

static void create(moe_desc desc) {
    const moe_device cpu = the_cpu();
    memcpy(desc.backend, "reference", sizeof "reference");
    moe_layer_destroy(f.layer);
    ASSERT_OK(moe_layer_create(&desc, &cpu, NULL, 0, &f.layer));
}

static int set_up(void **state) {
    const moe_device cpu = the_cpu();
    (void)state;
    f = (fixture){.call = {.size = sizeof f.call,
                           .tokens = T,
                           .hidden = f.hidden,
                           .output = f.output,
                           .workspace = f.workspace,
                           .workspace_size = sizeof f.workspace}};
    memset(f.output, 0x55, sizeof f.output);
    ASSERT_OK(moe_context_create(&cpu, &f.call.context));
    create(plain_layer(H, 8, E, K));
    ASSERT_OK(moe_layer_load_dummy(f.layer, 1, NULL));
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    moe_layer_destroy(f.layer);
    moe_context_destroy(f.call.context);
    return 0;
}

/* The fixture's call as `c`, after some assignments to it. */
#define CHANGED(...) (c = f.call, __VA_ARGS__, &c)
#define FROM_LOGITS c.entry = MOE_FROM_LOGITS, c.logits = f.logits
#define FROM_IDS c.entry = MOE_FROM_IDS, c.ids = f.ids, c.weights = f.weights
#define EXPORTING c.ids_out = f.ids, c.weights_out = f.weights
#define REFUSES(words, ...)                                                                        \
    ASSERT_REFUSED(moe_forward(f.layer, CHANGED(__VA_ARGS__)), MOE_INVALID, words)

static void bad_calls_write_nothing(void **state) {
    moe_call c;
    (void)state;
    ASSERT_REFUSED(moe_forward(NULL, &f.call), MOE_INVALID, "layer is NULL");
    ASSERT_REFUSED(moe_forward(f.layer, NULL), MOE_INVALID, "moe_call is NULL");
    REFUSES("moe_call.size", c.size = sizeof c - 4);
    REFUSES("tokens is -1", c.tokens = -1);
    REFUSES("tokens", c.tokens = INT64_MAX);
    REFUSES("entry is 3", c.entry = 3);
    REFUSES("logits_dtype", FROM_LOGITS, c.logits_dtype = MOE_I32);
    REFUSES("weights_dtype", FROM_IDS, c.weights_dtype = 77);
    REFUSES("ids_dtype", FROM_IDS, c.ids_dtype = MOE_F32);
    REFUSES("hidden is NULL", c.hidden = NULL);
    REFUSES("output is NULL", c.output = NULL);
    REFUSES("logits is NULL", c.entry = MOE_FROM_LOGITS);
    REFUSES("ids is NULL", FROM_IDS, c.ids = NULL);
    REFUSES("weights is NULL", FROM_IDS, c.weights = NULL);
    REFUSES("workspace is NULL", c.workspace = NULL);
    REFUSES("context is NULL", c.context = NULL);
    REFUSES("logits is set", c.logits = f.logits);
    REFUSES("ids is set", FROM_LOGITS, c.ids = f.ids);
    REFUSES("ids_out is set", FROM_IDS, c.ids_out = f.ids);
    REFUSES("hidden is not aligned", c.hidden = (char *)f.hidden + 1);
    REFUSES("logits is not aligned", FROM_LOGITS, c.logits = (char *)f.logits + 2);
    REFUSES("overlaps", c.hidden = f.output);
    REFUSES("overlaps", c.hidden = f.output + (T * H - 1));
    REFUSES("even one token needs", c.workspace_size = moe_workspace_size(f.layer, 1) - 1);
    for (int i = 0; i < T * H; i++)
        assert_int_equal(f.output[i], 0x5555);
}

static void good_calls_run(void **state) {
    moe_call c;
    (void)state;
    ASSERT_OK(moe_forward(f.layer, CHANGED(FROM_IDS)));
    assert_int_equal(f.output[T * H - 1], 0);
    ASSERT_OK(moe_forward(f.layer, CHANGED(FROM_LOGITS, c.ids_out = f.ids)));
    assert_true(f.ids[0] == 0 && f.ids[1] == 1);
    ASSERT_OK(moe_forward(f.layer, CHANGED(c.weights_out = f.weights, c.workspace = f.workspace + 1,
                                           c.workspace_size = moe_workspace_size(f.layer, 1))));
    assert_true(f.weights[T * K - 1] == 0.5f);
}

static void routing_alone(void **state) {
    moe_call c;
    (void)state;
    ASSERT_REFUSED(moe_route(f.layer, &f.call), MOE_INVALID, "ids_out is NULL");
    ASSERT_REFUSED(moe_route(f.layer, CHANGED(c.ids_out = f.ids)), MOE_INVALID,
                   "weights_out is NULL");
    ASSERT_REFUSED(moe_route(f.layer, CHANGED(FROM_IDS)), MOE_INVALID, "not from ids");
    ASSERT_REFUSED(moe_route(f.layer, CHANGED(EXPORTING, c.hidden = NULL)), MOE_INVALID,
                   "hidden is NULL");
    /* From logits, this routing needs no weights at all. */
    create(plain_layer(H, 8, E, K));
    f.logits[3] = 1.0f;
    ASSERT_OK(moe_route(f.layer, CHANGED(EXPORTING, FROM_LOGITS, c.hidden = c.output = NULL)));
    assert_int_equal(f.ids[0], 3);
    ASSERT_REFUSED(moe_route(f.layer, CHANGED(EXPORTING)), MOE_INVALID, "router's weights");
}

static void missing_weights_are_named(void **state) {
    moe_desc desc = plain_layer(H, 8, E, K);
    const moe_matrix m = {.size = sizeof m, .data = f.workspace, .global_scale = 1, .row_step = 1};
    moe_call c;
    (void)state;
    desc.shared_intermediate_size = 8;
    desc.selection_bias = true;
    create(desc);
    REFUSES("the shared expert's weights", FROM_IDS);
    ASSERT_OK(moe_layer_set_expert(f.layer, MOE_SHARED_EXPERT, &m, &m, &m, NULL));
    for (int32_t e = 0; e < E; e++) {
        REFUSES("the weights of expert", FROM_IDS);
        /* Setting one twice does not make up for another. */
        ASSERT_OK(moe_layer_set_expert(f.layer, e, &m, &m, &m, NULL));
        ASSERT_OK(moe_layer_set_expert(f.layer, 0, &m, &m, &m, NULL));
    }
    REFUSES("router's weights", FROM_LOGITS);
    ASSERT_OK(moe_forward(f.layer, CHANGED(FROM_IDS)));
}

static void a_router_has_exactly_its_arrays(void **state) {
    moe_router r = MOE_ROUTER_INIT;
    (void)state;
    ASSERT_REFUSED(moe_layer_set_router(f.layer, &r, NULL), MOE_INVALID, "weight is NULL");
    r.weight = r.selection_bias = f.router;
    ASSERT_REFUSED(moe_layer_set_router(f.layer, &r, NULL), MOE_INVALID, "selection_bias is given");
    ASSERT_REFUSED(moe_layer_set_router(f.layer, NULL, NULL), MOE_INVALID, "moe_router is NULL");
    ASSERT_REFUSED(moe_layer_set_router(NULL, &r, NULL), MOE_INVALID, "layer is NULL");
}

static void some_blocks_need_more_than_hidden_states(void **state) {
    moe_desc desc = plain_layer(H, 8, E, K);
    (void)state;
    desc.external_router = true;
    create(desc);
    ASSERT_REFUSED(moe_forward(f.layer, &f.call), MOE_UNSUPPORTED, "external_router");
    assert_null(moe_layer_kernel(f.layer, MOE_FROM_HIDDEN, 1));
    assert_non_null(moe_layer_kernel(f.layer, MOE_FROM_LOGITS, 1));
}

static void every_entry_needs_the_latent_projections(void **state) {
    moe_desc desc = plain_layer(H, 8, 1, 1);
    const moe_matrix m = {.size = sizeof m, .data = f.workspace, .global_scale = 1, .row_step = 1};
    moe_router r = {.size = sizeof r, .weight = f.router, .to_latent = f.router};
    moe_call c;
    (void)state;
    desc.latent_size = 4;
    create(desc);
    ASSERT_OK(moe_layer_set_expert(f.layer, 0, &m, &m, &m, NULL));
    ASSERT_REFUSED(moe_layer_set_router(f.layer, &r, NULL), MOE_INVALID, "from_latent is NULL");
    REFUSES("latent projections", FROM_IDS);
    r.from_latent = r.latent_norm = f.router;
    ASSERT_REFUSED(moe_layer_set_router(f.layer, &r, NULL), MOE_INVALID, "latent_norm is given");
    r.latent_norm = NULL;
    ASSERT_OK(moe_layer_set_router(f.layer, &r, NULL));
    ASSERT_OK(moe_forward(f.layer, CHANGED(FROM_IDS)));
    REFUSES("overlaps", c.hidden = f.output + (T * H - 1));
}

/* 6 TiB of weights. The matrices are refused before they are read. */
static void a_layer_beyond_the_machine_is_refused(void **state) {
    const moe_device cpu = the_cpu();
    const moe_desc desc = plain_layer(32768, 32768, MOE_MAX_EXPERTS, K);
    const moe_matrix m = {.size = sizeof m, .data = f.workspace, .global_scale = 1, .row_step = 1};
    (void)state;
    ASSERT_REFUSED(moe_layer_create(&desc, &cpu, NULL, 0, &(moe_layer *){NULL}), MOE_OUT_OF_MEMORY,
                   "this machine has");
    create(desc);
    ASSERT_OK(moe_layer_load_dummy(f.layer, 1, NULL));
    ASSERT_REFUSED(moe_layer_set_expert(f.layer, 0, &m, &m, &m, NULL), MOE_OUT_OF_MEMORY,
                   "this machine has");
}

/* A GPU's offsets reach 64 GiB, and its experts' outputs take two bytes a value. */
static void wide_layers_take_fewer_tokens_in_a_pass(void **state) {
    const int64_t too_many = ((int64_t)64 << 30) / (2LL * 7168 * 22);
    (void)state;
    create(plain_layer(7168, 8, 32, 22));
    assert_true(moe_workspace_size(f.layer, 40000) < moe_workspace_size(f.layer, 50000));
    assert_true(moe_workspace_size(f.layer, too_many / 2) == moe_workspace_size(f.layer, too_many));
}

static void null_handles(void **state) {
    const moe_device cpu = the_cpu();
    moe_desc desc = plain_layer(H, 8, E, 0);
    moe_layer *layer = f.layer;
    (void)state;
    ASSERT_REFUSED(moe_layer_create(&desc, &cpu, NULL, 0, &layer), MOE_INVALID, "top_k");
    assert_null(layer);
    ASSERT_REFUSED(moe_layer_create(&desc, &cpu, NULL, 0, NULL), MOE_INVALID, "layer is NULL");
    ASSERT_REFUSED(moe_context_create(&cpu, NULL), MOE_INVALID, "context is NULL");
    ASSERT_REFUSED(moe_layer_load_dummy(NULL, 0, NULL), MOE_INVALID, "layer is NULL");
    ASSERT_REFUSED(moe_layer_set_expert(NULL, 0, NULL, NULL, NULL, NULL), MOE_INVALID,
                   "layer is NULL");
    assert_true(!moe_layer_holds(NULL, 0) && !moe_layer_kernel(NULL, MOE_FROM_IDS, 1));
    assert_non_null(moe_layer_kernel(f.layer, MOE_FROM_IDS, 0));
    assert_null(moe_layer_kernel(f.layer, MOE_FROM_IDS, -1));
    assert_null(moe_layer_kernel(f.layer, MOE_FROM_IDS, (1LL << 40) + 1));
    assert_non_null(strstr(moe_last_error(), "outside 0 to 2^40"));
    assert_true(!moe_layer_holds(f.layer, INT32_MIN) && !moe_layer_holds(f.layer, E));
    assert_true(moe_workspace_size(NULL, 1) == 0 && moe_workspace_size(f.layer, 0) == 0);
    moe_layer_destroy(NULL);
    moe_context_destroy(NULL);
}

static void *fail_elsewhere(void *unused) {
    (void)moe_desc_normalize(NULL);
    return unused;
}

static void each_thread_has_its_own_error(void **state) {
    pthread_t thread;
    (void)state;
    assert_int_equal(moe_forward(NULL, NULL), MOE_INVALID);
    assert_int_equal(pthread_create(&thread, NULL, fail_elsewhere, NULL), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_string_equal(moe_last_error(), "layer is NULL");
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(bad_calls_write_nothing),
        TEST(good_calls_run),
        TEST(routing_alone),
        TEST(missing_weights_are_named),
        TEST(a_router_has_exactly_its_arrays),
        TEST(some_blocks_need_more_than_hidden_states),
        TEST(every_entry_needs_the_latent_projections),
        TEST(a_layer_beyond_the_machine_is_refused),
        TEST(wide_layers_take_fewer_tokens_in_a_pass),
        TEST(null_handles),
        TEST(each_thread_has_its_own_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
