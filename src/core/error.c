#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { SENTENCE_BYTES = 1024, LARGEST_STRUCT = 4096 };

static _Thread_local char last_error[SENTENCE_BYTES];

const char *moe_last_error(void) {
    return last_error;
}

const char *moe_version(void) {
    return MOE_VERSION;
}

/* The length of the printable UTF-8 character at `text`, or 0 if there is none. */
static int printable_length(const unsigned char *text) {
    static const uint32_t least[] = {0, 0, 0xa0, 0x800,
                                     0x10000}; /* U+0080 to U+009F are controls */
    if (*text < 0x80)
        return *text >= ' ' && *text != 0x7f;
    const int length = *text < 0xc0 || *text > 0xf4 ? 0 : 2 + (*text >= 0xe0) + (*text >= 0xf0);
    uint32_t code = *text & 0x7fU >> length;
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    const bool surrogate = code >= 0xd800 && code < 0xe000;
    return code >= least[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

void moe_set_error(const char *format, ...) {
    char sentence[SENTENCE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    /* Sentences quote strangers' files, cut anywhere, and end up on terminals and in JSON. */
    for (unsigned char *c = (unsigned char *)sentence; *c;) {
        const int length = printable_length(c);
        if (!length)
            *c++ = '?';
        c += length;
    }
    memcpy(last_error, sentence, sizeof last_error);
}

/* Every size that a struct had in a release. A release adds a row for each struct that it grew. */
static const struct {
    const char *type;
    size_t size;
} released[] = {{"moe_desc", 216},       {"moe_device", 120},  {"moe_verdict", 304},
                {"moe_matrix", 96},      {"moe_router", 72},   {"moe_call", 120},
                {"moe_collectives", 48}, {"moe_parallel", 40}, {"moe_rank_part", 48}};

static bool was_released(const char *type, size_t size) {
    for (size_t i = 0; i < sizeof released / sizeof *released; i++)
        if (released[i].size == size && strcmp(released[i].type, type) == 0)
            return true;
    return false;
}

static moe_status read_tag(const char *type, const void *theirs, size_t size, size_t *tag) {
    if (!theirs)
        return MOE_FAIL(MOE_INVALID, "the %s is NULL", type);
    memcpy(tag, theirs, sizeof *tag);
    if (*tag < size ? !was_released(type, *tag) : *tag > LARGEST_STRUCT)
        return MOE_FAIL(MOE_INVALID, "%s.size is %zu, not %zu: start from its initializer", type,
                        *tag, size);
    return MOE_OK;
}

/* Copies between two sizes of a struct, unless a byte that is set would not fit. */
static bool copy_fields(void *to, size_t to_size, const void *from, size_t from_size) {
    for (size_t i = to_size; i < from_size; i++)
        if (((const unsigned char *)from)[i])
            return false;
    const size_t common = from_size < to_size ? from_size : to_size;
    memcpy(to, from, common);
    memset((unsigned char *)to + common, 0, to_size - common);
    memcpy(to, &to_size, sizeof to_size);
    return true;
}

moe_status moe_struct_read(const char *type, const void *theirs, void *ours, size_t size) {
    size_t tag = 0;
    MOE_TRY(read_tag(type, theirs, size, &tag));
    if (!copy_fields(ours, size, theirs, tag))
        return MOE_FAIL(MOE_UNSUPPORTED, "the %s sets a field that moekit %s does not have", type,
                        MOE_VERSION);
    return MOE_OK;
}

moe_status moe_struct_write(const char *type, void *theirs, const void *ours, size_t size) {
    size_t tag = 0;
    MOE_TRY(read_tag(type, theirs, size, &tag));
    if (!copy_fields(theirs, tag, ours, size))
        return MOE_FAIL(MOE_UNSUPPORTED,
                        "this needs a field that the program's %s does not have: rebuild the "
                        "program with the headers of moekit %s",
                        type, MOE_VERSION);
    return MOE_OK;
}
