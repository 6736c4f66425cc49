/* The input's lines are the config, each side file and the index; an empty line leaves one out. */
#include "config/words.h"
#include "support/model_files.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    model_files f = files_create("{}");
    for (moe_words w = {.rest = "config.json|hf_quant_config.json|quantize_config.json|"
                                "quant_config.json|model.safetensors.index.json"};
         size && moe_next_word(&w);) {
        const uint8_t *end = memchr(data, '\n', size);
        const size_t length = end ? (size_t)(end - data) : size;
        if (length)
            files_put(&f, w.word, data, length);
        data += length + (end != NULL);
        size -= length + (end != NULL);
    }
    for (int32_t layer = -1; layer <= 1; layer += 2) {
        moe_desc desc;
        if (describe_model(f.folder.text, &(int32_t){layer}, &desc) == MOE_OK &&
            moe_desc_normalize(&desc) != MOE_OK)
            abort();
    }
    files_destroy(&f);
    return 0;
}
