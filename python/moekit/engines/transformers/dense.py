"""Expands a quantized checkpoint's dense layers, which moekit has no kernels for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _abi
from ..._matrix import Matrix

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# Rows and columns for each scale; 0 is all of them.
_PATCHES = {"fp8_tensor": (0, 0), "fp8_channel": (1, 0), "fp8_block": (128, 128), "nvfp4": (1, 16)}


def _unpack(words: Tensor, bits: int, count: int, awq: bool = False) -> Tensor:
    """The first `count` codes of each row."""
    codes = words.contiguous().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    if awq:
        codes = codes.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    return codes[:, :count]


def _integers(m: Matrix, scales: Tensor) -> Tensor:
    bits, awq = int(m.format[3:]), m.layout == _abi.AWQ
    if awq:
        codes = _unpack(m.data, bits, m.rows, awq).T
    else:
        codes = _unpack(m.data if m.layout == _abi.ROWS else m.data.T, bits, m.columns)
    scales = scales if m.layout == _abi.ROWS else scales.T
    zeros = torch.full_like(scales, 1 << (bits - 1))
    if m.zero_points is not None:
        words = m.zero_points.T if m.layout == _abi.ROWS else m.zero_points
        zeros = (_unpack(words, bits, m.rows, awq).T.int() + (m.layout == _abi.GPTQ)) % (1 << bits)
    group = m.group_index
    if group is None:
        size = m.group_size if m.group_size > 0 else m.columns
        group = torch.arange(m.columns, device=codes.device) // size
    return (codes.float() - zeros[:, group]) * scales[:, group]


def dequantize(m: Matrix) -> Tensor:
    """In float32, which holds every product that a 16-bit scale can make."""
    if m.scales is None:
        return m.data.float()
    if m.group_size:
        return _integers(m, m.scales.float())
    if m.format.endswith("fp4"):
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=m.data.device)
        values = table.float()[_unpack(m.data, 4, m.columns).int()]
    else:
        values = m.data.float()
    scales = m.scales.view(torch.float8_e8m0fnu) if m.format.startswith("mx") else m.scales
    rows, columns = _PATCHES.get(m.format, (1, 32))
    rows, columns = rows or m.rows, columns or m.columns
    grid = scales.float().reshape(-(-m.rows // rows), -1) * m.global_scale
    spread = grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return values * spread[: m.rows, : m.columns]


class Expanded:
    """Stands in for a safetensors slice, so that one layer at a time is expanded."""

    def __init__(self, read: Callable[[], Matrix]) -> None:
        self.read = read

    def get_dtype(self) -> str:
        return "F32"

    def get_shape(self) -> list[int]:
        return list(self.read().shape)

    def __getitem__(self, index: Any) -> Tensor:
        return dequantize(self.read())[index].contiguous()
