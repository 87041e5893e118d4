"""NVFP4: fp4 * an E4M3 scale for each 16 * an FP32 global scale for each matrix.

Its scales span too little to need a row scale.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, Order, Scheme
from tetrad.formats.bits import E4M3_MAX
from tetrad.formats.fp4 import FP4_MAX, SIGN_BITS, Fp4

# A scale is stored as the 8 bits after the sign of this multiple of it in FP16, where none is subnormal.
_STORED_MULTIPLE = 128
_FP16_BITS_DROPPED = 7
_E4M3_MAGNITUDE_BITS = 0x7F
_FP8_UNIT = 8  # in which the largest weight, 6 * 448, fits E4M3
# A search tries the scales that lie these many E4M3 values from the usual one. They fit if that is at most 256.
_SEARCHED_OFFSETS = -2, -1, 1, 2, 3, 4, 5, 6
_LARGEST_USUAL_IN_SEARCH = 256.0


class Nvfp4(Fp4):
    name = "nvfp4"
    group_sizes = (16,)
    scale_dtypes = (torch.float8_e4m3fn,)
    has_global_scale = True
    decodes_to_fp8 = True
    block_scaled_order = Order.BLACKWELL
    scale_rotation = 4  # to the low five bits of BF16's exponent, and the top three of its mantissa

    def choose_global_scale(self, largest: Tensor, search: bool = False) -> Tensor:
        largest_scale = _LARGEST_USUAL_IN_SEARCH if search else E4M3_MAX
        return (largest / (FP4_MAX * largest_scale)).clamp(min=torch.finfo(torch.float32).tiny)

    def choose_scales(self, largest: Tensor) -> Tensor:
        return (largest / FP4_MAX).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)

    def other_scales(self, groups: Tensor, usual: Tensor) -> Iterator[Tensor]:
        for offset in _SEARCHED_OFFSETS:
            yield (usual.view(torch.int8) + offset).clamp_(min=0).view(usual.dtype)

    def values_in_fp8(self, scheme: Scheme, values: Tensor, scales: Tensor) -> Tensor:
        """Each is rounded again, under the scales as packing/global_shifts.py leaves them."""
        return (values / _FP8_UNIT).float().to(torch.float8_e4m3fn).to(values.dtype) * _FP8_UNIT

    def row_scale_bytes(self, scheme: Scheme) -> int:
        return 0

    def store_scales(self, scheme: Scheme, rows: Encoded) -> tuple[Encoded, Tensor]:
        """A stored scale is positive. Its sign, or its being zero, goes into the codes."""
        values = self.scale_values(rows.scales)
        flips, kept = (values < 0).to(torch.uint8) * SIGN_BITS, (values != 0).to(torch.uint8) * 0xFF
        groups = rows.codes.unflatten(-1, (values.shape[-1], -1))
        codes = ((groups ^ flips[..., None]) & kept[..., None]).flatten(-2)
        if scheme.block_scaled:
            stored = rows.scales.view(torch.uint8) & _E4M3_MAGNITUDE_BITS
        else:
            in_fp16 = (values.abs() * _STORED_MULTIPLE).half()
            stored = (in_fp16.view(torch.int16) >> _FP16_BITS_DROPPED).to(torch.uint8)
        return Encoded(codes, stored), stored[..., :0]

    def restore_scales(self, scheme: Scheme, stored: Encoded, row_scale_bytes: Tensor) -> Encoded:
        if scheme.block_scaled:
            return stored._replace(scales=stored.scales.view(torch.float8_e4m3fn))
        in_fp16 = (stored.scales.short() << _FP16_BITS_DROPPED).view(torch.float16)
        return stored._replace(scales=(in_fp16 / _STORED_MULTIPLE).to(torch.float8_e4m3fn))


NVFP4 = Nvfp4()
