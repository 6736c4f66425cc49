#include "machine.h"
#include "console.h"
#include "world.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

bool machine_open(machine *m, const moe_device *device) {
    *m = (machine){.ops = device->arch ? cuda_ops : &cpu_ops, .device = *device};
    if (!m->ops)
        return FAIL("this build has no CUDA support");
    return m->ops->open(m) && succeeded(moe_context_create(device, &m->context));
}

void machine_close(machine *m) {
    moe_context_destroy(m->context);
    if (m->ops)
        m->ops->close(m);
    *m = (machine){0};
}

bool machine_run(const machine *m, const job *work) {
    double seconds;
    return m->ops->time(m, work, 1, &seconds);
}

static int ascending(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

bool machine_measure(const machine *m, const job *work, double *median) {
    enum { FEWEST = 9, MOST = 2001 };
    double seconds[MOST];
    /* The first run may pay for loading the graph or touching pages, so the second sets the count.
     */
    TRY(m->ops->time(m, work, 2, seconds) && world_largest(&seconds[1]));
    const int count = (int)fmin(fmax(0.2 / seconds[1], FEWEST), MOST) | 1;
    (void)nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
    TRY(m->ops->time(m, work, count, seconds));
    qsort(seconds, (size_t)count, sizeof *seconds, ascending);
    *median = seconds[count / 2];
    return true;
}
