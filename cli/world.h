/* The processes that mpirun started, each of them one rank. Without a launcher the world is this
 * process alone, and what its members do together is done at once. */
#ifndef CLI_WORLD_H
#define CLI_WORLD_H

#include "machine.h"
#include "moekit_experimental.h"

/* How many processes a launcher says that it started, or 0. */
int32_t world_announced(void);

/* Leaves standard output to rank 0. */
bool world_join(void);

/* Any status but 0 ends all ranks. */
void world_leave(int status);

bool world_joined(void);
int32_t world_rank(void);
int32_t world_size(void);

/* This rank's place among those on its machine. */
int32_t world_local_rank(void);

/* All ranks call these together, with host memory. `all` has room for every rank's bytes. */
bool world_gather(const void *own, void *all, size_t bytes);
bool world_broadcast(void *data, size_t bytes); /* from rank 0 */
bool world_largest(double *value);
bool world_agree(const char *what, int64_t value);

/* ---- world_links.c ---- */

/* All ranks call this together, once. The machine stays open while layers use the links. */
bool world_connect(const machine *m);
void world_disconnect(void);

/* For layers on that machine, or NULL. */
const moe_collectives *world_collectives(void);

/* Whether a graph can hold them. */
bool world_captures(void);

/* MPI's own, on host memory. */
const moe_collectives *world_host_collectives(void);

#endif
