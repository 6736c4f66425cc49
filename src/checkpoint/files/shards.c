#include "checkpoint/files/shards.h"
#include "checkpoint/files/folder.h"
#include "config/json.h"
#include "config/words.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct assignment {
    const char *tensor, *file;
} assignment;

static moe_status reserve(moe_shards *s, size_t tensors, size_t files) {
    s->listings = calloc(tensors + 1, sizeof *s->listings);
    s->shards = calloc(files + 1, sizeof *s->shards);
    return s->listings && s->shards ? MOE_OK : MOE_NO_MEMORY();
}

static moe_status add_shard(moe_shards *s, const char *name) {
    char *copy = s->shards[s->shard_count++].name = strdup(name);
    return copy ? MOE_OK : MOE_NO_MEMORY();
}

/* Lists a tensor as being in the latest shard. */
static moe_status add_tensor(moe_shards *s, const char *name) {
    moe_listing *listing = &s->listings[s->count++];
    *listing = (moe_listing){strdup(name), &s->shards[s->shard_count - 1]};
    return listing->name ? MOE_OK : MOE_NO_MEMORY();
}

static moe_status open_single(moe_shards *s, const char *name) {
    const moe_path path = moe_path_join(s->folder, name);
    moe_tensorfile *file = NULL;
    MOE_TRY(moe_tensorfile_open(path.text, &file));
    if (reserve(s, file->count, 1) != MOE_OK) {
        moe_tensorfile_close(file);
        return MOE_OUT_OF_MEMORY;
    }
    atomic_init(&s->shards[0].file, file);
    MOE_TRY(add_shard(s, name));
    for (size_t i = 0; i < file->count; i++)
        MOE_TRY(add_tensor(s, file->tensors[i].name));
    return MOE_OK;
}

/* Judged by the name alone: the Hub cache's files are links that do lead elsewhere. */
static bool stays_inside(const char *name) {
    return *name && !moe_after(name, "/|../") && !strstr(name, "/../");
}

static int by_file(const void *left, const void *right) {
    return strcmp(((const assignment *)left)->file, ((const assignment *)right)->file);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const moe_listing *)left)->name, ((const moe_listing *)right)->name);
}

static moe_status list_map(moe_shards *s, const char *path, json_object *map, assignment *all) {
    size_t count = 0, files = 0;
    json_object_iter member;
    json_object_object_foreachC(map, member) {
        if (!json_object_is_type(member.val, json_type_string))
            return MOE_FAIL(MOE_BAD_FILE, "%s gives no file name for %.200s", path, member.key);
        all[count] = (assignment){member.key, json_object_get_string(member.val)};
        if (!stays_inside(all[count].file))
            return MOE_FAIL(MOE_BAD_FILE, "%s names '%.200s', which is outside its folder", path,
                            all[count].file);
        count++;
    }
    qsort(all, count, sizeof *all, by_file);
    for (size_t i = 0; i < count; i++)
        files += i == 0 || by_file(&all[i - 1], &all[i]) != 0;
    MOE_TRY(reserve(s, count, files));
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || by_file(&all[i - 1], &all[i]) != 0)
            MOE_TRY(add_shard(s, all[i].file));
        MOE_TRY(add_tensor(s, all[i].tensor));
    }
    qsort(s->listings, count, sizeof *s->listings, by_name);
    return MOE_OK;
}

static moe_status list_index(moe_shards *s, const char *path, const json_object *index) {
    json_object *map = moe_json_member(index, "weight_map");
    if (!json_object_is_type(map, json_type_object))
        return MOE_FAIL(MOE_BAD_FILE, "%s has no weight_map", path);
    assignment *all = calloc((size_t)json_object_object_length(map) + 1, sizeof *all);
    const moe_status status = all ? list_map(s, path, map, all) : MOE_NO_MEMORY();
    free(all);
    return status;
}

static moe_status open_index(moe_shards *s, const char *name) {
    const moe_path path = moe_path_join(s->folder, name);
    json_object *index = NULL;
    MOE_TRY(moe_json_read(path.text, &index));
    const moe_status status = list_index(s, path.text, index);
    json_object_put(index);
    return status;
}

moe_status moe_shards_open(const char *folder, const char *stem, moe_shards *shards) {
    char single[64], index[64], numbered[64];
    moe_path found;
    *shards = (moe_shards){.folder = folder};
    (void)snprintf(single, sizeof single, "%s.safetensors", stem);
    (void)snprintf(index, sizeof index, "%s.safetensors.index.json", stem);
    (void)snprintf(numbered, sizeof numbered, "%s*-of-*.safetensors", stem);
    if (moe_folder_has(folder, single))
        return open_single(shards, single);
    if (moe_folder_has(folder, index))
        return open_index(shards, index);
    if (moe_folder_match(folder, numbered, &found))
        return MOE_FAIL(MOE_BAD_FILE, "%s has shards such as %s, but no %s: download that too",
                        folder, found.text, index);
    /* AutoGPTQ names its file after the settings. */
    if (moe_folder_match(folder, "gptq_model-*.safetensors", &found) == 1)
        return open_single(shards, found.text);
    MOE_TRY(moe_refuse_other_weights(folder));
    return MOE_FAIL(MOE_BAD_FILE, "%s has no weights: neither %s nor %s is there", folder, single,
                    index);
}

moe_status moe_shards_open_named(const char *folder, const char *name, moe_shards *shards) {
    *shards = (moe_shards){.folder = folder};
    const char *fault = !moe_ends_with(name, ".safetensors|.safetensors.index.json")
                            ? "is neither a safetensors file nor an index of them"
                        : !stays_inside(name)           ? "is outside that folder"
                        : !moe_folder_has(folder, name) ? "is not there"
                                                        : NULL;
    if (fault)
        return MOE_FAIL(MOE_BAD_FILE,
                        "the config in %s has transformers_weights '%.200s', which %s", folder,
                        name, fault);
    return moe_ends_with(name, ".json") ? open_index(shards, name) : open_single(shards, name);
}

void moe_shards_close(moe_shards *shards) {
    for (size_t i = 0; i < shards->count; i++)
        free(shards->listings[i].name);
    for (size_t i = 0; i < shards->shard_count; i++) {
        free(shards->shards[i].name);
        moe_tensorfile_close(shards->shards[i].file);
    }
    free(shards->listings);
    free(shards->shards);
    *shards = (moe_shards){0};
}

static moe_status open_shard(const char *folder, moe_shard *shard) {
    moe_tensorfile *file = NULL, *none = NULL;
    const moe_path path = moe_path_join(folder, shard->name);
    if (!moe_folder_has(folder, shard->name))
        return MOE_FAIL(MOE_BAD_FILE, "the shard %.200s is missing from %s: download it",
                        shard->name, folder);
    MOE_TRY(moe_tensorfile_open(path.text, &file));
    if (!atomic_compare_exchange_strong(&shard->file, &none, file))
        moe_tensorfile_close(file);
    return MOE_OK;
}

moe_status moe_shards_tensor(const moe_shards *shards, size_t position,
                             const moe_named_tensor **tensor) {
    const moe_listing *listing = &shards->listings[position];
    if (!listing->shard->file)
        MOE_TRY(open_shard(shards->folder, listing->shard));
    const moe_tensorfile *file = listing->shard->file;
    *tensor = moe_tensorfile_lookup(file, listing->name);
    if (!*tensor)
        return MOE_FAIL(MOE_BAD_FILE, "%s has no tensor named %.200s, though the index says so",
                        file->path, listing->name);
    return MOE_OK;
}
