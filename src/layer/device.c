/* Devices by name. */
#include "backends/cuda/runtime.h"
#include "core/error.h"
#include "layer/layer.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

/* A typical GPU of each architecture. */
static const struct {
    int32_t arch, multiprocessors, shared_kib;
} architectures[] = {{80, 108, 163}, {86, 84, 99},    {89, 142, 99},
                     {90, 132, 227}, {100, 148, 227}, {103, 148, 227},
                     {110, 20, 227}, {120, 188, 99},  {121, 48, 99}};

static bool number_after(const char *text, const char *prefix, int32_t *number) {
    const size_t length = strlen(prefix);
    if (strncmp(text, prefix, length) != 0 || !isdigit((unsigned char)text[length]))
        return false;
    char *end = NULL;
    const long value = strtol(text + length, &end, 10);
    *number = (int32_t)moe_min(value, INT32_MAX);
    return *end == 0;
}

static moe_status find_device(const char *name, moe_device *device) {
    int32_t number = -1;
    if (strcmp(name, "cpu") == 0)
        return MOE_OK;
    if (strcmp(name, "auto") == 0) {
        const moe_status status = moe_cuda_query(-1, device);
        return status == MOE_UNSUPPORTED ? MOE_OK : status;
    }
    if (strcmp(name, "cuda") == 0 || number_after(name, "cuda:", &number))
        return moe_cuda_query(number, device);
    const bool is_architecture = number_after(name, "sm", &number);
    for (int i = 0; is_architecture && i < MOE_COUNT(architectures); i++)
        if (architectures[i].arch == number) {
            device->arch = number;
            device->multiprocessors = architectures[i].multiprocessors;
            device->shared_memory = architectures[i].shared_kib * 1024;
            (void)snprintf(device->name, sizeof device->name, "sm%d", number);
            return MOE_OK;
        }
    return MOE_FAIL(MOE_INVALID,
                    "unknown device '%s'; use auto, cpu, cuda or cuda:N, or to describe a GPU "
                    "sm80, sm86, sm89, sm90, sm100, sm103, sm110, sm120 or sm121",
                    name);
}

moe_status moe_device_query(const char *name, moe_device *device) {
    moe_device found = {.size = sizeof found, .index = -1, .name = "cpu"};
    MOE_TRY(find_device(name ? name : "auto", &found));
    return moe_struct_write("moe_device", device, &found, sizeof found);
}

moe_status moe_device_read(const moe_device *given, moe_device *device) {
    MOE_TRY(moe_struct_read("moe_device", given, device, sizeof *device));
    device->name[sizeof device->name - 1] = 0;
    if (device->arch ? device->arch < 0 || device->multiprocessors < 1 : device->index != -1)
        return MOE_FAIL(MOE_INVALID, "the moe_device was not filled in by moe_device_query");
    return MOE_OK;
}

moe_status moe_device_memory(const moe_device *device, const moe_memory_ops **ops) {
    *ops = &moe_host_memory;
    if (!device->arch)
        return MOE_OK;
    if (device->index < 0)
        return MOE_FAIL(MOE_INVALID, "device %s only describes a GPU; to run on one, use cuda",
                        device->name);
    return moe_cuda_memory(ops);
}

moe_status moe_on_device(const moe_memory_ops *ops, int32_t index, moe_status (*work)(void *),
                         void *argument) {
    int32_t previous = -1;
    MOE_TRY(ops->select(index, &previous));
    const moe_status status = work(argument);
    const moe_status restored = ops->select(previous, &index);
    return status != MOE_OK ? status : restored;
}
