/* Finding a checkpoint's files as they really arrive, and the contract of moe_layer_load. */
#include "config/words.h"
#include "support/exported_block.h"
#include "support/unit.h"

#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#define INDEX "model.safetensors.index.json"
#define LFS_POINTER "version https://git-lfs.github.com/spec/v1\n"

static exported_block block;
static model_files *const files = &block.files;
static const char *const folder = block.files.folder.text;

static int set_up(void **state) {
    (void)state;
    block = block_export((block_plan){exporter_named("bf16"), .shared = exporter_named("bf16")});
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    block_destroy(&block);
    return 0;
}

static moe_desc described(const char *model) {
    moe_desc desc;
    ASSERT_OK(describe_model(model, &(int32_t){-1}, &desc));
    desc.dtype = MOE_F32;
    return desc;
}

static void assert_loads(const char *model) {
    const moe_desc desc = described(model);
    moe_layer *layer = NULL;
    ASSERT_OK(load_model(model, -1, &desc, &layer));
    assert_true(block_error(&block, &layer, 1) < 1e-5);
    moe_layer_destroy(layer);
}

/* The config still serves, and loading says what is wrong. */
static void assert_weights_refused(moe_status status, const char *words) {
    const moe_desc desc = described(folder);
    ASSERT_REFUSED(load_model(folder, 0, &desc, NULL), status, words);
}

static void delete_file(const char *name) {
    const moe_path path = files_path(files, name);
    assert_int_equal(remove(path.text), 0);
}

static void move_file(const char *from, const char *to) {
    const moe_path source = files_path(files, from), target = files_path(files, to);
    assert_int_equal(rename(source.text, target.text), 0);
}

static void a_folder_or_its_config_will_do(void **state) {
    (void)state;
    files_write(files, 1);
    files_put_text(files, "adapter_model.safetensors", "stray, and not even valid");
    assert_loads(folder);
    move_file("config.json", "other name.json");
    move_file("model.safetensors", "gptq_model-4bit-128g.safetensors");
    const moe_path config = files_path(files, "other name.json");
    assert_loads(config.text);
    ASSERT_REFUSED(load_model(folder, 0, NULL, NULL), MOE_BAD_FILE,
                   "no config.json or params.json");
    const moe_path weights = files_path(files, "adapter_model.safetensors");
    ASSERT_REFUSED(load_model(weights.text, 0, NULL, NULL), MOE_INVALID, "checkpoint's folder");
    ASSERT_REFUSED(load_model("/no/such/model", 0, NULL, NULL), MOE_BAD_FILE, "no such file");
    ASSERT_REFUSED(load_model("", 0, NULL, NULL), MOE_BAD_FILE, "no such file");
}

static void a_config_from_windows_is_read(void **state) {
    (void)state;
    char text[1024];
    files_write(files, 1);
    (void)snprintf(text, sizeof text,
                   "\xef\xbb\xbf{\r\n 'time_step_limit': [0.0, Infinity],\r\n 'x': NaN,\r\n"
                   " 'text_config': %s\r\n}\r\n",
                   json_object_to_json_string(files->config));
    files_put_text(files, "config.json", text);
    assert_loads(folder);
    files_put_text(files, "config.json", "{\n'a': 1,\n'b' 2}");
    ASSERT_REFUSED(load_model(folder, 0, NULL, NULL), MOE_BAD_FILE, "on line 3");
    files_put_text(files, "config.json", "{'a': 1");
    ASSERT_REFUSED(load_model(folder, 0, NULL, NULL), MOE_BAD_FILE, "cut off");
}

static void tensors_are_found_under_any_exporters_prefix(void **state) {
    (void)state;
    static const char *const prefixes[] = {BLOCK_PREFIX, "language_model.model.layers.0.mlp.",
                                           "model.language_model.layers.0.",
                                           "backbone.layers.0.mixer."};
    for (int i = 1; i < MOE_COUNT(prefixes); i++) {
        files_rename(files, prefixes[i - 1], prefixes[i]);
        files_write(files, 1);
        assert_loads(folder);
    }
}

