/* A checkpoint that a test builds in memory, damages as it likes, and writes to a folder.
 * JSON is given with single quotes. */
#ifndef MOE_TESTS_SUPPORT_MODEL_FILES_H
#define MOE_TESTS_SUPPORT_MODEL_FILES_H

#include "checkpoint/files/folder.h"
#include "config/json.h"
#include "support/chance.h"

#define PRINTS(first) __attribute__((format(printf, (first), (first) + 1)))

typedef struct extent {
    int rank;
    int64_t size[4];
} extent;

#define SHAPE(...) ((extent){MOE_COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})
#define SCALAR ((extent){0})

typedef struct stored_tensor {
    char name[128];
    const char *dtype;
    extent shape;
    uint8_t *data;
} stored_tensor;

typedef struct model_files {
    moe_path folder;
    json_object *config;
    const char *config_name, *stem; /* config.json and model, unless changed */
    stored_tensor *tensors;
    int count, capacity;
} model_files;

/* Makes a temporary folder, with a space and an accent in its name. */
model_files files_create(const char *config);
void files_destroy(model_files *f);

json_object *parse_quoted(const char *text);

/* Replaces the config's keys by those of `changes`. */
void files_configure(model_files *f, const char *changes);

size_t tensor_bytes(const stored_tensor *t);

/* Adds a tensor of zeros, or replaces the one of that name, and returns its data. */
void *files_add(model_files *f, const char *dtype, extent shape, const char *name, ...) PRINTS(4);
stored_tensor *files_find(model_files *f, const char *name); /* or NULL */
void files_remove(model_files *f, const char *name);
void files_rename(model_files *f, const char *from, const char *to); /* within every name */

/* Writes the config, and the tensors: in one file if `shards` is 1, else with an index. */
void files_write(const model_files *f, int shards);

/* Other files of the folder. Missing parents are made. */
moe_path files_path(const model_files *f, const char *name);
void files_put(const model_files *f, const char *name, const void *bytes, size_t size);
void files_put_text(const model_files *f, const char *name, const char *quoted);
void files_put_safetensors(const model_files *f, const char *name, const char *quoted_header,
                           size_t data_bytes);

/* Opens `model` and describes layer `*index`. */
moe_status describe_model(const char *model, int32_t *index, moe_desc *desc);

/* The same for a config of this model_type (or of none) that has every family's sizes. */
moe_status describe_family(const char *type, const char *changes, int32_t *index, moe_desc *desc);

/* Opens `model` and loads its layer `index` on the reference back end: as `desc` if that is not
 * NULL, else as the checkpoint describes it. `layer` may be NULL, to discard the result. */
moe_status load_model(const char *model, int32_t index, const moe_desc *desc, moe_layer **layer);

#endif
