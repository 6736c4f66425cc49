/* Files, as they arrive from a download. */
#ifndef MOE_CHECKPOINT_FILES_FILE_H
#define MOE_CHECKPOINT_FILES_FILE_H

#include "config/json.h"

typedef struct moe_mapping {
    const char *bytes;
    size_t size;
} moe_mapping;

/* Maps a regular file. One that is empty, or plainly neither JSON nor safetensors, is refused with
 * what to do about it. */
moe_status moe_file_map(const char *path, moe_mapping *mapping);
void moe_file_unmap(moe_mapping *mapping);

/* As moe_json_parse, of a file. */
moe_status moe_json_read(const char *path, json_object **object);

/* Fails with errno's reason for not reading `path`. */
moe_status moe_system_failure(const char *path);

#endif
