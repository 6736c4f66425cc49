/* A safetensors file is a 64-bit length, a JSON header of that length, and the tensors' bytes. */
#include "checkpoint/files/safetensors.h"
#include "config/json.h"
#include "core/numbers.h"

#include <stdlib.h>

enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

static const struct {
    const char *name;
    int bits;
} dtypes[] = {
    {"BF16", 16},   {"F16", 16},    {"F32", 32},        {"F8_E4M3", 8},     {"U8", 8},
    {"I32", 32},    {"I64", 64},    {"I8", 8},          {"F8_E8M0", 8},     {"F8_E5M2", 8},
    {"BOOL", 8},    {"I16", 16},    {"U16", 16},        {"U32", 32},        {"U64", 64},
    {"F64", 64},    {"C64", 64},    {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F4", 4},
    {"F6_E2M3", 6}, {"F6_E3M2", 6},
};

static bool read_count(const json_object *array, size_t index, int64_t *count) {
    const json_object *value = json_object_array_get_idx(array, index);
    *count = json_object_get_int64(value);
    return json_object_is_type(value, json_type_int) && *count >= 0;
}

/* Failures in the next three are the end of a sentence about the tensor. */
static moe_status read_dtype(json_object *value, moe_tensor *tensor, int64_t *bits) {
    const char *name = value ? json_object_get_string(value) : NULL;
    for (int i = 0; name && i < MOE_COUNT(dtypes); i++)
        if (strcmp(name, dtypes[i].name) == 0) {
            tensor->dtype = dtypes[i].name;
            *bits = dtypes[i].bits;
            return MOE_OK;
        }
    return MOE_FAIL(MOE_BAD_FILE, "has the unknown dtype %.40s", name ? name : "null");
}

static moe_status read_shape(const json_object *shape, moe_tensor *tensor, int64_t *bits) {
    if (!json_object_is_type(shape, json_type_array))
        return MOE_FAIL(MOE_BAD_FILE, "has no shape");
    if (moe_json_length(shape) > MOE_MAX_RANK)
        return MOE_FAIL(MOE_UNSUPPORTED, "has %zu dimensions, and the limit is %d",
                        moe_json_length(shape), MOE_MAX_RANK);
    tensor->rank = (int32_t)moe_json_length(shape);
    for (int i = 0; i < tensor->rank; i++)
        if (!read_count(shape, (size_t)i, &tensor->shape[i]) ||
            __builtin_mul_overflow(*bits, tensor->shape[i], bits))
            return MOE_FAIL(MOE_BAD_FILE, "has an impossible shape");
    return MOE_OK;
}

static moe_status read_tensor(const json_object *entry, moe_mapping data, moe_tensor *tensor) {
    const json_object *offsets = moe_json_member(entry, "data_offsets");
    int64_t bits = 0, begin = 0, end = 0;
    MOE_TRY(read_dtype(moe_json_member(entry, "dtype"), tensor, &bits));
    MOE_TRY(read_shape(moe_json_member(entry, "shape"), tensor, &bits));
    if (moe_json_length(offsets) != 2 || !read_count(offsets, 0, &begin) ||
        !read_count(offsets, 1, &end))
        return MOE_FAIL(MOE_BAD_FILE, "has no valid data_offsets");
    if (bits % 8 || end - begin != bits / 8)
        return MOE_FAIL(MOE_BAD_FILE, "has data_offsets of %lld bytes, but a shape of %lld",
                        (long long)(end - begin), (long long)(bits / 8));
    if ((uint64_t)end > data.size)
        return MOE_FAIL(MOE_BAD_FILE,
                        "ends %llu bytes past the end: the file is cut off, so download it again",
                        (unsigned long long)((uint64_t)end - data.size));
    tensor->data = data.bytes + begin;
    tensor->bytes = (size_t)(end - begin);
    return MOE_OK;
}

static moe_status read_tensors(moe_tensorfile *file, json_object *header, moe_mapping data) {
    file->tensors = calloc((size_t)json_object_object_length(header) + 1, sizeof *file->tensors);
    if (!file->tensors)
        return MOE_NO_MEMORY();
    json_object_iter member;
    json_object_object_foreachC(header, member) {
        if (strcmp(member.key, "__metadata__") == 0)
            continue;
        moe_named_tensor *next = &file->tensors[file->count++];
        next->name = strdup(member.key);
        if (!next->name)
            return MOE_NO_MEMORY();
        const moe_status status = read_tensor(member.val, data, &next->tensor);
        if (status != MOE_OK)
            return MOE_FAIL(status, "in %s, tensor %.200s %s", file->path, member.key,
                            moe_last_error());
    }
    return MOE_OK;
}

static int by_address(const void *left, const void *right) {
    const moe_tensor *a = &((const moe_named_tensor *)left)->tensor;
    const moe_tensor *b = &((const moe_named_tensor *)right)->tensor;
    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const moe_named_tensor *)left)->name, ((const moe_named_tensor *)right)->name);
}