static void only_the_blocks_own_shards_are_needed(void **state) {
    (void)state;
    files_configure(files, "{'num_hidden_layers': 11, 'first_k_dense_replace': 1}");
    files_rename(files, "layers.0.", "layers.1.");
    for (int i = files->count; i > 0; i--)
        files_add(files, "BF16", SHAPE(1), "model.layers.10.mlp.experts.%d.up_proj.weight", i);
    files_write(files, 4);
    delete_file("model-4-of-4.safetensors");
    assert_loads(folder);
    ASSERT_REFUSED(load_model(folder, 10, NULL, NULL), MOE_BAD_FILE,
                   "model-4-of-4.safetensors is missing");
    ASSERT_REFUSED(load_model(folder, 2, NULL, NULL), MOE_BAD_FILE, "model.layers.2.mlp.experts");
}

static void damaged_downloads_are_explained(void **state) {
    (void)state;
    const moe_path shard = files_path(files, "model-2-of-3.safetensors");
    files_write(files, 3);
    assert_int_equal(truncate(shard.text, 5000), 0);
    assert_weights_refused(MOE_BAD_FILE, "cut off");
    files_put_text(files, "model-2-of-3.safetensors", LFS_POINTER);
    assert_weights_refused(MOE_BAD_FILE, "model-2-of-3.safetensors is a Git LFS pointer");
    files_put_safetensors(files, "model-2-of-3.safetensors", "{}", 0);
    assert_weights_refused(MOE_BAD_FILE, "though the index says so");
    delete_file("model-2-of-3.safetensors");
    assert_weights_refused(MOE_BAD_FILE, "model-2-of-3.safetensors is missing");
    assert_int_equal(symlink("../../blobs/1", shard.text), 0);
    assert_weights_refused(MOE_BAD_FILE, "model-2-of-3.safetensors is a link that leads nowhere");
    files_put_text(files, INDEX, LFS_POINTER);
    assert_weights_refused(MOE_BAD_FILE, INDEX " is a Git LFS pointer");
    files_put_text(files, INDEX, "{'weight_map': []}");
    assert_weights_refused(MOE_BAD_FILE, "no weight_map");
    files_put_text(files, INDEX, "{'weight_map': {'a': null}}");
    assert_weights_refused(MOE_BAD_FILE, "no file name for a");
    delete_file(INDEX);
    assert_weights_refused(MOE_BAD_FILE, "but no " INDEX);
}

static void other_kinds_of_weights_are_explained(void **state) {
    (void)state;
    files_write(files, 0);
    assert_weights_refused(MOE_BAD_FILE, "has no weights");
    files_put_text(files, "pytorch_model-00001-of-00002.bin", "PK");
    assert_weights_refused(MOE_UNSUPPORTED, "convert them to safetensors");
    files_put_text(files, "model-Q4_K_M.gguf", "GGUF");
    assert_weights_refused(MOE_UNSUPPORTED, "GGUF");
    delete_file("config.json");
    ASSERT_REFUSED(load_model(folder, 0, NULL, NULL), MOE_UNSUPPORTED, "GGUF");
    const moe_path gguf = files_path(files, "model-Q4_K_M.gguf");
    ASSERT_REFUSED(load_model(gguf.text, 0, NULL, NULL), MOE_BAD_FILE, "is a GGUF file");
}

static void an_index_cannot_leave_its_folder(void **state) {
    (void)state;
    files_write(files, 1);
    move_file("config.json", "inner/config.json");
    const moe_path inner = files_path(files, "inner"),
                   real = files_path(files, "model.safetensors");
    const char *const outside[] = {"../model.safetensors", "./../model.safetensors",
                                   "a/../../model.safetensors", real.text, ""};
    for (int i = 0; i < MOE_COUNT(outside); i++) {
        char index[2 * sizeof real];
        (void)snprintf(index, sizeof index, "{'weight_map': {'" BLOCK_PREFIX "gate.weight': '%s'}}",
                       outside[i]);
        files_put_text(files, "inner/" INDEX, index);
        ASSERT_REFUSED(load_model(inner.text, 0, NULL, NULL), MOE_BAD_FILE, "outside its folder");
    }
}

