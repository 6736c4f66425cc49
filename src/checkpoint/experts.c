/* Finding the experts' matrices, however they are split over tensors. */
#include "checkpoint/survey.h"

/* How a bank is stored. */
typedef struct arrangement {
    const char *prefix;
    bool numbered, stacked, transposed;
    moe_spelling spelling;
} arrangement;

static bool is_gated(const moe_survey *s) {
    return s->desc.activation != MOE_RELU2;
}

static int count_spelled(const moe_inventory *inventory, const char *prefix,
                         moe_spelling spelling) {
    int count = 0;
    for (int i = 0; i < MOE_MATRICES; i++) {
        char key[MOE_KEY_BYTES];
        (void)snprintf(key, sizeof key, "%s%s", prefix, moe_spellings[spelling][i]);
        count += moe_inventory_first(inventory, key) != NULL;
    }
    return count;
}

/* The spelling that most tensors have, so that a missing one is named rightly. */
static moe_spelling find_spelling(const moe_inventory *inventory, const char *prefix,
                                  moe_spelling best) {
    for (moe_spelling other = 0; other < MOE_SPELLINGS; other++)
        if (count_spelled(inventory, prefix, other) > count_spelled(inventory, prefix, best))
            best = other;
    return best;
}

static bool has_shape(const moe_inventory *inventory, const char *key, int64_t rows, int64_t cols) {
    const moe_item *item = moe_inventory_first(inventory, key);
    return item && strcmp(item->key, key) == 0 && item->tensor.rank == 3 &&
           item->tensor.shape[1] == rows && item->tensor.shape[2] == cols;
}

/* Either matrix may be square, but not both. */
static bool is_transposed(const moe_survey *s) {
    const int64_t hidden = s->desc.hidden_size, width = s->desc.intermediate_size;
    if (hidden != width && has_shape(&s->inventory, "experts.down_proj", width, hidden))
        return true;
    return hidden != 2 * width &&
           has_shape(&s->inventory, "experts.gate_up_proj", hidden, 2 * width);
}

static arrangement find_arrangement(const moe_survey *s, bool routed) {
    const moe_inventory *inventory = &s->inventory;
    const moe_names *names = s->family->names;
    if (!routed) {
        const char *prefix = moe_key_of(names->shared);
        return (arrangement){prefix, .spelling = find_spelling(inventory, prefix, names->spelling)};
    }
    const moe_item *first = moe_inventory_first(inventory, "experts.");
    if (!first && names->spelling == MOE_SPELL_LINEAR)
        return (arrangement){"", .stacked = true, .spelling = MOE_SPELL_LINEAR};
    if (!first || strspn(first->key + strlen("experts."), "0123456789"))
        return (arrangement){"experts.", .numbered = true,
                             .spelling = find_spelling(inventory, "experts.0.", names->spelling)};
    const moe_spelling usual = is_gated(s) ? MOE_SPELL_GATE_UP : MOE_SPELL_PROJ;
    return (arrangement){"experts.", .stacked = true,
                         .transposed = names->transposed && is_transposed(s),
                         .spelling = find_spelling(inventory, "experts.", usual)};
}

static moe_module locate(moe_survey *s, const arrangement *a, int32_t expert, int matrix) {
    const moe_desc *d = &s->desc;
    const bool routed = expert != MOE_SHARED_EXPERT;
    const int32_t hidden = routed && d->latent_size ? d->latent_size : d->hidden_size;
    const int32_t width = routed ? d->intermediate_size : d->shared_intermediate_size;
    moe_module m = {
        .inventory = &s->inventory,
        .scheme = routed ? &s->routed : &s->shared,
        .bare = a->stacked && a->spelling != MOE_SPELL_LINEAR,
        .examine = !s->layer || moe_layer_holds(s->layer, expert),
        .loading = s->layer != NULL,
        .stack = a->stacked ? d->num_experts : 0,
        .slice = a->stacked ? expert : 0,
        .rows = matrix == MOE_DOWN ? hidden : width,
        .cols = matrix == MOE_DOWN ? width : hidden,
        .matrix = MOE_MATRIX_INIT,
    };
    const char *name = moe_spellings[a->spelling][matrix];
    if (a->numbered)
        (void)snprintf(m.key, sizeof m.key, "%s%d.%s", a->prefix, expert, name);
    else
        (void)snprintf(m.key, sizeof m.key, "%s%s", a->prefix, name);
    m.matrix.layout = a->transposed ? MOE_LAYOUT_COLUMNS : MOE_LAYOUT_ROWS;
    if (a->spelling >= MOE_SPELL_GATE_UP && matrix != MOE_DOWN && is_gated(s)) {
        const bool interleaved = s->family->names->interleaved;
        m.matrix.stored_rows = m.rows = 2 * width;
        m.matrix.first_row = matrix == MOE_GATE ? 0 : interleaved ? 1 : width;
        m.matrix.row_step = interleaved ? 2 : 1;
    }
    return m;
}

