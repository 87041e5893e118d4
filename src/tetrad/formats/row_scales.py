"""Splitting a row's scales into one power of two, its *row scale*, and what is left for each group.

A kernel turns a code into a float with a mask alone, which makes it tiny. So the groups' scales are stored as large as
their type allows: a row's are shifted until the largest is in the top binade. The kernel undoes the shift on its FP32
sums. That also lets one packed copy serve both BF16 and FP16.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, Fault, Format
from tetrad.formats.bits import FP32_BIAS, power_of_two

TOP_EXPONENT = {torch.bfloat16: 127, torch.float16: 15}  # of each type's top binade


def exponents(scale_values: Tensor) -> Tensor:
    """[E, N, groups] -> [E, N, 1]: that of each row's largest, but no less than that of FP32's smallest normal."""
    largest = scale_values.abs().amax(-1, keepdim=True)
    return (torch.frexp(largest).exponent - 1).clamp(min=1 - FP32_BIAS)


def to_bytes(exponents: Tensor) -> Tensor:
    return (exponents + FP32_BIAS).to(torch.uint8)


def from_bytes(row_scales: Tensor) -> Tensor:
    return row_scales.int() - FP32_BIAS


def range_faults(
    format: Format, rows: Encoded, row_exponents: Tensor, exact_bits: Mapping[torch.dtype, int]
) -> Iterator[Fault]:
    """A decoded weight must be a multiple of its type's smallest step.

    So a scale must be a multiple of its row scale times 2^-bits, unless its group holds only zeros.
    """
    relative = format.scale_values(rows.scales) * power_of_two(-row_exponents)
    for dtype, bits in exact_bits.items():
        inexact = (relative * 2.0**bits).frac() != 0
        if inexact.any():
            problem = f"span too wide a range in one row to decode exactly to {dtype}"
            yield Fault(inexact & ~format.all_zero_groups(rows), "scales", problem, dtype == torch.float16)
