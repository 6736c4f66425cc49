"""The vLLM plug-in. Experimental: it rests on parts of vLLM that are not public.

vLLM keeps routing, shared experts and collectives. Its loader hands over each expert's tensors whole,
and the library cuts this rank's shard from them.
"""

import collections
import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import QUANT_KEY_NAMES
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from . import _abi
from ._block import MoE, fused_experts
from ._describe import configured_encoding, float_code, plain_encoding, requested
from ._layer import Layer, refuse_to_save
from ._matrix import Expert, Matrix
from ._stored import PARTS, Scheme, read_matrix
from .engines.report import announce

_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu_tanh": "geglu",
    "gelu": "geglu_erf",
    "relu2_no_mul": "relu2",
}
_ONLINE = {
    "fp8_per_tensor_static": "fp8",
    "fp8_per_channel_static": "fp8_channel",
    "fp8_per_block_static": "fp8_block",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
}
# These loaders' tensors stay valid, and are mostly mapped files. Others reuse their buffers.
_LASTING = ("auto", "hf", "safetensors", "mistral", "pt")


def _online_quantization(layer: Any) -> str | None:
    config = layer.quant_config
    online = getattr(config, "online_quantization_config", None) or config
    if not hasattr(online, "resolve_quant_method_cls"):
        return None
    resolved = online.resolve_quant_method_cls(type(layer), layer.layer_name)
    if resolved is None:
        return None
    for theirs, ours in _ONLINE.items():
        if QUANT_KEY_NAMES.get(theirs) == resolved[3].weight:
            return ours
    raise NotImplementedError(f"moekit cannot quantize experts to vLLM's {resolved[3]}")


def _describe(layer: Any) -> _abi.Desc:
    moe = layer.moe_config
    activation, limit = _ACTIVATIONS.get(moe.activation.value), layer.swiglu_limit
    if limit is not None:
        activation = "swiglu_clamped" if activation == "swiglu" else None
    if activation is None or layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta:
        raise NotImplementedError(f"moekit's plug-in lacks the activation of {layer.layer_name}")
    return _abi.Desc(
        hidden_size=moe.hidden_dim,
        intermediate_size=moe.intermediate_size,
        num_experts=moe.num_experts,
        top_k=moe.experts_per_token,
        dtype=float_code(moe.in_dtype, "the model's dtype"),
        external_router=True,
        weight_on_input=layer.apply_router_weight_on_input,
        expert_bias=moe.has_bias,
        activation=_abi.ACTIVATIONS.code(activation),
        activation_limit=limit or 0.0,
        weights=plain_encoding(moe.in_dtype),
    )


def _refuse_unless_plain(layer: Any) -> None:
    moe = layer.moe_config
    if moe.moe_backend != "auto":
        raise ValueError(
            f"--moe-backend {moe.moe_backend} names another kernel, and MOEKIT_VLLM is set: drop one"
        )
    if moe.is_lora_enabled:
        raise NotImplementedError("moekit's experts do not take LoRA adapters")
    if layer.use_ep and layer.expert_placement_strategy != "linear":
        raise NotImplementedError("moekit needs --expert-placement-strategy linear")


