#include "support/batch.h"
#include "support/chance.h"
#include "support/rig.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    ROW_SLACK = 4,
    VALUE_SLACK = 10,
    FEW_ROWS = 16,
    MOST_CHUNKED_TOKENS = 37, /* of a monolithic kernel, for which more is only more passes */
    COSTLY = 2 << 20,         /* multiply-adds per token, from which a sweep keeps to one entry */
};

/* The picked rows of a [count, width] array, as `dtype`. */
static void *gather(const pool *p, const float *values, int64_t width, moe_dtype dtype,
                    const batch *b) {
    const size_t row = (size_t)width * moe_dtype_size(dtype);
    uint8_t *rows = zeroed((size_t)b->call.tokens, row);
    int64_t *first_use = zeroed((size_t)p->count, sizeof *first_use); /* counted from 1 */
    for (int64_t t = 0; t < b->call.tokens; t++) {
        const int32_t token = b->picks[t];
        if (first_use[token]) {
            memcpy(rows + (size_t)t * row, rows + (size_t)(first_use[token] - 1) * row, row);
            continue;
        }
        first_use[token] = t + 1;
        for (int64_t k = 0; k < width; k++)
            moe_store_float(rows, dtype, t * width + k, values[token * width + k]);
    }
    free(first_use);
    return rows;
}

static void *gather_ids(const pool *p, const batch *b) {
    const int64_t k = p->desc.top_k, slots = b->call.tokens * k;
    void *ids = zeroed((size_t)slots, moe_dtype_size(b->call.ids_dtype));
    for (int64_t slot = 0; slot < slots; slot++) {
        const int32_t id = p->ids[b->picks[slot / k] * k + slot % k];
        if (b->call.ids_dtype == MOE_I64) /* this one is expert 0 to whoever drops the top half */
            ((int64_t *)ids)[slot] = id == INT32_MAX ? (int64_t)1 << 32 : id;
        else
            ((int32_t *)ids)[slot] = id;
    }
    return ids;
}

const int32_t *in_turn(int32_t count, int64_t tokens) {
    int32_t *picks = scratch((size_t)tokens, sizeof *picks);
    for (int64_t t = 0; t < tokens; t++)
        picks[t] = (int32_t)(t % count);
    return picks;
}

batch batch_create(const pool *p, trial t) {
    const size_t tokens = (size_t)t.tokens, slots = tokens * (size_t)p->desc.top_k;
    const moe_dtype floats = t.float_dtype ? t.float_dtype : MOE_F32;
    batch b = {.call = {.size = sizeof b.call,
                        .tokens = t.tokens,
                        .entry = t.entry,
                        .ids_dtype = t.ids_dtype,
                        .workspace_size = t.workspace_size},
               .picks = zeroed(tokens, sizeof *b.picks),
               .output_bytes = tokens * (size_t)p->width * moe_dtype_size(p->desc.dtype)};
    chance c = {(uint64_t)t.seed << 32 | tokens};
    const int64_t start = draw_below(&c, p->count);
    for (int64_t i = 0; i < t.tokens; i++)
        b.picks[i] = t.picks        ? t.picks[i]
                     : i < p->count ? (int32_t)((start + i) % p->count)
                                    : draw_below(&c, p->count);
    b.call.hidden = gather(p, p->hidden, p->width, p->desc.dtype, &b);
    b.call.output = zeroed(b.output_bytes, 1);
    if (t.entry == MOE_FROM_LOGITS) {
        b.call.logits = gather(p, p->logits, moe_router_rows(&p->desc), floats, &b);
        b.call.logits_dtype = t.float_dtype;
    }
    if (t.entry == MOE_FROM_IDS) {
        b.call.ids = gather_ids(p, &b);
        b.call.weights = gather(p, p->weights, p->desc.top_k, floats, &b);
        b.call.weights_dtype = t.float_dtype;
    } else if (t.export_routing) {
        b.call.ids_out = zeroed(slots, sizeof *b.call.ids_out);
        b.call.weights_out = zeroed(slots, sizeof *b.call.weights_out);
    }
    return b;
}

void batch_destroy(batch *b) {
    const moe_call *c = &b->call;
    const void *arrays[] = {c->hidden,  c->output,  c->logits,      c->ids,
                            c->weights, c->ids_out, c->weights_out, b->picks};
    for (int i = 0; i < MOE_COUNT(arrays); i++)
        free((void *)arrays[i]);
}

static double bank_tolerance(const moe_bank *bank) {
    /* With one feature, a row is a multiple of one dot product, which may nearly cancel. */
    if (bank->activation_bits != 8)
        return bank->width == 1 ? 0.02 : 0.01;
    const double tolerance = moe_format_is_fp8(bank->encoding.format) ? 0.03 : 0.06;
    /* Among so few terms, one that rounds the other way is not averaged out. */
    return bank->width < 64 || bank->hidden < 64 ? 2.0 * tolerance : tolerance;
}

