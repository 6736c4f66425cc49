#include "files.h"
#include "console.h"
#include "moekit_experimental.h"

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

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A pipe, a device or standard output's own file is appended to: a rename would replace it. */
static bool is_special(const char *path) {
    struct stat facts, out;
    return stat(path, &facts) == 0 &&
           (!S_ISREG(facts.st_mode) ||
            (fstat(STDOUT_FILENO, &out) == 0 && same_file(&out, &facts)));
}

/* Follows links, so that a rename replaces the file and not the link. */
static bool resolve(const char *path, char target[PATH_MAX]) {
    return realpath(path, target) || snprintf(target, PATH_MAX, "%s", path) < PATH_MAX ||
           cannot_write(path, ENAMETOOLONG);
}

/* A rename asks only for the folder's permission, so the file's own are checked here. */
static bool may_write(const char *path) {
    struct stat facts;
    char target[PATH_MAX];
    if (stat(path, &facts) != 0) {
        if (errno != ENOENT)
            return cannot_write(path, errno);
        if (lstat(path, &facts) == 0)
            return FAIL("cannot write %s: it is a link to a file that does not exist", path);
    } else if (S_ISDIR(facts.st_mode)) {
        return cannot_write(path, EISDIR);
    } else if (!(facts.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH))) {
        /* access() would let root through. */
        return FAIL("cannot write %s: it is read-only", path);
    } else if (access(path, W_OK) != 0) {
        return cannot_write(path, errno);
    }
    if (path[strlen(path) - 1] == '/')
        return cannot_write(path, EISDIR);
    TRY(resolve(path, target));
    return is_special(path) || access(dirname(target), W_OK) == 0 || cannot_write(path, errno);
}

bool file_check(const char *path, const moe_checkpoint *checkpoint, const char *input) {
    struct stat written, read;
    if (moe_checkpoint_includes(checkpoint, path))
        return FAIL("cannot write %s: that would change the checkpoint being read", path);
    if (input && stat(path, &written) == 0 && stat(input, &read) == 0 && same_file(&written, &read))
        return FAIL("cannot write %s: it is also the input", path);
    return may_write(path);
}

/* Closes the file, and returns 0 or the first errno. */
static int write_pieces(FILE *file, const piece *pieces, int count, bool sync) {
    int error = 0;
    for (int i = 0; i < count && !error; i++)
        if (fwrite(pieces[i].data, 1, pieces[i].bytes, file) != pieces[i].bytes)
            error = errno;
    /* Or a crash soon after the rename could leave neither the old contents nor the new. */
    if (!error && sync && (fflush(file) != 0 || fsync(fileno(file)) != 0))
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
    TRY(may_write(path) && resolve(path, target));
    /* Not named after the target, whose name may already be as long as one can be. */
    const char *slash = strrchr(target, '/');
    (void)snprintf(temporary, sizeof temporary, "%.*smoekit-%d.partial",
                   slash ? (int)(slash + 1 - target) : 0, target, (int)getpid());
    FILE *file = in_place ? fopen(path, "ab") : create_like(temporary, target);
    if (!file)
        return cannot_write(path, errno);
    int error = write_pieces(file, pieces, count, !in_place);
    if (!in_place && !error && rename(temporary, target) != 0)
        error = errno;
    if (!in_place && error)
        (void)unlink(temporary);
    return !error || cannot_write(path, error);
}
