"""Whoever brings a quantized checkpoint to the library gets what the command gets.

That is the same encoding and output, or the same refusal. A client is a row of CLIENTS.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from exporters import EVERY_LAYOUT, FLOAT8, export
from models import blocks_of, build, load
from safetensors.torch import load_file, save_file

import moekit
import moekit.transformers
from moekit import _abi
from moekit._describe import format_of

COMMAND = Path(os.environ.get("MOEKIT_LIBRARY", "libmoekit.so")).with_name("moekit")
pytestmark = pytest.mark.skipif(not COMMAND.is_file(), reason="the command is not built")

# Each takes a folder, and gives layer 0's block in bfloat16 on the CPU, or raises.
CLIENTS = {
    "library": lambda folder: moekit.MoE.from_checkpoint(
        folder, 0, device="cpu", dtype=torch.bfloat16
    ),
    "transformers": lambda folder: blocks_of(load(folder, dtype=torch.bfloat16))[0],
}
if importlib.util.find_spec("vllm") and not torch.cuda.is_available():
    CLIENTS["vLLM"] = importlib.import_module("vllm_models").first_block
EXPERT = "model.layers.0.mlp.experts.3"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a layout's folder and its twin, which are written once."""
    root, made = tmp_path_factory.mktemp("clients"), {}
    sizes = {"num_hidden_layers": 1, "num_experts": 4, "hidden_size": 256}
    build("qwen3_moe", **sizes, moe_intermediate_size=128).save_pretrained(root / "source")

    def folders(layout):
        if layout not in made:
            made[layout] = export(root / "source", root, layout)
        return made[layout]

    return folders


def run_command(folder, x):
    """Its output and routing, or its sentence."""
    given, result = folder.with_suffix(".in"), folder.with_suffix(".out")
    save_file({"hidden_states": x}, given)
    flags = ["--device", "cpu", "--dtype", "bfloat16", "--input", given, "--output", result]
    done = subprocess.run(
        [COMMAND, "run", folder, *flags], capture_output=True, text=True, check=False
    )
    assert done.returncode in (0, 1), done.stderr
    return done.stderr if done.returncode else load_file(result)


