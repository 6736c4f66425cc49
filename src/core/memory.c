#include "core/memory.h"
#include "core/error.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

moe_status moe_host_can_hold(size_t bytes) {
    struct sysinfo facts;
    if (sysinfo(&facts) != 0)
        return MOE_OK;
    const size_t total = ((size_t)facts.totalram + facts.totalswap) * facts.mem_unit;
    if (bytes > total)
        return MOE_FAIL(MOE_OUT_OF_MEMORY,
                        "out of host memory: %zu bytes are needed, and this machine has %zu", bytes,
                        total);
    return MOE_OK;
}

static moe_status map(size_t bytes, int flags, void **memory) {
    void *mapped = mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    if (mapped == MAP_FAILED)
        return MOE_FAIL(MOE_OUT_OF_MEMORY, "out of host memory for %zu bytes", bytes);
    *memory = mapped;
    return MOE_OK;
}

moe_status moe_host_allocate_sparse(size_t bytes, void **memory) {
    return map(bytes, MAP_NORESERVE, memory);
}

/* Mapped rather than malloc'ed, so that the pages may be huge ones. */
static moe_status allocate(size_t bytes, void **memory) {
    MOE_TRY(moe_host_can_hold(bytes));
    MOE_TRY(map(bytes, 0, memory));
    (void)madvise(*memory, bytes, MADV_HUGEPAGE);
    return MOE_OK;
}

static void release(void *memory, size_t bytes) {
    if (memory)
        (void)munmap(memory, bytes ? bytes : 1);
}

static moe_status copy(void *to, const void *from, size_t bytes, void *stream) {
    (void)stream;
    memcpy(to, from, bytes);
    return MOE_OK;
}

static moe_status clear(void *memory, size_t bytes, void *stream) {
    (void)stream;
    memset(memory, 0, bytes);
    return MOE_OK;
}

static moe_status wait_for(void *stream) {
    (void)stream;
    return MOE_OK;
}

static bool on_host(const void *memory) {
    (void)memory;
    return true;
}

static moe_status select_device(int32_t index, int32_t *previous) {
    (void)index;
    *previous = -1;
    return MOE_OK;
}

static moe_status is_capturing(void *stream, bool *capturing) {
    (void)stream;
    *capturing = false;
    return MOE_OK;
}

static moe_status run_privately(size_t bytes, moe_private_work *work, void *argument) {
    void *memory = NULL;
    MOE_TRY(map(bytes, 0, &memory));
    const moe_status status = work(argument, memory, NULL);
    release(memory, bytes);
    return status;
}

const moe_memory_ops moe_host_memory = {
    allocate, release, copy, clear, wait_for, on_host, select_device, is_capturing, run_privately};
