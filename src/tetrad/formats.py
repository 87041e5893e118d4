"""What 4-bit codes and their scales mean, and how values are rounded to them."""

from typing import NamedTuple

import torch
from torch import Tensor

INT4, MXFP4, NVFP4 = "int4", "mxfp4", "nvfp4"
FP8 = "fp8"  # only of activations
GROUP_SIZES = {INT4: (32, 64, 128), MXFP4: (32,), NVFP4: (16,)}  # INT4 may also have one scale for a whole row
SCALE_DTYPES = {INT4: (torch.bfloat16, torch.float16), MXFP4: (torch.uint8,), NVFP4: (torch.float8_e4m3fn,)}
ACTIVATION_DTYPES = (torch.bfloat16, torch.float16)
WHOLE_ROW = 0
ZERO_CODE = 8  # of INT4 without zero points

FP4_MAX, E4M3_MAX = 6.0, 448.0
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Scheme(NamedTuple):
    """All that the packed layout and the decode depend on."""

    format: str = INT4
    group: int = 32  # columns per scale, or WHOLE_ROW
    zeros: bool = False
    fp16_scales: bool = False
    blocks: bool = False  # in the order of the FP4 x FP4 instructions, not of the 16-bit ones
    tables: bool = False  # in the order that FP8 activations decode fastest, and that only they can use

    @property
    def name(self) -> str:
        order = "_w4a4" if self.blocks else "_w4a8" if self.tables else ""
        if self.format != INT4:
            return f"{self.format}{order}"
        # torch.compile may make the group symbolic. It can compare that, but not format it.
        group = next((f"g{size}" for size in GROUP_SIZES[INT4] if size == self.group), "row")
        return f"int4_{group}{'_zeros' if self.zeros else ''}{'_fp16' if self.fp16_scales else ''}{order}"

    @property
    def input_format(self) -> str | None:
        """The only one that this order serves, if there is one."""
        return self.format if self.blocks else FP8 if self.tables else None

    @property
    def scale_dtype(self) -> torch.dtype:
        return SCALE_DTYPES[self.format][self.fp16_scales]

    def packed_for(self, input_format: str | None) -> "Scheme":
        """In the order that is fastest for those activations. Zero points would double a table's size."""
        has_tables = self.format != NVFP4 and self.group != WHOLE_ROW and not self.zeros
        return self._replace(blocks=input_format == self.format, tables=input_format == FP8 and has_tables)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        *(
            Scheme(INT4, group, zeros, fp16_scales)
            for group in (*GROUP_SIZES[INT4], WHOLE_ROW)
            for zeros in (False, True)
            for fp16_scales in (False, True)
        ),
        Scheme(MXFP4, 32),
        Scheme(NVFP4, 16),
    )
}
ALL_SCHEMES = {
    packed.name: packed
    for input_format in (None, MXFP4, NVFP4, FP8)
    for packed in (scheme.packed_for(input_format) for scheme in SCHEMES.values())
}


def check_format(format: str, name: str = "format") -> None:
    if not isinstance(format, str) or format not in GROUP_SIZES:
        raise ValueError(f"{name} {format!r} is not supported: Tetrad runs {', '.join(map(repr, GROUP_SIZES))}")


def allows_group(format: str, group_size: float, k: int) -> bool:
    return group_size in GROUP_SIZES[format] or (format == INT4 and group_size == k)


def describe_groups(format: str) -> str:
    sizes = ", ".join(map(str, GROUP_SIZES[format]))
    return f"{format} has a group size of {sizes}{' or a whole row' * (format == INT4)}"


def split_nibbles(codes: Tensor) -> Tensor:
    """uint8 [..., K / 2] -> [..., K]."""
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def power_of_two(exponents: Tensor) -> Tensor:
    """In float64. Unlike exp2, exact on every device."""
    return (exponents.long() + 1023 << 52).view(torch.float64)


def scale_values(format: str, scales: Tensor) -> Tensor:
    """In FP32, which holds them all."""
    if format == MXFP4:
        return torch.where(scales == 255, torch.nan, power_of_two(scales.int() - 127).float())
    return scales.float()


def dequantize(format: str, codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values before any global scale. `dtype` is FP32 or float64; either is exact unless it overflows."""
    nibbles = split_nibbles(codes).unflatten(-1, (scales.shape[-1], -1))
    if format == INT4:
        steps = nibbles.to(dtype) - (ZERO_CODE if zeros is None else zeros.unsqueeze(-1))
    else:
        magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=dtype, device=codes.device)
        steps = torch.cat([magnitudes, -magnitudes])[nibbles.int()]
    return (steps * scale_values(format, scales).to(dtype).unsqueeze(-1)).flatten(-2)


def all_zero_groups(format: str, codes: Tensor, groups: int, zeros: Tensor | None) -> Tensor:
    """[..., K / 2] -> [..., groups]: which groups hold zeros whatever their scale."""
    pairs = codes.unflatten(-1, (groups, -1))
    if format != INT4:
        return (pairs & 0x77 == 0).all(-1)
    return (pairs == (ZERO_CODE if zeros is None else zeros.unsqueeze(-1)) * 0x11).all(-1)


def quantize(format: str, values: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Finite FP32 or float64 [..., K], already divided by any global scale -> codes and scales."""
    groups = values.unflatten(-1, (-1, group_size))
    scales = choose_scales(format, groups.abs().amax(-1))
    divisors = scale_values(format, scales).unsqueeze(-1)
    steps = groups / torch.where(divisors == 0, torch.inf, divisors)
    nibbles = (steps.round().clamp(-8, 7) + ZERO_CODE).to(torch.uint8) if format == INT4 else nearest_fp4(steps)
    return join_nibbles(nibbles.flatten(-2)), scales


def choose_scales(format: str, largest: Tensor) -> Tensor:
    if format == NVFP4:
        return (largest / FP4_MAX).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    if format == MXFP4:  # the smallest power of two that clips nothing; 6 is 0.75 * 2^3
        mantissas, exponents = torch.frexp(largest)
        return ((exponents - 3 + (mantissas > 0.75) + 127).clamp(0, 254) * (largest > 0)).to(torch.uint8)
    # As in compressed-tensors, the largest magnitude maps to 7.5. The scale is rounded up, so nothing lands beyond.
    needed = largest / 7.5
    scales = needed.bfloat16()
    return (scales.view(torch.int16) + (scales < needed)).view(torch.bfloat16)


def nearest_fp4(steps: Tensor) -> Tensor:
    magnitudes, codes = steps.abs(), (steps < 0).to(torch.uint8) << 3
    for code in range(1, 8):
        middle = (_FP4_MAGNITUDES[code - 1] + _FP4_MAGNITUDES[code]) / 2
        codes += magnitudes > middle if code % 2 else magnitudes >= middle  # a tie goes to the even code
    return codes