#define REPOSITORY "hub/models--owner--tiny-0.1B/"

static void hub_names_resolve_through_the_caches_links(void **state) {
    (void)state;
    files_write(files, 1);
    for (moe_words w = {.rest = "config.json|model.safetensors"}; moe_next_word(&w);) {
        const moe_path blob = moe_path_join(REPOSITORY "blobs", w.word + 1);
        const moe_path name = moe_path_join(REPOSITORY "snapshots/abc1", w.word);
        const moe_path link = files_path(files, name.text);
        const moe_path target = moe_path_join("../../blobs", w.word + 1);
        move_file(w.word, blob.text);
        assert_int_equal(symlink(target.text, link.text), 0);
    }
    unsetenv("HF_HUB_CACHE");
    unsetenv("HUGGINGFACE_HUB_CACHE");
    setenv("HF_HOME", folder, 1);
    assert_loads("owner/tiny-0.1B");
    setenv("HOME", folder, 1);
    setenv("PLACE_1", folder, 1);
    setenv("AGAIN", "$PLACE_1", 1);
    unsetenv("NOT_SET");
    for (moe_words w = {.rest = "$PLACE_1|${PLACE_1}/.|$AGAIN|~|~/hub/.."}; moe_next_word(&w);) {
        setenv("HF_HOME", w.word, 1);
        assert_loads("owner/tiny-0.1B");
    }
    for (moe_words w = {.rest = "$PLACE_12|$NOT_SET$PLACE_1|${PLACE_1|$|~nobody_at_all"};
         moe_next_word(&w);) {
        setenv("HF_HOME", w.word, 1);
        ASSERT_REFUSED(load_model("owner/tiny-0.1B", 0, NULL, NULL), MOE_BAD_FILE, "hf download");
    }
    setenv("HF_HUB_CACHE", "${PLACE_1}/hub", 1);
    assert_loads("owner/tiny-0.1B");
    files_put_text(files, REPOSITORY "snapshots/0ld/config.json", "{}");
    ASSERT_REFUSED(load_model("owner/tiny-0.1B", 0, NULL, NULL), MOE_BAD_FILE, "no refs/main");
    files_put_text(files, REPOSITORY "refs/main", "abc1\n");
    assert_loads("owner/tiny-0.1B");
    const moe_path config = files_path(files, REPOSITORY "snapshots/abc1/config.json");
    assert_loads(config.text);
    files_put_text(files, REPOSITORY "refs/main", "../..");
    ASSERT_REFUSED(load_model("owner/tiny-0.1B", 0, NULL, NULL), MOE_BAD_FILE, "no snapshot");
    setenv("HF_HUB_CACHE", folder, 1);
    ASSERT_REFUSED(load_model("owner/tiny-0.1B", 0, NULL, NULL), MOE_BAD_FILE, "hf download");
}

static void the_config_may_name_the_weights(void **state) {
    static const char *const cases[][2] = {{"'other.safetensors'", "is not there"},
                                           {"'../tuned.safetensors'", "is outside"},
                                           {"'adapter_model.bin'", "is neither"},
                                           {"7", "is neither"}};
    char changes[96];
    (void)state;
    files->stem = "tuned";
    for (int shards = 1; shards <= 2; shards++) {
        (void)snprintf(changes, sizeof changes, "{'transformers_weights': 'tuned.safetensors%s'}",
                       shards > 1 ? ".index.json" : "");
        files_configure(files, changes);
        files_write(files, shards);
        files_put_safetensors(files, "model.safetensors", "{}", 0);
        assert_loads(folder);
    }
    files->stem = "model";
    for (int i = 0; i < MOE_COUNT(cases); i++) {
        (void)snprintf(changes, sizeof changes, "{'transformers_weights': %s}", cases[i][0]);
        files_configure(files, changes);
        files_write(files, 1);
        ASSERT_REFUSED(load_model(folder, 0, NULL, NULL), MOE_BAD_FILE, cases[i][1]);
    }
}

