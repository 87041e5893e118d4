"""Activations in 4 or 8 bits. The kernels give the same values: backends/triton/quantize.py and fp8_rows.cuh."""

import torch
from torch import Tensor

from tetrad import formats
from tetrad.formats import E4M3_MAX, FP4_MAX, FP8, INT4, MXFP4, NVFP4

FP4_FORMATS = MXFP4, NVFP4
FORMATS = {MXFP4: (MXFP4,), NVFP4: (NVFP4,), FP8: (INT4, MXFP4)}  # and the weights that each can meet
SCALED_COLUMNS = 128  # for each scale of an x that comes in FP8
SMALLEST_ROW_SCALE = 2.0**-100  # its reciprocal, divided by any group's scale, is finite


def check_format(input_format: str | None, weights: str | None, name: str) -> None:
    """`weights` is the format of the argument `name`, if that is known."""
    if input_format is not None and (not isinstance(input_format, str) or input_format not in FORMATS):
        raise ValueError(f"input_format {input_format!r} is not supported: it must be None, 'fp8', 'mxfp4' or 'nvfp4'")
    if input_format is not None and weights is not None and weights not in FORMATS[input_format]:
        wanted = " or ".join(FORMATS[input_format])
        raise ValueError(f"input_format {input_format!r} needs {wanted} weights, but {name} is {weights}")


def quantize(x: Tensor, format: str, fixed_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[M, K] -> codes, group scales, and FP32 row scales [M], which are NaN for a row that is not finite.

    An NVFP4 row's scale is `fixed_scale`, or if that is 0, the one that puts its largest magnitude at 6 * 448.
    """
    groups = x.float().unflatten(1, (-1, formats.GROUP_SIZES[format][0]))
    finite = groups.isfinite().flatten(1).all(1)
    groups = torch.where(finite[:, None, None], groups, 0)
    largest = groups.abs().amax(2)
    if format == MXFP4:
        scales = formats.choose_scales(format, largest).clamp(min=1)  # twice the reciprocal of 2^-127 would overflow
        return _codes(groups, formats.power_of_two(127 - scales.int())), scales, torch.where(finite, 1.0, torch.nan)
    row_scales = torch.where(fixed_scale > 0, fixed_scale, largest.amax(1) * (1 / (FP4_MAX * E4M3_MAX)))
    row_scales = row_scales.clamp(min=SMALLEST_ROW_SCALE)
    inverse = row_scales.reciprocal()[:, None]
    scales = (largest * inverse * (1 / FP4_MAX)).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    multipliers = torch.where(scales.float() > 0, inverse / scales.float(), 0)
    return _codes(groups, multipliers), scales, torch.where(finite, row_scales, torch.nan)


def _codes(groups: Tensor, multipliers: Tensor) -> Tensor:
    """The products are exact in float64, as in a kernel's FMA."""
    return formats.join_nibbles(formats.nearest_fp4(groups.double() * multipliers[..., None]).flatten(1))


def rounded(x: Tensor, format: str, fixed_scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that a GEMM multiplies."""
    if format == FP8:
        return _rounded_to_fp8(x.float()).to(dtype)
    codes, scales, row_scales = quantize(x, format, fixed_scale)
    return formats.dequantize(format, codes, scales, None, dtype) * row_scales[:, None]


def _rounded_to_fp8(x: Tensor) -> Tensor:
    """A row's scale is the power of two that puts its largest magnitude between 128 and 256."""
    largest = x.abs().amax(1, keepdim=True)
    exponents = torch.frexp(largest.clamp(min=SMALLEST_ROW_SCALE).nan_to_num(1, 1)).exponent - 8
    scales = torch.where(largest.isfinite(), formats.power_of_two(exponents).float(), torch.nan)
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def fp8_row_bytes(columns: int) -> int:
    """In a kernel's scratch: whole pieces, and a cache line for the scale."""
    return -(-columns // 128) * 128 + 128


def from_fp8(x: Tensor, x_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """An x that comes in FP8 counts as these 16-bit values."""
    if x_scale is None:
        return x
    scales = x_scale.reshape(*x.shape[:-1], -1).repeat_interleave(SCALED_COLUMNS, -1)
    return (x.float() * scales[..., : x.shape[-1]]).to(dtype)