static moe_status sort_tensors(moe_tensorfile *file) {
    moe_named_tensor *all = file->tensors;
    qsort(all, file->count, sizeof *all, by_address);
    for (size_t i = 1; i < file->count; i++)
        if ((const char *)all[i - 1].tensor.data + all[i - 1].tensor.bytes >
            (const char *)all[i].tensor.data)
            return MOE_FAIL(MOE_BAD_FILE, "in %s, tensors %.200s and %.200s overlap", file->path,
                            all[i - 1].name, all[i].name);
    qsort(all, file->count, sizeof *all, by_name);
    return MOE_OK;
}

static moe_status read_file(moe_tensorfile *file) {
    MOE_TRY(moe_file_map(file->path, &file->mapping));
    const moe_mapping whole = file->mapping;
    uint64_t length = 0;
    if (whole.size > sizeof length)
        memcpy(&length, whole.bytes, sizeof length);
    if (length == 0 || whole.bytes[sizeof length] != '{')
        return MOE_FAIL(MOE_BAD_FILE, "%s is not a safetensors file, or its download is incomplete",
                        file->path);
    if (length > MAX_HEADER_BYTES)
        return MOE_FAIL(MOE_BAD_FILE, "%s claims a header of %llu bytes, and the limit is %d",
                        file->path, (unsigned long long)length, MAX_HEADER_BYTES);
    const size_t start = sizeof length + (size_t)length;
    if (start > whole.size)
        return MOE_FAIL(MOE_BAD_FILE, "%s is cut off inside its header: download it again",
                        file->path);
    json_object *header = NULL;
    MOE_TRY(moe_json_parse(file->path, whole.bytes + sizeof length, (size_t)length, &header));
    const moe_status status =
        read_tensors(file, header, (moe_mapping){whole.bytes + start, whole.size - start});
    json_object_put(header);
    return status == MOE_OK ? sort_tensors(file) : status;
}

moe_status moe_tensorfile_open(const char *path, moe_tensorfile **file) {
    if (!path || !file)
        return MOE_FAIL(MOE_INVALID, "%s is NULL", path ? "file" : "path");
    *file = NULL;
    moe_tensorfile *opened = calloc(1, sizeof *opened);
    if (!opened)
        return MOE_NO_MEMORY();
    opened->path = strdup(path);
    const moe_status status = opened->path ? read_file(opened) : MOE_NO_MEMORY();
    if (status == MOE_OK)
        *file = opened;
    else
        moe_tensorfile_close(opened);
    return status;
}

const moe_named_tensor *moe_tensorfile_lookup(const moe_tensorfile *file, const char *name) {
    const moe_named_tensor key = {.name = (char *)name};
    return bsearch(&key, file->tensors, file->count, sizeof key, by_name);
}

moe_status moe_tensorfile_find(const moe_tensorfile *file, const char *name, moe_tensor *tensor) {
    if (!file || !name || !tensor)
        return MOE_FAIL(MOE_INVALID, "%s is NULL", !file ? "file" : !name ? "name" : "tensor");
    const moe_named_tensor *found = moe_tensorfile_lookup(file, name);
    if (!found)
        return MOE_FAIL(MOE_BAD_FILE, "%s has no tensor named %s", file->path, name);
    *tensor = found->tensor;
    return MOE_OK;
}

void moe_tensorfile_close(moe_tensorfile *file) {
    if (!file)
        return;
    for (size_t i = 0; i < file->count; i++)
        free(file->tensors[i].name);
    free(file->tensors);
    moe_file_unmap(&file->mapping);
    free(file->path);
    free(file);
}