#define ASSERT_CONTRADICTS(field, value)                                                           \
    do {                                                                                           \
        moe_desc other = desc;                                                                     \
        other.field = (value);                                                                     \
        ASSERT_REFUSED(load_model(folder, 0, &other, NULL), MOE_INVALID, #field);                  \
    } while (0)

static void a_layer_must_match_the_checkpoint(void **state) {
    (void)state;
    files_write(files, 1);
    moe_desc desc = described(folder);
    ASSERT_CONTRADICTS(hidden_size, 128);
    ASSERT_CONTRADICTS(intermediate_size, 128);
    ASSERT_CONTRADICTS(num_experts, 4);
    ASSERT_CONTRADICTS(num_identity_experts, 4);
    ASSERT_CONTRADICTS(shared_scaling, 0.5f);
    ASSERT_CONTRADICTS(top_k, 1);
    ASSERT_CONTRADICTS(scoring, MOE_SIGMOID);
    ASSERT_CONTRADICTS(renormalize, true);
    ASSERT_CONTRADICTS(routed_scaling, 2.0f);
    ASSERT_CONTRADICTS(selection_bias, true);
    ASSERT_CONTRADICTS(router_bias, true);
    ASSERT_CONTRADICTS(expert_scales, true);
    ASSERT_CONTRADICTS(expert_bias, true);
    ASSERT_CONTRADICTS(weight_on_input, true);
    ASSERT_CONTRADICTS(activation, MOE_RELU2);
    ASSERT_CONTRADICTS(shared_intermediate_size, 0);
    ASSERT_CONTRADICTS(shared_gate, true);
    ASSERT_CONTRADICTS(latent_size, 32);
    ASSERT_CONTRADICTS(weights.format, MOE_FORMAT_F16);
    ASSERT_CONTRADICTS(shared_weights.format, MOE_FORMAT_NVFP4);
    desc.external_router = desc.batch_invariant = true;
    ASSERT_OK(load_model(folder, 0, &desc, NULL));
}

static void the_router_is_never_narrowed(void **state) {
    (void)state;
    files_configure(files, "{'model_type': 'qwen2_moe', 'shared_expert_intermediate_size': 96}");
    files_rename(files, "shared_experts", "shared_expert");
    uint16_t *gate =
        files_add(files, "F16", SHAPE(1, 64), BLOCK_PREFIX "shared_expert_gate.weight");
    gate[63] = moe_f16_encode(1.001f);
    files_write(files, 1);
    moe_desc desc = described(folder);
    assert_int_equal(desc.router_dtype, MOE_F32);
    ASSERT_OK(load_model(folder, 0, &desc, NULL));
    ASSERT_CONTRADICTS(router_dtype, MOE_BF16);
    gate[63] = moe_f16_encode(INFINITY);
    files_write(files, 1);
    ASSERT_REFUSED(load_model(folder, 0, &desc, NULL), MOE_BAD_FILE, "gate.weight is inf");
}

#define TO_LATENT BLOCK_PREFIX "routed_expert_down_proj.weight"
#define FROM_LATENT BLOCK_PREFIX "routed_expert_up_proj.weight"

/* The fixture's experts, 64 wide, become those of a block that is 80 wide. */
static void make_latent(void) {
    files_configure(files, "{'model_type': 'kimi_linear', 'first_k_dense_replace': 0, "
                           "'hidden_size': 80, 'routed_expert_hidden_size': 64, "
                           "'latent_moe_use_norm': true, 'rms_norm_eps': 0.25}");
    files_add(files, "BF16", SHAPE(BLOCK_EXPERTS, 80), BLOCK_PREFIX "gate.weight");
    files_add(files, "F32", SHAPE(BLOCK_EXPERTS), BLOCK_PREFIX "gate.e_score_correction_bias");
    files_add(files, "BF16", SHAPE(96, 80), BLOCK_PREFIX "shared_experts.gate_proj.weight");
    files_add(files, "BF16", SHAPE(96, 80), BLOCK_PREFIX "shared_experts.up_proj.weight");
    files_add(files, "BF16", SHAPE(80, 96), BLOCK_PREFIX "shared_experts.down_proj.weight");
    files_add(files, "BF16", SHAPE(64, 80), TO_LATENT);
    files_add(files, "BF16", SHAPE(80, 64), FROM_LATENT);
    files_add(files, "BF16", SHAPE(64), BLOCK_PREFIX "routed_expert_norm.weight");
    files_write(files, 1);
}

static void assert_latent_refused(moe_status status, const char *words) {
    files_write(files, 1);
    ASSERT_REFUSED(load_model(folder, 0, NULL, NULL), status, words);
    make_latent();
}

static void latent_projections_are_read_or_refused_by_name(void **state) {
    (void)state;
    make_latent();
    *(uint16_t *)files_add(files, "F16", SHAPE(80, 64), FROM_LATENT) = moe_f16_encode(1.001f);
    files_write(files, 1);
    const moe_desc desc = described(folder);
    assert_true(desc.latent_dtype == MOE_F32 && desc.latent_norm_epsilon == 0.25f);
    ASSERT_OK(load_model(folder, 0, &desc, NULL));
    ASSERT_CONTRADICTS(latent_dtype, MOE_BF16);
    ASSERT_CONTRADICTS(latent_norm_epsilon, 0.0f);
    ASSERT_CONTRADICTS(latent_size, 0);

    files_add(files, "F8_E4M3", SHAPE(64, 80), TO_LATENT);
    files_add(files, "F32", SCALAR, TO_LATENT "_scale");
    files_write(files, 1);
    ASSERT_OK(load_model(folder, 0, &desc, NULL));
    files_remove(files, TO_LATENT "_scale");
    assert_latent_refused(MOE_BAD_FILE, TO_LATENT "_scale is missing");
    files_add(files, "BF16", SHAPE(64, 80), FROM_LATENT);
    assert_latent_refused(MOE_BAD_FILE, "up_proj.weight has shape [64, 80]");
    files_configure(files, "{'latent_moe_use_norm': false}");
    assert_latent_refused(MOE_BAD_FILE, "routed_expert_norm.weight has no place");
    files_remove(files, TO_LATENT);
    assert_latent_refused(MOE_BAD_FILE, TO_LATENT " is missing");
    files_rename(files, FROM_LATENT, FROM_LATENT "_packed");
    files_add(files, "I32", SHAPE(80, 8), FROM_LATENT "_packed");
    assert_latent_refused(MOE_BAD_FILE, "weight_packed is packed by compressed-tensors, but no");
}

static void latent_experts_load_alone_and_sharded(void **state) {
    (void)state;
    make_latent();
    moe_desc desc = described(folder);
    moe_layer *ranks[2] = {NULL};
    desc.hidden_size = desc.latent_size;
    desc.latent_size = desc.shared_intermediate_size = 0;
    ASSERT_CONTRADICTS(external_router, false);
    desc.external_router = true;
    ASSERT_CONTRADICTS(shared_intermediate_size, 96);
    for (desc.tp_size = 2; desc.tp_rank < 2; desc.tp_rank++)
        ASSERT_OK(load_model(folder, 0, &desc, &ranks[desc.tp_rank]));
    block.plan.shared = NULL;
    assert_true(block_error(&block, ranks, 2) < 1e-5);
    moe_layer_destroy(ranks[0]);
    moe_layer_destroy(ranks[1]);
}

static void a_refused_load_changes_no_weight(void **state) {
    (void)state;
    files_write(files, 1);
    const moe_desc desc = described(folder);
    moe_layer *layer = NULL;
    moe_checkpoint *checkpoint = NULL;
    ASSERT_OK(load_model(folder, 0, &desc, &layer));
    files_add(files, "BF16", SHAPE(96, 64), BLOCK_PREFIX "experts.0.up_proj.weight");
    files_add(files, "F32", SHAPE(64, 96), BLOCK_PREFIX "experts.2.down_proj.weight");
    files_write(files, 1);
    ASSERT_OK(moe_checkpoint_open(folder, &checkpoint));
    ASSERT_REFUSED(moe_layer_load(layer, checkpoint, 0, NULL), MOE_UNSUPPORTED, "experts.2.down");
    assert_true(block_error(&block, &layer, 1) < 1e-5);
    moe_checkpoint_close(checkpoint);
    moe_layer_destroy(layer);

    moe_desc first_rank = desc; /* which does not hold the F32 expert */
    first_rank.ep_size = 2;
    ASSERT_OK(load_model(folder, 0, &first_rank, NULL));
}

static void *describe_in_thread(void *checkpoint) {
    moe_desc desc = MOE_DESC_INIT;
    const moe_status status = moe_checkpoint_describe(checkpoint, &(int32_t){0}, &desc);
    return status == MOE_OK && desc.router_dtype == MOE_F32 ? checkpoint : NULL;
}

static void threads_can_share_a_checkpoint(void **state) {
    (void)state;
    pthread_t threads[4];
    moe_checkpoint *checkpoint = NULL;
    files_add(files, "F32", SHAPE(BLOCK_EXPERTS, 64), BLOCK_PREFIX "gate.weight");
    files_write(files, 8);
    ASSERT_OK(moe_checkpoint_open(folder, &checkpoint));
    for (int i = 0; i < MOE_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, describe_in_thread, checkpoint), 0);
    for (int i = 0; i < MOE_COUNT(threads); i++) {
        void *result = NULL;
        assert_int_equal(pthread_join(threads[i], &result), 0);
        assert_ptr_equal(result, checkpoint);
    }
    moe_checkpoint_close(checkpoint);
}