/* A bank has one format; it has zero points or act-order if any of its matrices needs them. */
static moe_status merge(const moe_module *first, const moe_module *m, moe_encoding *bank) {
    if (m->encoding.format != bank->format)
        return MOE_FAIL(MOE_UNSUPPORTED,
                        "%s is stored as %s but %s as %s, and experts must share one format",
                        first->matrix.name, moe_format_name(bank->format), m->matrix.name,
                        moe_format_name(m->encoding.format));
    if (m->encoding.scale_dtype != bank->scale_dtype)
        return MOE_FAIL(MOE_UNSUPPORTED, "the scales of %s are %s, but those of %s are %s",
                        first->matrix.name, moe_dtype_name(bank->scale_dtype), m->matrix.name,
                        moe_dtype_name(m->encoding.scale_dtype));
    bank->zero_points |= m->encoding.zero_points;
    bank->act_order |= m->encoding.act_order;
    return MOE_OK;
}

moe_status moe_survey_experts(moe_survey *s, bool routed) {
    const arrangement a = find_arrangement(s, routed);
    moe_encoding *bank = routed ? &s->desc.weights : &s->desc.shared_weights;
    const int32_t end = routed ? s->desc.num_experts : 0;
    const moe_module *first = NULL;
    for (int32_t expert = routed ? 0 : MOE_SHARED_EXPERT; expert < end; expert++)
        for (int i = is_gated(s) ? MOE_GATE : MOE_UP; i < MOE_MATRICES; i++) {
            moe_module *m = &s->experts[expert + 1][i];
            *m = locate(s, &a, expert, i);
            MOE_TRY(moe_module_read(m, routed && s->desc.expert_bias));
            if (!first) {
                first = m;
                *bank = m->encoding;
            }
            MOE_TRY(merge(first, m, bank));
        }
    return MOE_OK;
}

static void add_alias(moe_subject *subject, const char *layers, int32_t index,
                      const moe_names *names, int matrix) {
    (void)snprintf(subject->names[subject->count++], MOE_MODULE_NAME_BYTES, "%s%d.%s%s%s", layers,
                   index, subject->routed ? names->experts : names->shared,
                   subject->routed ? "0." : "", moe_spellings[names->spelling][matrix]);
}

moe_subject moe_survey_subject(const moe_survey *s, bool routed, int matrix) {
    const moe_names *names = s->family->names, *listed = s->family->listed_names;
    moe_subject subject = {.routed = routed};
    add_alias(&subject, names->layers, s->index, names, matrix);
    if (listed) {
        add_alias(&subject, listed->layers, s->index, listed, matrix);
    } else if (moe_text_config(s->checkpoint) != s->checkpoint->config) {
        add_alias(&subject, "model.language_model.layers.", s->index, names, matrix);
        add_alias(&subject, "language_model.model.layers.", s->index, names, matrix);
    }
    const moe_item *stored =
        moe_inventory_first(&s->inventory, routed ? "experts." : moe_key_of(names->shared));
    if (stored)
        (void)snprintf(subject.names[subject.count++], MOE_MODULE_NAME_BYTES, "%.*s",
                       (int)(strrchr(stored->name, '.') - stored->name), stored->name);
    return subject;
}
