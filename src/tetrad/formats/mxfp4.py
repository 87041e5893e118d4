"""MXFP4: fp4 * 2^(byte - 127), in groups of 32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad.formats import row_scales
from tetrad.formats.base import Encoded, Fault, Order, Scheme
from tetrad.formats.bits import FP32_BIAS, join_nibbles, power_of_two, split_nibbles
from tetrad.formats.fp4 import Fp4

_NAN_BYTE = 255
_TOP_EXPONENT = _NAN_BYTE - 1 - FP32_BIAS
# The code 0.5 under the row's largest scale decodes to 1. Each type's smallest step is these many bits below that.
_EXACT_BITS = {torch.bfloat16: 133, torch.float16: 24}


class Mxfp4(Fp4):
    name = "mxfp4"
    group_sizes = (32,)
    scale_dtypes = (torch.uint8,)
    decodes_to_fp8 = True
    block_scaled_order = Order.CDNA4
    scale_rotation = 7  # to BF16's exponent

    def scale_values(self, scales: Tensor) -> Tensor:
        return torch.where(scales == _NAN_BYTE, torch.nan, power_of_two(scales.int() - FP32_BIAS).float())

    def choose_scales(self, largest: Tensor) -> Tensor:
        """The smallest power of two that clips nothing. The largest code is 0.75 * 2^3."""
        mantissas, exponents = torch.frexp(largest)
        biased = (exponents - 3 + (mantissas > 0.75) + FP32_BIAS).clamp(0, _NAN_BYTE - 1)
        return torch.where(largest > 0, biased, 0).to(torch.uint8)

    def other_scales(self, groups: Tensor, usual: Tensor) -> Iterator[Tensor]:
        yield usual.clamp(min=1) - 1

    def faults(self, scheme: Scheme, rows: Encoded) -> Iterator[Fault]:
        yield from super().faults(scheme, rows)
        if not scheme.block_scaled:
            exponents = row_scales.exponents(self.scale_values(rows.scales))
            yield from row_scales.range_faults(self, rows, exponents, _EXACT_BITS)

    def row_scale_bytes(self, scheme: Scheme) -> int:
        """Block-scaled instructions read the scales as they are."""
        return 0 if scheme.block_scaled else 1

    def store_scales(self, scheme: Scheme, rows: Encoded) -> tuple[Encoded, Tensor]:
        if scheme.block_scaled:
            return rows, rows.scales[..., :0]
        exponents = row_scales.exponents(self.scale_values(rows.scales))
        stored = (rows.scales + (_TOP_EXPONENT - exponents)).to(torch.uint8)
        return rows._replace(scales=stored), row_scales.to_bytes(exponents)

    def restore_scales(self, scheme: Scheme, stored: Encoded, row_scale_bytes: Tensor) -> Encoded:
        if scheme.block_scaled:
            return stored
        shift = row_scales.from_bytes(row_scale_bytes) - _TOP_EXPONENT
        return stored._replace(scales=(stored.scales + shift).to(torch.uint8))

    def has_table_order(self, scheme: Scheme) -> bool:
        return True

    def pack_table_codes(self, codes: Tensor, stored_scales: Tensor) -> Tensor:
        """The signs of a word's first four codes go where a byte has its sign; those of the others, a nibble lower."""
        nibbles = split_nibbles(codes)
        signs = nibbles.unflatten(-1, (-1, 2, 4)).flip(-2).mT.flatten(-3)
        return join_nibbles(nibbles & 7 | signs & 8)

    def unpack_table_codes(self, codes: Tensor, stored_scales: Tensor) -> Tensor:
        nibbles = split_nibbles(codes)
        signs = nibbles.unflatten(-1, (-1, 4, 2)).mT.flip(-2).flatten(-3)
        return join_nibbles(nibbles & 7 | signs & 8)


MXFP4 = Mxfp4()
