"""(code - middle code) * scale + offset: GGUF's Q4_1 and Q4_K in 4 bits, and its Q5_1 and Q5_K in 8.

Such an offset is no whole number of steps, so a zero point cannot stand for it. It is the value of the middle code,
not of code 0 as in GGUF: there it is small, and so is its rounding to BF16.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad.formats import row_scales
from tetrad.formats.base import Encoded, Fault, Scheme
from tetrad.formats.bits import power_of_two
from tetrad.formats.integer import Integer


class Affine(Integer):
    scale_dtypes = (torch.bfloat16,)
    has_offsets = True
    scale_limit_exponent = 120  # below it, storing an offset never makes it smaller, and so loses none of its bits

    def faults(self, scheme: Scheme, rows: Encoded) -> Iterator[Fault]:
        assert rows.offsets is not None
        yield Fault(~rows.offsets.isfinite(), "offsets", "hold a NaN or an infinity")
        yield self._too_large("offsets", rows.offsets)
        yield from super().faults(scheme, rows)

    def row_exponents(self, rows: Encoded) -> Tensor:
        """An offset may be far larger than any scale, and must fit too."""
        assert rows.offsets is not None
        return row_scales.exponents(torch.maximum(rows.scales.abs(), rows.offsets.float().abs() / self.middle_code))

    def store_scales(self, scheme: Scheme, rows: Encoded) -> tuple[Encoded, Tensor]:
        assert rows.offsets is not None
        stored, row_scale_bytes = super().store_scales(scheme, rows)
        offsets = rows.offsets * self._to_stored_offsets(row_scale_bytes)
        return stored._replace(offsets=offsets.bfloat16()), row_scale_bytes

    def restore_scales(self, scheme: Scheme, stored: Encoded, row_scale_bytes: Tensor) -> Encoded:
        assert stored.offsets is not None
        offsets = stored.offsets / self._to_stored_offsets(row_scale_bytes)
        return super().restore_scales(scheme, stored, row_scale_bytes)._replace(offsets=offsets.bfloat16())

    def _to_stored_offsets(self, row_scale_bytes: Tensor) -> Tensor:
        """An offset is stored as the scale under which `middle_code` steps would make it."""
        shift = row_scales.TOP_EXPONENT[torch.bfloat16] - row_scales.from_bytes(row_scale_bytes)
        return power_of_two(shift) / self.middle_code


class Affine4(Affine):
    name = "affine4"
    step_bits = 4
    group_sizes = (32,)
    middle_code = 8


class Affine8(Affine):
    name = "affine8"
    code_bits = step_bits = 8
    group_sizes = 16, 32
    middle_code = 128


AFFINE4, AFFINE8 = Affine4(), Affine8()
