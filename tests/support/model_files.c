/* NOLINTNEXTLINE(bugprone-reserved-identifier): the switch for nftw */
#define _XOPEN_SOURCE 700

#include "support/model_files.h"
#include "config/words.h"
#include "support/unit.h"

#include <ftw.h>
#include <stdlib.h>
#include <sys/stat.h>

static void *granted(void *memory) {
    if (!memory)
        abort();
    return memory;
}

static char *double_quoted(const char *text) {
    char *copy = granted(strdup(text));
    for (char *c = copy; (c = strchr(c, '\''));)
        *c = '"';
    return copy;
}

json_object *parse_quoted(const char *text) {
    char *json = double_quoted(text);
    json_object *object = json_tokener_parse(json);
    free(json);
    if (!object)
        fail_msg("not JSON: %s", text);
    return object;
}

model_files files_create(const char *config) {
    const char *temporary = getenv("TMPDIR");
    model_files f = {.folder =
                         moe_path_join(temporary ? temporary : "/tmp", "mod\xc3\xa8le XXXXXX"),
                     .config = parse_quoted(config),
                     .config_name = "config.json",
                     .stem = "model"};
    assert_non_null(mkdtemp(f.folder.text));
    return f;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *where) {
    (void)facts, (void)kind, (void)where;
    return remove(path);
}

