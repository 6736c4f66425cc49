/* Which files are part of a checkpoint, for programs that must not overwrite their input. */
#include "checkpoint/checkpoint.h"
#include "config/words.h"
#include "moekit_experimental.h"

#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <sys/stat.h>

/* Hard links, and the Hub cache's symbolic ones, give a file several names. */
static bool same_file(const char *left, const char *right) {
    struct stat a, b;
    return stat(left, &a) == 0 && stat(right, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static bool is_reserved(const char *name) {
    for (moe_words w = {.rest = "config.json|*_config.json|params.json|*.safetensors.index.json|"
                                "model.safetensors|*-of-[0-9]*.safetensors|"
                                "consolidated*.safetensors|gptq_model-*.safetensors"};
         moe_next_word(&w);)
        if (fnmatch(w.word, name, 0) == 0)
            return true;
    return false;
}

/* Whether or not the file exists: a new model.safetensors would hide the shards beside it. */
static bool takes_reserved_name(const char *folder, const char *path) {
    const char *slash = strrchr(path, '/');
    moe_path parent;
    (void)snprintf(parent.text, sizeof parent.text, "%s", path);
    return is_reserved(slash ? slash + 1 : path) && same_file(dirname(parent.text), folder);
}

static bool is_reserved_file(const char *folder, const char *path) {
    bool found = false;
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    for (const struct dirent *entry; !found && (entry = readdir(listing));) {
        const moe_path file = moe_path_join(folder, entry->d_name);
        found = is_reserved(entry->d_name) && same_file(file.text, path);
    }
    closedir(listing);
    return found;
}

bool moe_checkpoint_includes(const moe_checkpoint *checkpoint, const char *path) {
    if (!checkpoint || !path)
        return false;
    const char *folder = checkpoint->folder.text;
    for (size_t i = 0; i < checkpoint->shards.shard_count; i++) {
        const moe_path shard = moe_path_join(folder, checkpoint->shards.shards[i].name);
        if (same_file(shard.text, path))
            return true;
    }
    return same_file(checkpoint->config_path.text, path) || takes_reserved_name(folder, path) ||
           is_reserved_file(folder, path);
}
