/* Checks a batch of any size at the cost of a few reference rows.
 *
 * A probe is a random row with the reference's routing and output for it. Probes are planted among
 * a batch's other random rows, so one pass of the reference serves every kernel and token count.
 * They are drawn clear of near-ties, which devices may break differently: routing has to agree. */
#ifndef CLI_PROBES_H
#define CLI_PROBES_H

#include "batch.h"
#include "model.h"

/* The reference back end on the CPU, in F32, with a model's weights. */
typedef struct oracle {
    model model;
    machine machine;
    moe_layer *layer;
    moe_dtype tested_dtype;
} oracle;

/* Close it even if this fails; a zeroed one may be closed too. */
bool oracle_open(oracle *o, const model *tested, int32_t precision);
void oracle_close(oracle *o);

/* The bound on relative L2 error for a kernel whose activations have `precision` bits, against an
 * oracle of `oracle_precision`. */
double tolerance_for(int32_t precision, int32_t oracle_precision);

enum { MAX_PROBES = 12 };

typedef struct probe_plan {
    moe_entry entry; /* probes for logits serve the ids entry too */
    bool zipf;
    int32_t count, per_batch;
} probe_plan;

typedef struct probes {
    probe_plan plan;
    batch rows; /* on the host, in F32 */
} probes;

/* The probes need the oracle only here. Free them with batch_destroy(&p->rows), even on failure. */
bool probes_make(probes *p, const oracle *o, probe_plan plan);

/* The same with empty rows, for the caller to fill with another process's. */
bool probes_make_room(probes *p, const model *tested, probe_plan plan);

/* Gives the batch new inputs, with probes in its first row, its last and some between, and poisons
 * its ids and weights. Each `round` has other rows and, where there are enough, other probes. */
bool probes_plant(const probes *p, const batch *b, uint32_t round);

typedef struct outcome {
    double error;    /* relative L2 over the probes; NaN if any output is not finite */
    char fault[128]; /* empty if all is well */
} outcome;

/* Compares the batch's routing and output with those of the probes planted in this round. */
bool probes_judge(const probes *p, const batch *b, uint32_t round, double tolerance, outcome *o);

#endif