double tolerance_of(const moe_layer *layer) {
    const moe_layer_spec *spec = &layer->chosen.spec;
    const double tolerance = fmax(bank_tolerance(&spec->routed), bank_tolerance(&spec->shared));
    /* Rounding the latent states to 16 bits tips some of their 8-bit roundings. */
    if (spec->desc.latent_size && spec->routed.activation_bits == 8)
        return fmax(tolerance, 0.06);
    const bool unrounded = spec->desc.dtype == MOE_F32 && tolerance == 0.01;
    return unrounded && strcmp(layer->chosen.backend->name, "reference") == 0 ? 1e-5 : tolerance;
}

typedef struct row_error {
    double squares; /* NaN if a value is */
    double share;   /* of what the row and its values are allowed */
} row_error;

typedef struct comparison {
    const pool *pool;
    const answer *answer;
    const int32_t *picks;
    const void *output;
    moe_dtype dtype;
    double tolerance;
} comparison;

static row_error compare_row(const comparison *c, int64_t row) {
    const int64_t width = c->pool->width, token = c->picks[row];
    const float *wanted = c->answer->output + token * width;
    double squares = 0.0, worst = 0.0;
    if (c->pool->unchecked[token])
        return (row_error){0};
    for (int64_t k = 0; k < width; k++) {
        const double error = moe_load_float(c->output, c->dtype, row * width + k) - wanted[k];
        squares += error * error;
        worst = error * error > worst ? error * error : worst;
    }
    const double excess =
        fmax(sqrt(squares) / ROW_SLACK, sqrt(worst * (double)width) / VALUE_SLACK);
    return (row_error){squares,
                       isnan(squares) ? INFINITY : excess / c->answer->norms[token] / c->tolerance};
}

/* Says which of a bad row's values are bad, and how. */
static void describe_row(const comparison *c, int64_t row, char *text, size_t bytes) {
    const int64_t width = c->pool->width, token = c->picks[row];
    const float *wanted = c->answer->output + token * width;
    const double limit = ROW_SLACK * c->tolerance * c->answer->norms[token] / sqrt((double)width);
    int64_t first = -1, last = 0, count = 0;
    for (int64_t k = 0; k < width; k++)
        if (!(fabsf(moe_load_float(c->output, c->dtype, row * width + k) - wanted[k]) <= limit)) {
            first = first < 0 ? k : first;
            last = k;
            count++;
        }
    first = moe_max(first, 0);
    const int64_t index = row * width + first;
    const bool unwritten =
        moe_load_u16(c->output, index * (c->dtype == MOE_F32 ? 2 : 1)) == UNWRITTEN;
    (void)snprintf(text, bytes, "%d cols %d..%d, got %.4g%s for %.4g", (int)count, (int)first,
                   (int)last, moe_load_float(c->output, c->dtype, index),
                   unwritten ? " (UNWRITTEN)" : "", wanted[first]);
}

bool check_rows(const pool *p, const answer *a, const int32_t *picks, int64_t tokens,
                const void *output, moe_dtype dtype, double tolerance) {
    const comparison c = {p, a, picks, output, dtype, tolerance};
    double squares = 0.0, norms = 1e-300, share = 0.0;
    int64_t bad = 0, nans = 0, first = tokens, last = 0;
#pragma omp parallel for if (tokens * p->width > 1 << 16) reduction(+ : squares, norms, bad, nans) \
    reduction(max : share, last) reduction(min : first)
    for (int64_t t = 0; t < tokens; t++) {
        const row_error error = compare_row(&c, t);
        if (isnan(error.squares)) {
            nans++;
        } else if (!p->unchecked[picks[t]]) {
            squares += error.squares;
            norms += a->norms[picks[t]] * a->norms[picks[t]];
        }
        share = fmax(share, error.share);
        if (!(error.share <= 1.0)) {
            bad++;
            first = moe_min(first, t);
            last = moe_max(last, t);
        }
    }
    const double error = sqrt(squares / norms);
    /* With 8 bits the error comes from rare values that round the other way, and a few rows do
     * not average them out: inputs that pass through BF16 first put two rows at 0.037. */
    const double allowed = tolerance > 0.01 && tokens < FEW_ROWS ? 2.0 * tolerance : tolerance;
    if (!bad && error <= allowed) {
        note_share_of_tolerance(fmax(share, error / allowed));
        return true;
    }
    if (!bad)
        return complain("error %.3g > %g, in no one row", error, allowed);
    char row[96];
    describe_row(&c, first, row, sizeof row);
    return complain("error %.3g, %d bad rows %d..%d (%d NaN); the first: %s", error, (int)bad,
                    (int)first, (int)last, (int)nans, row);
}

bool check_distinct(const int32_t *ids, int32_t top_k, int32_t experts, int64_t row) {
    for (int32_t j = 0; j < top_k; j++) {
        bool repeated = false;
        for (int32_t earlier = 0; earlier < j; earlier++)
            repeated |= ids[earlier] == ids[j];
        if (repeated || ids[j] < 0 || ids[j] >= experts)
            return complain("row %d slot %d has id %d%s", (int)row, j, ids[j],
                            repeated ? " again" : "");
    }
    return true;
}

