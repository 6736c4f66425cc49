"""Packing the experts of a model that is in memory, and running them."""

import functools
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._block import fused_experts
from ..._describe import requested
from ..._layer import Layer, resolve
from ..._matrix import narrowed
from ..report import kernel_and_format, say
from .hosts import NAME, describe, expert_of_tensors, has_norm, pack_tensors
from .packed import attach

# Threads may make a model's first call together.
_packing = threading.Lock()
_say_once = functools.cache(say)


def _local_tensors(host: Any) -> dict[str, Tensor]:
    own = host.named_parameters(recurse=False)
    return {name: getattr(tensor, "_local_tensor", tensor) for name, tensor in own}


def _check(name: str, host: Any, options: Mapping[str, Any]) -> None:
    """Refuses what packing would, without changing anything."""
    # The second is how PEFT names a module that it has wrapped.
    if hasattr(host, "parametrizations") or name.endswith(".base_layer"):
        raise NotImplementedError(
            f"{name} has an adapter or a parametrization, which moekit cannot apply: merge it first"
        )
    tensors = _local_tensors(host)
    down = tensors["down_proj"]
    if down.is_meta or getattr(getattr(host, "_hf_hook", None), "offload", False):
        raise NotImplementedError(f"{name} is offloaded or on the meta device, so has no weights")
    resolve(down.device)
    quantize = requested(describe(host, down.shape), options).weights.quantize
    for key, tensor in tensors.items() if quantize else ():
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise ValueError(f"{name}.{key} is not finite, so it cannot be quantized")
    if down.dtype == torch.float32 and not quantize:
        for e in range(len(down)):
            for matrix in filter(None, expert_of_tensors(host, tensors, e)):
                narrowed(matrix)


def _pack(host: Any, others: Iterable[Any], options: Mapping[str, Any]) -> Layer:
    """Those of `others` whose weights are tied to the host's share its layer."""
    own = list(map(id, host._parameters.values()))
    twins = [o for o in others if o is not host and list(map(id, o._parameters.values())) == own]
    layer = pack_tensors(host, _local_tensors(host), options)
    for sharer in (host, *twins):
        attach(sharer, layer, host._parameters)
    if layer.gpu >= 0:
        # The old weights' blocks are too small for the next layer, and would pile up in the cache.
        torch.cuda.empty_cache()
    return layer


@torch.no_grad()
def pack_hosts(hosts: Mapping[str, Any], options: Mapping[str, Any] | None) -> list[Layer]:
    """Packs those that are not packed yet, one at a time, after checking all of them.

    Packed weights cannot be given back. So if a later host still fails, as for lack of memory, the
    rest remember the options, and whatever packs them uses those.
    """
    with _packing:
        waiting = {name: host for name, host in hosts.items() if not hasattr(host, NAME)}
        if not waiting and options is None:
            return []
        begun = getattr(next(iter(waiting.values()), None), "_moekit_options", None)
        if options is not None and options != begun and len(waiting) < len(hosts):
            raise RuntimeError("the experts are already packed, so the config cannot be applied")
        options = options or begun or {}
        for name, host in waiting.items():
            _check(name, host, options)
        layers: list[Layer] = []
        try:
            for host in waiting.values():
                if not hasattr(host, NAME):
                    layers.append(_pack(host, waiting.values(), options))
        finally:
            for host in waiting.values():
                if layers and not hasattr(host, NAME):
                    host._moekit_options = options
        return layers


def _routed(block: Any, states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    dtype, top_k = block._dtype, block._top_k
    if states.dtype == dtype and ids.shape[-1] == top_k:
        return fused_experts(states, block, weights, ids)
    # Autocast brings another dtype, and dispatch between ranks one expert for each row.
    padding = (0, -ids.shape[-1] % top_k)
    some_ids = torch.nn.functional.pad(ids, padding, value=-1).split(top_k, dim=-1)
    some_weights = torch.nn.functional.pad(weights, padding).split(top_k, dim=-1)
    cast = states.to(dtype)
    sums = [fused_experts(cast, block, *part) for part in zip(some_weights, some_ids, strict=True)]
    return sum(sums[1:], sums[0]).to(states.dtype)


def _routed_with_norm(host: Any, states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The norm comes before the weighted sum, so each of a token's experts gets a row of its own."""
    rows, chosen = states.repeat_interleave(ids.shape[-1], dim=0), ids.reshape(-1, 1)
    outputs = _routed(host.moekit, rows, chosen, torch.ones_like(chosen, dtype=torch.float32))
    normed = host._apply_post_expert_norm(outputs, chosen[:, 0].clamp(0, host.num_experts - 1))
    total: Tensor = (normed.unflatten(0, ids.shape) * weights[..., None]).sum(1)
    return total.to(states.dtype)


def experts_forward(
    host: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    # If an input wants a gradient, it is the backward pass that refuses. Otherwise none comes here.
    if (
        torch.is_grad_enabled()
        and not (hidden_states.requires_grad or top_k_weights.requires_grad)
        and any(getattr(host, name).requires_grad for name in host._parameters)
    ):
        raise NotImplementedError(
            "moekit has no backward pass, and these experts' weights require gradients: freeze "
            "them with requires_grad_(False), or run under torch.no_grad()"
        )
    if not hasattr(host, NAME):
        if torch.compiler.is_compiling():
            raise RuntimeError("call moekit.transformers.pack(model) before compiling this model")
        for layer in pack_hosts({type(host).__name__: host}, None):
            _say_once(f"MoE layers run {kernel_and_format(layer)}")
    if has_norm(host):
        return _routed_with_norm(host, hidden_states, top_k_index, top_k_weights)
    return _routed(host.moekit, hidden_states, top_k_index, top_k_weights)
