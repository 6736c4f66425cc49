/* The input is a safetensors file. If it starts with '{', it is a header, ended by a line break,
 * whose length is filled in: otherwise few mutations would get past that length. */
#include "checkpoint/files/safetensors.h"
#include "support/model_files.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *end = size && data[0] == '{' ? memchr(data, '\n', size) : NULL;
    const uint64_t length = end ? (uint64_t)(end - data) : 0;
    const size_t prefix = end ? sizeof length : 0;
    uint8_t *bytes = malloc(prefix + size + 1);
    if (!bytes)
        abort();
    memcpy(bytes, &length, prefix);
    memcpy(bytes + prefix, data, size);
    model_files f = files_create("{}");
    const moe_path path = files_path(&f, "input");
    files_put(&f, "input", bytes, prefix + size);
    free(bytes);

    /* Sanitizers do not see overruns inside a mapping's last page, so bounds are checked here. */
    moe_tensorfile *file = NULL;
    const size_t count = moe_tensorfile_open(path.text, &file) == MOE_OK ? file->count : 0;
    for (size_t i = 0; i < count; i++) {
        moe_tensor t;
        if (moe_tensorfile_find(file, file->tensors[i].name, &t) != MOE_OK)
            abort();
        const size_t offset = (size_t)((const char *)t.data - file->mapping.bytes);
        if (offset > file->mapping.size || t.bytes > file->mapping.size - offset)
            abort();
    }
    moe_tensorfile_close(file);
    files_destroy(&f);
    return 0;
}
