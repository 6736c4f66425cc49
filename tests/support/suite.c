#include "support/suite.h"
#include "core/error.h"
#include "support/layers.h"
#include "support/unit.h"

#include <omp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MOST_KERNELS = 32,
    MOST_THREADS = 16, /* the layers are too small for more */
    MOST_DEATHS = 3,
    STEP_SECONDS = 8,
    SETUP_SECONDS = 120, /* the driver may be compiling PTX */
    EXIT_SKIPPED = 77,
    EXIT_DEVICE_LOST = 78,
};

#define APPEND(text, ...)                                                                          \
    ((void)snprintf((text) + strlen(text), sizeof(text) - strlen(text), __VA_ARGS__))

typedef struct tally {
    int cases[MOE_FORMATS], failed[MOE_FORMATS];
    bool deadly[MOE_FORMATS];
    int deaths, spared, passed_over;
    double closest;
    char closest_case[256];
} tally;

typedef struct open_case {
    bool open, step_failed;
    int32_t kernel;
    moe_format format;
    int failed_steps;
    char title[256], step[64], first_failure[320], other_failures[100];
} open_case;

/* Shared with the child, so it outlives it. */
typedef struct progress {
    int test, cases_seen, cases_done; /* the last two count within the test */
    int failures;
    open_case now;
    tally kernels[MOST_KERNELS];
} progress;

static progress *state;
static const suite_test *all_tests;
static const char *kernel_filter = "", *case_filter = "";
static moe_device device = MOE_DEVICE_INIT;
static const moe_memory_ops *memory;
static void **scratch_blocks; /* a list, linked through each block's first word */

const moe_device *suite_device(void) {
    return &device;
}

const moe_memory_ops *suite_memory(void) {
    return memory;
}

bool on_gpu(void) {
    return device.arch != 0;
}

moe_device the_cpu(void) {
    moe_device cpu = MOE_DEVICE_INIT;
    if (moe_device_query("cpu", &cpu) != MOE_OK)
        abort();
    return cpu;
}

const char *kernel_name(int32_t kernel) {
    const moe_desc desc = {.size = sizeof desc,
                           .hidden_size = 1,
                           .intermediate_size = 1,
                           .num_experts = 1,
                           .top_k = 1,
                           .backend = "reference"};
    const moe_device cpu = the_cpu();
    moe_verdict verdict = MOE_VERDICT_INIT;
    if (moe_explain(&desc, &cpu, kernel, &verdict) != MOE_OK)
        abort();
    return verdict.name;
}

void *zeroed(size_t count, size_t size) {
    void *block = calloc(count ? count : 1, size);
    if (!block)
        abort();
    return block;
}

void *scratch(size_t count, size_t size) {
    void **block = zeroed(count * size + 2 * sizeof *block, 1);
    *block = scratch_blocks;
    scratch_blocks = block;
    return block + 2;
}

static void allow_seconds(unsigned seconds) {
    if (on_gpu())
        alarm(seconds);
}

bool case_begin(int32_t kernel, moe_format format, const char *title) {
    open_case next = {.open = true, .kernel = kernel, .format = format, .step = "create"};
    tally *t = &state->kernels[kernel];
    APPEND(next.title, "%s/%s", all_tests[state->test].name, title);
    if (!strstr(kernel_name(kernel), kernel_filter) || !strstr(next.title, case_filter) ||
        ++state->cases_seen <= state->cases_done)
        return false;
    state->cases_done = state->cases_seen;
    if (t->deadly[format] || t->deaths >= MOST_DEATHS) {
        t->spared++;
        return false;
    }
    t->cases[format]++;
    state->now = next;
    allow_seconds(SETUP_SECONDS);
    return true;
}

bool case_begin_selected(const moe_desc *desc, const char *title) {
    moe_verdict verdict = MOE_VERDICT_INIT;
    for (int32_t kernel = 0; succeeded(moe_explain(desc, &device, kernel, &verdict)); kernel++)
        if (verdict.selected)
            return case_begin(kernel, desc->weights.format, title);
    return false;
}

