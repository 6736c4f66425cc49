"""The library's contexts: one for each CUDA stream, and on the CPU for each thread."""

import ctypes
import threading

import torch

from . import _abi
from ._abi import check, lib

# Making a context allocates and waits, which a graph capture forbids, and a capture is often the
# first that we see of its stream. So they are made beforehand: 64 KiB each, and enough for the
# streams that torch hands out at two priorities.
_SPARES = 64


class Context:
    """Never destroyed, since graphs point into it."""

    def __init__(self, facts: _abi.Device) -> None:
        handle = ctypes.c_void_p()
        check(lib.moe_context_create(facts, ctypes.byref(handle)))
        self.handle = handle.value
        # Keeps the launches of two threads on one stream from interleaving.
        self.lock = threading.Lock()
        self.workspace = torch.empty(0, device="cpu")
        self.workspace_size = 0


class Contexts:
    """Those of one device."""

    def __init__(self, facts: _abi.Device) -> None:
        self.facts = facts
        self.in_use: dict[int, Context] = {}
        self.spares = [Context(facts) for _ in range(_SPARES if facts.arch else 0)]

    def adopt(self, user: int) -> Context:
        """Gives a context to a stream or thread that has none."""
        try:
            context = self.spares.pop()
        except IndexError:
            if self.facts.arch and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"moekit has run on over {_SPARES} streams, and cannot set up another while it "
                    "is being captured: make one call on this stream before the capture"
                ) from None
            context = Context(self.facts)
        return self.in_use.setdefault(user, context)


_by_device: dict[int, Contexts] = {}


def contexts_of(facts: _abi.Device) -> Contexts:
    return _by_device.get(facts.index) or _by_device.setdefault(facts.index, Contexts(facts))
