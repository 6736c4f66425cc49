#include "core/threads.h"

#include <omp.h>
#include <pthread.h>

static void stop_threads(void) {
    (void)omp_pause_resource_all(omp_pause_soft);
}

static void watch_for_fork(void) {
    (void)pthread_atfork(stop_threads, NULL, NULL);
}

void moe_threads_survive_fork(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, watch_for_fork);
}