bool check_same_bits(const pool *p, const void *output, const void *wanted, int64_t tokens) {
    const moe_dtype dtype = p->desc.dtype;
    const size_t size = moe_dtype_size(dtype);
    const uint8_t *a = output, *b = wanted;
    int64_t first = -1, count = 0;
    if (memcmp(a, b, (size_t)(tokens * p->width) * size) == 0)
        return true;
    for (int64_t i = tokens * p->width - 1; i >= 0; i--)
        if (memcmp(a + (size_t)i * size, b + (size_t)i * size, size) != 0) {
            first = i;
            count++;
        }
    return complain("BITS DIFFER in %d values from row %d col %d: got %.7g for %.7g", (int)count,
                    (int)(first / p->width), (int)(first % p->width),
                    moe_load_float(a, dtype, first), moe_load_float(b, dtype, first));
}

static bool check_ids(const pool *p, const answer *a, const batch *b) {
    const int64_t k = p->desc.top_k;
    for (int64_t slot = 0; b->call.ids_out && slot < b->call.tokens * k; slot++) {
        const int32_t token = b->picks[slot / k], wanted = a->ids[token * k + slot % k];
        if (!p->unchecked[token] && b->call.ids_out[slot] != wanted)
            return complain("ROUTED row %d slot %d to %d, not %d", (int)(slot / k), (int)(slot % k),
                            b->call.ids_out[slot], wanted);
    }
    return true;
}

bool check_batch(pool *p, const moe_layer *layer, const batch *b) {
    const answer *a = pool_answer(p, layer, b->call.entry);
    const bool routed = check_ids(p, a, b);
    return check_rows(p, a, b->picks, b->call.tokens, b->call.output, p->desc.dtype,
                      tolerance_of(layer)) &&
           routed;
}

bool run_batch(pool *p, const moe_layer *layer, const batch *b) {
    static const char *const entries[] = {"hidden", "logits", "ids"};
    const moe_call *c = &b->call;
    const moe_dtype floats = c->logits ? c->logits_dtype : c->weights_dtype;
    step("T%d %s%s%s%s%s", (int)c->tokens, entries[c->entry], floats ? "." : "",
         floats ? moe_dtype_name(floats) : "", c->ids && c->ids_dtype == MOE_I64 ? ".i64" : "",
         c->workspace_size ? " capped" : "");
    return forward_on_device(layer, c) && check_batch(p, layer, b);
}

bool run_trial(pool *p, const moe_layer *layer, trial t) {
    if (!takes_entry(layer, t.entry, t.float_dtype)) {
        t.entry = MOE_FROM_LOGITS;
        t.float_dtype = MOE_DTYPE_DEFAULT;
    }
    batch b = batch_create(p, t);
    const bool good = run_batch(p, layer, &b);
    batch_destroy(&b);
    return good;
}

static bool is_worth_running(const pool *p, const walk *w, int64_t tokens, uint32_t variant) {
    /* The reference has one path for all sizes, and is slow. */
    if (w->reference)
        return tokens == (variant % 4 ? 2 : 9);
    if (w->monolithic)
        return tokens <= MOST_CHUNKED_TOKENS;
    return on_gpu() || tokens <= 37 || tokens * token_cost(&p->desc) < 1 << 28;
}

void run_sweep(pool *p, const walk *w, uint32_t variant) {
    static const int64_t counts[] = {1, 2, 7, 8, 9, 37, 300, 1100};
    static const moe_dtype floats[] = {MOE_DTYPE_DEFAULT, MOE_BF16, MOE_F16};
    const bool one_entry = token_cost(&p->desc) > COSTLY;
    chance c = {variant};
    for (uint32_t i = 0; i < MOE_COUNT(counts); i++) {
        trial t = {.tokens = counts[i], .seed = variant};
        t.entry = one_entry ? variant % 2 : (variant + i) % ENTRIES;
        t.float_dtype = DRAW_FROM(&c, floats);
        t.ids_dtype = one_in(&c, 2) ? MOE_I64 : MOE_I32;
        t.export_routing = !one_in(&c, 3);
        if (is_worth_running(p, w, t.tokens, variant))
            run_trial(p, w->layer, t);
    }
}

void check_layer(const char *label, const moe_desc *desc) {
    /* From the description alone, so that a case is the same however it is selected. */
    chance mixer = {0};
    walk w = walk_over(label, desc);
    for (size_t i = 0; i < sizeof w.asked / sizeof(uint32_t); i++)
        mixer.state = draw_bits(&mixer) ^ moe_load_u32(&w.asked, (int64_t)i);
    const uint32_t variant = draw_bits(&mixer) >> 8;
    pool p = {0};
    while (walk_next_loaded(&w)) {
        if (!p.count)
            p = pool_create(desc, 0);
        run_sweep(&p, &w, variant);
    }
    pool_destroy(&p);
}
