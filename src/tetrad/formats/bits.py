"""Nibbles, words and exponents."""

import torch
from torch import Tensor

FP32_BIAS = 127  # of the exponent; also BF16's and E8M0's
E4M3_MAX = 448.0
_FP64_BIAS, _FP64_MANTISSA_BITS = 1023, 52


def split_nibbles(codes: Tensor) -> Tensor:
    """uint8 [..., K / 2] -> [..., K], the low nibble first."""
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def rotate_words(data: Tensor, left: int) -> Tensor:
    """uint8 [..., 4 * words], with each little-endian word rotated by 1 to 31 bits."""
    words = data.contiguous().view(torch.int32)
    wrapped = (words >> (32 - left)) & ((1 << left) - 1)
    return ((words << left) | wrapped).view(torch.uint8)


def power_of_two(exponents: Tensor) -> Tensor:
    """In float64. Unlike exp2, exact on every device."""
    return ((exponents.long() + _FP64_BIAS) << _FP64_MANTISSA_BITS).view(torch.float64)