class MoekitMethod(FusedMoEMethodBase):
    # Those that are built and not yet packed, and what was packed since the last report.
    waiting: "weakref.WeakSet[MoekitMethod]" = weakref.WeakSet()
    unreported: "weakref.WeakKeyDictionary[MoekitMethod, Layer]" = weakref.WeakKeyDictionary()

    def __init__(self, layer: Any, backend: str) -> None:
        super().__init__(layer.moe_config)
        _refuse_unless_plain(layer)
        config, parallel = get_current_vllm_config(), self.moe.moe_parallel_config
        self.name, self.model = layer.layer_name, config.model_config.model
        self.load_format = str(config.load_config.load_format)
        self.scheme = Scheme.of(
            config.model_config.model_arch_config.quantization_config,
            lambda name: get_hf_file_to_dict(name, self.model, config.model_config.revision),
        )
        self.desc = _describe(layer)
        self.options = {
            "backend": backend,
            "quantization": _online_quantization(layer),
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
            "tensor_parallel": (parallel.tp_rank, parallel.tp_size),
            "expert_parallel": (parallel.ep_rank, parallel.ep_size),
        }
        self.parts: dict[tuple[int, str], dict[str, Tensor]] = collections.defaultdict(dict)
        self.waiting.add(self)

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        """An empty parameter for each tensor that may come, since vLLM finds its loader there."""
        for name in (f"{stem}_{ending}" for stem in ("w13", "w2") for ending in PARTS):
            parameter: Any = torch.nn.Parameter(torch.empty(0), requires_grad=False)
            parameter.weight_loader = functools.partial(self._receive, name.partition("_")[2])
            parameter.weight_loader.supports_moe_loading = True
            # Tells vLLM to orient stacked scales as it does their weights.
            parameter.quant_method = "block" if self.scheme.blocks else None
            layer.register_parameter(name, parameter)
        self.device = parameter.device
        mapping = layer.expert_map
        every = range(self.moe.num_experts)
        self.held = list(every) if mapping is None else (mapping >= 0).nonzero()[:, 0].tolist()

    def _receive(
        self,
        ending: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        if self not in self.waiting:
            refuse_to_save()
        tensors = {expert_id: loaded_weight}
        if loaded_weight.ndim == 3:
            # A stack of all experts, or of this rank's.
            ids = self.held if len(loaded_weight) == len(self.held) else range(len(loaded_weight))
            tensors = dict(zip(ids, loaded_weight, strict=True))
        wanted = tensors.keys() & self.held
        for e in wanted:
            copy = self.load_format not in _LASTING
            self.parts[e, shard_id][ending] = tensors[e].to("cpu", copy=copy)
        return bool(wanted) if return_success else None

    def _matrix(self, e: int, shard: str) -> Matrix:
        name, parts = f"{self.name}.{e}.{shard}", self.parts[e, shard]
        weight = parts.get("weight")
        # As vLLM's own loader does, --dtype converts unquantized weights.
        if weight is not None and weight.dtype in _abi.FLOATS:
            parts = {**parts, "weight": weight.to(self.moe.in_dtype)}
        return read_matrix(name, parts, self.scheme, self.moe.has_bias)

    def _expert(self, e: int) -> Expert:
        first, down = self._matrix(e, "w1"), self._matrix(e, "w2")
        return (
            (first, self._matrix(e, "w3"), down) if self.moe.is_act_and_mul else (None, first, down)
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self not in self.waiting:
            return
        dummy = self.load_format == "dummy"
        if dummy and self.scheme.method:
            self.desc.weights = configured_encoding(self.model)
        elif not dummy and self.held:
            self.desc.weights = self._expert(self.held[0])[2].encoding()
        packed = Layer(requested(self.desc, self.options), self.device)
        packed.ids_kernel()
        if not set(filter(packed.holds, range(self.moe.num_experts))) <= set(self.held):
            raise NotImplementedError("vLLM and moekit deal the experts to the ranks differently")
        if dummy:
            packed.load_dummy(seed=len(self.unreported))
        else:
            packed.set_experts(self._expert)
        self.parts.clear()
        layer.moekit = MoE(packed)
        self.waiting.remove(self)
        self.unreported[self] = packed
        if not self.waiting:
            announce(self.unreported.values())
            self.unreported.clear()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        return fused_experts(x, layer.moekit, topk_weights, topk_ids)


def install(backend: str) -> None:
    class MoekitExperts(RoutedExperts):
        def _get_quant_method(self, *args: Any, **kwargs: Any) -> MoekitMethod:
            return MoekitMethod(self, backend)

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"{type(self).__name__} loads its weights in its own way, so it cannot use moekit: "
            "unset MOEKIT_VLLM"
        )

    RoutedExperts.register_oot(MoekitExperts, name="RoutedExperts")
    # The registry goes by exact class, so a model's own subclass would keep vLLM's kernels unasked.
    RoutedExperts._get_quant_method = refuse
