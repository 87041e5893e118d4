"""Activations in 4 bits. backends/triton/quantize.py takes the same FP32 steps, and gives the same values."""

import torch
from torch import Tensor

from tetrad import formats
from tetrad.formats import E4M3_MAX, FP4_MAX, MXFP4, NVFP4

FORMATS = MXFP4, NVFP4
SMALLEST_ROW_SCALE = 2.0**-100  # its reciprocal, divided by any group's scale, is finite


def check_format(input_format: str | None, weights: str, name: str) -> None:
    """`weights` is the format of the argument `name`."""
    if input_format is not None and (not isinstance(input_format, str) or input_format not in FORMATS):
        raise ValueError(f"input_format {input_format!r} is not supported: it must be None, 'mxfp4' or 'nvfp4'")
    if input_format not in (None, weights):
        raise ValueError(f"input_format {input_format!r} needs weights of the same format, but {name} is {weights}")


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
    """The values that `quantize` gives."""
    codes, scales, row_scales = quantize(x, format, fixed_scale)
    return formats.dequantize(format, codes, scales, None, dtype) * row_scales[:, None]
