/* An open checkpoint: its files, before anything is made of them.
 *
 *     files/    folders, JSON, safetensors and shards
 *     config/   what the config says of the family's block
 *     survey.c  holds that against the tensors; load.c then packs what was found */
#ifndef MOE_CHECKPOINT_CHECKPOINT_H
#define MOE_CHECKPOINT_CHECKPOINT_H

#include "checkpoint/files/folder.h"
#include "checkpoint/files/shards.h"
#include "config/json.h"
#include "moekit_experimental.h"

struct moe_checkpoint {
    moe_path folder, config_path;
    json_object *config;
    bool native; /* Mistral's params.json, rather than a transformers config */
    /* Quantization settings beside the config; NULL where there is no such file. */
    json_object *side[MOE_SIDE_FILES];
    moe_shards shards;
    /* Why there are no shards. Only loading needs them, so the failure waits until then. */
    moe_status weights_status;
    char *weights_error;
};

#endif
