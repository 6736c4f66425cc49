"""Tensors on their way into a layer.

vLLM's loaders hand them over whole, one at a time and in any order, and the library cuts this rank's
shard. They are packed, and let go, as soon as the loader moves on to another layer. The first load
packs a whole layer at once, since all its matrices decide its format. Later ones replace each expert
in place, so captured graphs stay valid.
"""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ... import _abi
from ..._layer import Layer
from ..._matrix import Expert, MissingTensor
from ..stored import StoredExperts, encoding_of

# Parts that change no weight, and so may come after their matrix has been packed.
_INERT = re.compile("input_|output_|.*amax|weight_shape")

# Those that hold tensors, and the one that got the latest.
_waiting: "weakref.WeakSet[Weights]" = weakref.WeakSet()
_latest: Callable[[], "Weights | None"] = lambda: None  # noqa: E731


class Weights:
    """One layer's. `create` makes it, given the routed and the shared experts' stored encodings."""

    def __init__(
        self,
        routed: StoredExperts,
        slots: dict[int, int],
        dtype: torch.dtype,
        create: Callable[[_abi.Encoding, _abi.Encoding | None], Layer],
    ) -> None:
        """`slots` gives the library's id for each of vLLM's that this rank holds."""
        self.routed, self.slots, self.dtype, self.create = routed, slots, dtype, create
        self.shared: StoredExperts | None = None
        self.layer: Layer | None = None
        self.lasting = False
        """Whether the loader leaves its tensors alone. Others reuse their buffers."""
        self.arrivals = 0

    def receive(
        self,
        stored: StoredExperts,
        e: int,
        role: str,
        names: Sequence[str],
        ending: str,
        tensor: Tensor,
        transposed: bool = False,
    ) -> None:
        global _latest
        if (previous := _latest()) is not self:
            if previous is not None:
                previous.pack_what_is_whole()
            _latest = weakref.ref(self)
        _waiting.add(self)
        self.arrivals += 1
        # As in vLLM's own layers, --dtype converts unquantized weights.
        plain = ending == "weight" and tensor.dtype in _abi.FLOATS
        # A whole layer must not pile up on the GPU, unsharded, but one expert may wait there.
        device = "cpu" if self.layer is None else tensor.device
        module = stored.module(e, role, names)
        module.parts[ending] = tensor.detach().to(
            device, self.dtype if plain else tensor.dtype, copy=not self.lasting
        )
        module.transposed |= transposed

    def _expert(self, stored: StoredExperts, e: int, final: bool) -> Expert:
        expert = stored.expert(e)
        for matrix in filter(None, expert):
            static = matrix.encoding().input_scaling == _abi.STATIC
            if static and not matrix.stored.matrix.input_scale and not final:
                raise MissingTensor(f"{matrix.name} has no input scale")
        return expert

    def _pack_first(self, final: bool) -> None:
        experts = {slot: self._expert(self.routed, e, final) for e, slot in self.slots.items()}
        shared = self._expert(self.shared, 0, final) if self.shared else None
        layer = self.create(
            encoding_of(experts.values()), encoding_of([shared]) if shared else None
        )
        layer.set_experts(experts.__getitem__)
        if shared:
            layer.set_shared_expert(shared)
        self.layer = layer
        self.discard()

    def _replace(self, layer: Layer, stored: StoredExperts, e: int, final: bool) -> None:
        parts = (ending for module in stored.modules[e].values() for ending in module.parts)
        encoding = layer.desc.weights if stored.routed else layer.desc.shared_weights
        if encoding.input_scaling == _abi.STATIC or not all(map(_INERT.match, parts)):
            expert = self._expert(stored, e, final)
            if stored.routed:
                layer.set_experts(lambda _: expert, among=[self.slots[e]])
            else:
                layer.set_shared_expert(expert)
        del stored.modules[e]

    def _pack(self, final: bool) -> None:
        """Unless `final`, an expert that lacks a tensor waits for it."""
        tolerated = () if final else (MissingTensor,)
        try:
            if self.layer is None:
                with contextlib.suppress(*tolerated):
                    self._pack_first(final)
                return
            for stored in self._banks():
                for e in list(stored.modules):
                    with contextlib.suppress(*tolerated):
                        self._replace(self.layer, stored, e, final)
        except Exception:
            # Or else the tensors that were refused would spoil the next update too.
            self.discard()
            raise
        if not any(stored.modules for stored in self._banks()):
            _waiting.discard(self)

    def _banks(self) -> Iterable[StoredExperts]:
        return filter(None, (self.routed, self.shared))

    def _looks_whole(self) -> bool:
        """Whether all experts have the same parts, so that none is cut by the end of a file."""
        modules = self.routed.modules
        if len(modules) < len(self.slots):
            return False
        kinds = {frozenset(m.parts) for roles in modules.values() for m in roles.values()}
        return len(kinds) == 1

    def pack_what_is_whole(self) -> None:
        if self in _waiting and (self.layer is not None or self._looks_whole()):
            self._pack(final=False)

    def finish(self) -> None:
        """Packs what has come, and refuses an expert that has come in part."""
        self._pack(final=True)

    def discard(self) -> None:
        for stored in self._banks():
            stored.modules.clear()
        _waiting.discard(self)


def finish_all() -> None:
    """Before a model runs: graphs would go on with the old weights of a half-updated expert."""
    for weights in list(_waiting):
        if weights.layer is not None:
            weights.finish()