static void null_arguments_are_refused(void **state) {
    (void)state;
    moe_checkpoint *checkpoint = NULL;
    moe_desc desc = MOE_DESC_INIT;
    int32_t index = -1;
    files_write(files, 1);
    ASSERT_REFUSED(moe_checkpoint_open(NULL, &checkpoint), MOE_INVALID, "model is NULL");
    ASSERT_REFUSED(moe_checkpoint_open(folder, NULL), MOE_INVALID, "checkpoint is NULL");
    ASSERT_OK(moe_checkpoint_open(folder, &checkpoint));
    ASSERT_REFUSED(moe_checkpoint_describe(NULL, &index, &desc), MOE_INVALID, "checkpoint is NULL");
    ASSERT_REFUSED(moe_checkpoint_describe(checkpoint, NULL, &desc), MOE_INVALID, "index is NULL");
    ASSERT_REFUSED(moe_checkpoint_describe(checkpoint, &index, NULL), MOE_INVALID, "desc is NULL");
    assert_int_equal(index, -1);
    ASSERT_REFUSED(moe_layer_load(NULL, checkpoint, 0, NULL), MOE_INVALID, "layer is NULL");
    moe_checkpoint_close(checkpoint);
    moe_checkpoint_close(NULL);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_folder_or_its_config_will_do),
        TEST(a_config_from_windows_is_read),
        TEST(tensors_are_found_under_any_exporters_prefix),
        TEST(only_the_blocks_own_shards_are_needed),
        TEST(damaged_downloads_are_explained),
        TEST(other_kinds_of_weights_are_explained),
        TEST(an_index_cannot_leave_its_folder),
        TEST(hub_names_resolve_through_the_caches_links),
        TEST(the_config_may_name_the_weights),
        TEST(a_layer_must_match_the_checkpoint),
        TEST(the_router_is_never_narrowed),
        TEST(latent_projections_are_read_or_refused_by_name),
        TEST(latent_experts_load_alone_and_sharded),
        TEST(a_refused_load_changes_no_weight),
        TEST(threads_can_share_a_checkpoint),
        TEST(null_arguments_are_refused),
    };
    omp_set_num_threads(1); /* the matrices are too small to share */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