void files_destroy(model_files *f) {
    assert_int_equal(nftw(f->folder.text, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    json_object_put(f->config);
    while (f->count)
        free(f->tensors[--f->count].data);
    free(f->tensors);
}

void files_configure(model_files *f, const char *changes) {
    json_object *parsed = parse_quoted(changes);
    json_object_iter change;
    json_object_object_foreachC(parsed, change) {
        json_object_object_add(f->config, change.key, json_object_get(change.val));
    }
    json_object_put(parsed);
}

size_t tensor_bytes(const stored_tensor *t) {
    size_t bytes = moe_is_one_of("I64", t->dtype)        ? 8
                   : moe_is_one_of("I32|F32", t->dtype)  ? 4
                   : moe_is_one_of("BF16|F16", t->dtype) ? 2
                                                         : 1;
    for (int i = 0; i < t->shape.rank; i++)
        bytes *= (size_t)t->shape.size[i];
    return bytes;
}

stored_tensor *files_find(model_files *f, const char *name) {
    for (int i = 0; i < f->count; i++)
        if (strcmp(f->tensors[i].name, name) == 0)
            return &f->tensors[i];
    return NULL;
}

void files_remove(model_files *f, const char *name) {
    stored_tensor *t = files_find(f, name);
    if (!t) {
        fail_msg("no tensor %s", name);
        return;
    }
    free(t->data);
    memmove(t, t + 1, (size_t)(f->tensors + --f->count - t) * sizeof *t);
}

void *files_add(model_files *f, const char *dtype, extent shape, const char *name, ...) {
    stored_tensor t = {.dtype = dtype, .shape = shape};
    va_list arguments;
    va_start(arguments, name);
    (void)vsnprintf(t.name, sizeof t.name, name, arguments);
    va_end(arguments);
    if (files_find(f, t.name))
        files_remove(f, t.name);
    if (f->count == f->capacity) {
        f->capacity = 2 * f->capacity + 16;
        f->tensors = granted(realloc(f->tensors, (size_t)f->capacity * sizeof t));
    }
    t.data = granted(calloc(tensor_bytes(&t) + 1, 1));
    f->tensors[f->count++] = t;
    return t.data;
}

void files_rename(model_files *f, const char *from, const char *to) {
    for (int i = 0; i < f->count; i++) {
        const stored_tensor old = f->tensors[i];
        const char *at = strstr(old.name, from);
        if (at)
            (void)snprintf(f->tensors[i].name, sizeof old.name, "%.*s%s%s", (int)(at - old.name),
                           old.name, to, at + strlen(from));
    }
}

moe_path files_path(const model_files *f, const char *name) {
    moe_path path = moe_path_join(f->folder.text, name);
    for (char *c = path.text + strlen(f->folder.text) + 1; (c = strchr(c, '/')); *c++ = '/') {
        *c = 0;
        (void)mkdir(path.text, 0700);
    }
    return path;
}

static FILE *begin_file(const model_files *f, const char *name, const char *safetensors_header) {
    const moe_path path = files_path(f, name);
    FILE *file = granted(fopen(path.text, "wb"));
    if (safetensors_header) {
        const uint64_t length = strlen(safetensors_header);
        (void)fwrite(&length, sizeof length, 1, file);
        (void)fputs(safetensors_header, file);
    }
    return file;
}

void files_put(const model_files *f, const char *name, const void *bytes, size_t size) {
    FILE *file = begin_file(f, name, NULL);
    (void)fwrite(bytes, 1, size, file);
    assert_int_equal(fclose(file), 0);
}

void files_put_text(const model_files *f, const char *name, const char *quoted) {
    char *text = double_quoted(quoted);
    files_put(f, name, text, strlen(text));
    free(text);
}

void files_put_safetensors(const model_files *f, const char *name, const char *quoted_header,
                           size_t data_bytes) {
    char *header = double_quoted(quoted_header);
    FILE *file = begin_file(f, name, header);
    for (size_t i = 0; i < data_bytes; i++)
        (void)fputc((int)(i & 255), file);
    assert_int_equal(fclose(file), 0);
    free(header);
}

static void put_json(const model_files *f, const char *name, json_object *object) {
    const char *text = json_object_to_json_string(object);
    files_put(f, name, text, strlen(text));
}

static json_object *number_list(const int64_t *numbers, int count) {
    json_object *list = json_object_new_array();
    for (int i = 0; i < count; i++)
        json_object_array_add(list, json_object_new_int64(numbers[i]));
    return list;
}

/* Nothing is padded, so tensors land at every alignment. */
static void write_shard(const model_files *f, const char *name, int first, int end) {
    json_object *header = json_object_new_object();
    int64_t offsets[2] = {0, 0};
    for (const stored_tensor *t = f->tensors + first; t < f->tensors + end; t++) {
        json_object *entry = json_object_new_object();
        offsets[0] = offsets[1];
        offsets[1] += (int64_t)tensor_bytes(t);
        json_object_object_add(entry, "dtype", json_object_new_string(t->dtype));
        json_object_object_add(entry, "shape", number_list(t->shape.size, t->shape.rank));
        json_object_object_add(entry, "data_offsets", number_list(offsets, 2));
        json_object_object_add(header, t->name, entry);
    }
    FILE *file = begin_file(f, name, json_object_to_json_string(header));
    for (int i = first; i < end; i++)
        (void)fwrite(f->tensors[i].data, 1, tensor_bytes(&f->tensors[i]), file);
    assert_int_equal(fclose(file), 0);
    json_object_put(header);
}

void files_write(const model_files *f, int shards) {
    json_object *index = json_object_new_object(), *map = json_object_new_object();
    char name[96];
    put_json(f, f->config_name, f->config);
    json_object_object_add(index, "weight_map", map);
    for (int shard = 0; f->count && shard < shards; shard++) {
        const int first = f->count * shard / shards, end = f->count * (shard + 1) / shards;
        if (shards == 1)
            (void)snprintf(name, sizeof name, "%s.safetensors", f->stem);
        else
            (void)snprintf(name, sizeof name, "%s-%d-of-%d.safetensors", f->stem, shard + 1,
                           shards);
        write_shard(f, name, first, end);
        for (int i = first; i < end; i++)
            json_object_object_add(map, f->tensors[i].name, json_object_new_string(name));
    }
    (void)snprintf(name, sizeof name, "%s.safetensors.index.json", f->stem);
    if (shards > 1)
        put_json(f, name, index);
    json_object_put(index);
}

moe_status describe_model(const char *model, int32_t *index, moe_desc *desc) {
    moe_checkpoint *checkpoint = NULL;
    *desc = (moe_desc)MOE_DESC_INIT;
    MOE_TRY(moe_checkpoint_open(model, &checkpoint));
    const moe_status status = moe_checkpoint_describe(checkpoint, index, desc);
    moe_checkpoint_close(checkpoint);
    return status;
}

moe_status load_model(const char *model, int32_t index, const moe_desc *desc, moe_layer **layer) {
    moe_desc wanted = desc ? *desc : (moe_desc)MOE_DESC_INIT;
    moe_device cpu = MOE_DEVICE_INIT;
    moe_checkpoint *checkpoint = NULL;
    moe_layer *made = NULL;
    MOE_TRY(moe_device_query("cpu", &cpu));
    MOE_TRY(moe_checkpoint_open(model, &checkpoint));
    moe_status status = desc ? MOE_OK : moe_checkpoint_describe(checkpoint, &index, &wanted);
    (void)snprintf(wanted.backend, sizeof wanted.backend, "reference");
    if (status == MOE_OK)
        status = moe_layer_create(&wanted, &cpu, NULL, 0, &made);
    if (status == MOE_OK)
        status = moe_layer_load(made, checkpoint, index, NULL);
    moe_checkpoint_close(checkpoint);
    if (status == MOE_OK && layer)
        *layer = made;
    else
        moe_layer_destroy(made);
    return status;
}

/* Every family's required keys at once. */
static const char sizes[] =
    "{'num_hidden_layers': 6, 'hidden_size': 64, 'intermediate_size': 48, "
    "'moe_intermediate_size': 32, 'num_local_experts': 16, 'moe_num_experts': 16, "
    "'num_experts_per_tok': 2, 'moe_k': 2, 'moe_topk': 2, 'top_k_experts': 2, "
    "'shared_expert_intermediate_size': 80, 'moe_shared_expert_intermediate_size': 80, "
    "'num_layers': 6, 'ffn_hidden_size': 48, 'moe_top_k': 2, 'share_expert_dim': 80, "
    "'hybrid_override_pattern': 'M-E*EE', 'enable_moe_block': true}";

moe_status describe_family(const char *type, const char *changes, int32_t *index, moe_desc *desc) {
    model_files f = files_create(sizes);
    json_object_object_add(f.config, "model_type", type ? json_object_new_string(type) : NULL);
    if (type && moe_after(type, "granitemoes|granitemoeh|granitemoe_|minimax_m3"))
        files_configure(&f, "{'shared_intermediate_size': 80}");
    files_configure(&f, changes);
    files_write(&f, 0);
    const moe_status status = describe_model(f.folder.text, index, desc);
    files_destroy(&f);
    return status;
}
