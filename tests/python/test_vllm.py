"""The plug-in in a real vLLM: through its model loader in this process, and through `vllm serve`."""

import dataclasses
import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from blocks import error
from exporters import export
from models import PROMPT, ask, blocks_of, build, load, save_tokenizer
from servers import serving

import moekit_vllm

pytest.importorskip("vllm")
pytestmark = pytest.mark.slow

# A CPU build of vLLM lacks most quantized dense layers, so only the experts are quantized.
DENSE = [f"model.layers.{n}.self_attn.{p}_proj" for n in (0, 1) for p in "qkvo"]
DENSE += [f"model.layers.{n}.mlp.gate" for n in (0, 1)]
EXEMPTIONS = {
    "fp8_block": {"ignored_layers": DENSE},
    "gptq": {},
    "awq": {"modules_to_not_convert": ["self_attn", "mlp.gate"]},
    "ct_w4a16_channel": {"ignore": ["lm_head", *DENSE]},
}
FORMATS = {"bf16": "bf16", "mxfp8": "mxfp8", "fp8_block": "fp8_block"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By name: the checkpoint, and its twin in floats."""
    root = tmp_path_factory.mktemp("vllm")
    source = root / "source"
    build("qwen3_moe", moe_intermediate_size=256, head_dim=64).save_pretrained(source)
    save_tokenizer(source)
    made = dict.fromkeys(("bf16", "mxfp8"), (source, source))
    for layout, exemption in EXEMPTIONS.items():
        made[layout] = export(source, root, layout, only=r".*\.experts\..*")
        path = made[layout][0] / "config.json"
        config = json.loads(path.read_text())
        config["quantization_config"].update(exemption)
        path.write_text(json.dumps(config))
    return made


@pytest.fixture(scope="module")
def load_in_vllm(tmp_path_factory):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
    from vllm.model_executor.model_loader import get_model

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOEKIT_VLLM", "1")
        moekit_vllm.register()
    store, usual = tmp_path_factory.mktemp("store") / "store", FusedMoEParallelConfig.make

    def load_in_vllm(folder, shard=None, **arguments):
        """One process stands for each rank in turn: only the MoE layers are told of the shard."""
        arguments = {"dtype": "bfloat16", "max_model_len": 64, "enforce_eager": True, **arguments}
        config = EngineArgs(model=str(folder), **arguments).create_engine_config()

        def make(*args, **kwargs):
            return dataclasses.replace(usual(*args, **kwargs), **shard or {})

        with set_current_vllm_config(config), pytest.MonkeyPatch.context() as patch:
            patch.setattr(FusedMoEParallelConfig, "make", make)
            if not torch.distributed.is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
            return get_model(vllm_config=config)

    yield load_in_vllm
    distributed.cleanup_dist_env_and_memory()


def online(name):
    if name != "mxfp8":
        return {}
    return {"quantization": "mxfp8", "quantization_config": {"ignore": DENSE}}


def run_experts(model, x, weights, ids):
    experts = model.model.layers[1].mlp.experts.routed_experts
    device = next(experts.moekit.buffers()).device
    return experts.forward_modular(x.to(device), weights.to(device), ids.int().to(device)).cpu()


SHARDS = {
    "whole": [{}],
    "tensor": [{"tp_size": 2, "tp_rank": rank} for rank in range(2)],
    "expert": [{"ep_size": 3, "ep_rank": rank, "use_ep": True} for rank in range(3)],
}


@pytest.mark.parametrize("shards", SHARDS)
@pytest.mark.parametrize("name", ["bf16", "mxfp8", *EXEMPTIONS])
def test_loading_and_shards(folders, load_in_vllm, name, shards):
    folder, twin = folders[name]
    x, weights, ids = torch.randn(20, 128).bfloat16(), *torch.rand(20, 8).topk(3)
    with torch.no_grad():
        stock = load(twin, "eager", dtype=torch.float32).model.layers[1].mlp.experts
        expected = stock(x.float(), ids, weights)
    models = [load_in_vllm(folder, shard, **online(name)) for shard in SHARDS[shards]]
    output = sum(run_experts(model, x, weights, ids).float() for model in models)
    assert error(output, expected) < (0.07 if "fp8" in name else 0.01)
    for model in models:
        first, second = blocks_of(model)
        assert (first.calls, second.calls) == (0, 1)
        assert f", {FORMATS.get(name, 'int4')}" in repr(second)


@pytest.mark.parametrize("shards", SHARDS)
@pytest.mark.parametrize("name", ["bf16", "mxfp8", "fp8_block", "gptq", "ct_w4a16_channel"])
def test_dummy_weights(folders, load_in_vllm, name, shards):
    model = load_in_vllm(folders[name][0], SHARDS[shards][-1], load_format="dummy", **online(name))
    output = run_experts(model, torch.randn(20, 128).bfloat16(), *torch.rand(20, 8).topk(3))
    assert output.isfinite().all() and output.any()
    assert f", {FORMATS.get(name, 'int4')}" in repr(blocks_of(model)[1])


def test_another_kernel_by_name_is_refused(folders, load_in_vllm):
    with pytest.raises(ValueError, match="--moe-backend triton names another kernel"):
        load_in_vllm(folders["bf16"][0], moe_backend="triton")


def test_a_model_with_its_own_experts_is_refused(load_in_vllm, tmp_path):
    build("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="GptOssRoutedExperts .* cannot use moekit"):
        load_in_vllm(tmp_path, skip_tokenizer_init=True)


@pytest.fixture
def environment(tmp_path):
    """With the switch on, and the entry point that installing the package would declare."""
    paths = [os.environ.get("PYTHONPATH", "")]
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="moekit"):
        project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
        group, line = re.search(r'entry-points\."(.*)"]\n(.*)', project).groups()
        info = tmp_path / "moekit-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: moekit\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n" + line.replace('"', ""))
        paths.append(str(tmp_path))
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "MOEKIT_VLLM": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def serve(folder, flags, log, environment):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += ["--host", "127.0.0.1", "--max-model-len", "64", "--dtype", "bfloat16"]
    return serving([*command, *flags.split()], log, environment)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("bf16", ""),
        ("gptq", "--enforce-eager -tp 2"),
        ("fp8_block", "--enforce-eager -tp 2 --enable-expert-parallel"),
    ],
)
def test_serving(folders, environment, name, flags, tmp_path):
    folder, twin = folders[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(twin)
    with torch.no_grad():
        stock = load(twin, "eager", dtype=torch.float32)
        expected = (
            stock(tokenizer(PROMPT, return_tensors="pt").input_ids).logits[0, -1].log_softmax(0)
        )
    with serve(folder, flags, tmp_path / "log", environment) as url:
        best = ask(url, folder, "completions", prompt=PROMPT, logprobs=10)["logprobs"]
        chat = ask(url, folder, "chat/completions", messages=[{"role": "user", "content": PROMPT}])
    assert chat["message"]["content"]
    assert len(best["top_logprobs"][0]) == 10
    for word, logprob in best["top_logprobs"][0].items():
        assert abs(logprob - expected[int(word.strip()[1:])]) < 0.08
    line = rf"moekit: 2 MoE layers run \w+\.modular on \S+ with {FORMATS.get(name, 'int4')}"
    assert len(re.findall(line, (tmp_path / "log").read_text())) == (2 if "-tp" in flags else 1)


def test_serving_with_a_usual_line(folders, environment, tmp_path):
    flags = (
        "--enforce-eager -tp 2 --enable-expert-parallel --quantization mxfp8 --load-format dummy "
        "--enable-auto-tool-choice --tool-call-parser hermes "
        f"--quantization-config {json.dumps({'ignore': DENSE}, separators=',:')}"
    )
    with serve(folders["bf16"][0], flags, tmp_path / "log", environment) as url:
        assert ask(url, folders["bf16"][0], "completions", prompt=PROMPT)["finish_reason"]
    assert (tmp_path / "log").read_text().count("with mxfp8, quantized while loading") == 2