void case_end(void) {
    open_case *c = &state->now;
    allow_seconds(0);
    if (c->open && c->failed_steps) {
        printf("FAIL %s %s %s", kernel_name(c->kernel), c->title, c->first_failure);
        if (c->failed_steps > 1)
            printf(" | %d more:%s", c->failed_steps - 1, c->other_failures);
        printf("\n");
        state->kernels[c->kernel].failed[c->format]++;
        state->failures++;
    }
    c->open = false;
}

void case_passed_over(int32_t kernel) {
    state->kernels[kernel].passed_over += state->cases_seen >= state->cases_done;
}

void step(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(state->now.step, sizeof state->now.step, format, arguments);
    va_end(arguments);
    state->now.step_failed = false;
    allow_seconds(state->now.open ? STEP_SECONDS : 0);
}

bool complain(const char *format, ...) {
    open_case *c = &state->now;
    char text[240];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!c->open) {
        printf("FAIL %s: %s\n", all_tests[state->test].name, text);
        state->failures++;
        return false;
    }
    c->failed_steps += !c->step_failed;
    if (c->failed_steps == 1)
        APPEND(c->first_failure, "%s: %s", c->step_failed ? "; also" : c->step, text);
    else if (!c->step_failed)
        APPEND(c->other_failures, " %s,", c->step);
    c->step_failed = true;
    return false;
}

bool succeeded(moe_status status) {
    if (status == MOE_OK)
        return true;
    complain("%s", moe_last_error());
    if (status == MOE_DEVICE_ERROR && memory->wait(NULL) != MOE_OK) {
        printf("LOST THE DEVICE: %s\n", moe_last_error());
        _exit(EXIT_DEVICE_LOST);
    }
    return false;
}

bool refused(moe_status status, moe_status expected, const char *words) {
    if (status == MOE_DEVICE_ERROR)
        return succeeded(status);
    return EXPECT(status == expected && strstr(moe_last_error(), words),
                  "status %d (%s), not %d (%s)", status, status ? moe_last_error() : "ok", expected,
                  words);
}

void note_share_of_tolerance(double share) {
    tally *t = &state->kernels[state->now.kernel];
    if (share > t->closest) {
        t->closest = share;
        t->closest_case[0] = 0;
        APPEND(t->closest_case, "%.180s %s", state->now.title, state->now.step);
    }
}

static void run_one(void **test) {
    const int index = (int)((const suite_test *)*test - all_tests), before = state->failures;
    const double start = omp_get_wtime();
    state->cases_done = index == state->test ? state->cases_done : 0;
    state->cases_seen = 0;
    state->test = index;
    if (all_tests[index].runs == (on_gpu() ? ON_CPU : ON_GPU))
        skip();
    all_tests[index].run();
    printf("             %d cases, %.2f s\n", state->cases_seen, omp_get_wtime() - start);
    if (state->failures > before)
        fail_msg("%d cases failed", state->failures - before);
    if (!state->cases_seen && (*kernel_filter || *case_filter))
        skip();
    if (!state->cases_seen)
        fail_msg("no case ran");
}

static int tidy_up(void **test) {
    (void)test;
    if (state->now.open)
        complain("the test stopped here");
    case_end();
    while (scratch_blocks) {
        void **block = scratch_blocks;
        scratch_blocks = *block;
        free(block);
    }
    return 0;
}

/* The real GPU keeps its index and multiprocessors. */
static moe_status force_architecture(const char *architecture) {
    const moe_desc any = plain_layer(1, 1, 1, 1);
    moe_device other = MOE_DEVICE_INIT;
    MOE_TRY(moe_device_query(architecture, &other));
    if (!device.arch || !other.arch || other.shared_memory > device.shared_memory)
        return MOE_FAIL(MOE_INVALID, "%s cannot stand in for %s", device.name, other.name);
    device.arch = other.arch;
    device.shared_memory = other.shared_memory;
    APPEND(device.name, " as %.8s", other.name);
    /* A build without that architecture's code is a mistake, not a reason to skip. */
    return moe_packed_size(&any, &device, &(size_t){0}) == MOE_OK ? MOE_OK : MOE_INVALID;
}

