"""Each family's block against transformers' own, on a tiny random model that transformers saves.

A model is built on the meta device, and only its MoE blocks get weights.
"""

import copy
import inspect
import json
import re

import families
import pytest
import torch
import transformers
from families import EXPERTS, HIDDEN, LAYERS
from packaging.version import Version
from safetensors.torch import save_file

import moekit

TOKENS, TOLERANCE = 40, 1e-4
# Earlier versions of transformers build or store these in other ways.
CHANGED = ("aria", "diffusion_gemma", "longcat_flash", "minimax_m3_vl")
INSTALLED = [
    family
    for family in families.FAMILIES
    if family in transformers.CONFIG_MAPPING
    and (family not in CHANGED or Version(transformers.__version__) >= Version("5.27"))
]
# Where a decoder layer has its block. Gemma and Granite have the block's parts side by side.
BLOCK_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "mixer", "ffn")
PART_NAMES = ("router", "experts", "shared_mlp")
NOT_THE_BLOCKS = (
    "attn|attention|head|rope|token_id|vocab|dropout|lora|index|linear_|mamba|window|loss|position|"
    "cache|initializer|hidden_layers|^n(um)?_layers"
)
REFUSALS = (ValueError, OSError, NotImplementedError)


def parse(config):
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def text_of(config):
    """The part of a JSON config that is the language model's."""
    path, _ = families.path_to_text(transformers.CONFIG_MAPPING[config["model_type"]])
    for key in path:
        config = config[key]
    return config


def block_parts(layer):
    blocks = [name for name in BLOCK_NAMES if hasattr(getattr(layer, name, None), "experts")]
    if not blocks and not hasattr(layer, "experts"):
        return {}
    parts = {name: getattr(layer, name, None) for name in (*blocks, *PART_NAMES)}
    return {name: part for name, part in parts.items() if part is not None}


def random_like(name, tensor):
    """Gates and ups have a deviation of 8, so they reach the clamps; logits have one of 1.2."""
    if name.endswith("tid2eid"):
        return torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]].contiguous()
    routes = re.search(r"(gate|router)\.|router_bias|_bias$", name) and "proj_bias" not in name
    values = torch.randn(tensor.shape) * (0.15 if routes else 1.0) + ("scale" in name)
    return values.bfloat16()


class Model:
    def __init__(self, config):
        parsed = parse(config)
        mappings = (
            transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
            transformers.MODEL_MAPPING,
        )
        model_class = next(m[type(parsed)] for m in mappings if type(parsed) in m)
        with torch.device("meta"):
            self.whole = model_class._from_config(parsed, experts_implementation="eager").eval()
        stacks = [
            (name, module)
            for name, module in self.whole.named_modules()
            if isinstance(module, torch.nn.ModuleList)
            and len(module) == LAYERS
            and any(map(block_parts, module))
        ]
        prefix, self.layers = stacks[-1]  # DiffusionGemma has an encoder too
        self.weights = [{} for _ in self.layers]
        self.saved = {}
        for index, layer in enumerate(self.layers):
            # The rest of a layer is there to be passed over, so its shapes do not matter.
            for name, tensor in layer.state_dict(prefix=f"{prefix}.{index}.").items():
                self.saved[name] = torch.ones([min(size, 6) for size in tensor.shape]).bfloat16()
            for part, module in block_parts(layer).items():
                for name, tensor in module.state_dict(prefix=f"{part}.").items():
                    values = self.saved[f"{prefix}.{index}.{name}"] = random_like(name, tensor)
                    wide = values.float() if values.is_floating_point() else values
                    self.weights[index][name] = wide
            layer.load_state_dict(self.weights[index], strict=False, assign=True)

    def save(self, folder, **arguments):
        self.whole.save_pretrained(folder, state_dict=dict(self.saved), **arguments)
        return folder

    def rebuilt(self, config, index):
        """A decoder layer as transformers makes it from another config, with the same weights."""
        text = parse(config).get_text_config()
        text._experts_implementation = "eager"
        layer_class = type(self.layers[index])
        numbered = len(inspect.signature(layer_class).parameters) > 1
        with torch.device("meta"):
            layer = layer_class(text, *[index] * numbered).eval()
        report = layer.load_state_dict(self.weights[index], strict=False, assign=True)
        if report.unexpected_keys or any(
            k.split(".")[0] in block_parts(layer) for k in report.missing_keys
        ):
            raise RuntimeError("the block has other tensors")
        return layer


@torch.no_grad()
def expectation(layer, x):
    """What the block gives, and the routing that moekit needs for the same."""
    parts = block_parts(layer)
    if "router" in parts:
        router, residual = layer.router, x.flip(0)
        _, weights, ids = router(residual)
        logits = router.proj(router.norm(residual) * router.scale * router.scalar_root_size)
        return layer.experts(x, ids, weights), {"logits": logits}
    block = next(iter(parts.values()))
    if getattr(block, "is_hash", False):
        tokens = torch.arange(TOKENS) % families.SIZES["vocab_size"]
        _, weights, ids = block.gate(x, tokens)
        return block(x[None], tokens)[0], {"ids": ids, "weights": weights}
    output = block(x[None])
    output = (output[0] if isinstance(output, tuple) else output).reshape(x.shape)
    return output + layer.shared_mlp(x) if "shared_mlp" in parts else output, {}


def distance(folder, index, layer):
    """The largest relative error of a token's output."""
    block = moekit.MoE.from_checkpoint(folder, index, dtype=torch.float32, backend="reference")
    x = torch.randn(TOKENS, HIDDEN)
    expected, routing = expectation(layer, x)
    if "ids" in routing:
        output = moekit.fused_experts(x, block, routing["weights"], routing["ids"])
    else:
        output = block(x, routing.get("logits"))
    return float(((output - expected).norm(dim=1) / expected.norm(dim=1)).max())


