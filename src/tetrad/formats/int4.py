"""INT4: (code - zero point) * scale, with BF16 or FP16 scales of either sign."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad.formats import row_scales
from tetrad.formats.base import WHOLE_ROW, Encoded, Fault, Format, Scheme
from tetrad.formats.bits import join_nibbles, power_of_two, split_nibbles

ZERO_CODE = 8  # the zero point of symmetric weights
_LARGEST_STEPS = 7.5  # where a group's largest magnitude is put, as in compressed-tensors
_SEARCHED_STEPS = 7, 7.5, 8, 8.5, 9  # and where a search tries it, on the side that has eight steps

# The BF16 decode leaves its sums 2^6 too small (int4.cuh), so from here on their multiplier overflows FP32.
_LARGEST_SCALE = 2.0**122
# One step of a code under the row's largest scale decodes to 2^-6 in BF16 and to 2^11 in FP16. These many bits lie
# between that and each type's smallest step, 2^-133 and 2^-24.
_EXACT_BITS = {torch.bfloat16: 127, torch.float16: 35}
# In FP8 that step is 2^3 or more, but less than 2^4, so that 15 steps stay below 240.
_FP8_STEP_EXPONENT = 3


class Int4(Format):
    name = "int4"
    group_sizes = 32, 64, 128
    scale_dtypes = torch.bfloat16, torch.float16
    allows_whole_rows = True
    default_zero = ZERO_CODE
    decodes_to_fp8 = True

    def schemes(self) -> list[Scheme]:
        kinds = itertools.product((*self.group_sizes, WHOLE_ROW), (False, True), (False, True))
        return [Scheme(self, group, zeros, fp16_scales) for group, zeros, fp16_scales in kinds]

    def scheme_name(self, scheme: Scheme) -> str:
        # torch.compile may make the group symbolic. It can compare that, but not format it.
        group = next((f"g{size}" for size in Int4.group_sizes if size == scheme.group), "row")
        return f"int4_{group}{'_zeros' if scheme.zeros else ''}{'_fp16' if scheme.fp16_scales else ''}"

    def code_values(self, nibbles: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        return nibbles.to(dtype) - (ZERO_CODE if zeros is None else zeros.unsqueeze(-1))

    def all_zero_groups(self, rows: Encoded) -> Tensor:
        pairs = rows.codes.unflatten(-1, (rows.scales.shape[-1], -1))
        zeros = ZERO_CODE if rows.zeros is None else rows.zeros.unsqueeze(-1)
        return (pairs == zeros * 0x11).all(-1)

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

    def faults(self, scheme: Scheme, rows: Encoded) -> Iterator[Fault]:
        yield from super().faults(scheme, rows)
        if rows.zeros is not None:
            yield Fault(rows.zeros > 15, "zeros", "exceed 15")
        too_large = self.scale_values(rows.scales).abs() >= _LARGEST_SCALE
        yield Fault(too_large, "scales", "reach 2^122, which is too large to decode")
        if scheme.group != WHOLE_ROW:
            yield from row_scales.range_faults(self, rows, _EXACT_BITS)

    def row_scale_bytes(self, scheme: Scheme) -> int:
        """A whole row's scale is its row scale. Otherwise that is an exponent."""
        return 2 if scheme.group == WHOLE_ROW else 1

    def store_scales(self, scheme: Scheme, rows: Encoded) -> tuple[Encoded, Tensor]:
        scales = rows.scales
        if scheme.group == WHOLE_ROW:
            as_bytes = scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return rows._replace(scales=scales[..., :0]), as_bytes
        values = self.scale_values(scales)
        exponents = row_scales.exponents(values)
        stored = values * power_of_two(row_scales.TOP_EXPONENT[scales.dtype] - exponents)
        return rows._replace(scales=stored.to(scales.dtype)), row_scales.to_bytes(exponents)

    def restore_scales(self, scheme: Scheme, stored: Tensor, row_scale_bytes: Tensor) -> Tensor:
        if scheme.group == WHOLE_ROW:
            return row_scale_bytes.view(scheme.scale_dtype)
        shift = row_scales.from_bytes(row_scale_bytes) - row_scales.TOP_EXPONENT[stored.dtype]
        return (stored * power_of_two(shift)).to(stored.dtype)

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