static moe_status find_device(const char *name) {
    char real[32];
    const size_t length = strcspn(name, "/");
    (void)snprintf(real, sizeof real, "%.*s", (int)length, name);
    MOE_TRY(moe_device_query(real, &device));
    return name[length] ? force_architecture(name + length + 1) : MOE_OK;
}

static int run_on_device(const char *device_name, int count) {
    const moe_status status = find_device(device_name);
    if (status != MOE_OK || moe_device_memory(&device, &memory) != MOE_OK ||
        memory->select(device.index, &(int32_t){0}) != MOE_OK) {
        printf("%s\n", moe_last_error());
        return status == MOE_UNSUPPORTED ? EXIT_SKIPPED : EXIT_FAILURE;
    }
    omp_set_num_threads((int)moe_min(omp_get_max_threads(), MOST_THREADS));
    const int first = state->test;
    struct CMUnitTest *units = zeroed((size_t)count, sizeof *units);
    for (int i = 0; i < count; i++)
        units[i] =
            (struct CMUnitTest){all_tests[i].name, run_one, NULL, tidy_up, (void *)&all_tests[i]};
    const int failed =
        _cmocka_run_group_tests(device.name, units + first, (size_t)(count - first), NULL, NULL);
    free(units);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int supervise(const char *device_name, int count) {
    for (;;) {
        int status = 0;
        const pid_t child = fork();
        if (child == 0)
            exit(run_on_device(device_name, count));
        if (child < 0 || waitpid(child, &status, 0) != child)
            return EXIT_FAILURE;
        if (WIFEXITED(status) && WEXITSTATUS(status) != EXIT_DEVICE_LOST)
            return WEXITSTATUS(status);
        if (WIFSIGNALED(status)) {
            printf("ENDED in step '%s' of the next line\n", state->now.step);
            complain("%s", WTERMSIG(status) == SIGALRM ? "HANG" : strsignal(WTERMSIG(status)));
        }
        if (!state->now.open)
            return EXIT_FAILURE;
        tally *t = &state->kernels[state->now.kernel];
        t->deadly[state->now.format] = true;
        t->deaths++;
        case_end();
    }
}

/* Returns the number of cases that the kernel ran. */
static int summarize(int32_t kernel) {
    const tally *t = &state->kernels[kernel];
    int cases = 0, failed = 0;
    char formats[320] = "";
    for (int f = 0; f < MOE_FORMATS; f++) {
        cases += t->cases[f];
        failed += t->failed[f];
        if (t->failed[f])
            APPEND(formats, " %s:%d/%d", moe_format_name(f), t->failed[f], t->cases[f]);
    }
    if (cases)
        printf("%s: %d of %d cases failed%s; %d refused, %d not run after a fault\n",
               kernel_name(kernel), failed, cases, formats, t->passed_over, t->spared);
    if (t->closest > 0.0)
        printf("    closest pass: %.2f of its tolerance, %s\n", t->closest, t->closest_case);
    return cases;
}

int suite_main(int argc, char **argv, const suite_test *tests, int count) {
    const char *device_name = argc > 1 ? argv[1] : "cpu";
    kernel_filter = argc > 2 ? argv[2] : "";
    case_filter = argc > 3 ? argv[3] : "";
    all_tests = tests;
    (void)setvbuf(stdout, NULL, _IONBF, 0);
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (state == MAP_FAILED || moe_kernel_count() > MOST_KERNELS)
        return EXIT_FAILURE;
    const int status = strcmp(device_name, "cpu") == 0 ? run_on_device(device_name, count)
                                                       : supervise(device_name, count);
    int cases = 0;
    for (int32_t kernel = 0; kernel < moe_kernel_count(); kernel++)
        cases += summarize(kernel);
    if (status == EXIT_SUCCESS && !cases)
        printf("no case ran\n");
    return status == EXIT_SUCCESS && (!cases || state->failures) ? EXIT_FAILURE : status;
}
