"""Quantized weights as checkpoints store them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tetrad import checks, formats

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# Weights are converted this many values at a time, which bounds the temporaries.
_SLICE_VALUES = 1 << 24


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A stack of 4-bit matrices [E, N, K], or one matrix [N, K]. A value is (code - 8) * scale.

    Attributes:
        codes: uint8 [E, N, K / 2]; the low nibble is the even column.
        scales: BF16 [E, N, K / 32].
        format: "int4".
        zeros, global_scale: must be None.
    """

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    format: str
    zeros: Tensor | None = None
    global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        formats.check_scheme(self.format, formats.GROUP_SIZE)
        checks.tensor("codes", self.codes, (torch.uint8,))
        _check_matrix("codes", self.codes)
        checks.tensor("scales", self.scales, (torch.bfloat16,), (*self.codes.shape[:-1], "K / 32"), self.codes.device)
        k, groups = self.shape[-1], self.scales.shape[-1]
        if groups * formats.GROUP_SIZE != k:
            raise ValueError(
                f"scales has {groups} columns for the {k} values in a row of codes, "
                f"but Tetrad runs a group size of {formats.GROUP_SIZE}"
            )
        if self.zeros is not None:
            raise ValueError("zeros is not supported: Tetrad runs symmetric INT4, whose zero point is 8")
        if self.global_scale is not None:
            raise ValueError("global_scale must be None for format 'int4'")

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, shape={list(self.shape)}, device={self.device})"

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 2))

    @property
    def group_size(self) -> int:
        return formats.GROUP_SIZE

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        device = torch.device(device)
        return QuantizedWeight(self.codes.to(device), self.scales.to(device), self.format)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values, rounded once to `dtype`; exact in FP32 and FP64."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype}")
        values = torch.empty(self.shape, dtype=dtype, device=self.device)
        for part in slices(*stacked(values).shape):
            stacked(values)[part] = formats.dequantize_int4(
                stacked(self.codes)[part], stacked(self.scales)[part], dtype
            )
        return values


@torch.no_grad()
def quantize(weight: Tensor, format: str, group_size: int | None = None) -> QuantizedWeight:
    """Round a floating-point [E, N, K] or [N, K] to the nearest 4-bit values. K must be a multiple of 32."""
    formats.check_scheme(format, formats.GROUP_SIZE if group_size is None else group_size)
    checks.tensor("weight", weight, FLOATS)
    _check_matrix("weight", weight)
    *leading, k = weight.shape
    if k % formats.GROUP_SIZE:
        raise ValueError(f"weight has K = {k} columns, which is not a whole number of groups of {formats.GROUP_SIZE}")
    codes = weight.new_empty((*leading, k // 2), dtype=torch.uint8)
    scales = weight.new_empty((*leading, k // formats.GROUP_SIZE), dtype=torch.bfloat16)
    for part in slices(*stacked(weight).shape):
        stacked(codes)[part], stacked(scales)[part] = formats.quantize_int4(stacked(weight)[part])
    if not (finite := stacked(scales).isfinite().flatten(1).all(1)).all():
        raise ValueError(f"weight holds a NaN or an infinity, in expert {finite.tolist().index(False)}")
    return QuantizedWeight(codes, scales, format)


def _check_matrix(name: str, value: Tensor) -> None:
    if value.ndim not in (2, 3) or value.numel() == 0:
        raise ValueError(
            f"{name} must be a matrix or a stack of matrices, and not empty; got shape {list(value.shape)}"
        )


def stacked(matrices: Tensor) -> Tensor:
    """A view that has the expert axis."""
    return matrices if matrices.ndim == 3 else matrices[None]


def slices(experts: int, n: int, k: int) -> Iterator[tuple[slice, slice]]:
    """Cover [experts, n, k] in parts of bounded size: several whole experts, or a multiple of 128 rows of one."""
    rows = max(_SLICE_VALUES // (k * 128), 1) * 128
    batch = max(rows // max(n, 128), 1)
    for expert in range(0, experts, batch):
        for row in range(0, n, rows):
            yield slice(expert, expert + batch), slice(row, row + rows)
