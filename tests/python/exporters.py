"""Writes a 16-bit checkpoint in each quantized layout, and its twin with the same values in floats.

Each exporter takes a float32 matrix, and gives its tensors by ending and the values that they mean.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
E4M3 = torch.float8_e4m3fn


def maxima(w, rows, columns):
    """Of each patch, and spread over the matrix again."""
    top = torch.nn.functional.max_pool2d(w.abs()[None], (rows, columns), ceil_mode=True)[0]

    def spread(grid):
        grid = grid.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return grid[: w.shape[0], : w.shape[1]]

    return top, spread


def fp8(w, rows=0, columns=0, ending="weight_scale", static=False):
    top, spread = maxima(w, rows or w.shape[0], columns or w.shape[1])
    scale = top / 448
    codes = (w / spread(scale)).to(E4M3)
    parts = {"weight": codes, ending: scale if rows else scale.reshape(())}
    if static:
        parts["input_scale"] = torch.tensor(0.05)
    return parts, codes.float() * spread(scale)


def mxfp8(w, rows=1):
    top, spread = maxima(w, rows, 32)
    exponent = (top / 448).log2().ceil()
    codes = (w / spread(2**exponent)).to(E4M3)
    parts = {"weight": codes, "weight_scale": (exponent + 127).byte()}
    return parts, codes.float() * spread(2**exponent)


def e2m1(w, scales):
    size = ((w / scales).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = size + 8 * (w < 0)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), E2M1[size] * w.sign() * scales


def mxfp4(w):
    top, spread = maxima(w, 1, 32)
    exponent = (top / 6).log2().ceil()
    data, values = e2m1(w, spread(2**exponent))
    return {"weight_packed": data, "weight_scale": (exponent + 127).byte()}, values


def nvfp4(w, modelopt=False):
    top, spread = maxima(w, 1, 16)
    overall = top.max() / 2688
    scales = (top / 6 / overall).to(E4M3)
    data, values = e2m1(w, spread(scales) * overall)
    if modelopt:
        return {"weight": data, "weight_scale": scales, "weight_scale_2": overall}, values
    parts = {
        "weight_packed": data,
        "weight_scale": scales,
        "weight_global_scale": 1 / overall[None],
    }
    return parts, values


def words(codes, bits, order=None):
    """Packs each row into 32-bit words, as one stream of bits."""
    codes = codes.long().unflatten(1, (-1, 8))[..., order].flatten(1) if order else codes.long()
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    return (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def integers(w, bits, size, symmetric, shuffled=False):
    columns, middle = w.shape[1], 1 << (bits - 1)
    group = torch.arange(columns) // (size or columns)
    if shuffled:
        group = group[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    top = torch.stack([w[:, group == g].abs().amax(1) for g in range(group.max() + 1)], 1)
    scales = (top / max(middle - 2, 1)).half()
    zeros = middle + (0 if symmetric else 1) * torch.randint(-1, 2, scales.shape)
    codes = ((w / scales[:, group]).round() + zeros[:, group]).clamp(0, 2 * middle - 1)
    return codes, scales, zeros, group.int(), (codes - zeros[:, group]) * scales[:, group].float()


def gptq(w, bits=4, size=32, symmetric=True, shuffled=False, offset=1):
    codes, scales, zeros, group, values = integers(w, bits, size, symmetric, shuffled)
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - offset, bits)}
    return {**parts, "scales": scales.T, "g_idx": group, "bias": torch.zeros(len(w)).half()}, values


def gptqmodel(w):
    """Some zero points are 0, and the offset is taken from whole words, so those borrow."""
    codes, scales, zeros, group, _ = integers(w, 4, 32, symmetric=False)
    zeros[::5, 0] = 0
    values = (codes - zeros[:, group]) * scales[:, group].float()
    qzeros = (words(zeros.T, 4).long() - 0x11111111).int()
    return {"qweight": words(codes, 4).T, "qzeros": qzeros, "scales": scales.T}, values


def awq(w):
    codes, scales, zeros, _, values = integers(w, 4, 32, symmetric=False)
    pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, values


def packed(w, size, symmetric=True, bits=4):
    codes, scales, zeros, _, values = integers(w, bits, size, symmetric)
    parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
    if not symmetric:
        parts["weight_zero_point"] = words(zeros.T, bits).T
    return {**parts, "weight_shape": torch.tensor(w.shape)}, values


def int8(w):
    codes, scales, _, _, values = integers(w, 8, 0, symmetric=True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def int8_block(w):
    top, spread = maxima(w, 128, 128)
    codes = (w / spread(top / 127)).round()
    return {"weight": codes.to(torch.int8), "weight_scale_inv": top / 127}, codes * spread(
        top / 127
    )


def signed_nibbles(w):
    codes, scales, _, _, values = integers(w, 4, 128, symmetric=True)
    weight = words(codes - 8, 4).view(torch.int8)
    return {"weight": weight, "weight_scale_inv": scales.float()}, values


def quark_mxfp4(w):
    parts, values = mxfp4(w)
    return {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"]}, values


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, "group_size": None, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {**group, "input_activations": inputs, "format": layout}},
        "ignore": ["lm_head", "re:.*gate$"],
    }


def gptq_config(**changes):
    usual = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
    return {**usual, **changes}


FLOAT8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
FLOAT4 = {"type": "float", "num_bits": 4}
BY_32 = {"strategy": "group", "group_size": 32}
# name: the format that moekit reports, the exporter, and the quantization_config
LAYOUTS = {
    "fp8_block": (
        "fp8_block",
        partial(fp8, rows=128, columns=128, ending="weight_scale_inv"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "fp8_static": (
        "fp8_tensor",
        partial(fp8, static=True),
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "gptq": ("int4 in groups of 32", gptq, gptq_config()),
    "gptq_act_order": (
        "int4 in groups of 32",
        partial(gptq, symmetric=False, shuffled=True),
        gptq_config(sym=False, desc_act=True),
    ),
    "gptq_v2_int8": (
        "int8 channelwise",
        partial(gptq, bits=8, size=0, symmetric=False, offset=0),
        gptq_config(bits=8, group_size=-1, sym=False, checkpoint_format="gptq_v2"),
    ),
    "awq": (
        "int4 in groups of 32",
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    ),
    "ct_fp8_channel": (
        "fp8_channel",
        partial(fp8, rows=1),
        compressed(
            "float-quantized",
            dict(FLOAT8, strategy="token", dynamic=True),
            **FLOAT8,
            strategy="channel",
        ),
    ),
    "ct_w4a16_channel": (
        "int4 channelwise",
        partial(packed, size=0),
        compressed("pack-quantized", **INT4, strategy="channel"),
    ),
    "ct_w4a16_zeros": (
        "int4 in groups of 32",
        partial(packed, size=32, symmetric=False),
        compressed("pack-quantized", **INT4, **BY_32, symmetric=False),
    ),
    "ct_int8": (
        "int8 channelwise",
        int8,
        compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
    ),
    "ct_mxfp8": ("mxfp8", mxfp8, compressed("mxfp8-quantized", **FLOAT8, **BY_32)),
    "ct_mxfp4": ("mxfp4", mxfp4, compressed("mxfp4-pack-quantized", **FLOAT4, **BY_32)),
    "ct_nvfp4": (
        "nvfp4",
        nvfp4,
        compressed("nvfp4-pack-quantized", **FLOAT4, strategy="tensor_group", group_size=16),
    ),
    "modelopt_nvfp4": (
        "nvfp4",
        partial(nvfp4, modelopt=True),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
}


def quark(weight, inputs=None):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "exclude": ["lm_head", "*.gate"],
        "export": {
            "kv_cache_group": [],
            "pack_method": "reorder",
            "weight_format": "real_quantized",
        },
    }


def two_groups(first, second):
    """A compressed-tensors config from two, of which the second has down_proj."""
    group = dict(second["config_groups"]["group_0"], targets=["re:.*down_proj$"])
    return dict(first, config_groups={**first["config_groups"], "group_1": group})


AUTO_ROUND = {"quant_method": "auto-round", "data_type": "int", "bits": 4, "group_size": 32}
# Those that are widened, or that only some engines can run without moekit. In place of one exporter
# there may be a dict: the first regex that a module's name holds chooses the exporter.
MORE_LAYOUTS = {
    "gptqmodel": (
        "int4 in groups of 32",
        gptqmodel,
        gptq_config(sym=False, meta={"quantizer": ["gptqmodel:7.3.4"]}),
    ),
    "gptq_int2": ("int4 in groups of 32", partial(gptq, bits=2), gptq_config(bits=2)),
    "gptq_mixed": (
        "int8 in groups of 32",
        {r"experts\.3\.down": partial(gptq, bits=8, size=64), "": partial(gptq, bits=3)},
        gptq_config(bits=3, dynamic={r"+:.*experts\.3\.down": {"bits": 8, "group_size": 64}}),
    ),
    "ct_int3_zeros": (
        "int4 in groups of 32",
        partial(packed, size=32, symmetric=False, bits=3),
        compressed("pack-quantized", type="int", num_bits=3, **BY_32, symmetric=False),
    ),
    # 128 columns are two groups of 64, and also two of 96.
    "ct_other_group_for_down": (
        "int4 in groups of 32",
        {"down_proj": partial(packed, size=96), "": partial(packed, size=64)},
        two_groups(
            *(
                compressed("pack-quantized", **INT4, strategy="group", group_size=size)
                for size in (64, 96)
            )
        ),
    ),
    "auto_round": (
        "int4 in groups of 32",
        partial(gptq, symmetric=False, offset=0),
        dict(AUTO_ROUND, packing_format="auto_round", sym=False),
    ),
    "auto_round_awq": (
        "int4 in groups of 32",
        awq,
        dict(AUTO_ROUND, packing_format="auto_round:auto_awq", sym=False),
    ),
    "quark_mxfp4": (
        "mxfp4",
        quark_mxfp4,
        quark({"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}),
    ),
    "quark_fp8": (
        "fp8_tensor",
        partial(fp8, static=True),
        quark(*[{"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}] * 2),
    ),
    "w4afp8": (
        "int4 in groups of 128",
        {r"\.experts\.": signed_nibbles, "": LAYOUTS["fp8_block"][1]},
        {"quant_method": "w4afp8"},
    ),
    "int8_block": (
        "int8 in groups of 128",
        int8_block,
        {"quant_method": "blockwise_int8", "weight_block_size": [128, 128]},
    ),
    "fp8_small_blocks": (
        "mxfp8",
        partial(mxfp8, rows=32),
        dict(LAYOUTS["fp8_block"][2], weight_block_size=[32, 32], scale_fmt="ue8m0"),
    ),
    "mxfp4_under_fp8": (
        "mxfp4",
        {r"\.experts\.": quark_mxfp4, "": LAYOUTS["fp8_block"][1]},
        dict(LAYOUTS["fp8_block"][2], store_dtype="mxfp4"),
    ),
}
EVERY_LAYOUT = LAYOUTS | MORE_LAYOUTS


def exporter_of(layout, name):
    chosen = EVERY_LAYOUT[layout][1]
    if callable(chosen):
        return chosen
    return next(exporter for regex, exporter in chosen.items() if re.search(regex, name))


def rewrite(source, target, tensors, quantization=None):
    shutil.copytree(source, target)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((target / "config.json").read_text())
        (target / "config.json").write_text(
            json.dumps(dict(config, quantization_config=quantization))
        )
    return target


def export(source, target, layout, only=r".*(_proj|\.w[123])\.weight"):
    """Gives the quantized folder and its twin."""
    quantization = EVERY_LAYOUT[layout][2]
    twin, tensors = load_file(source / "model.safetensors"), {}
    for name, tensor in list(twin.items()):
        if re.fullmatch(only, name):
            parts, twin[name] = exporter_of(layout, name)(tensor.float())
            tensors = {name.removesuffix("weight") + k: v for k, v in parts.items()} | tensors
        else:
            tensors[name] = tensor
    quantized = rewrite(source, target / layout, tensors, quantization)
    return quantized, rewrite(source, target / f"{layout}-twin", twin)


def export_gpt_oss(source, target):
    """Gives the quantized folder and its twin."""
    tensors = load_file(source / "model.safetensors")
    twin = dict(tensors)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, values = zip(*(mxfp4(matrix.T.float()) for matrix in tensors.pop(name)))
        twin[name] = torch.stack(values).mT.bfloat16()
        blocks = torch.stack([parts["weight_packed"] for parts in experts])
        tensors[f"{name}_blocks"] = blocks.unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = torch.stack([parts["weight_scale"] for parts in experts])
    folder = rewrite(source, target / "mxfp4", tensors, {"quant_method": "mxfp4"})
    return folder, rewrite(source, target / "twin", twin)
