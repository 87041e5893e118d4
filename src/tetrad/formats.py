"""What 4-bit codes mean: INT4 with one BF16 scale per 32 columns, the value being (code - 8) * scale."""

import torch
from torch import Tensor

GROUP_SIZE = 32
ZERO_CODE = 8


def check_scheme(format: str, group_size: int) -> None:
    if format != "int4":
        raise ValueError(f"format {format!r} is not supported: Tetrad runs 'int4'")
    if group_size != GROUP_SIZE:
        raise ValueError(f"group_size {group_size!r} is not supported: Tetrad runs groups of {GROUP_SIZE}")


def quantize_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., K] -> codes [..., K / 2] and scales [..., K / 32]. No value moves by more than half of its scale."""
    groups = weight.to(torch.promote_types(weight.dtype, torch.float32)).unflatten(-1, (-1, GROUP_SIZE))
    # As in compressed-tensors, the largest magnitude maps to 7.5. The scale is rounded up, so nothing lands beyond.
    needed = groups.abs().amax(-1) / 7.5
    scales = needed.bfloat16()
    scales = (scales.view(torch.int16) + (scales < needed)).view(torch.bfloat16)
    steps = groups / torch.where(scales == 0, 1, scales).unsqueeze(-1)
    nibbles = (steps.round().clamp(-8, 7) + ZERO_CODE).to(torch.uint8).flatten(-2)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales


def dequantize_int4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The exact values, rounded once to `dtype`."""
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    steps = torch.stack([codes & 15, codes >> 4], dim=-1).view(torch.int8) - ZERO_CODE
    values = steps.reshape(*scales.shape, GROUP_SIZE).to(exact) * scales.to(exact).unsqueeze(-1)
    return values.flatten(-2).to(dtype)


def all_zero_groups(codes: Tensor) -> Tensor:
    """[..., K / 2] -> [..., K / 32]: which groups hold zeros whatever their scale."""
    return (codes.unflatten(-1, (-1, GROUP_SIZE // 2)) == ZERO_CODE * 0x11).all(-1)
