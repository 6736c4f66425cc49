/* Loads that do nothing but read, or nothing but multiply: machine_ops' `read` and `multiply`. */
#ifndef CLI_LOADS_H
#define CLI_LOADS_H

#include "machine.h"

#ifdef __cplusplus
extern "C" {
#endif

bool cpu_read(const machine *m, void *memory, size_t bytes);
bool cpu_multiply(const machine *m, int bits, void *sink, double *flops);

/* These only launch; cudaGetLastError tells how that went. */
void cuda_launch_read(const machine *m, void *memory, size_t bytes);
void cuda_launch_multiply(const machine *m, int bits, void *sink, double *flops);

#ifdef __cplusplus
}
#endif
#endif
