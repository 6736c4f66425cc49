/* The frame of a test program that runs kernels:
 *
 *     test_kernels [cpu|cuda[:N][/smNN]] [KERNEL] [CASE]
 *
 * cuda/sm80 is the real GPU with the architecture and shared memory of sm80; see docs/support.md.
 *
 * KERNEL and CASE are substrings of the names that a failure prints; "" matches all. A test is a
 * series of cases, each one layer on one kernel, and a case is a series of steps. A case that fails
 * prints one line and the test goes on.
 *
 * A GPU fault or hang spoils its process, so on a GPU the tests run in a child, which is started
 * again after the case that ended it. That kernel is then spared that format, and after three such
 * ends everything. */
#ifndef MOE_TESTS_SUPPORT_SUITE_H
#define MOE_TESTS_SUPPORT_SUITE_H

#include "layer/layer.h"

#define PRINTF_LIKE(index) __attribute__((format(printf, index, (index) + 1)))

typedef struct suite_test {
    const char *name;
    void (*run)(void);
    enum { ON_ANY_DEVICE, ON_GPU, ON_CPU } runs;
} suite_test;

/* A test that runs no case fails, unless it is for another kind of device or the arguments leave
 * its cases out. It is then reported as skipped. */
#define SUITE_TEST_FOR(runs, function)                                                             \
    { #function, function, runs }
#define SUITE_TEST(function) SUITE_TEST_FOR(ON_ANY_DEVICE, function)

/* The program's exit status: 77 if the device is a GPU and there is none. */
int suite_main(int argc, char **argv, const suite_test *tests, int count);

const moe_device *suite_device(void);
const moe_memory_ops *suite_memory(void);
bool on_gpu(void);

/* Whatever the suite's device is, and in programs that are no suite. */
moe_device the_cpu(void);

/* The name of kernel 0 <= `kernel` < moe_kernel_count(). */
const char *kernel_name(int32_t kernel);

/* Zeroed host memory. It is never NULL; scratch memory is freed when the test ends. */
void *zeroed(size_t count, size_t size);
void *scratch(size_t count, size_t size);

/* False if the case is not to be run. */
bool case_begin(int32_t kernel, moe_format format, const char *title);
/* The same for the first kernel that the layer selects. */
bool case_begin_selected(const moe_desc *desc, const char *title);
void case_end(void);
void case_passed_over(int32_t kernel);

/* Names what the case does next, and gives it some seconds to do that. */
void step(const char *format, ...) PRINTF_LIKE(1);

/* Fails the step, or outside a case the test. Always false. */
bool complain(const char *format, ...) PRINTF_LIKE(1);

/* These are true if all is well, and complain if not. */
#define EXPECT(condition, ...) ((condition) ? true : complain(__VA_ARGS__))
bool succeeded(moe_status status);
bool refused(moe_status status, moe_status expected, const char *words);

/* Records how much of its tolerance a passing step used, for the summary. */
void note_share_of_tolerance(double share);

#endif
