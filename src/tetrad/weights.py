"""Quantized weights as checkpoints store them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tetrad import checks, formats

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# Weights are converted this many values at a time, which bounds the temporaries.
_SLICE_VALUES = 1 << 24


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A stack of 4-bit matrices [E, N, K], or one matrix [N, K].

    Attributes:
        codes: uint8 [E, N, K / 2]; the low nibble is the even column.
        scales: [E, N, K / group]. The group size follows from the shapes.
        format: one of
            "int4": (code - zero) * scale. Scales are BF16 or FP16, per 32, 64 or 128 columns or per row.
            "mxfp4": fp4 * 2^(byte - 127). Scales are uint8, per 32 columns.
            "nvfp4": fp4 * scale * global_scale. Scales are float8_e4m3fn, per 16 columns.
        zeros: for "int4", uint8 shaped like `scales`; 8 if absent.
        global_scale: for "nvfp4", FP32 [E]; one number for one matrix.
        input_scale: for "nvfp4", shaped like `global_scale`: the calibrated global scale of each expert's input, if
            there is one. Only `input_format` uses it. An entry that is not positive and finite means none.
    """

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    format: str
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None

    def __post_init__(self) -> None:
        formats.check_format(self.format)
        checks.tensor("codes", self.codes, (torch.uint8,))
        _check_matrix("codes", self.codes)
        dtypes = formats.SCALE_DTYPES[self.format]
        checks.tensor("scales", self.scales, dtypes, (*self.codes.shape[:-1], "K / group"), self.device)
        k, groups = self.shape[-1], self.scales.shape[-1]
        if not groups or not formats.allows_group(self.format, k / groups, k):
            raise ValueError(
                f"scales has {groups} columns for the {k} values in a row of codes, "
                f"but {formats.describe_groups(self.format)}"
            )
        if self.zeros is not None:
            if self.format != formats.INT4:
                raise ValueError(f"zeros must be None for format {self.format!r}")
            checks.tensor("zeros", self.zeros, (torch.uint8,), self.scales.shape, self.device)
        if (self.global_scale is None) == (self.format == formats.NVFP4):
            need = "be given" if self.global_scale is None else "be None"
            raise ValueError(f"global_scale must {need} for format {self.format!r}")
        if self.input_scale is not None and self.format != formats.NVFP4:
            raise ValueError(f"input_scale must be None for format {self.format!r}")
        for name, value in ("global_scale", self.global_scale), ("input_scale", self.input_scale):
            if value is not None:
                scalar = self.codes.ndim == 2 and getattr(value, "ndim", None) == 0
                checks.tensor(name, value, (torch.float32,), () if scalar else (len(stacked(self.codes)),), self.device)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, shape={list(self.shape)}, device={self.device})"

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 2))

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        device = torch.device(device)
        rest = (None if each is None else each.to(device) for each in (self.zeros, self.global_scale, self.input_scale))
        return QuantizedWeight(self.codes.to(device), self.scales.to(device), self.format, *rest)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values, computed in FP32 or float64 and rounded to `dtype`. Only a global scale is inexact in FP32."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype}")
        values = torch.empty(self.shape, dtype=dtype, device=self.device)
        for part in slices(*stacked(values).shape):
            exact = formats.dequantize(self.format, *tensors(self, part), torch.promote_types(dtype, torch.float32))
            if self.global_scale is not None:
                exact *= self.global_scale.reshape(-1, 1, 1)[part[0]]
            stacked(values)[part] = exact
        return values


@torch.no_grad()
def quantize(weight: Tensor, format: str, group_size: int | None = None) -> QuantizedWeight:
    """Round a floating-point [E, N, K] or [N, K] to the nearest 4-bit values. K must be a whole number of groups.

    For "int4", `group_size` is 32 (the default), 64, 128, or K or -1 for a whole row. It has no zero points.
    """
    formats.check_format(format)
    checks.tensor("weight", weight, FLOATS)
    _check_matrix("weight", weight)
    *leading, k = weight.shape
    group = formats.GROUP_SIZES[format][0] if group_size is None else k if group_size == -1 else group_size
    if not isinstance(group, int) or not formats.allows_group(format, group, k):
        raise ValueError(f"group_size {group_size!r} is not supported: {formats.describe_groups(format)}")
    if k % group or k % 2:
        raise ValueError(f"weight has K = {k} columns, which is not a whole number of groups of {max(group, 2)}")
    weights, exact = stacked(weight), torch.promote_types(weight.dtype, torch.float32)
    largest = torch.maximum(weights.amax((1, 2)), -weights.amin((1, 2))).float()
    if not (finite := largest.isfinite()).all():
        raise ValueError(f"weight holds a NaN or an infinity, in expert {finite.tolist().index(False)}")

    global_scale = None
    if format == formats.NVFP4:
        global_scale = (largest / (formats.FP4_MAX * formats.E4M3_MAX)).clamp(min=torch.finfo(torch.float32).tiny)
    codes = weight.new_empty((*leading, k // 2), dtype=torch.uint8)
    scales = weight.new_empty((*leading, k // group), dtype=formats.SCALE_DTYPES[format][0])
    for part in slices(*weights.shape):
        values = weights[part].to(exact)
        values = values if global_scale is None else values / global_scale[part[0], None, None]
        stacked(codes)[part], stacked(scales)[part] = formats.quantize(format, values, group)
    return QuantizedWeight(codes, scales, format, global_scale=global_scale)


def _check_matrix(name: str, value: Tensor) -> None:
    if value.ndim not in (2, 3) or value.numel() == 0:
        raise ValueError(
            f"{name} must be a matrix or a stack of matrices, and not empty; got shape {list(value.shape)}"
        )


def input_scale(matrices: Iterable[QuantizedWeight]) -> float:
    """The one for an input that meets all of these, or 0. It is the largest, under which none of theirs is clipped."""
    return max([0.0, *(float(w.input_scale.nan_to_num(0, 0, 0).max()) for w in matrices if w.input_scale is not None)])


def stacked(matrices: Tensor) -> Tensor:
    """A view that has the expert axis."""
    return matrices if matrices.ndim == 3 else matrices[None]


def tensors(w: QuantizedWeight, part: tuple[slice, slice]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and zeros of some experts and rows."""
    return stacked(w.codes)[part], stacked(w.scales)[part], None if w.zeros is None else stacked(w.zeros)[part]


def slices(experts: int, n: int, k: int) -> Iterator[tuple[slice, slice]]:
    """Cover [experts, n, k] in parts of bounded size: several whole experts, or a multiple of 128 rows of one."""
    rows = max(_SLICE_VALUES // (max(k, 128) * 128), 1) * 128
    batch = max(rows // max(n, 128), 1)
    for expert in range(0, experts, batch):
        for row in range(0, n, rows):
            yield slice(expert, expert + batch), slice(row, row + rows)
