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

static void print_types(const char *types) {
    const char *separator = "|";
    for (moe_words w = {.rest = types}; moe_next_word(&w); separator = ",")
        if (!moe_ends_with(w.word, "_text|_thinker"))
            printf("%s `%s`", separator, w.word);
}

static void print_routing(const moe_desc *d) {
    printf(
        " %s%s%s%s%s%s%s%s |", moe_scoring_name(d->scoring), d->router_bias ? ", router bias" : "",
        d->selection_bias ? ", selection bias" : "", d->selection_on_logits ? " on the logits" : "",
        d->renormalize ? ", renormalised" : "", d->expert_scales ? ", expert scales" : "",
        d->weight_on_input ? ", weight on the input" : "", d->external_router ? "; external" : "");
}

static void print_experts(const moe_desc *d) {
    printf(" %s%s%s%s%s |", moe_activation_name(d->activation), d->expert_bias ? ", biases" : "",
           d->num_identity_experts ? ", identity" : "",
           d->shared_intermediate_size ? ", shared" : "", d->shared_gate ? " with a gate" : "");
}

static void print_options(unsigned sets) {
    const char *separator = " ";
    moe_words w = {.rest = "renormalising|groups|scaling|scoring|limit|limits by layer|MTP layers"};
    for (; moe_next_word(&w); sets >>= 1)
        if (sets & 1) {
            printf("%s%s", separator, w.word);
            separator = ", ";
        }
    printf(" |\n");
}

/* The text above the table says that every family runs on every device. */
static void print_family(const moe_family *family) {
    moe_desc d = MOE_DESC_INIT;
    for (moe_words w = {.rest = family->model_types}; moe_next_word(&w);)
        require(describe_family(w.word, "{}", &(int32_t){-1}, &d));
    for (moe_words w = {.rest = devices}; moe_next_word(&w);)
        require(choose(&d, w.word).precision ? MOE_OK : MOE_UNSUPPORTED);
    print_types(family->model_types);
    printf(" |");
    print_routing(&d);
    print_experts(&d);
    print_options(family->sets);
}

static void print_families(void) {
    printf(
        "| `model_type` | routing | experts | its config may set |\n| --- | --- | --- | --- |\n");
    for (int i = 0; i < moe_family_count; i++)
        print_family(&moe_families[i]);
}

static void print_refused(void) {
    printf("| `model_type` | why its block is refused |\n| --- | --- |\n");
    for (int i = 0; i < moe_refused_family_count; i++) {
        print_types(moe_refused_families[i].model_types);
        printf(" | %s |\n", moe_refused_families[i].reason);
    }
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
        else if (strcmp(line, "<!-- generated: refused -->\n") == 0)
            print_refused();
        else
            replaced = false;
    }
    free(line);
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
