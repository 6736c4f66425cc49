#include <mpi.h>

#include "module.h"

#include <unistd.h>

static MPI_Comm world;

static void finish(int status) {
    if (status == 0) {
        (void)MPI_Finalize();
        return;
    }
    /* An abort can overtake the message that says why. */
    (void)usleep(200000);
    (void)MPI_Abort(world, status);
}

bool moekit_mpi_start(mpi_job *job) {
    int threading = 0;
    MPI_Comm local;
    world = MPI_COMM_WORLD;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &threading) != MPI_SUCCESS ||
        MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local) != MPI_SUCCESS)
        return false;
    *job = (mpi_job){.collectives = moe_collectives_mpi(&world), .finish = finish};
    return MPI_Comm_rank(local, &job->local_rank) == MPI_SUCCESS &&
           MPI_Comm_size(local, &job->local_ranks) == MPI_SUCCESS &&
           MPI_Comm_free(&local) == MPI_SUCCESS &&
           MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN) == MPI_SUCCESS;
}
