"""Quantized matrices as engines hand them over: a few tensors, known by their names' endings.

The library's own reader loads whole blocks from files. An engine runs the shared expert and the
dense layers itself, and may have no files, so its tensors are read here.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._matrix import address, expect_shape

Parts = Mapping[str, Tensor]

_METHODS = ("fp8", "mxfp8", "mxfp4", "gptq", "awq", "compressed-tensors", "modelopt")
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "scales")
_INPUT_SCALES = ("input_scale", "activation_scale")
_BYTES = (torch.uint8, torch.int8, torch.float8_e8m0fnu)
# The second is how some configs spell MXFP8.
_BLOCKS = ([128, 128], [1, 32])
PARTS = (
    *("weight", "qweight", "weight_packed", "blocks", "bias", *_SCALES, *_INPUT_SCALES),
    *("qzeros", "g_idx", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "weight_scale_2"),
    # Calibration of activations and caches that stay at 16 bits here.
    *("input_global_scale", "input_zero_point", "output_scale", "k_scale", "v_scale"),
)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A matrix as it was parsed here. The library cannot see array sizes, so whoever makes one has checked them."""

    name: str
    format: str
    rows: int
    """As stored: twice an expert's width, where gate and up share the arrays."""
    columns: int
    data: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    group_index: Tensor | None = None
    bias: Tensor | None = None
    layout: int = _abi.ROWS
    group_size: int = 0
    input_scaling: int = _abi.UNQUANTIZED
    global_scale: float = 1.0
    input_scale: float = 0.0
    first_row: int = 0
    row_step: int = 1
    fused: bool = False

    def halves(self, interleaved: bool = False) -> tuple["Matrix", "Matrix"]:
        """The gate and up matrices that this one holds."""
        if self.rows % 2:
            raise ValueError(f"{self.name} has {self.rows} rows, which gate and up cannot share")
        gate = dataclasses.replace(self, fused=True, row_step=2 if interleaved else 1)
        return gate, dataclasses.replace(gate, first_row=1 if interleaved else self.rows // 2)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows // 2 if self.fused else self.rows, self.columns

    def encoding(self) -> _abi.Encoding:
        integer_scales = self.scales if self.group_size else None
        return _abi.Encoding(
            format=_abi.FORMATS.code(self.format),
            input_scaling=self.input_scaling,
            group_size=self.group_size,
            scale_dtype=0 if integer_scales is None else _abi.FLOATS[integer_scales.dtype],
            zero_points=self.zero_points is not None,
            act_order=self.group_index is not None,
        )

    def record(self, device: torch.device, alive: list[Tensor]) -> _abi.Stored:
        cpu = torch.device("cpu")
        matrix = _abi.Matrix(
            name=self.name.encode(),
            data=address(self.data, device, alive),
            scales=address(self.scales, cpu, alive),
            zero_points=address(self.zero_points, cpu, alive),
            group_index=address(self.group_index, cpu, alive),
            bias=address(self.bias, cpu, alive),
            layout=self.layout,
            dtype=_abi.FLOATS.get(self.data.dtype, 0),
            scale_dtype=0 if self.scales is None else _abi.FLOATS.get(self.scales.dtype, 0),
            bias_dtype=0 if self.bias is None else _abi.FLOATS[self.bias.dtype],
            global_scale=self.global_scale,
            input_scale=self.input_scale,
            stored_rows=self.rows if self.fused else 0,
            first_row=self.first_row,
            row_step=self.row_step,
        )
        return _abi.Stored(matrix, self.encoding(), self.rows, self.columns)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """What a checkpoint's quantization_config says and its tensors cannot."""

    method: str = ""
    group_sizes: tuple[int, ...] = ()
    symmetric: bool = True
    act_order: bool = False
    gptq_v2: bool = False
    blocks: bool = False
    dynamic_inputs: bool = False

    @classmethod
    def of(
        cls,
        config: Mapping[str, Any] | None,
        side_file: Callable[[str], Mapping[str, Any] | None] = lambda name: None,
    ) -> "Scheme":
        """`side_file` gives a JSON file of the checkpoint's, which fills in what `config` omits."""
        if not config:
            return cls()
        method = _word(config, "quant_method") or "modelopt"
        if method not in _METHODS:
            raise NotImplementedError(
                f"quant_method is {method!r}, and moekit reads {', '.join(_METHODS)}"
            )
        if method == "gptq":
            stated = {key: value for key, value in config.items() if value is not None}
            config = {**(side_file("quantize_config.json") or {}), **stated}
        packing = _word(config, "checkpoint_format", "format", "version")
        packing = "marlin" if config.get("is_marlin_format") else packing
        if method in ("gptq", "awq") and packing not in ("", "gptq", "gptq_v2", "gemm"):
            raise NotImplementedError(f"moekit does not read {method} weights packed as {packing}")
        if config.get("transform_config") or config.get("rotation"):
            raise NotImplementedError("moekit does not apply this checkpoint's rotations")
        groups = list((config.get("config_groups") or {}).values())
        weights = [config, *(group.get("weights") or {} for group in groups)]
        inputs = [group.get("input_activations") or {} for group in groups]
        blocks = [w.get("weight_block_size") or w.get("block_structure") for w in weights]
        if odd := [list(block) for block in blocks if block and list(block) not in _BLOCKS]:
            raise NotImplementedError(f"FP8 blocks are {odd[0]}, and moekit reads [128, 128]")
        return cls(
            method,
            group_sizes=tuple(w["group_size"] for w in weights if (w.get("group_size") or 0) > 0),
            symmetric=method == "gptq" and config.get("sym", True),
            act_order=bool(config.get("desc_act")),
            gptq_v2=packing == "gptq_v2",
            blocks=any(blocks),
            dynamic_inputs=any(i.get("dynamic") for i in inputs)
            or (method == "fp8" and config.get("activation_scheme", "dynamic") == "dynamic"),
        )


def _word(config: Mapping[str, Any], *keys: str) -> str:
    """The first of these settings that is there. transformers makes enums of some."""
    found = next(filter(None, map(config.get, keys)), "")
    return str(getattr(found, "value", found)).lower()


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class _Reader:
    name: str
    parts: Parts
    scheme: Scheme

    def find(self, *endings: str) -> Tensor | None:
        return next((self.parts[ending] for ending in endings if ending in self.parts), None)

    def need(self, *endings: str) -> Tensor:
        if (found := self.find(*endings)) is None:
            raise ValueError(f"{self.name} has no {' or '.join(endings)}")
        return found

    def array(self, ending: str, *shape: int) -> Tensor:
        """One of 32-bit integers."""
        found = self.need(ending)
        expect_shape(f"{self.name}.{ending}", found, *shape)
        if found.dtype not in _abi.INTEGERS or (found.dtype != torch.int32 and found.ndim > 1):
            raise TypeError(f"{self.name}.{ending} is {found.dtype}, not int32")
        return found.int()

    def matrix_of(self, *endings: str) -> Tensor:
        found = self.need(*endings)
        if found.ndim != 2 or not found.numel():
            raise ValueError(f"{self.name} holds an array of {list(found.shape)}, not a matrix")
        return found

    def float_scales(self, scales: Tensor) -> Tensor:
        if scales.dtype not in _abi.FLOATS:
            raise TypeError(f"the scales of {self.name} are {scales.dtype}")
        return scales

    def bits(self, codes: int, words: int) -> int:
        for bits in (4, 8):
            if _ceil(codes * bits, 32) == words:
                return bits
        raise NotImplementedError(f"{self.name} holds neither 4-bit nor 8-bit integers")

    def group_size(self, columns: int, groups: int) -> int:
        for size in self.scheme.group_sizes:
            if _ceil(columns, size) == groups:
                return size
        if columns % groups:
            raise ValueError(f"{self.name} has {groups} groups of scales for {columns} columns")
        return columns // groups if groups > 1 else -1

    def group_index(self, ending: str, columns: int, size: int, wanted: bool) -> Tensor | None:
        if size < 0 or (ending not in self.parts and not wanted):
            return None
        index = self.array(ending, columns)
        in_order = torch.arange(columns, dtype=index.dtype, device=index.device) // size
        return index if wanted or not torch.equal(index, in_order) else None

    def is_centred(self, bits: int) -> bool:
        """Whether a symmetric GPTQ matrix can go without its zero points."""
        middle = (1 << (bits - 1)) - (not self.scheme.gptq_v2)
        byte = middle * 0x11 if bits == 4 else middle
        least, most = map(int, self.parts["qzeros"].contiguous().view(torch.uint8).aminmax())
        # The two formats differ in nothing else, and the wrong one shifts every weight.
        if least == most != byte:
            raise ValueError(
                f"{self.name}.qzeros is {most:#04x} throughout, but the config's symmetric weights "
                f"need {byte:#04x}: is checkpoint_format right?"
            )
        return least == most

    def gptq_or_awq(self) -> Matrix:
        if self.scheme.method not in ("gptq", "awq"):
            raise ValueError(
                f"{self.name} has a qweight, and the config names neither gptq nor awq"
            )
        scales = self.float_scales(self.matrix_of("scales"))
        groups, rows = scales.shape
        bits = self.bits(rows, self.matrix_of("qzeros").shape[1])
        zeros: Tensor | None = self.array("qzeros", groups, _ceil(rows * bits, 32))
        lines = len(self.matrix_of("qweight"))
        if self.scheme.method == "awq":
            layout, columns, data = _abi.AWQ, lines, self.array("qweight", lines, _ceil(rows, 8))
        else:
            layout = _abi.GPTQ_V2 if self.scheme.gptq_v2 else _abi.GPTQ
            columns, data = lines * 32 // bits, self.array("qweight", lines, rows)
            zeros = None if self.scheme.symmetric and self.is_centred(bits) else zeros
        size = self.group_size(columns, groups)
        index = self.group_index("g_idx", columns, size, self.scheme.act_order)
        matrix = Matrix(self.name, f"int{bits}", rows, columns, data, scales, zeros, index)
        return dataclasses.replace(matrix, layout=layout, group_size=size)

    def integers(self, data: Tensor, bits: int, columns: int) -> Matrix:
        rows, scales = len(data), self.float_scales(self.need("weight_scale"))
        if scales.numel() == 1:
            scales = scales.reshape(1, 1).expand(rows, 1)
        groups = max(scales.numel() // rows, 1)
        expect_shape(f"{self.name}.weight_scale", scales, rows, groups)
        zeros = self.find("weight_zero_point")
        if zeros is not None and (zeros.dtype == torch.int32 or zeros.any()):
            zeros = self.array("weight_zero_point", _ceil(rows * bits, 32), groups)
        else:
            zeros = None
        size = self.group_size(columns, groups)
        index = self.group_index("weight_g_idx", columns, size, "weight_g_idx" in self.parts)
        return Matrix(
            self.name, f"int{bits}", rows, columns, data, scales, zeros, index, group_size=size
        )

    def packed_integers(self) -> Matrix:
        rows, columns = self.array("weight_shape", 2).tolist()
        words = self.matrix_of("weight_packed").shape[1]
        data = self.array("weight_packed", rows, words)
        return self.integers(data, self.bits(columns, words), columns)

    def signed_bytes(self, weight: Tensor) -> Matrix:
        columns = weight.shape[1]
        codes = torch.nn.functional.pad(weight.view(torch.uint8) ^ 0x80, (0, -columns % 4))
        return self.integers(codes.contiguous().view(torch.int32), 8, columns)

    def fp4(self, data: Tensor) -> Matrix:
        rows, columns, scales = len(data), 2 * data.shape[1], self.need(*_SCALES)
        nvidia = scales.dtype == torch.float8_e4m3fn
        if not nvidia and scales.dtype not in _BYTES:
            raise TypeError(f"the scales of {self.name} are {scales.dtype}, not E8M0 or E4M3")
        expect_shape(
            f"the scales of {self.name}", scales, rows, _ceil(columns, 16 if nvidia else 32)
        )
        if not nvidia:
            return Matrix(self.name, "mxfp4", rows, columns, data, scales)
        overall = self.need("weight_scale_2", "weight_global_scale").float()
        overall = overall if "weight_scale_2" in self.parts else 1 / overall
        return Matrix(self.name, "nvfp4", rows, columns, data, scales, global_scale=float(overall))

    def fp8(self, data: Tensor) -> Matrix:
        (rows, columns), scales = data.shape, self.need(*_SCALES)
        if scales.dtype in _BYTES and scales.shape == (rows, _ceil(columns, 32)):
            return Matrix(self.name, "mxfp8", rows, columns, data, scales)
        if scales.dtype in _BYTES:
            scales = scales.view(torch.float8_e8m0fnu).float()
        blocks = (_ceil(rows, 128), _ceil(columns, 128))
        if scales.shape == blocks and (self.scheme.blocks or scales.numel() > 1):
            kind = "fp8_block"
        elif scales.numel() == 1 or scales.shape in ((rows,), (rows, 1)):
            kind = "fp8_tensor" if scales.numel() == 1 else "fp8_channel"
        else:
            raise ValueError(
                f"{self.name} is {[rows, columns]}, and its scales, {list(scales.shape)}, are not "
                "one, one for each row, or one for each 128 x 128"
            )
        matrix = Matrix(self.name, kind, rows, columns, data, self.float_scales(scales))
        if self.scheme.dynamic_inputs:
            return dataclasses.replace(matrix, input_scaling=_abi.DYNAMIC)
        if (static := self.find(*_INPUT_SCALES)) is not None:
            return dataclasses.replace(
                matrix, input_scaling=_abi.STATIC, input_scale=float(static.max())
            )
        return matrix

    def weights(self) -> Matrix:
        if "qweight" in self.parts:
            return self.gptq_or_awq()
        if "blocks" in self.parts:
            blocks = self.parts["blocks"].flatten(1)
            return _Reader(self.name, {**self.parts, "weight": blocks}, self.scheme).plain()
        return self.plain()

    def plain(self) -> Matrix:
        data, scales = self.matrix_of("weight_packed", "weight"), self.find(*_SCALES)
        if data.dtype == torch.int32:
            return self.packed_integers()
        if data.dtype == torch.float8_e4m3fn:
            return self.fp8(data)
        if data.dtype == torch.int8 and scales is not None and scales.dtype in _abi.FLOATS:
            return self.signed_bytes(data)
        if data.dtype in (torch.uint8, torch.int8):
            return self.fp4(data)
        if scales is not None:
            raise NotImplementedError(f"{self.name} is {data.dtype} with scales")
        return Matrix(
            self.name,
            "f16" if data.dtype == torch.float16 else "bf16",
            len(data),
            data.shape[1],
            data,
        )


def read_matrix(name: str, parts: Parts, scheme: Scheme, biased: bool = False) -> Matrix:
    """`parts` maps endings to tensors. A bias that is not wanted must be absent or zero."""
    if unknown := parts.keys() - set(PARTS):
        raise NotImplementedError(f"moekit does not know how to apply {name}.{min(unknown)}")
    reader = _Reader(name, parts, scheme)
    matrix = reader.weights()
    if biased:
        expect_shape(f"the bias of {name}", reader.need("bias"), matrix.rows)
        return dataclasses.replace(matrix, bias=parts["bias"])
    if "bias" in parts and parts["bias"].any():
        raise ValueError(f"{name} has a bias, and the model's experts have none")
    return matrix
