/* Stands in for cmocka, which a cross compiler does not come with. The first failure ends the
 * program. */
#ifndef MOE_TESTS_NEON_CMOCKA_H
#define MOE_TESTS_NEON_CMOCKA_H

#include <stdio.h>
#include <stdlib.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

#define cmocka_unit_test(function)                                                                 \
    { #function, function }

#define fail_msg(...) (printf("FAILED: " __VA_ARGS__), printf("\n"), exit(EXIT_FAILURE))

#define cmocka_run_group_tests(tests, setup, teardown)                                             \
    run_tests(tests, sizeof(tests) / sizeof((tests)[0]))

static inline int run_tests(const struct CMUnitTest *tests, size_t count) {
    for (size_t i = 0; i < count; i++) {
        printf("  %s\n", tests[i].name);
        tests[i].run(NULL);
    }
    return EXIT_SUCCESS;
}

#endif
