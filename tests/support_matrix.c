/* Copies docs/support.md from standard input to standard output, making each table that follows a
 * marker anew from what the library answers. A test compares the two; `make docs` keeps the copy.
 */
#include "checkpoint/config/family.h"
#include "core/format.h"
#include "support/layers.h"
#include "support/model_files.h"

#include <stdlib.h>

enum { TEXT_BYTES = 512 };

static const char devices[] = "sm80|sm86|sm89|sm90|sm100|sm103|sm110|sm120|sm121|cpu";

/* The one fact here that the library cannot tell. */
static const char run_on_hardware[] = "sm90|cpu";

static void require(moe_status status) {
    if (status == MOE_OK)
        return;
    (void)fprintf(stderr, "%s\n", moe_last_error());
    exit(EXIT_FAILURE);
}

typedef struct choice {
    int32_t precision; /* 0 if the layer is refused */
    char backend[31], kinds[TEXT_BYTES];
} choice;

static choice choose(const moe_desc *desc, const char *device_name) {
    moe_device device = MOE_DEVICE_INIT;
    moe_verdict v = MOE_VERDICT_INIT;
    choice c = {0};
    require(moe_device_query(device_name, &device));
    for (int32_t k = 0; k < moe_kernel_count() && moe_explain(desc, &device, k, &v) == MOE_OK;
         k++) {
        if (!v.selected)
            continue;
        const size_t dot = strcspn(v.name, "."), used = strlen(c.kinds);
        (void)snprintf(c.backend, sizeof c.backend, "%.*s", (int)dot, v.name);
        (void)snprintf(c.kinds + used, sizeof c.kinds - used, "%s%s", used ? ", " : "",
                       v.name + dot + 1);
        c.precision = v.activation_precision;
    }
    return c;
}

static choice choose_for(const char *device, const char *backend, moe_format format,
                         int32_t precision) {
    moe_desc desc = plain_layer(2048, 768, 128, 8);
    desc.weights = encodings[format];
    desc.activation_precision = precision;
    (void)snprintf(desc.backend, sizeof desc.backend, "%s", backend);
    return choose(&desc, device);
}

/* A cell names its kernels only where they are not the row's. */
static void print_back_end(const char *device, const char *backend) {
    const choice row = choose_for(device, backend, MOE_FORMAT_BF16, 0);
    printf("| %s | `%s`%s | %s | %s |", device, row.backend, *backend ? ", by name" : "", row.kinds,
           moe_is_one_of(run_on_hardware, device) ? "**run on hardware**" : "compiled, not run");
    for (moe_format format = 0; moe_format_name(format); format++) {
        const choice cell = choose_for(device, backend, format, 0);
        if (!cell.precision) {
            printf(" refused |");
            continue;
        }
        const int32_t other = cell.precision == 8 ? 16 : 8;
        printf(" %d", cell.precision);
        if (choose_for(device, cell.backend, format, other).precision)
            printf(" (%d)", other);
        if (strcmp(cell.backend, row.backend) != 0 || strcmp(cell.kinds, row.kinds) != 0)
            printf(" `%s` %s", cell.backend, cell.kinds);
        printf(" |");
    }
    printf("\n");
}

static void print_device(const char *device) {
    const choice automatic = choose_for(device, "", MOE_FORMAT_BF16, 0);
    print_back_end(device, "");
    for (int32_t k = 0; k < moe_kernel_count(); k++) {
        const choice named = choose_for(device, kernel_name(k), MOE_FORMAT_BF16, 0);
        if (strcmp(named.kinds, "modular") == 0 && strcmp(named.backend, automatic.backend) != 0)
            print_back_end(device, named.backend);
    }
}

static void print_kernels(void) {
    printf("| device | back end | kernels | status |");
    for (moe_format format = 0; moe_format_name(format); format++)
        printf(" %s |", moe_format_name(format));
    printf("\n|");
    for (int column = 0; column < 4 + MOE_FORMATS; column++)
        printf(" --- |");
    printf("\n");
    for (moe_words w = {.rest = devices}; moe_next_word(&w);)
        print_device(w.word);
}

/* `types` share a row of the table of families. */
static void print_family(const char *types, const char *remark, const char *config, int32_t layer) {
    moe_desc d = MOE_DESC_INIT;
    printf("|");
    for (moe_words w = {.rest = types}; moe_next_word(&w);) {
        require(describe_family(w.word, config, &layer, &d));
        printf(" `%s`%s", w.word, w.rest ? "," : "");
    }
    printf("%s | %s | %s | %s | %s |", remark, moe_scoring_name(d.scoring),
           moe_activation_name(d.activation), d.external_router ? "logits, ids" : "all",
           choose(&d, "sm90").kinds);
    bool lacking = false;
    for (moe_words w = {.rest = devices}; moe_next_word(&w);)
        if (!choose(&d, w.word).precision) {
            printf("%s %s", lacking ? "," : " all but", w.word);
            lacking = true;
        }
    printf("%s |\n", lacking ? "" : " all");
}

static void print_families(void) {
    printf("| `model_type` | scoring | activation | entries | GPU kernels | devices |\n"
           "| --- | --- | --- | --- | --- | --- |\n");
    for (int i = 0; i < moe_family_count; i++)
        print_family(moe_families[i].model_types, "", "{}", -1);
    print_family("deepseek_v4", ", hash layers", "{}", 0);
    print_family("nemotron_h", ", latent experts", "{'moe_latent_size': 32}", -1);
    print_family("kimi_k3", ", as published",
                 "{'routed_expert_hidden_size': 32, 'latent_moe_use_norm': true, 'hidden_act': "
                 "'situ', 'activation_situ_beta': 4, 'activation_situ_linear_beta': 25}",
                 -1);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    bool replaced = false;
    while (getline(&line, &capacity, stdin) > 0) {
        if (replaced && *line == '|')
            continue;
        printf("%s", line);
        replaced = true;
        if (strcmp(line, "<!-- generated: kernels -->\n") == 0)
            print_kernels();
        else if (strcmp(line, "<!-- generated: families -->\n") == 0)
            print_families();
        else
            replaced = false;
    }
    free(line);
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