def agreed(folder):
    """The encoding, input and result that all clients have."""
    x = torch.randn(12, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    result, encodings = run_command(folder, x), set()
    assert isinstance(result, dict), result
    for name, client in CLIENTS.items():
        block = client(folder)
        output = moekit.fused_experts(x, block, result["topk_weights"], result["topk_ids"])
        assert torch.equal(output, result["output"]), name
        encodings.add(bytes(block._layer.desc.weights))
    (encoding,) = encodings
    return _abi.Encoding.from_buffer_copy(encoding), x, result


def assert_all_refuse(folder, words):
    assert re.search(words, str(run_command(folder, torch.ones(1, 256).bfloat16())))
    for client in CLIENTS.values():
        with pytest.raises((OSError, ValueError, NotImplementedError, AssertionError), match=words):
            client(folder)


def edited(folder, target, edit):
    """A copy, after `edit` has changed its config, its quantization_config, its tensors or its files."""
    target = Path(shutil.copytree(folder, target / "edited"))
    config, tensors = (
        json.loads((target / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    edit(config=config, settings=config["quantization_config"], tensors=tensors, folder=target)
    (target / "config.json").write_text(json.dumps(config))
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_each_layout_gives_its_values_to_every_client(exported, layout):
    folder, twin = exported(layout)
    encoding, x, result = agreed(folder)
    assert format_of(encoding) == EVERY_LAYOUT[layout][0]
    values, expected = load_file(twin / "model.safetensors"), torch.zeros(x.shape)
    for e in range(4):
        gate, up, down = (
            values[f"model.layers.0.mlp.experts.{e}.{role}_proj.weight"]
            for role in ("gate", "up", "down")
        )
        weight = (result["topk_weights"] * (result["topk_ids"] == e)).sum(1, keepdim=True)
        expected += (
            weight * (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
        )
    assert (result["output"] - expected).norm() / expected.norm() < 0.005


def test_explain_gives_the_stored_and_the_widened_form(exported):
    folder, _ = exported("gptq_int2")
    command = [COMMAND, "explain", folder, "--arch", "cpu"]
    tensors = load_file(folder / "model.safetensors").items()
    codes, scales = (
        sum(t.nbytes for name, t in tensors if ".experts." in name and name.endswith(ending))
        for ending in ("qweight", "scales")
    )
    assert json.loads(subprocess.check_output([*command, "--json"]))["storage"]["experts"] == {
        "stored_as": "int2 in groups of 32",
        "stored_bytes": codes + scales,
        "widened_to": "int4 in groups of 32",
        "widened_bytes": 2 * codes + scales,
    }
    assert b"stored as int2 in groups of 32 in 0.1 MB" in subprocess.check_output(command)


def model(**changes):
    return lambda config, **_: config.update(changes)


def settings(**changes):
    return lambda settings, **_: settings.update(changes)


def weights(**changes):
    return lambda settings, **_: settings["config_groups"]["group_0"]["weights"].update(changes)


def beside(**changes):
    """A quantize_config.json that repeats the settings, with these changes."""
    return lambda settings, folder, **_: (folder / "quantize_config.json").write_text(
        json.dumps(settings | changes)
    )


def element(ending, value):
    def edit(tensors, **_):
        tensor = tensors[f"{EXPERT}.{ending}"] = tensors[f"{EXPERT}.{ending}"].clone()
        tensor.view(-1)[7] = value

    return edit


# A config may be wrong in ways that no layout's own tensors show, so each layout gets these.
@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_each_layout_under_a_config_that_contradicts_it(exported, layout, tmp_path):
    folder, _ = exported(layout)
    narrower = edited(folder, tmp_path / "narrower", model(moe_intermediate_size=96))
    assert_all_refuse(narrower, r"experts\.0\.\w+_proj\.\w+ (has shape|says) .* the config implies")
    # The tensors decide, so a list that moekit cannot follow is of no concern.
    odd = ["re:(?i)(lm)_\\1", r"re:.*\bexperts\b"]
    listed = edited(folder, tmp_path / "listed", settings(ignore=odd, exclude=odd))
    assert format_of(agreed(listed)[0]) == EVERY_LAYOUT[layout][0]


def fp8_activations_for_attention(settings, **_):
    groups = settings["config_groups"]
    groups["attention"] = dict(groups["group_0"], targets=["re:.*self_attn"])
    groups["group_0"]["input_activations"] = None


def online_rotation():
    uses = [{"targets": ["re:.*down_proj$"], "location": "input"}]
    return settings(transform_config={"config_groups": {"R4": {"type": "hadamard", "apply": uses}}})


def huge_scale(tensors, **_):
    tensors[f"{EXPERT}.up_proj.weight_scale"] = (
        tensors[f"{EXPERT}.up_proj.weight_scale"].float() * 2.0**40
    )


@pytest.mark.parametrize(
    ("layout", "edit", "expected"),
    [
        ("gptq", beside(bits=4.0), {"group_size": 32, "zero_points": False}),
        ("gptq", settings(sym=False, desc_act=True), {"zero_points": True, "act_order": True}),
        (
            "gptq_act_order",
            settings(sym=True, desc_act=False),
            {"zero_points": True, "act_order": True},
        ),
        ("ct_fp8_channel", fp8_activations_for_attention, {"input_scaling": _abi.UNQUANTIZED}),
        ("fp8_static", settings(activation_scheme="dynamic"), {"input_scaling": _abi.DYNAMIC}),
    ],
)
def test_edits_that_leave_the_weights_clear(exported, layout, edit, expected, tmp_path):
    folder, _ = exported(layout)
    encoding, x, result = agreed(edited(folder, tmp_path, edit))
    assert {field: getattr(encoding, field) for field in expected} == expected
    torch.testing.assert_close(
        result["output"], run_command(folder, x)["output"], atol=0.02, rtol=0.02
    )


@pytest.mark.parametrize(
    ("layout", "edit", "words"),
    [
        ("ct_w4a16_channel", weights(symmetric=False), "weight_zero_point is missing"),
        ("ct_w4a16_zeros", weights(actorder="group"), "weight_g_idx is missing"),
        ("ct_w4a16_zeros", weights(num_bits=8), "weight_packed has shape .* the config implies"),
        ("ct_w4a16_zeros", weights(group_size=64), "weight_scale has shape .* the config implies"),
        (
            "ct_w4a16_zeros",
            weights(**FLOAT8, symmetric=True),
            "packed by compressed-tensors, but no config",
        ),
        ("ct_w4a16_zeros", online_rotation(), "R4 has the location 'input'"),
        (
            "gptq_v2_int8",
            beside(checkpoint_format="gptq"),
            "'gptq_v2' contradicts checkpoint_format",
        ),
        ("gptq", settings(checkpoint_format="gptq_v2"), "is checkpoint_format right"),
        # vLLM loads the router itself, and asserts its shape.
        (
            "gptq",
            model(num_experts=3, num_local_experts=3),
            r"experts\.3\.|gate.weight has shape|Tried to load",
        ),
        ("gptq_mixed", settings(dynamic={}), r"experts\.3\.down_proj.qweight has shape"),
        ("awq", settings(version="gemv"), "version is 'gemv'"),
        ("auto_round", settings(packing_format=None), "packing_format is missing"),
        ("quark_fp8", settings(export={"weight_format": "fake_quantized"}), "is 'fake_quantized'"),
        ("fp8_block", settings(weight_block_size=[64, 64]), r"weight_block_size is \[64, 64\]"),
        (
            "fp8_block",
            element("down_proj.weight", torch.nan),
            f"7 of {EXPERT}.down_proj.weight is NaN",
        ),
        ("ct_w4a16_zeros", huge_scale, f"{EXPERT}.up_proj.weight_packed is .* below 2\\^27"),
    ],
)
def test_edits_that_every_client_refuses(exported, layout, edit, words, tmp_path):
    assert_all_refuse(edited(exported(layout)[0], tmp_path, edit), words)
