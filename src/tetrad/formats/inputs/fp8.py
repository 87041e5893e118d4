"""Rows in E4M3, each under a power of two. backends/cuda/kernels/inputs/fp8.cuh gives the same values."""

import torch
from torch import Tensor

from tetrad.formats.base import Format, Order, Scheme
from tetrad.formats.bits import power_of_two
from tetrad.formats.inputs.base import SMALLEST_TOKEN_SCALE, InputKind
from tetrad.specs.sizes import round_up

X_SCALE_COLUMNS = 128  # that share one scale, in an x that comes in FP8
_TOP_EXPONENT = 8  # a row's largest magnitude lies between 2^7 and 2^8
_LINE_BYTES = 128


class Fp8Input(InputKind):
    name = "fp8"
    quantizes = True
    takes_x_scale = True

    def meets(self, format: Format) -> bool:
        return format.decodes_to_fp8

    def fastest_order(self, scheme: Scheme) -> Scheme:
        return scheme._replace(order=Order.TABLES) if scheme.format.has_table_order(scheme) else scheme

    def row_bytes(self, columns: int) -> int:
        """Whole cache lines of codes, and one more for the token scale."""
        return round_up(columns, _LINE_BYTES) + _LINE_BYTES

    def row_values(self, x: Tensor, fixed_scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        x = x.float()
        largest = x.abs().amax(1, keepdim=True)
        exponents = torch.frexp(largest.clamp(min=SMALLEST_TOKEN_SCALE).nan_to_num(1, 1)).exponent - _TOP_EXPONENT
        scales = torch.where(largest.isfinite(), power_of_two(exponents).float(), torch.nan)
        return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(dtype)

    def weight_values(self, scheme: Scheme, values: Tensor, scales: Tensor) -> Tensor:
        return scheme.format.values_in_fp8(scheme, values, scales)


def in_16_bits(x: Tensor, x_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """An x that comes in FP8 counts as these values. Any other is returned as it is."""
    if x_scale is None:
        return x
    scales = x_scale.reshape(*x.shape[:-1], -1).repeat_interleave(X_SCALE_COLUMNS, -1)
    return (x.float() * scales[..., : x.shape[-1]]).to(dtype)


FP8_INPUT = Fp8Input()
