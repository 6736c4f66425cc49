#include "world.h"
#include "console.h"
#include "mpi/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A process joins one job in its life. */
static mpi_job mpi = {.collectives.ranks = 1, .local_ranks = 1};

/* Open MPI's launcher, then MPICH's and those like it, then Slurm's through PMIx. */
int32_t world_announced(void) {
    const char *size = getenv("OMPI_COMM_WORLD_SIZE");
    size = size ? size : getenv("PMI_SIZE");
    size = size || !getenv("PMIX_RANK") ? size : getenv("SLURM_STEP_NUM_TASKS");
    const long count = size ? strtol(size, NULL, 10) : 0;
    return count > 0 && count <= INT32_MAX ? (int32_t)count : 0;
}

/* It is beside the command in a build, and among the libraries once installed. */
static bool find_module(char path[PATH_MAX]) {
    static const char *const places[] = {"/" MPI_MODULE, "/" MODULE_FOLDER "/" MPI_MODULE};
    const ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = 0;
    char *name = strrchr(path, '/');
    for (int i = 0; name && i < COUNT(places); i++) {
        (void)snprintf(name, PATH_MAX - (size_t)(name - path), "%s", places[i]);
        if (access(path, F_OK) == 0)
            return true;
    }
    return FAIL("a launcher started %d ranks, and this build has no MPI support (%s): install "
                "MPI's headers, such as Debian's libmpich-dev, and build again",
                world_announced(), MPI_MODULE);
}

/* Ranks that each took all cores would spend their time waiting for each other's threads. */
static void share_cores(void) {
    const long each = sysconf(_SC_NPROCESSORS_ONLN) / mpi.local_ranks;
    if (!getenv("OMP_NUM_THREADS") && each < omp_get_max_threads())
        omp_set_num_threads(each > 1 ? (int)each : 1);
}

bool world_join(void) {
    char path[PATH_MAX];
    TRY(find_module(path));
    /* Global, since some MPI libraries load parts that need their symbols. */
    void *module = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    bool (*start)(mpi_job *) = module ? dlsym(module, "moekit_mpi_start") : NULL;
    if (!start)
        return FAIL("cannot load MPI: %s", dlerror());
    if (!start(&mpi))
        return FAIL("MPI failed to start");
    if (world_size() != world_announced())
        return FAIL("the launcher started %d ranks, and MPI finds %d: use the launcher of the MPI "
                    "that moekit was built with",
                    world_announced(), world_size());
    share_cores();
    return world_rank() == 0 || freopen("/dev/null", "w", stdout) || FAIL("cannot open /dev/null");
}

void world_leave(int status) {
    if (!world_joined())
        return;
    (void)fflush(stdout);
    if (status == 0)
        world_disconnect();
    mpi.finish(status);
}

bool world_joined(void) {
    return mpi.finish != NULL;
}

int32_t world_rank(void) {
    return mpi.collectives.rank;
}

int32_t world_size(void) {
    return mpi.collectives.ranks;
}

int32_t world_local_rank(void) {
    return mpi.local_rank;
}

const moe_collectives *world_host_collectives(void) {
    return &mpi.collectives;
}

bool world_gather(const void *own, void *all, size_t bytes) {
    const moe_collectives *c = &mpi.collectives;
    if (!world_joined()) {
        memcpy(all, own, bytes);
        return true;
    }
    const char *failure = c->exchange(c, &(moe_transfer){own, all, bytes, true}, 1, NULL);
    return !failure || FAIL("MPI failed: %s", failure);
}

/* Every rank's bytes, or NULL. */
static void *gathered(const void *own, size_t bytes) {
    void *all = allocate((size_t)world_size() * bytes);
    if (all && world_gather(own, all, bytes))
        return all;
    free(all);
    return NULL;
}

bool world_broadcast(void *data, size_t bytes) {
    void *all = gathered(data, bytes);
    TRY(all);
    memcpy(data, all, bytes);
    free(all);
    return true;
}

bool world_largest(double *value) {
    double *all = gathered(value, sizeof *value);
    TRY(all);
    for (int32_t r = 0; r < world_size(); r++)
        *value = fmax(*value, all[r]);
    free(all);
    return true;
}

bool world_agree(const char *what, int64_t value) {
    int64_t *all = gathered(&value, sizeof value);
    TRY(all);
    bool same = true;
    for (int32_t r = 1; same && r < world_size(); r++)
        same =
            all[r] == all[0] || FAIL("the ranks disagree: %s is %lld on rank 0 and %lld on rank %d",
                                     what, (long long)all[0], (long long)all[r], r);
    free(all);
    return same;
}
