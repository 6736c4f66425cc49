/* How the ranks' layers reach each other: by MPI on CPUs, and on GPUs by NCCL if it will have them,
 * else by MPI through host memory. */
#include "console.h"
#include "world.h"

#include <dlfcn.h>
#include <stdlib.h>

static moe_collectives links;
static void *nccl; /* the library, if the links are its */

static bool stage(const machine *m, const moe_transfer *t, void *sent, void *received) {
    const moe_collectives *host = world_host_collectives();
    const size_t all = (size_t)host->ranks * t->bytes;
    TRY(m->ops->copy(m, sent, t->send, t->same ? t->bytes : all));
    const char *failure =
        host->exchange(host, &(moe_transfer){sent, received, t->bytes, t->same}, 1, NULL);
    return failure ? FAIL("MPI failed: %s", failure) : m->ops->copy(m, t->receive, received, all);
}

static const char *exchange_through_host(const moe_collectives *self, const moe_transfer *transfers,
                                         int32_t count, void *stream) {
    /* The machine's copies follow the work on its stream, and creation uses another. */
    machine m = *(const machine *)self->state;
    m.stream = stream;
    bool staged = true;
    for (const moe_transfer *t = transfers; staged && t < transfers + count; t++) {
        const size_t all = (size_t)self->ranks * t->bytes;
        char *room = allocate(2 * all);
        staged = room && stage(&m, t, room, room + all);
        free(room);
    }
    return staged ? NULL : "the exchange through host memory failed";
}

static bool all_ranks_can(bool can, bool *all) {
    double unable = !can;
    TRY(world_largest(&unable));
    *all = unable == 0.0;
    return true;
}

typedef struct nccl_id {
    char bytes[128];
} nccl_id;

/* Leaves `comm` NULL on all ranks if any lacks NCCL, or NCCL refuses them, as it does two ranks on
 * one GPU. */
static bool try_nccl(void *library, void **comm) {
    int (*get_id)(nccl_id *) = library ? dlsym(library, "ncclGetUniqueId") : NULL;
    int (*init)(void **, int, nccl_id, int) = library ? dlsym(library, "ncclCommInitRank") : NULL;
    nccl_id id = {{0}};
    bool going = get_id && init && (world_rank() > 0 || get_id(&id) == 0);
    TRY(all_ranks_can(going, &going) && world_broadcast(&id, sizeof id));
    TRY(all_ranks_can(going && init && init(comm, world_size(), id, world_rank()) == 0, &going));
    *comm = going ? *comm : NULL;
    return true;
}

bool world_connect(const machine *m) {
    if (!world_joined())
        return true;
    TRY(world_agree("the device's architecture", m->device.arch));
    links = *world_host_collectives();
    if (!m->device.arch)
        return true;
    void *library = dlopen("libnccl.so.2", RTLD_NOW), *comm = NULL;
    TRY(try_nccl(library, &comm));
    if (comm) {
        nccl = library;
        return succeeded(moe_collectives_nccl(comm, &links));
    }
    if (world_rank() == 0)
        complain("the GPUs exchange through host memory, which is slow, since %s",
                 library ? "NCCL does not take these ranks: it needs a GPU for each"
                         : "libnccl.so.2 is not on the library path");
    links.on_gpu = true;
    links.state = (void *)m;
    links.exchange = exchange_through_host;
    return true;
}

void world_disconnect(void) {
    int (*destroy)(void *) = nccl ? dlsym(nccl, "ncclCommDestroy") : NULL;
    if (destroy)
        (void)destroy(links.state);
}

const moe_collectives *world_collectives(void) {
    return links.exchange ? &links : NULL;
}

bool world_captures(void) {
    return links.exchange != exchange_through_host;
}
