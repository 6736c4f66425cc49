"""Sorts a quantized checkpoint's tensors: experts for moekit, and the rest for transformers."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..._matrix import Expert, Matrix, expert_of
from ..._stored import Scheme, read_matrix
from .dense import Expanded
from .hosts import first_name

Slices = dict[str, Any]
"""safetensors slices, by name or by ending."""

_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.((?:gate_up|gate|up|down)_proj|w[123])")
_STACKED = re.compile(r"(.*\.experts)\.((?:gate_up|up|down)_proj)(?:_(.+))?")
_STACKED_ENDINGS = {None: "weight", "scale_inv": "weight_scale_inv"}


@contextlib.contextmanager
def opened_slices(files: Sequence[str] | None) -> Iterator[Slices]:
    """All that the files hold, or nothing if they are not safetensors."""
    with contextlib.ExitStack() as stack:
        names = [name for name in files or () if name.endswith(".safetensors")]
        opens = [stack.enter_context(safe_open(name, "pt")) for name in names]
        yield {key: file.get_slice(key) for file in opens for key in file.keys()}


def side_file(files: Sequence[str], name: str) -> Any:
    """A JSON file beside the weights, or None."""
    path = Path(files[0]).with_name(name)
    return json.loads(path.read_bytes()) if path.exists() else None


def _is_quantized(parts: Slices) -> bool:
    if parts.keys() & {"qweight", "weight_packed", "blocks"}:
        return True
    return "weight" in parts and parts["weight"].get_dtype().startswith(("F8", "U8", "I8"))


def _split(key: str) -> tuple[str, str]:
    """A tensor's matrix and ending."""
    if stacked := _STACKED.fullmatch(key):
        return f"{stacked[1]}.{stacked[2]}", _STACKED_ENDINGS.get(stacked[3], stacked[3])
    matrix, _, ending = key.rpartition(".")
    return matrix, ending


def quantized_matrices(slices: Mapping[str, Any]) -> dict[str, Slices]:
    matrices: dict[str, Slices] = collections.defaultdict(dict)
    for key, part in slices.items():
        name, ending = _split(key)
        matrices[name][ending] = part
    return {name: parts for name, parts in matrices.items() if _is_quantized(parts)}


class StoredExperts:
    """One layer's matrices, by expert and role. Stacked ones have the expert None."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self.matrices: dict[tuple[int | None, str], tuple[str, Slices]] = {}

    def expect_count(self, experts: int) -> None:
        for (e, _), (name, slices) in self.matrices.items():
            counts = [e + 1] if e is not None else [p.get_shape()[:1] for p in slices.values()][0]
            if max(counts, default=0) > experts:
                raise ValueError(f"the checkpoint has {name}, and the config {experts} experts")

    def expert(self, host: Any, e: int) -> Expert:
        first, down = first_name(host), self._matrix(host, e, "down_proj")
        if not host.has_gate or (e, first) in self.matrices or (None, first) in self.matrices:
            fused = self._matrix(host, e, first)
            return expert_of(fused, down, host.has_gate, not host.is_concatenated)
        return self._matrix(host, e, "gate_proj"), self._matrix(host, e, "up_proj"), down

    def _matrix(self, host: Any, e: int, role: str) -> Matrix:
        if (e, role) in self.matrices:
            name, slices = self.matrices[e, role]
            parts = {ending: part[...] for ending, part in slices.items()}
        elif (None, role) in self.matrices:
            name, slices = self.matrices[None, role]
            parts = {ending: _of_expert(part, e) for ending, part in slices.items()}
            if self._is_transposed(host):
                parts = {
                    ending: part.T if part.ndim == 2 else part for ending, part in parts.items()
                }
        else:
            beside = next(iter(self.matrices.values()))[0]
            raise ValueError(f"the checkpoint has {beside}, and no quantized {role} of expert {e}")
        return read_matrix(name, parts, self.scheme, host.has_bias)

    def _is_transposed(self, host: Any) -> bool:
        """Stacked FP8 comes either way round. The first matrix tells, or else the second."""
        for role in (first_name(host), "down_proj"):
            weight = self.matrices.get((None, role), ("", {}))[1].get("weight")
            rows, columns = getattr(host, role).shape[1:]
            rows, columns = (columns, rows) if host.is_transposed else (rows, columns)
            if weight is not None and rows != columns:
                return bool(weight.get_shape()[1:] == [columns, rows])
        return False


def _of_expert(part: Any, e: int) -> torch.Tensor:
    """A scale may be one for all experts."""
    shared = part.get_shape() in ([], [1])
    tensor: torch.Tensor = part[...] if shared else part[e : e + 1][0]
    return tensor


def _read_dense(name: str, slices: Slices, scheme: Scheme) -> Matrix:
    parts = {ending: part[...] for ending, part in slices.items() if ending != "bias"}
    return read_matrix(name, parts, scheme)


def sort_tensors(
    slices: Mapping[str, Any], scheme: Scheme, place: Callable[[str], str]
) -> tuple[Slices, dict[str, StoredExperts]]:
    """A state dict with dense layers expanded, and quantized experts by their host's name.

    `place` gives the model's name for a checkpoint's tensor, or "" if it has none.
    """
    quantized = quantized_matrices(slices)
    state = {key: part for key, part in slices.items() if _split(key)[0] not in quantized}
    experts: dict[str, StoredExperts] = collections.defaultdict(lambda: StoredExperts(scheme))
    host_of = functools.cache(lambda prefix: place(f"{prefix}.down_proj").rpartition(".")[0])
    for name, parts in quantized.items():
        if one := _ONE_EXPERT.fullmatch(name):
            experts[host_of(one[1])].matrices[int(one[2]), _ROLES.get(one[3], one[3])] = name, parts
        elif stacked := _STACKED.fullmatch(name):
            experts[host_of(stacked[1])].matrices[None, stacked[2]] = name, parts
        else:
            state[f"{name}.weight"] = Expanded(functools.partial(_read_dense, name, parts, scheme))
            # Old GPTQ files give every layer a bias, of zeros where the model has none.
            if "bias" in parts and (place(f"{name}.bias") or parts["bias"][...].any()):
                state[f"{name}.bias"] = parts["bias"]
    return state, dict(experts)
