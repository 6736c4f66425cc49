#include "checkpoint/files/file.h"
#include "core/numbers.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* What users have in place of the file that they meant to download. */
static const struct {
    const char *magic, *explanation;
} impostors[] = {
    {"version https://git-lfs", "is a Git LFS pointer, not the file itself: run `git lfs pull`"},
    {"GGUF", "is a GGUF file: use the model's safetensors release"},
    {"<!DOCTYPE", "is a web page: download the raw file"},
    {"<!doctype", "is a web page: download the raw file"},
    {"PK\3\4", "is a zip archive or a PyTorch pickle: use the model's safetensors release"},
};

static moe_status refuse_impostor(const char *path, const moe_mapping *mapping) {
    for (int i = 0; i < MOE_COUNT(impostors); i++) {
        const size_t length = strlen(impostors[i].magic);
        if (mapping->size >= length && memcmp(mapping->bytes, impostors[i].magic, length) == 0)
            return MOE_FAIL(MOE_BAD_FILE, "%s %s", path, impostors[i].explanation);
    }
    return MOE_OK;
}

moe_status moe_system_failure(const char *path) {
    const int code = errno;
    char reason[128] = "";
    (void)strerror_r(code, reason, sizeof reason);
    return MOE_FAIL(code == ENOMEM ? MOE_OUT_OF_MEMORY : MOE_BAD_FILE, "cannot read %s: %s", path,
                    reason);
}

static moe_status map_descriptor(const char *path, int descriptor, moe_mapping *mapping) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return moe_system_failure(path);
    if (!S_ISREG(facts.st_mode))
        return MOE_FAIL(MOE_BAD_FILE, "%s is not a regular file", path);
    if (facts.st_size == 0)
        return MOE_FAIL(MOE_BAD_FILE, "%s is empty: download it again", path);
    void *bytes = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED)
        return moe_system_failure(path);
    *mapping = (moe_mapping){bytes, (size_t)facts.st_size};
    return MOE_OK;
}

/* A snapshot that is copied out of the Hub cache keeps its links, and loses what they lead to. */
static moe_status open_failure(const char *path) {
    struct stat facts;
    if (errno != ENOENT || lstat(path, &facts) != 0)
        return moe_system_failure(path);
    return MOE_FAIL(MOE_BAD_FILE,
                    "%s is a link that leads nowhere: download the file, or copy it with `cp -L`",
                    path);
}

moe_status moe_file_map(const char *path, moe_mapping *mapping) {
    *mapping = (moe_mapping){0};
    /* Without O_NONBLOCK, opening a named pipe waits for a writer. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return open_failure(path);
    moe_status status = map_descriptor(path, descriptor, mapping);
    close(descriptor);
    if (status == MOE_OK)
        status = refuse_impostor(path, mapping);
    if (status != MOE_OK)
        moe_file_unmap(mapping);
    return status;
}

void moe_file_unmap(moe_mapping *mapping) {
    if (mapping->bytes)
        munmap((void *)mapping->bytes, mapping->size);
    *mapping = (moe_mapping){0};
}

moe_status moe_json_read(const char *path, json_object **object) {
    moe_mapping file;
    MOE_TRY(moe_file_map(path, &file));
    const moe_status status = moe_json_parse(path, file.bytes, file.size, object);
    moe_file_unmap(&file);
    return status;
}
