#include "console.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

static bool bar_shown;

void complain(const char *format, ...) {
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    for (char *c = line; *c; c++)
        if (iscntrl((unsigned char)*c))
            *c = '?';
    progress_hide();
    (void)fflush(stdout);
    (void)fprintf(stderr, "moekit: %s\n", line);
}

void *allocate(size_t bytes) {
    void *memory = NULL;
    if (posix_memalign(&memory, bytes < HUGE_PAGE ? 256 : HUGE_PAGE, bytes ? bytes : 1) != 0) {
        complain("out of host memory for %zu bytes", bytes);
        return NULL;
    }
    /* As the library's weights are, so that the bandwidth measured here is a fair ceiling. */
    if (bytes >= HUGE_PAGE)
        (void)madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void progress_show(int done, int total, const char *label) {
    static const char full[] = "########################";
    const int width = (int)sizeof full - 1;
    if (!isatty(STDERR_FILENO))
        return;
    (void)fprintf(stderr, "\r\033[K[%-*.*s] %d/%d %.40s", width, width * done / total, full, done,
                  total, label);
    bar_shown = true;
}

void progress_hide(void) {
    if (bar_shown)
        (void)fputs("\r\033[K", stderr);
    bar_shown = false;
}
