/* OpenMP's threads. */
#ifndef MOE_CORE_THREADS_H
#define MOE_CORE_THREADS_H

/* A forked child has none of its parent's threads, but GCC's runtime would wait for them forever.
 * After this call they are stopped before each fork, and either process starts its own anew. */
void moe_threads_survive_fork(void);

#endif
