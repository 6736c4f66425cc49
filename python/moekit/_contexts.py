"""The library's contexts: one for each CUDA stream and graph, and on the CPU for each thread."""

import ctypes
import threading
import weakref

import torch

from . import _abi
from ._abi import check, lib


class Context:
    def __init__(self, facts: _abi.Device) -> None:
        handle = ctypes.c_void_p()
        check(lib.moe_context_create(facts, ctypes.byref(handle)))
        self.handle = handle.value
        weakref.finalize(self, lib.moe_context_destroy, handle).atexit = False  # type: ignore
        # Keeps the launches of two threads on one stream from interleaving.
        self.lock = threading.Lock()
        self.workspace = torch.empty(0, device="cpu")
        self.workspace_size = 0


# By GPU and stream. Graphs may point into these, so they stay.
_of_streams: dict[tuple[int, int], Context] = {}
# A thread's goes when the thread ends, and its workspace with it.
_of_threads = threading.local()


def context_of(facts: _abi.Device, gpu: int, stream: int) -> Context:
    if gpu >= 0:
        key = gpu, stream
        return _of_streams.get(key) or _of_streams.setdefault(key, Context(facts))
    if not hasattr(_of_threads, "context"):
        _of_threads.context = Context(facts)
    context: Context = _of_threads.context
    return context


def handle_of_capture(facts: _abi.Device, stream: int) -> int | None:
    """torch captures all its graphs on one stream, and they may be replayed at the same time."""
    handle = ctypes.c_void_p()
    check(lib.moe_context_of_capture(facts, stream, ctypes.byref(handle)))
    return handle.value
