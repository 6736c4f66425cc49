#include "moekit_experimental.h"
#include "support/model_files.h"
#include "support/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME "t.safetensors"
#define ONE(dtype, shape, offsets)                                                                 \
    "{'a': {'dtype': " dtype ", 'shape': " shape ", 'data_offsets': " offsets "}}"

static model_files files;
static moe_path path;

static int set_up(void **state) {
    (void)state;
    files = files_create("{}");
    path = files_path(&files, NAME);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    files_destroy(&files);
    return 0;
}

static moe_status try_open(const char *name) {
    moe_tensorfile *file = NULL;
    const moe_status status = moe_tensorfile_open(name, &file);
    assert_int_equal(file != NULL, status == MOE_OK);
    moe_tensorfile_close(file);
    return status;
}

static void tensors_are_found_by_name(void **state) {
    (void)state;
    moe_tensorfile *file = NULL;
    moe_tensor t;
    files_put_safetensors(&files, NAME,
                          "{'__metadata__': {'format': 'pt'},"
                          " 'b': {'dtype': 'BF16', 'shape': [2, 3], 'data_offsets': [5, 17]},"
                          " 'empty': {'dtype': 'F32', 'shape': [0, 9], 'data_offsets': [5, 5]},"
                          " 'nibbles': {'dtype': 'F4', 'shape': [2], 'data_offsets': [4, 5]},"
                          " '\\u00e9': {'dtype': 'F32', 'shape': [], 'data_offsets': [0, 4]}}   ",
                          17);
    ASSERT_OK(moe_tensorfile_open(path.text, &file));
    ASSERT_OK(moe_tensorfile_find(file, "b", &t));
    assert_string_equal(t.dtype, "BF16");
    assert_true(t.rank == 2 && t.shape[0] == 2 && t.shape[1] == 3 && t.bytes == 12);
    assert_int_equal(*(const uint8_t *)t.data, 5);
    ASSERT_OK(moe_tensorfile_find(file, "\xc3\xa9", &t));
    assert_true(t.rank == 0 && t.bytes == 4);
    ASSERT_OK(moe_tensorfile_find(file, "empty", &t));
    assert_int_equal(t.bytes, 0);
    ASSERT_REFUSED(moe_tensorfile_find(file, "__metadata__", &t), MOE_BAD_FILE, "no tensor named");
    ASSERT_REFUSED(moe_tensorfile_find(file, NULL, &t), MOE_INVALID, "name is NULL");
    moe_tensorfile_close(file);
}

static void bad_headers_are_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {ONE("'F33'", "[2]", "[0, 8]"), "unknown dtype F33"},
        {ONE("null", "[2]", "[0, 8]"), "unknown dtype"},
        {ONE("'F32'", "2", "[0, 8]"), "no shape"},
        {ONE("'F32'", "[-2]", "[0, 8]"), "impossible shape"},
        {ONE("'F32'", "[2.5]", "[0, 8]"), "impossible shape"},
        {ONE("'F32'", "[4294967296, 4294967296]", "[0, 0]"), "impossible shape"},
        {ONE("'F32'", "[18446744073709551618]", "[0, 8]"), "impossible shape"},
        {ONE("'F32'", "[2]", "[0]"), "data_offsets"},
        {ONE("'F32'", "[2]", "[-8, 0]"), "data_offsets"},
        {ONE("'F32'", "[2]", "[8, 0]"), "data_offsets"},
        {ONE("'F32'", "[2]", "[0, 9]"), "data_offsets of 9 bytes"},
        {ONE("'F4'", "[3]", "[0, 1]"), "data_offsets"},
        {ONE("'F32'", "[2]", "[9, 17]"), "cut off"},
        {ONE("'U8'", "[1]", "[9223372036854775806, 9223372036854775807]"), "cut off"},
        {"{'a': 3}", "tensor a"},
        {"{'a': {'dtype': 'U8', 'shape': [9], 'data_offsets': [0, 9]},"
         " 'b': {'dtype': 'U8', 'shape': [8], 'data_offsets': [8, 16]}}",
         "a and b overlap"},
        {"{'a': {", "cut off"},
        {"{} {}", "not valid"},
        {"[]", "not a safetensors file"},
        {"", "not a safetensors file"},
        {"{'\\u001b[2J\\n': 1}", "tensor ?[2J? "},
        {"{'\\u009b2J\\u00e9\\u6a21\\ud83d\\ude00': 1}", "tensor ??2J\u00e9\u6a21\U0001f600 "},
        {"{'\x9b \xc0\x9b \xed\xa0\x80 \xf5\x80 \xe6\xa8': 1}", "tensor ? ?? ??? ?? ?? "},
    };
    for (int i = 0; i < MOE_COUNT(cases); i++) {
        files_put_safetensors(&files, NAME, cases[i][0], 16);
        ASSERT_REFUSED(try_open(path.text), MOE_BAD_FILE, cases[i][1]);
    }
}

