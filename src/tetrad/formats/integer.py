"""What the integer formats share: a code counts steps of its group's scale, a BF16 or FP16 of either sign."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from tetrad.formats import row_scales
from tetrad.formats.base import WHOLE_ROW, Encoded, Fault, Format, Scheme
from tetrad.formats.bits import power_of_two

_SMALLEST_FP16_EXPONENT = -24
# One step under the row's largest scale decodes to 2^-6 in BF16, whose own smallest step is 2^-133.
_EXACT_BITS_IN_BF16 = 127


class Integer(Format):
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = torch.bfloat16, torch.float16
    middle_code: ClassVar[int]  # the one that counts no step, unless a zero point says otherwise
    step_bits: ClassVar[int]  # a weight is fewer than 2^step_bits steps
    # The BF16 decode leaves its sums 2^6 too small, so from this power of two on their multiplier overflows FP32.
    scale_limit_exponent: ClassVar[int] = 122

    def schemes(self) -> list[Scheme]:
        groups = (*self.group_sizes, WHOLE_ROW) if self.allows_whole_rows else self.group_sizes
        zeros = (False,) if self.default_zero is None else (False, True)
        kinds = itertools.product(groups, zeros, (dtype == torch.float16 for dtype in self.scale_dtypes))
        return [Scheme(self, *kind) for kind in kinds]

    def scheme_name(self, scheme: Scheme) -> str:
        if len(self.group_sizes) == 1:
            return self.name
        # torch.compile may make any attribute's number symbolic. It can compare that, but formats only a literal.
        group = next((f"g{size}" for size in (16, 32, 64, 128) if size == scheme.group), "row")
        return f"{self.name}_{group}{'_zeros' if scheme.zeros else ''}{'_fp16' if scheme.fp16_scales else ''}"

    def code_values(self, codes: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        return codes.to(dtype) - (self.middle_code if zeros is None else zeros.unsqueeze(-1))

    def all_zero_groups(self, rows: Encoded) -> Tensor:
        zeros = self.middle_code if rows.zeros is None else rows.zeros.unsqueeze(-1)
        return (self.codes_by_group(rows) == zeros).all(-1)

    def faults(self, scheme: Scheme, rows: Encoded) -> Iterator[Fault]:
        yield from super().faults(scheme, rows)
        if rows.zeros is not None:
            largest_code = 2**self.code_bits - 1
            yield Fault(rows.zeros > largest_code, "zeros", f"exceed {largest_code}")
        yield self._too_large("scales", rows.scales)
        if scheme.group != WHOLE_ROW:
            step_in_fp16 = row_scales.TOP_EXPONENT[torch.float16] - self.step_bits
            exact_bits = {torch.bfloat16: _EXACT_BITS_IN_BF16, torch.float16: step_in_fp16 - _SMALLEST_FP16_EXPONENT}
            yield from row_scales.range_faults(self, rows, self.row_exponents(rows), exact_bits)

    def row_exponents(self, rows: Encoded) -> Tensor:
        return row_scales.exponents(self.scale_values(rows.scales))

    def row_scale_bytes(self, scheme: Scheme) -> int:
        """A whole row's scale is its row scale. Otherwise that is an exponent."""
        return 2 if scheme.group == WHOLE_ROW else 1

    def store_scales(self, scheme: Scheme, rows: Encoded) -> tuple[Encoded, Tensor]:
        scales = rows.scales
        if scheme.group == WHOLE_ROW:
            as_bytes = scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return rows._replace(scales=scales[..., :0]), as_bytes
        exponents = self.row_exponents(rows)
        stored = scales * power_of_two(row_scales.TOP_EXPONENT[scales.dtype] - exponents)
        return rows._replace(scales=stored.to(scales.dtype)), row_scales.to_bytes(exponents)

    def restore_scales(self, scheme: Scheme, stored: Encoded, row_scale_bytes: Tensor) -> Encoded:
        if scheme.group == WHOLE_ROW:
            return stored._replace(scales=row_scale_bytes.view(scheme.scale_dtype))
        shift = row_scales.from_bytes(row_scale_bytes) - row_scales.TOP_EXPONENT[scheme.scale_dtype]
        return stored._replace(scales=(stored.scales * power_of_two(shift)).to(scheme.scale_dtype))

    def _too_large(self, name: str, values: Tensor) -> Fault:
        limit = self.scale_limit_exponent
        return Fault(values.float().abs() >= 2.0**limit, name, f"reach 2^{limit}, which is too large to decode")
