#include "files.h"
#include "console.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool cannot_write(const char *path, int error) {
    return FAIL("cannot write %s: %s", path, strerror(error));
}

/* A pipe, a device or standard output's own file is appended to: a rename would replace it. */
static bool is_special(const char *path) {
    struct stat facts, out;
    return stat(path, &facts) == 0 &&
           (!S_ISREG(facts.st_mode) || (fstat(STDOUT_FILENO, &out) == 0 &&
                                        out.st_dev == facts.st_dev && out.st_ino == facts.st_ino));
}

/* Follows links, so that a rename replaces the file and not the link. */
static bool resolve(const char *path, char target[PATH_MAX]) {
    return realpath(path, target) || snprintf(target, PATH_MAX, "%s", path) < PATH_MAX ||
           cannot_write(path, ENAMETOOLONG);
}

bool file_check(const char *path) {
    struct stat facts;
    char target[PATH_MAX];
    if (stat(path, &facts) == 0 && S_ISDIR(facts.st_mode))
        return cannot_write(path, EISDIR);
    TRY(resolve(path, target));
    return access(is_special(path) ? path : dirname(target), W_OK) == 0 ||
           cannot_write(path, errno);
}

/* Closes the file, and returns 0 or the first errno. */
static int write_pieces(FILE *file, const piece *pieces, int count) {
    int error = 0;
    for (int i = 0; i < count && !error; i++)
        if (fwrite(pieces[i].data, 1, pieces[i].bytes, file) != pieces[i].bytes)
            error = errno;
    return fclose(file) != 0 && !error ? errno : error;
}

/* A file that replaces a private one must be private too, before anything is written to it. */
static FILE *create_like(const char *path, const char *older) {
    struct stat facts;
    FILE *file = fopen(path, "wbx");
    if (file && stat(older, &facts) == 0)
        (void)fchmod(fileno(file), facts.st_mode & ACCESSPERMS);
    return file;
}

bool file_save(const char *path, const piece *pieces, int count) {
    char target[PATH_MAX], temporary[PATH_MAX + 32];
    const bool in_place = is_special(path);
    TRY(resolve(path, target));
    (void)snprintf(temporary, sizeof temporary, "%s.%d.partial", target, (int)getpid());
    FILE *file = in_place ? fopen(path, "ab") : create_like(temporary, target);
    if (!file)
        return cannot_write(path, errno);
    int error = write_pieces(file, pieces, count);
    if (!in_place && !error && rename(temporary, target) != 0)
        error = errno;
    if (!in_place && error)
        (void)unlink(temporary);
    return !error || cannot_write(path, error);
}
