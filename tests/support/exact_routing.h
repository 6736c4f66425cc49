/* Routing in double precision, written from moekit.h and sharing no formula with the library. */
#ifndef MOE_TESTS_SUPPORT_EXACT_ROUTING_H
#define MOE_TESTS_SUPPORT_EXACT_ROUTING_H

#include "moekit.h"

/* How far a device's product with the router may be from the exact one, for logits near 1. */
#define LOGIT_ERROR 1e-4

typedef struct exact_choice {
    int32_t ids[MOE_MAX_TOP_K];
    double weights[MOE_MAX_TOP_K];
    bool certain; /* F32 arithmetic must choose the same experts, in the same order */
} exact_choice;

/* `desc` is in normal form, and the router's arrays are on the host. */
void exact_logits(const moe_desc *desc, const moe_router *router, const float *hidden,
                  double *logits);

/* The logits are finite or minus infinity, and the device's are within `error` of them. */
exact_choice exact_route(const moe_desc *desc, const moe_router *router, const double *logits,
                         double error);

#endif
