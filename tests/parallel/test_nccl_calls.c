/* What the NCCL collectives ask of NCCL, and make of its answers. This program poses as NCCL. */
#include "moekit_experimental.h"
#include "support/unit.h"

#include <stdio.h>

enum { SYSTEM_ERROR = 2, REMOTE_ERROR = 6, IN_PROGRESS = 7 };

static struct {
    char log[256];
    int send_result, end_result, polls_in_progress, async_result;
} fake;

static char arrays[64];

static int note(const char *call, const void *at, size_t count, int type, int last) {
    const size_t used = strlen(fake.log);
    (void)snprintf(fake.log + used, sizeof fake.log - used, "%s@%d:%zu:%d:%d ", call,
                   (int)((const char *)at - arrays), count, type, last);
    return 0;
}

MOE_API int ncclCommCount(const int *comm, int *count) {
    *count = comm[1];
    return 0;
}

MOE_API int ncclCommUserRank(const int *comm, int *rank) {
    *rank = comm[0];
    return 0;
}

MOE_API int ncclCommGetAsyncError(void *comm, int *result) {
    (void)comm;
    *result = fake.polls_in_progress ? IN_PROGRESS : fake.async_result;
    fake.polls_in_progress -= fake.polls_in_progress > 0;
    return 0;
}

MOE_API const char *ncclGetErrorString(int result) {
    return result == REMOTE_ERROR ? "remote" : result == SYSTEM_ERROR ? "system" : "other";
}

MOE_API int ncclGroupStart(void) {
    memcpy(fake.log, "(", 2);
    return 0;
}

MOE_API int ncclGroupEnd(void) {
    memcpy(fake.log + strlen(fake.log), ")", 2);
    return fake.end_result;
}

MOE_API int ncclSend(const void *from, size_t count, int type, int peer, void *comm, void *stream) {
    (void)comm, (void)stream;
    return note("s", from, count, type, peer) + fake.send_result;
}

MOE_API int ncclRecv(void *to, size_t count, int type, int peer, void *comm, void *stream) {
    (void)comm, (void)stream;
    return note("r", to, count, type, peer);
}

MOE_API int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, void *comm,
                          void *stream) {
    (void)comm, (void)stream;
    assert_ptr_equal(from, to);
    return note("sum", to, count, type, op);
}

static moe_collectives second_of_two(void) {
    static int comm[] = {1, 2};
    moe_collectives c = MOE_COLLECTIVES_INIT;
    memset(&fake, 0, sizeof fake);
    ASSERT_OK(moe_collectives_nccl(comm, &c));
    return c;
}

static const moe_transfer transfers[] = {{arrays, arrays + 8, 4, true},
                                         {arrays + 20, arrays + 40, 6, false}};

static void an_exchange_is_one_group(void **state) {
    (void)state;
    const moe_collectives c = second_of_two();
    assert_true(c.rank == 1 && c.ranks == 2 && c.on_gpu);
    assert_null(c.exchange(&c, transfers, 2, NULL));
    assert_string_equal(fake.log, "(s@0:4:1:0 r@8:4:1:0 s@0:4:1:1 r@12:4:1:1 "
                                  "s@20:6:1:0 r@40:6:1:0 s@26:6:1:1 r@46:6:1:1 )");
}

static void sums_have_their_types(void **state) {
    (void)state;
    const moe_collectives c = second_of_two();
    for (moe_dtype dtype = MOE_BF16; dtype <= MOE_F32; dtype++)
        assert_null(c.all_reduce(&c, arrays, 5, dtype, NULL));
    assert_string_equal(fake.log, "sum@0:5:9:0 sum@0:5:6:0 sum@0:5:7:0 ");
}

static void failures_come_back(void **state) {
    (void)state;
    moe_collectives c = second_of_two();
    fake.send_result = SYSTEM_ERROR;
    assert_string_equal(c.exchange(&c, transfers, 1, NULL), "system");
    assert_non_null(strchr(fake.log, ')'));
    fake.send_result = 0;
    fake.end_result = IN_PROGRESS;
    fake.polls_in_progress = 3;
    assert_null(c.exchange(&c, transfers, 1, NULL));
    assert_int_equal(fake.polls_in_progress, 0);
    fake.async_result = REMOTE_ERROR;
    assert_string_equal(c.all_reduce(&c, arrays, 1, MOE_BF16, NULL), "remote");
    ASSERT_REFUSED(moe_collectives_nccl(c.state, &c), MOE_DEVICE_ERROR, "remote");
    ASSERT_REFUSED(moe_collectives_nccl(NULL, &c), MOE_INVALID, "comm is NULL");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_exchange_is_one_group),
                                       cmocka_unit_test(sums_have_their_types),
                                       cmocka_unit_test(failures_come_back)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
