"""One expert's matrix as torch tensors, on its way to being packed."""

import dataclasses

import torch
from torch import Tensor

from . import _abi
from ._describe import float_code


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A moe_matrix. The library cannot see array sizes, so whoever makes one has checked them."""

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

    def record(self, device: torch.device, alive: list[Tensor]) -> _abi.Matrix:
        """For a layer on `device`. Its pointers are into tensors that this adds to `alive`."""
        return _abi.Matrix(
            name=self.name.encode(),
            data=address(self.data, device, alive),
            scales=address(self.scales, device, alive),
            zero_points=address(self.zero_points, device, alive),
            group_index=address(self.group_index, device, alive),
            bias=address(self.bias, device, alive),
            layout=self.layout,
            dtype=_abi.FLOATS.get(self.data.dtype, 0),
            scale_dtype=0 if self.scales is None else _abi.FLOATS.get(self.scales.dtype, 0),
            bias_dtype=0 if self.bias is None else float_code(self.bias.dtype, "a bias"),
            global_scale=self.global_scale,
            input_scale=self.input_scale,
            stored_rows=self.rows,
            first_row=self.first_row,
            row_step=self.row_step,
        )


Expert = tuple[Matrix | None, Matrix, Matrix]
"""Gate, up and down."""


def address(tensor: Tensor | None, device: torch.device, alive: list[Tensor]) -> int | None:
    if tensor is None:
        return None
    if tensor.is_meta:
        raise ValueError("the weights are on the meta device, so they have no values to pack")
    alive.append((tensor if tensor.is_cpu else tensor.to(device)).contiguous())
    return alive[-1].data_ptr()


def expect_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, and must have {list(shape)}")


def unquantized(name: str, weight: Tensor, bias: Tensor | None = None) -> Matrix:
    float_code(weight.dtype, name)
    if weight.ndim != 2:
        raise ValueError(f"{name} has shape {list(weight.shape)}, which is not a matrix's")
    rows, columns = weight.shape
    if bias is not None:
        expect_shape(f"the bias of {name}", bias, rows)
    # A float32 matrix is narrowed or quantized when it is packed.
    stored = "f16" if weight.dtype == torch.float16 else "bf16"
    return Matrix(name, stored, rows, columns, weight.detach().contiguous(), bias=bias)


def narrowed(matrix: Matrix) -> Matrix:
    """A float32 matrix in bfloat16, if that loses nothing, as after loading with dtype=float32."""
    if matrix.data.dtype != torch.float32:
        return matrix
    data = matrix.data.bfloat16()
    if not torch.equal(data.float(), matrix.data):
        raise TypeError(
            f"{matrix.name} is float32, and moekit never narrows weights unasked: convert them to "
            "bfloat16 or float16, or ask for a quantization"
        )
    return dataclasses.replace(matrix, data=data)


def expert_of(first: Matrix, down: Matrix, gated: bool, interleaved: bool = False) -> Expert:
    """From a matrix that holds gate and up, or up alone if there is no gate."""
    return (*first.halves(interleaved), down) if gated else (None, first, down)
