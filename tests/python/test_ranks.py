"""Tensor and expert parallelism in transformers, on two CPU processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from exporters import export
from models import build


@pytest.mark.slow
def test_two_ranks_match_one(tmp_path):
    source = tmp_path / "source"
    build("qwen3_moe", moe_intermediate_size=256).save_pretrained(source)
    folders = [
        source,
        *(export(source, tmp_path, name)[0] for name in ("fp8_block", "gptq_act_order")),
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "--local-addr=127.0.0.1", Path(__file__).with_name("ranks.py"), *folders]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run(command, env=environment, check=True, timeout=300)
