"""The torch ops, through which torch.compile, torch.export and autograd see a layer."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import profiler
from torch.compiler import is_compiling

from ._layer import layer_of

_library = torch.library.Library("moekit", "DEF")


def _define(schema: str, run: Any, fake: Any) -> None:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moekit::{name}", fake, lib=_library)


def _forward(
    packed: Tensor,
    hidden: Tensor,
    logits: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    return layer_of(packed).forward(hidden, logits, ids, weights)


def _fake_forward(packed: Tensor, hidden: Tensor, *routing: Tensor | None) -> Tensor:
    return hidden.new_empty(hidden.shape)


def _route(packed: Tensor, source: Tensor, from_logits: bool, top_k: int) -> tuple[Tensor, Tensor]:
    layer = layer_of(packed)
    if top_k != layer.top_k:
        raise ValueError(f"top_k is {top_k}, and the block's is {layer.top_k}")
    return layer.route(source, from_logits)


def _fake_route(packed: Tensor, source: Tensor, _: bool, top_k: int) -> tuple[Tensor, Tensor]:
    ids = source.new_empty((*source.shape[:-1], top_k), dtype=torch.int32)
    return torch.empty_like(ids, dtype=torch.float32), ids


def _refuse_backward(gradient: Tensor, size: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError("moekit is for inference, and has no backward pass")


_define(
    "forward(Tensor packed, Tensor hidden, Tensor? logits, Tensor? ids, Tensor? weights) -> Tensor",
    _forward,
    _fake_forward,
)
_define(
    "route(Tensor packed, Tensor source, bool from_logits, int top_k) -> (Tensor, Tensor)",
    _route,
    _fake_route,
)
# torch.compile traces the backward pass even if nobody runs it, so the refusal is an op too.
_define(
    "refuse_backward(Tensor gradient, SymInt[] size, ScalarType dtype) -> Tensor",
    _refuse_backward,
    lambda gradient, size, dtype: gradient.new_empty(size, dtype=dtype),
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.ops.moekit.refuse_backward(gradient, *kind) if wanted else None
        for kind, wanted in zip(ctx.kinds, ctx.needs_input_grad, strict=True)
    )


for _name in ("moekit::forward", "moekit::route"):
    torch.library.register_autograd(_name, _backward, setup_context=_remember, lib=_library)

forward = torch.ops.moekit.forward.default
route = torch.ops.moekit.route.default


def is_watched(hidden: Tensor, routing: Tensor | None) -> bool:
    """Whether a compiler, a tracer, a profiler or autograd must see the call as an op.

    Any other call goes straight to the layer: the dispatcher's two trips through Python take longer
    than all the rest.
    """
    return bool(
        is_compiling()
        or type(hidden) is not Tensor
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or (
            torch.is_grad_enabled()
            and (hidden.requires_grad or (routing is not None and routing.requires_grad))
        )
    )
