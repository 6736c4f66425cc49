/* The command's own arithmetic, and that its check of a kernel notices each kind of fault. */
#include "cli/numbers.h"
#include "cli/probes.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { TOKENS = 50, ROUND = 3 };

static void random_values_are_standard_normal(void **state) {
    (void)state;
    enum { DRAWS = 200000 };
    double second = 0.0, fourth = 0.0, across_seeds = 0.0;
    for (int i = 0; i < DRAWS; i++) {
        const double x = random_normal(0, i);
        second += x * x / DRAWS;
        fourth += x * x * x * x / DRAWS;
        across_seeds += x * random_normal(1, i) / DRAWS;
    }
    assert_true(fabs(second - 1.0) < 0.02 && fabs(fourth - 3.0) < 0.1 && fabs(across_seeds) < 0.01);
}

/* A batch that a right kernel has just filled. */
typedef struct fixture {
    model model;
    oracle oracle;
    moe_layer *layer;
    probes probes;
    batch batch;
} fixture;

static int set_up(void **state) {
    static fixture f;
    /* With this many experts, a good share of random rows are near a tie. */
    const moe_desc desc = {.size = sizeof desc,
                           .hidden_size = 32,
                           .intermediate_size = 16,
                           .num_experts = 1024,
                           .top_k = 32};
    const options flags = {.device = "cpu", .backend = "reference", .ranks = 1};
    assert_true(model_from_desc(&f.model, &desc, &flags) && oracle_open(&f.oracle, &f.model, 16));
    assert_true(probes_make(&f.probes, &f.oracle,
                            (probe_plan){MOE_FROM_LOGITS, false, MAX_PROBES, MAX_PROBES / 2}));
    assert_true(model_load(&f.model, NULL, &f.layer));
    assert_true(batch_create(&f.batch, &f.oracle.machine, &f.model.desc, f.layer, TOKENS, 1));
    forward call = {&f.batch, &f.layer, 1, 1, .entry = MOE_FROM_LOGITS, .keep_routing = true};
    const job work = forward_job(&call);
    assert_true(probes_plant(&f.probes, &f.batch, ROUND) && batch_poison(&f.batch));
    assert_true(machine_run(&f.oracle.machine, &work));
    *state = &f;
    return 0;
}

static int tear_down(void **state) {
    fixture *f = *state;
    batch_destroy(&f->batch);
    batch_destroy(&f->probes.rows);
    moe_layer_destroy(f->layer);
    oracle_close(&f->oracle);
    return 0;
}

static void assert_fault(const fixture *f, uint32_t round, const char *words) {
    outcome o;
    assert_true(probes_judge(&f->probes, &f->batch, round, 0.01, &o));
    if (*words ? !strstr(o.fault, words) : o.fault[0])
        fail_msg("the fault is '%s', not '%s'", o.fault, words);
}

static void a_right_result_passes_and_a_stale_one_does_not(void **state) {
    assert_fault(*state, ROUND, "");
    assert_fault(*state, ROUND + 1, "row 0 has other experts");
}

static void a_wrong_last_row_fails(void **state) {
    const batch *b = &((fixture *)*state)->batch;
    for (int64_t i = (TOKENS - 1) * b->width; i < TOKENS * b->width; i++)
        moe_store_float(b->output, b->dtype, i, 1.1f * moe_load_float(b->output, b->dtype, i));
    assert_fault(*state, ROUND, "above 0.01");
}

static void poison_in_a_row_without_a_probe_fails(void **state) {
    const batch *b = &((fixture *)*state)->batch;
    moe_store_float(b->output, b->dtype, 2 * b->width - 1, NAN);
    assert_fault(*state, ROUND, "row 1 of the output holds NaN");
    moe_store_float(b->output, b->dtype, 2 * b->width - 1, -INFINITY);
    assert_fault(*state, ROUND, "row 1 of the output holds NaN or an infinity");
}

static void wrong_routing_fails(void **state) {
    const batch *b = &((fixture *)*state)->batch;
    b->weights[0] *= 1.1f;
    assert_fault(*state, ROUND, "other routing weights");
    b->ids[1] = b->ids[0];
    assert_fault(*state, ROUND, "other experts");
}

static void probes_are_clear_of_ties(void **state) {
    const batch *rows = &((fixture *)*state)->probes.rows;
    for (int64_t row = 0; row < rows->rows; row++) {
        const float *logits = rows->logits + row * rows->experts;
        const float last_chosen = logits[rows->ids[(row + 1) * rows->top_k - 1]];
        int64_t near_or_above = 0;
        for (int64_t e = 0; e < rows->experts; e++)
            near_or_above += logits[e] > last_chosen - 1e-3f;
        assert_int_equal(near_or_above, rows->top_k);
    }
}

static void a_forced_architecture_keeps_the_real_gpu(void **state) {
    moe_device gpu = {sizeof gpu, 90, 3, 114, 227 * 1024, "real"};
    (void)state;
    assert_true(force_architecture(&gpu, "sm120"));
    assert_true(gpu.arch == 120 && gpu.shared_memory == 99 * 1024);
    assert_true(gpu.index == 3 && gpu.multiprocessors == 114);
    assert_string_equal(gpu.name, "real as sm120");
    assert_false(force_architecture(&gpu, "sm80"));
}

#define WITH_BATCH(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_values_are_standard_normal),
        cmocka_unit_test(a_forced_architecture_keeps_the_real_gpu),
        WITH_BATCH(a_right_result_passes_and_a_stale_one_does_not),
        WITH_BATCH(a_wrong_last_row_fails),
        WITH_BATCH(poison_in_a_row_without_a_probe_fails),
        WITH_BATCH(wrong_routing_fails),
        WITH_BATCH(probes_are_clear_of_ties),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
