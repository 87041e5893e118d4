"""Rows in the weights' own FP4 format. backends/triton/quantize.py gives the same values."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, Format, RoundedFormat, Scheme
from tetrad.formats.bits import E4M3_MAX, FP32_BIAS, join_nibbles, power_of_two
from tetrad.formats.fp4 import FP4_MAX
from tetrad.formats.inputs.base import SMALLEST_TOKEN_SCALE, InputKind
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4


class _Scales(NamedTuple):
    of_groups: Tensor  # as stored
    of_tokens: Tensor  # FP32 [M]
    multipliers: Tensor  # for each group: the reciprocal of both together


class Fp4Input(InputKind, ABC):
    name: ClassVar[str]
    format: ClassVar[RoundedFormat]
    quantizes = True

    def meets(self, format: Format) -> bool:
        return format is self.format

    def fastest_order(self, scheme: Scheme) -> Scheme:
        order = self.format.block_scaled_order
        return scheme._replace(order=order) if order and self.meets(scheme.format) else scheme

    @abstractmethod
    def _choose_scales(self, largest: Tensor, fixed_scale: Tensor) -> _Scales:
        """From each group's largest magnitude, [M, groups]."""

    def quantize(self, x: Tensor, fixed_scale: Tensor) -> tuple[Encoded, Tensor]:
        """[M, K] -> its rows, and their token scales. That is NaN for a row that is not finite."""
        groups = x.float().unflatten(1, (-1, self.format.group_sizes[0]))
        finite = groups.isfinite().flatten(1).all(1)
        groups = torch.where(finite[:, None, None], groups, 0)
        scales = self._choose_scales(groups.abs().amax(2), fixed_scale)
        nibbles = self.format.nearest_codes(groups.double() * scales.multipliers[..., None])  # exact, as in an FMA
        rows = Encoded(join_nibbles(nibbles.flatten(1)), scales.of_groups)
        return rows, torch.where(finite, scales.of_tokens, torch.nan)

    def row_values(self, x: Tensor, fixed_scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        rows, token_scales = self.quantize(x, fixed_scale)
        return self.format.dequantize(rows, dtype) * token_scales[:, None]


class Mxfp4Input(Fp4Input):
    name = MXFP4.name
    format = MXFP4

    def _choose_scales(self, largest: Tensor, fixed_scale: Tensor) -> _Scales:
        scales = MXFP4.choose_scales(largest).clamp(min=1)  # twice the reciprocal of 2^-127 would overflow
        return _Scales(scales, largest.new_ones(len(largest)), power_of_two(FP32_BIAS - scales.int()))


class Nvfp4Input(Fp4Input):
    name = NVFP4.name
    format = NVFP4

    def _choose_scales(self, largest: Tensor, fixed_scale: Tensor) -> _Scales:
        """A token scale is `fixed_scale`, or if that is 0, the one that puts the row's largest value at 6 * 448."""
        own = largest.amax(1) * (1 / (FP4_MAX * E4M3_MAX))
        token_scales = torch.where(fixed_scale > 0, fixed_scale, own).clamp(min=SMALLEST_TOKEN_SCALE)
        inverse = token_scales.reciprocal()[:, None]
        scales = (largest * inverse * (1 / FP4_MAX)).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
        return _Scales(scales, token_scales, torch.where(scales.float() > 0, inverse / scales.float(), 0))


MXFP4_INPUT, NVFP4_INPUT = Mxfp4Input(), Nvfp4Input()
