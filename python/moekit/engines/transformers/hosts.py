"""Hosts: a model's experts modules, which keep their place and hand their work to a block."""

import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.integrations.moe import _default_apply_gate

from ... import _abi, _rank
from ..._block import MoE, fused_experts
from ..._describe import float_code, plain_encoding
from ..._layer import Layer, refuse_new_weights
from ..._matrix import Expert, expert_of, unquantized
from ..report import kernel_and_format, say
from .activation import activation_of

NAME = "moekit"
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
# MoE blocks that compute their experts themselves, whatever experts_implementation says.
_FOREIGN = ("Experts", "SparseMLP", "CDMoE")


def _on_interface(module: Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def hosts_of(model: Module) -> dict[str, Any]:
    """The experts modules that are set to use moekit, by name."""
    found: dict[str, Any] = {name: m for name, m in model.named_modules() if _on_interface(m)}
    return {name: m for name, m in found.items() if m.config._experts_implementation == NAME}


def adopt(model: Any) -> None:
    """Brings Llama 4 onto the interface, and refuses the other families that would ignore it."""
    # A block comes before its experts.
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind == "Llama4TextMoe" and not _on_interface(module.experts):
            vars(module.experts).update(
                config=model.config,
                has_gate=True,
                has_bias=False,
                is_transposed=True,
                is_concatenated=True,
                weight_on_input=True,
                _apply_gate=types.MethodType(_default_apply_gate, module.experts),
            )
            module.forward = types.MethodType(_llama4_forward, module)
        # Some families' shared experts are a dense layer of such a name.
        if kind.endswith(_FOREIGN) and "shared" not in name and not _on_interface(module):
            raise NotImplementedError(
                f"{kind} does not use transformers' experts interface, so it cannot use moekit"
            )


def _llama4_forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    hidden_states = hidden_states.reshape(-1, self.hidden_dim)
    scores, logits = self.router(hidden_states)
    ids = logits.topk(self.top_k).indices
    routed = experts_forward(self.experts, hidden_states, ids, scores.gather(1, ids))
    return self.shared_expert(hidden_states) + routed, logits


@dataclasses.dataclass(frozen=True)
class Shard:
    """How transformers has spread a host over ranks."""

    first_expert: int
    experts: int
    expert_ranks: int
    tensor_parallel: tuple[int, int]


def shard_of(host: Any) -> Shard:
    down = host.down_proj
    ranks = {"experts": (0, 1), "features": (0, 1)}
    for axis, placement in enumerate(getattr(down, "placements", ())):
        if not placement.is_replicate():
            mesh = down.device_mesh
            cut = "experts" if placement.dim == 0 else "features"
            ranks[cut] = mesh.get_local_rank(axis), mesh.size(axis)
    rank, size = ranks["experts"]
    return Shard(rank * (len(down) // size), len(down) // size, size, ranks["features"])


def _top_k(host: Any, experts: int) -> int:
    """A call with another k still works, so a family with a new key only loses speed."""
    found = next(filter(None, (getattr(host.config, key, None) for key in _TOP_K_KEYS)), 8)
    return min(found if isinstance(found, int) else max(found), experts, 32)


def first_name(host: Any) -> str:
    return "gate_up_proj" if host.has_gate else "up_proj"


def describe(host: Any, down: torch.Size, encoding: _abi.Encoding | None = None) -> _abi.Desc:
    """The layer for experts whose down matrices have the shape `down`, less their count."""
    names = {first_name(host), "down_proj"}
    names |= {f"{name}_bias" for name in names if host.has_bias}
    if others := {name for name, _ in host.named_parameters()} - names:
        raise NotImplementedError(f"moekit has no place for {type(host).__name__}.{min(others)}")
    if getattr(host, "has_post_expert_norm", False):
        raise NotImplementedError(f"moekit does not have the norm after {type(host).__name__}")
    width, features = down[:0:-1] if host.is_transposed else down[1:]
    activation, alpha, limit = activation_of(host)
    dtype, shard = host.down_proj.dtype, shard_of(host)
    experts = shard.experts * shard.expert_ranks
    return _abi.Desc(
        hidden_size=width,
        intermediate_size=features,
        num_experts=experts,
        top_k=_top_k(host, experts),
        dtype=float_code(dtype, "the model's dtype"),
        external_router=True,
        weight_on_input=getattr(host, "weight_on_input", False),
        expert_bias=host.has_bias,
        activation=_abi.ACTIVATIONS.code(activation),
        activation_alpha=alpha,
        activation_limit=limit,
        weights=encoding or plain_encoding(dtype),
    )


def make_layer(
    host: Any, desc: _abi.Desc, device: torch.device, options: Mapping[str, Any]
) -> Layer:
    # transformers numbers each rank's experts from 0, so every rank is the library's first.
    first_rank = {"expert_parallel": (0, shard_of(host).expert_ranks)}
    layer = _rank.make_layer(desc, device, {**options, **first_rank})
    layer.ids_kernel()
    return layer


def pack_tensors(host: Any, tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> Layer:
    """From this rank's share of the host's parameters."""

    def expert(e: int) -> Expert:
        first, down = (
            unquantized(
                f"{name}[{e}]",
                tensors[name][e].T if host.is_transposed else tensors[name][e],
                tensors[f"{name}_bias"][e] if host.has_bias else None,
            )
            for name in (first_name(host), "down_proj")
        )
        return expert_of(first, down, host.has_gate, not host.is_concatenated)

    down = tensors["down_proj"]
    layer = make_layer(host, describe(host, down.shape), down.device, options)
    layer.set_experts(expert)
    return layer


def release(host: Module, device: torch.device) -> None:
    """Leaves empty parameters, since transformers looks at their types and placements."""
    for name, old in list(host.named_parameters(recurse=False)):
        empty = torch.empty((0,) * old.ndim, dtype=old.dtype, device=device)
        if hasattr(old, "placements"):
            sharded: Any = old
            empty = type(sharded).from_local(empty, sharded.device_mesh, sharded.placements)
        new: Any = Parameter(empty, requires_grad=False)
        new._is_hf_initialized = True
        setattr(host, name, new)


def attach(host: Module, layer: Layer) -> None:
    host.add_module(NAME, MoE(layer))
    host.register_load_state_dict_pre_hook(refuse_new_weights)


@torch.no_grad()
def pack_in_place(host: Any, options: Mapping[str, Any]) -> Layer:
    tensors = {
        name: getattr(tensor, "_local_tensor", tensor) for name, tensor in host.named_parameters()
    }
    layer = pack_tensors(host, tensors, options)
    release(host, layer.device)
    attach(host, layer)
    if layer.gpu >= 0:
        # The old weights' blocks are too small for the next layer, and would pile up in the cache.
        del tensors
        torch.cuda.empty_cache()
    return layer


_say_once = functools.cache(say)


def experts_forward(
    host: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    block = getattr(host, NAME, None)
    if block is None:
        if torch.compiler.is_compiling():
            raise RuntimeError("call moekit.transformers.pack(model) before compiling this model")
        _say_once(f"MoE layers run {kernel_and_format(pack_in_place(host, {}))}")
        block = host.moekit
    dtype, top_k = block._dtype, block._top_k
    if hidden_states.dtype == dtype and top_k_index.shape[-1] == top_k:
        return fused_experts(hidden_states, block, top_k_weights, top_k_index)
    # Autocast brings another dtype, and dispatch between ranks one expert for each row.
    padding = (0, -top_k_index.shape[-1] % top_k)
    ids = torch.nn.functional.pad(top_k_index, padding, value=-1).split(top_k, dim=-1)
    weights = torch.nn.functional.pad(top_k_weights, padding).split(top_k, dim=-1)
    states = hidden_states.to(dtype)
    sums = [fused_experts(states, block, *routing) for routing in zip(weights, ids, strict=True)]
    return sum(sums[1:], sums[0]).to(hidden_states.dtype)
