/* Streams and graphs on the suite's device. On the CPU a stream is NULL, and replaying a graph
 * does its work again. */
#ifndef MOE_TESTS_SUPPORT_STREAMS_H
#define MOE_TESTS_SUPPORT_STREAMS_H

#include "moekit.h"

/* It does not wait for the default stream, so work that strays there is seen. */
moe_status stream_create(void **stream);
void stream_destroy(void *stream);

moe_status stream_fill(void *memory, uint8_t byte, size_t bytes, void *stream);

typedef struct graph {
    moe_status (*work)(void *argument); /* enqueues on `stream` */
    void *argument, *stream;
    void *executable;
} graph;

/* Fails if the work allocates or waits. */
moe_status graph_capture(graph *g);
moe_status graph_replay(const graph *g);
void graph_destroy(graph *g);

#endif
