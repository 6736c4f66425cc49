/* The processes that mpirun started, each of them one rank. Without a launcher the team is this
 * process alone, and what its members do together is done at once. */
#ifndef CLI_TEAM_H
#define CLI_TEAM_H

#include "machine.h"
#include "moekit_experimental.h"

/* How many processes a launcher says that it started, or 0. */
int32_t team_announced(void);

/* Leaves standard output to rank 0. */
bool team_join(void);

/* Any status but 0 ends all ranks. */
void team_leave(int status);

bool team_joined(void);
int32_t team_rank(void);
int32_t team_size(void);

/* This rank's place among those on its machine. */
int32_t team_local_rank(void);

/* All ranks call these together, with host memory. `all` has room for every rank's bytes. */
bool team_gather(const void *own, void *all, size_t bytes);
bool team_broadcast(void *data, size_t bytes); /* from rank 0 */
bool team_largest(double *value);
bool team_agree(const char *what, int64_t value);

/* ---- team_links.c ---- */

/* All ranks call this together, once. The machine stays open while layers use the links. */
bool team_connect(const machine *m);
void team_disconnect(void);

/* For layers on that machine, or NULL. */
const moe_collectives *team_collectives(void);

/* Whether a graph can hold them. */
bool team_captures(void);

/* MPI's own, on host memory. */
const moe_collectives *team_host_collectives(void);

#endif
