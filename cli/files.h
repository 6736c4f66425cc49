/* Writing a file whole or not at all. */
#ifndef CLI_FILES_H
#define CLI_FILES_H

#include "moekit.h"

typedef struct piece {
    const void *data;
    size_t bytes;
} piece;

/* Refuses, before the work is done, a path that file_save could not write, or whose writing would
 * change the checkpoint or the `input` file. Either of those may be NULL. */
bool file_check(const char *path, const moe_checkpoint *checkpoint, const char *input);

/* On failure, whatever was at `path` is still there. */
bool file_save(const char *path, const piece *pieces, int count);

#endif
