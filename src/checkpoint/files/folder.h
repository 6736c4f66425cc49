/* Finding a model's folder, and files in it. */
#ifndef MOE_CHECKPOINT_FILES_FOLDER_H
#define MOE_CHECKPOINT_FILES_FOLDER_H

#include "checkpoint/files/file.h"

#include <limits.h>

typedef struct moe_path {
    char text[PATH_MAX];
} moe_path;

/* Resolves a folder, a config file or a Hub name. `folder` is absolute. */
moe_status moe_locate(const char *model, moe_path *folder, moe_path *config);

/* A path that does not fit comes out empty, and so names no file. */
moe_path moe_path_join(const char *folder, const char *name);

/* A dangling link counts, so that reading it reports what is wrong. */
bool moe_folder_has(const char *folder, const char *name);

/* Counts the entries that match a shell pattern, and gives the name of one. */
int moe_folder_match(const char *folder, const char *pattern, moe_path *name);

/* Fails, saying what to do, if the folder holds weights in a form that cannot be read. */
moe_status moe_refuse_other_weights(const char *folder);

#endif
