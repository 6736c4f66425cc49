/* Layers on NCCL, inside captured graphs:
 *
 *     [MOEKIT_TEST_NCCL=path/to/libnccl.so.2] test_nccl cuda
 *
 * Two processes share the GPU by posing as two hosts, which talk over the loopback interface. If
 * NCCL will not have that, one rank runs. The last line says which. */
#include "core/error.h"
#include "support/ranks.h"
#include "support/streams.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { JOIN_SECONDS = 30, RUN_SECONDS = 100, EXIT_SKIPPED = 77 };

typedef struct unique_id {
    char bytes[128];
} unique_id;

/* Shared by the processes. */
typedef struct notice_board {
    unique_id id;
    atomic_bool posted, started[2];
    atomic_int joined, finished;
    int version;
} notice_board;

static notice_board *board;
static void *library;
static int own_rank, ranks;
static moe_collectives collectives = MOE_COLLECTIVES_INIT;

static void join(void) {
    int (*get_version)(int *) = dlsym(library, "ncclGetVersion");
    int (*get_id)(unique_id *) = dlsym(library, "ncclGetUniqueId");
    int (*init_rank)(void **, int, unique_id, int) = dlsym(library, "ncclCommInitRank");
    void *comm = NULL;
    alarm(JOIN_SECONDS);
    if (own_rank == 0 && (get_version(&board->version) || get_id(&board->id)))
        _exit(EXIT_FAILURE);
    board->posted |= own_rank == 0;
    while (!board->posted)
        usleep(1000);
    if (init_rank(&comm, ranks, board->id, own_rank) ||
        !succeeded(moe_collectives_nccl(comm, &collectives)))
        _exit(EXIT_FAILURE);
    board->joined++;
    alarm(0);
    EXPECT(collectives.rank == own_rank && collectives.ranks == ranks, "this is rank %d of %d",
           collectives.rank, collectives.ranks);
}

/* A rank that left early could take data that is still on its way with it. */
static void leave(void) {
    int (*abort_comm)(void *) = dlsym(library, "ncclCommAbort");
    alarm(JOIN_SECONDS);
    for (board->finished++; board->finished < ranks;)
        usleep(1000);
    (void)abort_comm(collectives.state);
}

static void replay_with_other_tokens(rank *r, pool *p, int64_t tokens) {
    graph g = {rank_forward, r, r->rig.stream, NULL};
    for (uint32_t turn = 0; turn < 3; turn++) {
        const trial t = {.tokens = tokens, .seed = turn};
        step("T%d %s", (int)t.tokens, turn ? "graph" : "eager");
        if (rank_load(r, p, t) && (turn != 1 || succeeded(graph_capture(&g))) &&
            succeeded(turn ? graph_replay(&g) : rank_forward(r)))
            rank_check(r, p);
    }
    graph_destroy(&g);
}

static void check_spread(const char *title, moe_desc desc, const spread *s) {
    pool p = pool_create(&desc, 24);
    rank *r = scratch(1, sizeof *r);
    if (case_begin_selected(&desc, title)) {
        if (rank_open(r, &desc, s, collectives) && succeeded(rank_create(r))) {
            replay_with_other_tokens(r, &p, 2);
            if (ranks == 2 && rank_load(r, &p, (trial){.tokens = own_rank ? 8 : 0}))
                refused(rank_forward(r), MOE_INVALID, "0 tokens and rank 1 has 8");
            replay_with_other_tokens(r, &p, 70);
        }
        rank_close(r);
        case_end();
    }
    pool_destroy(&p);
}

static void all_reduce_in_graphs(void) {
    moe_desc desc = plain_layer(256, 256, 8, 2);
    spread s = {.tp_size = ranks, .ep_size = 1};
    desc.shared_intermediate_size = 256;
    check_spread("all-reduce tp", desc, &s);
    s = (spread){.tp_size = 1, .ep_size = ranks};
    check_spread("all-reduce ep", desc, &s);
    desc.weights = encodings[MOE_FORMAT_FP8_BLOCK];
    draw_placement(&s, desc.num_experts, 1);
    desc.dtype = MOE_F16;
    check_spread("all-reduce replicas", desc, &s);
    desc.batch_invariant = true;
    check_spread("all-reduce in order", desc, &s);
}

static void unlike_layers_are_refused(void) {
    const moe_parallel parallel = {.size = sizeof parallel, .collectives = &collectives};
    moe_desc desc = plain_layer(64, 64, 4, 1 + own_rank);
    moe_layer *layer = NULL;
    desc.ep_size = 2;
    desc.ep_rank = own_rank;
    refused(moe_parallel_create(&desc, suite_device(), &parallel, NULL, 0, &layer), MOE_INVALID,
            ranks == 2 ? "top_k is 1 on rank 0 and 2 on rank 1" : "it is 0 of 1");
}

static void run_on_nccl(void) {
    /* The suite starts again after a fault, but the other rank has moved on. */
    if (atomic_exchange(&board->started[own_rank], true))
        _exit(EXIT_FAILURE);
    (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
    join();
    unlike_layers_are_refused();
    all_reduce_in_graphs();
    leave();
}

static int be_rank(char **argv) {
    static const suite_test tests[] = {SUITE_TEST(run_on_nccl)};
    const char *path = getenv("MOEKIT_TEST_NCCL");
    alarm(RUN_SECONDS);
    (void)setenv("NCCL_HOSTID", own_rank ? "moekit-test-1" : "moekit-test-0", 1);
    (void)setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    (void)setenv("NCCL_IB_DISABLE", "1", 1);
    (void)setenv("NCCL_DEBUG", "WARN", 0);
    library = dlopen(path ? path : "libnccl.so.2", RTLD_NOW);
    if (library)
        return suite_main(2, argv, tests, MOE_COUNT(tests));
    printf("%s\n", dlerror());
    return path ? EXIT_FAILURE : EXIT_SKIPPED;
}

/* The exit status of the first rank that has one. */
static int run_ranks(int count, char **argv) {
    int result = EXIT_SUCCESS, status = 0;
    memset(board, 0, sizeof *board);
    ranks = count;
    for (own_rank = 0; own_rank < count; own_rank++)
        if (fork() == 0)
            exit(be_rank(argv));
    while (wait(&status) > 0)
        result = result ? result : WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
    return result;
}

int main(int argc, char **argv) {
    char *usual[] = {argv[0], "cuda"};
    (void)setvbuf(stdout, NULL, _IONBF, 0);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        return EXIT_FAILURE;
    int result = run_ranks(2, argc > 1 ? argv : usual);
    const bool fails_as_two = result != EXIT_SUCCESS && board->joined == 2;
    if (result != EXIT_SUCCESS && result != EXIT_SKIPPED) {
        printf("Two ranks on one GPU %s; trying one\n", fails_as_two ? "FAILED" : "did not join");
        result = run_ranks(1, argc > 1 ? argv : usual);
    }
    if (result != EXIT_SKIPPED)
        printf("NCCL %d, %s: %s\n", board->version,
               ranks == 2 ? "two ranks on one GPU" : "one rank", result ? "FAILED" : "passed");
    return fails_as_two ? EXIT_FAILURE : result;
}