static void a_file_cut_anywhere_is_refused(void **state) {
    (void)state;
    struct stat facts;
    files_put_safetensors(&files, NAME, ONE("'F32'", "[4]", "[0, 16]"), 16);
    ASSERT_OK(try_open(path.text));
    assert_int_equal(stat(path.text, &facts), 0);
    for (off_t size = facts.st_size - 1; size >= 0; size--) {
        assert_int_equal(truncate(path.text, size), 0);
        ASSERT_REFUSED(try_open(path.text), MOE_BAD_FILE, "download");
    }
}

static void other_files_are_recognised(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"},
        {"GGUF\3", "GGUF"},
        {"PK\3\4 archive/data.pkl", "pickle"},
        {"<!DOCTYPE html>", "web page"},
    };
    for (int i = 0; i < MOE_COUNT(cases); i++) {
        files_put_text(&files, NAME, cases[i][0]);
        ASSERT_REFUSED(try_open(path.text), MOE_BAD_FILE, cases[i][1]);
    }
    const moe_path pipe = files_path(&files, "pipe"), absent = files_path(&files, "absent");
    assert_int_equal(mkfifo(pipe.text, 0600), 0);
    ASSERT_REFUSED(try_open(pipe.text), MOE_BAD_FILE, "not a regular file");
    ASSERT_REFUSED(try_open(files.folder.text), MOE_BAD_FILE, "not a regular file");
    ASSERT_REFUSED(try_open(absent.text), MOE_BAD_FILE, "No such file");
    ASSERT_REFUSED(try_open(NULL), MOE_INVALID, "path is NULL");
}

static void put_repeated(const char *piece, size_t count) {
    const size_t length = strlen(piece);
    char *header = calloc(length * count + 16, 1);
    if (!header)
        abort();
    char *end = header + snprintf(header, 16, "{'a': [");
    for (size_t i = 0; i < count * length; i++)
        end[i] = piece[i % length];
    files_put_safetensors(&files, NAME, header, 0);
    free(header);
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
size_t __sanitizer_get_heap_size(void) __attribute__((weak));

/* A sanitizer's allocator cannot run under the cap, and goes without. */
static moe_status open_in_64_mib(void) {
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_DATA, &usual), 0);
    const rlim_t cap = __sanitizer_get_heap_size ? usual.rlim_cur : 64L << 20;
    assert_int_equal(setrlimit(RLIMIT_DATA, &(struct rlimit){cap, usual.rlim_max}), 0);
    const moe_status status = try_open(path.text);
    assert_int_equal(setrlimit(RLIMIT_DATA, &usual), 0);
    return status;
}

static void refuse_repeated(const char *piece, size_t count, const char *words) {
    put_repeated(piece, count);
    ASSERT_REFUSED(open_in_64_mib(), MOE_UNSUPPORTED, words);
}

static void limits_are_stated(void **state) {
    (void)state;
    files_put_safetensors(&files, NAME, ONE("'U8'", "[1,1,1,1,1,1,1,1,1]", "[0, 1]"), 1);
    ASSERT_REFUSED(try_open(path.text), MOE_UNSUPPORTED, "the limit is 8");
    files_put(&files, NAME, "\xff\xff\xff\xff\xff\xff\xff\xff{}", 10);
    ASSERT_REFUSED(open_in_64_mib(), MOE_BAD_FILE, "the limit is 100000000");
    refuse_repeated("[", MOE_JSON_MAX_DEPTH, "64 levels");
    refuse_repeated("{},", MOE_JSON_MAX_OBJECTS, "500000 JSON objects");
    refuse_repeated("0,", MOE_JSON_MAX_VALUES, "4000000 values");
}

static void lack_of_memory_is_not_blamed_on_the_file(void **state) {
    (void)state;
    if (__sanitizer_get_heap_size)
        skip();
    put_repeated("{},", MOE_JSON_MAX_OBJECTS - 1);
    ASSERT_REFUSED(open_in_64_mib(), MOE_OUT_OF_MEMORY, "out of host memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_are_found_by_name),
        cmocka_unit_test(bad_headers_are_refused),
        cmocka_unit_test(a_file_cut_anywhere_is_refused),
        cmocka_unit_test(other_files_are_recognised),
        cmocka_unit_test(limits_are_stated),
        cmocka_unit_test(lack_of_memory_is_not_blamed_on_the_file),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
