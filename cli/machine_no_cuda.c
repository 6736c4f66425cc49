#include "machine.h"

const machine_ops *const cuda_ops = NULL;
