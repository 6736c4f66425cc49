/* How `bench` measures: a device's ceilings, and a layer with cold weights. */
#ifndef CLI_MEASURE_H
#define CLI_MEASURE_H

#include "probes.h"

/* Bytes per second from memory. */
bool measure_bandwidth(const machine *m, double *rate);

/* Floating-point operations per second on operands of 16 or 8 bits; a CPU's are always F32. */
bool measure_matrix_rate(const machine *m, int bits, double *rate);

enum { MAX_CALLS = 32 };

/* A layer that is measured at one token count after another. */
typedef struct rig {
    model model;
    const machine *machine;
    moe_entry entry;
    bool zipf, eager;
    /* Set by rig_open. */
    moe_verdict chosen;
    double expert_bytes, other_bytes; /* read for each expert hit, and in every call */
    probes probes;
    moe_layer *copies[MAX_CALLS]; /* of the same weights; made as they are needed */
} rig;

/* Close it even if this fails. */
bool rig_open(rig *r);
void rig_close(rig *r);

/* All per call. */
typedef struct measurement {
    const char *kernel;
    double seconds, experts_hit, bytes, flops;
    bool warm; /* too few copies of the weights to keep them out of the cache */
    outcome outcome;
} measurement;

bool rig_measure(rig *r, int64_t tokens, measurement *result);

#endif