def check_layers(model, folder):
    for index, layer in enumerate(model.layers):
        if block_parts(layer):
            assert distance(folder, index, layer) < TOLERANCE, (folder.name, index)
        else:
            with pytest.raises(ValueError, match="which is dense"):
                moekit.MoE.from_checkpoint(folder, index)


def read_config(folder):
    """transformers writes infinity as an object."""
    return json.loads(
        (folder / "config.json").read_text(),
        object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o,
    )


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def check_saved(tmp_path, config):
    model = Model(config)
    check_layers(model, model.save(tmp_path / "fused", save_original_format=False))
    check_layers(model, model.save(tmp_path / "published", max_shard_size="300KB"))
    return model, tmp_path / "published"


def edits(text, aliases):
    """Single changes to a config: each value altered, and each key added under its alias."""
    for key, value in text.items():
        if isinstance(value, bool):
            others = [not value]
        elif isinstance(value, int):
            others = [value + 1, value // 2]
        elif isinstance(value, float):
            others = [1.5 * value or 0.5]
        else:
            others = [{"silu": "gelu", "sigmoid": "sqrtsoftplus", "average": "sum"}.get(str(value))]
        names = [name for pair in aliases.items() if key in pair for name in pair if name != key]
        for name in [] if re.search(NOT_THE_BLOCKS, key) else [key, *names]:
            yield from ({name: other} for other in others if other)
            yield from ({name: False} for other in others if other is False)


@pytest.mark.parametrize("family", INSTALLED)
def test_defaults(tmp_path, family):
    config = families.nested(family, families.sizes_of(family))
    model, folder = check_saved(tmp_path, config)
    write_config(folder, config)
    check_layers(model, folder)


@pytest.mark.parametrize("family", INSTALLED)
def test_options(tmp_path, family):
    text = families.sizes_of(family) | families.options_of(family)
    model, folder = check_saved(tmp_path, families.nested(family, text))
    saved = read_config(folder)
    aliases = model.whole.config.get_text_config().attribute_map
    index = max(i for i, weights in enumerate(model.weights) if weights)

    for pair in aliases.items():
        for old, new in (pair, pair[::-1]):
            config = copy.deepcopy(saved)
            if old in text_of(config):
                text_of(config)[new] = text_of(config).pop(old)
                write_config(folder, config)
                assert distance(folder, index, model.layers[index]) < TOLERANCE, new

    matched = 0
    for edit in edits(text_of(saved), aliases):
        config = copy.deepcopy(saved)
        text_of(config).update(edit)
        write_config(folder, config)
        try:
            layer = model.rebuilt(config, index)
            expectation(layer, torch.zeros(TOKENS, HIDDEN))
        except Exception:  # transformers cannot run it either
            continue
        try:
            assert distance(folder, index, layer) < TOLERANCE, edit
            matched += 1
        except REFUSALS as refusal:
            assert re.search(f"{next(iter(edit))}|but the config implies", str(refusal)), edit
    assert matched


INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        {"quant_method": "gptq", "bits": 4, "group_size": 32},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": INT4}},
        },
    ],
)
def test_an_mtp_layer_may_be_left_unquantized_and_unlisted(tmp_path, quantization):
    config = families.nested("glm4_moe_lite", families.sizes_of("glm4_moe_lite"))
    model, last = Model(config), LAYERS - 1
    config |= {"num_hidden_layers": last, "mlp_layer_types": ["dense"] * last}
    config |= {"num_nextn_predict_layers": 1, "quantization_config": quantization}
    write_config(model.save(tmp_path), config)
    assert distance(tmp_path, last, model.layers[last]) < TOLERANCE


def test_a_pruned_layer_has_its_own_count(tmp_path):
    config = families.nested("glm4_moe", families.sizes_of("glm4_moe"))
    model = Model(config)
    pruning = {"method": "prune", "num_experts": [None, 20, EXPERTS, 9]}
    dense = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config |= {
        "n_routed_experts": 24,
        "quantization_config": dense | {"moe_sparsity_config": pruning},
    }
    write_config(model.save(tmp_path), config)
    assert distance(tmp_path, 2, model.layers[2]) < TOLERANCE
    with pytest.raises(OSError, match=r"implies \[20, 64\]"):
        moekit.MoE.from_checkpoint(tmp_path, 1)


def test_inklings_own_nvfp4_is_refused_by_name(tmp_path):
    config = {"model_type": "inkling2_loop", **families.SIZES}
    shapes = {
        "gate.weight": (EXPERTS, HIDDEN),
        "gate.bias": EXPERTS,
        "experts.w13_weight_amax": EXPERTS,
    }
    tensors = {f"model.llm.layers.0.mlp.{name}": torch.ones(size) for name, size in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    write_config(tmp_path, config)
    with pytest.raises(NotImplementedError, match="Inkling's own layout of NVFP4"):
        moekit.MoE.from_checkpoint(tmp_path)


def test_every_family_is_read_or_refused_by_name(tmp_path):
    """When this fails, transformers has a new family; docs/checkpoints.md says how to add it."""
    lacking = []
    for folder, types in families.installed().items():
        reasons = []
        for model_type in types:
            write_config(tmp_path, {"model_type": model_type})
            with pytest.raises(REFUSALS) as refusal:
                moekit.MoE.from_checkpoint(tmp_path)
            reasons.append(str(refusal.value))
        refused = any("moekit does not compute" in reason for reason in reasons)
        if refused == any(model_type in families.FAMILIES for model_type in types):
            lacking.append(folder)
    assert not lacking
