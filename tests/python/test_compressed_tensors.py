"""Checkpoints that compressed-tensors itself packs, against the weights that it unpacks."""

import json

import pytest
import torch
from safetensors.torch import save_file

import moekit

ct = pytest.importorskip("compressed_tensors")

HIDDEN, WIDTH, TOKENS = 256, 384, 9
SCHEMES = {
    **{name: (name, {}) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8")},
    **{name: (name, {}) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4")},
    **{f"int{bits}": ("W4A16_ASYM", {"num_bits": bits}) for bits in (2, 3, 5, 6, 7)},
    "tensor asymmetric": ("W8A8", {"strategy": "tensor", "symmetric": False}),
    "int8 asymmetric": ("W8A16", {"symmetric": False}),
    "int8 unpacked asymmetric": ("W8A8", {"symmetric": False}),
    "channel asymmetric": ("W4A16_ASYM", {"strategy": "channel", "group_size": None}),
    "tensor": ("W8A16", {"strategy": "tensor", "group_size": None}),
}


def calibrate(linear):
    """Any valid parameters will do, so they are random rather than fitted."""
    for name, parameter in linear.named_parameters():
        if name == "weight_scale":
            parameter.copy_(2.0 ** torch.randint(-7, -4, parameter.shape))
        elif name.endswith("_scale"):
            parameter.fill_(2.0)
        elif name == "weight_zero_point" and not linear.quantization_scheme.weights.symmetric:
            half = 1 << (min(linear.quantization_scheme.weights.num_bits, 4) - 1)
            parameter.copy_(torch.randint(-half, half, parameter.shape))


@pytest.mark.parametrize("case", SCHEMES)
@torch.no_grad()
def test_layout_matches_compressed_tensors(tmp_path, case):
    preset, changes = SCHEMES[case]
    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"].update(changes)
    settings = ct.quantization.QuantizationConfig(config_groups={"group_0": scheme})
    shapes = {"w1": (HIDDEN, WIDTH), "w3": (HIDDEN, WIDTH), "w2": (WIDTH, HIDDEN)}
    expert = torch.nn.ModuleDict(
        {name: torch.nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
    ).bfloat16()
    ct.quantization.apply_quantization_config(expert, settings)
    for linear in expert.values():
        calibrate(linear)
    compressor = ct.ModelCompressor.from_pretrained_model(expert)
    compressor.compress_model(expert)

    block = "model.layers.0.block_sparse_moe"
    tensors = {f"{block}.experts.0.{k}": v.contiguous() for k, v in expert.state_dict().items()}
    tensors[f"{block}.gate.weight"] = torch.zeros(1, HIDDEN)
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "mixtral", "num_hidden_layers": 2, "num_local_experts": 1}
    config.update(num_experts_per_tok=1, hidden_size=HIDDEN, intermediate_size=WIDTH)
    (tmp_path / "config.json").write_text(json.dumps(config))
    compressor.update_config(tmp_path)

    compressor.decompress_model(expert)
    gate, up, down = (expert[name].weight.float().T for name in shapes)
    x = torch.randn(TOKENS, HIDDEN).bfloat16().float()
    expected = (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down
    output = moekit.MoE.from_checkpoint(
        tmp_path, 0, device="cpu", dtype=torch.float32, activation_precision=16
    )(x)
    assert (output - expected).norm() / expected.norm() < 0.01
