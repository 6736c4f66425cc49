/* All that the command needs of MPI. It is a module of its own, loaded only under a launcher, so
 * the command also starts where there is no MPI library. */
#ifndef CLI_MPI_MODULE_H
#define CLI_MPI_MODULE_H

#include "moekit_experimental.h"

#define MPI_MODULE "moekit-mpi.so"

typedef struct mpi_job {
    moe_collectives collectives;
    int32_t local_rank, local_ranks; /* among those on this machine */
    /* Any status but 0 ends all ranks, since they may be waiting for this one. */
    void (*finish)(int status);
} mpi_job;

MOE_API bool moekit_mpi_start(mpi_job *job);

#endif
