/* Another tenant of the suite's device: a thread that keeps a layer running on its own stream.
 *
 * On a GPU that layer is told of only some of the multiprocessors. It holds those whole, so the
 * blocks of a kernel that is launched meanwhile are not all resident at once. */
#ifndef MOE_TESTS_SUPPORT_NEIGHBOUR_H
#define MOE_TESTS_SUPPORT_NEIGHBOUR_H

typedef struct neighbour neighbour;

/* It takes this many eighths of the GPU. */
neighbour *neighbour_create(int eighths);
void neighbour_destroy(neighbour *n);

/* Returns once it is running. */
void neighbour_start(neighbour *n);

/* Complains unless its last output has the bits that it had with the device to itself. */
void neighbour_stop(neighbour *n);

#endif
