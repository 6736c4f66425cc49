/* Failures: a status for the program and a sentence for its user. */
#ifndef MOE_CORE_ERROR_H
#define MOE_CORE_ERROR_H

#include "moekit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sets the thread's sentence. The arguments may include moe_last_error(), to add context. */
void moe_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A macro, so that compilers and analyzers see which status comes back. */
#define MOE_FAIL(status, ...) (moe_set_error(__VA_ARGS__), (status))

#define MOE_TRY(expression)                                                                        \
    do {                                                                                           \
        const moe_status try_status = (expression);                                                \
        if (try_status != MOE_OK)                                                                  \
            return try_status;                                                                     \
    } while (0)

/* Checks a caller's size-tagged struct and copies it into `ours`, of `size` bytes. The tail that an
 * older caller lacks becomes zero. So a new field is zero wherever its feature is unused, both in
 * the initializer and in normal form. */
moe_status moe_struct_read(const char *type, const void *theirs, void *ours, size_t size);

/* The reverse: fills the caller's struct and keeps its size tag. If that is too short for a field
 * that is set, nothing is written. The padding of `ours` is zero. */
moe_status moe_struct_write(const char *type, void *theirs, const void *ours, size_t size);

#ifdef __cplusplus
}
#endif
#endif
