/* Runs a call whose arrays are on the host on the suite's device, and checks what any call
 * promises: it writes nothing but its results and workspace, and leaves its counters clean.
 *
 * Arrays get no more alignment than moekit.h asks for. Results, workspace and the guards around
 * every array start as NaN. */
#ifndef MOE_TESTS_SUPPORT_RIG_H
#define MOE_TESTS_SUPPORT_RIG_H

#include "support/suite.h"

/* What results start as: a NaN in every float type, and not one that arithmetic makes. */
enum { UNWRITTEN = 0xffc5 };

enum { RIG_ARRAYS = 7 };

/* Device memory that only grows. */
typedef struct device_block {
    uint8_t *base;
    size_t capacity;
} device_block;

bool block_reserve(device_block *block, size_t bytes);
void block_release(device_block *block);

typedef struct rig {
    moe_context *context;
    void *stream;
    uint8_t workspace_byte; /* what the workspace is filled with */
    moe_call call;          /* the loaded call, with its arrays on the device */

    /* The image holds the call's arrays among their guards. The workspace follows it. */
    device_block memory;
    uint8_t *sent, *received;
    size_t image_bytes, host_capacity, offsets[RIG_ARRAYS], sizes[RIG_ARRAYS];
} rig;

bool rig_open(rig *r);
void rig_close(rig *r);

/* The rig that all of a program's cases share, as an engine's layers share a context. */
rig *main_rig(void);

/* A workspace_size of 0 stands for moe_workspace_size. */
bool rig_load(rig *r, const moe_layer *layer, const moe_call *host);

/* Waits, and copies the results into the host call's arrays. */
bool rig_collect(rig *r, const moe_call *host);

bool forward_on_device(const moe_layer *layer, const moe_call *host);
bool route_on_device(const moe_layer *layer, const moe_call *host);

#endif
