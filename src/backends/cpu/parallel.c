#include "backends/cpu/parallel.h"
#include "core/numbers.h"

#include <fenv.h>
#include <omp.h>
#include <stdatomic.h>

enum { SMALL_JOB_BYTES = 128 * 1024 };

/* Runs start long, which keeps memory streaming, and shrink so that the threads end together. */
static void work(const moe_cpu_job *job, _Atomic int64_t *next, int64_t shares) {
    int64_t first = atomic_load_explicit(next, memory_order_relaxed);
    while (first < job->items) {
        int64_t count = moe_ceil_div(job->items - first, shares);
        if (job->longest_run)
            count = moe_min(count, job->longest_run(job->context, first));
        if (atomic_compare_exchange_weak(next, &first, first + count)) {
            job->run(job->context, first, first + count);
            first = atomic_load_explicit(next, memory_order_relaxed);
        }
    }
}

void moe_cpu_run(const moe_cpu_job *job) {
    _Atomic int64_t next = 0;
    /* OpenMP keeps its last team, but would allocate one of a single thread on every call. */
    const bool alone =
        omp_get_max_threads() == 1 || omp_get_active_level() >= omp_get_max_active_levels();
    if (alone || job->items == 1 || job->items * job->item_bytes < SMALL_JOB_BYTES) {
        work(job, &next, 1);
        return;
    }
    /* If only the caller flushed denormals, bits would depend on who took an item. */
    fenv_t callers;
    (void)fegetenv(&callers);
#pragma omp parallel
    {
        fenv_t own;
        (void)fegetenv(&own);
        (void)fesetenv(&callers);
        work(job, &next, 2 * (int64_t)omp_get_num_threads());
        (void)fesetenv(&own);
    }
}
