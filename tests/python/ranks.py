"""One rank of test_ranks.py: loads each folder sharded, and compares it with the whole model."""

import sys

import torch
from models import blocks_of, calls, distance, load, logits
from transformers.distributed import DistributedConfig

import moekit.transformers  # noqa: F401

for folder in sys.argv[1:]:
    whole = load(folder, dtype=torch.float32)
    for experts in (False, True):
        spread = DistributedConfig(tp_size=2, enable_expert_parallel=experts)
        model = load(folder, dtype=torch.float32, device_map=None, distributed_config=spread)
        assert distance(logits(model), logits(whole)) < 1e-4, (folder, experts)
        assert calls(model) == [1, 1]
        part, full = (next(blocks_of(m)[0].buffers()).nbytes for m in (model, whole))
        # Later releases of transformers leave the experts out of their tensor-parallel plan.
        if experts or any("experts" in name for name in model.tp_plan):
            assert part < 0.6 * full, (folder, experts, part, full)
torch.distributed.destroy_process_group()
