"""INT4: (code - zero point) * scale, with BF16 or FP16 scales of either sign."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad.formats import row_scales
from tetrad.formats.base import WHOLE_ROW, RoundedFormat, Scheme
from tetrad.formats.bits import join_nibbles, power_of_two, split_nibbles
from tetrad.formats.integer import Integer

ZERO_CODE = 8  # the zero point of symmetric weights
_LARGEST_STEPS = 7.5  # where a group's largest magnitude is put, as in compressed-tensors
_SEARCHED_STEPS = 7, 7.5, 8, 8.5, 9  # and where a search tries it, on the side that has eight steps

# In FP8, one step under the row's largest scale is 2^3 or more, but less than 2^4, so that 15 steps stay below 240.
_FP8_STEP_EXPONENT = 3


class Int4(Integer, RoundedFormat):
    name = "int4"
    group_sizes = 32, 64, 128
    allows_whole_rows = True
    default_zero = middle_code = ZERO_CODE
    step_bits = 4
    decodes_to_fp8 = True

    def choose_scales(self, largest: Tensor) -> Tensor:
        """Rounded up to BF16, so that nothing lands beyond the last step."""
        needed = largest / _LARGEST_STEPS
        nearest = needed.bfloat16()
        return (nearest.view(torch.int16) + (nearest < needed)).view(torch.bfloat16)

    def other_scales(self, groups: Tensor, usual: Tensor) -> Iterator[Tensor]:
        """Each is the least-squares fit to the codes that one place for the largest magnitude gives."""
        lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        extreme = torch.where(highest > -lowest, -highest, -lowest)
        relative = groups / extreme  # from -1 to at most 1
        for steps in _SEARCHED_STEPS:
            codes = self.nearest_values(relative * steps)
            fit = torch.linalg.vecdot(codes, relative) / torch.linalg.vecdot(codes, codes)
            yield (fit * extreme.squeeze(-1)).bfloat16()

    def nearest_values(self, values: Tensor) -> Tensor:
        return values.round().clamp_(-ZERO_CODE, 15 - ZERO_CODE)

    def nearest_codes(self, values: Tensor) -> Tensor:
        return (values.round() + ZERO_CODE).clamp(0, 15).to(torch.uint8)

    def values_in_fp8(self, scheme: Scheme, values: Tensor, scales: Tensor) -> Tensor:
        """Weights in groups are decoded to FP16, and rounded again to E4M3. A whole row's codes fit E4M3."""
        if scheme.group == WHOLE_ROW:
            return values
        units = power_of_two(row_scales.exponents(scales.float()) - _FP8_STEP_EXPONENT).to(values.dtype)
        return (values / units).half().to(torch.float8_e4m3fn).to(values.dtype) * units

    def has_table_order(self, scheme: Scheme) -> bool:
        """Zero points would double a table's size."""
        return scheme.group != WHOLE_ROW and not scheme.zeros

    def pack_table_codes(self, codes: Tensor, stored_scales: Tensor) -> Tensor:
        return _reverse_negatives(codes) ^ _sign_flips(codes, stored_scales)

    def unpack_table_codes(self, codes: Tensor, stored_scales: Tensor) -> Tensor:
        return _reverse_negatives(codes ^ _sign_flips(codes, stored_scales))


def _reverse_negatives(codes: Tensor) -> Tensor:
    """Code 8 - m becomes m, for m from 1 to 7, and back. Magnitude 8 shares its index with magnitude 0."""
    nibbles = split_nibbles(codes)
    return join_nibbles(nibbles.where(nibbles >= ZERO_CODE, (ZERO_CODE - nibbles) & 7))


def _sign_flips(codes: Tensor, scales: Tensor) -> Tensor:
    """With these, a nibble's top bit says that the weight is positive, whatever its scale's sign."""
    return (scales.signbit().byte() * 0x88).repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)


INT4 = Int4()
