"""GGUF's block types of 4 bits and more, by ggml-common.h. Each decoder takes bytes [N, blocks, bytes of a block].

A block holds runs of bytes, in each of which all the lowest fields come first: the low nibbles, and then the high.
The K types have blocks of 256 values, whose groups' scales are small integers under one FP16 scale.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.formats.affine import AFFINE4, AFFINE8
from tetrad.formats.base import Format
from tetrad.formats.int4 import INT4
from tetrad.formats.int8 import INT8
from tetrad.formats.iq4 import IQ4
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4


class Decoded(NamedTuple):
    """Each is [N, blocks, ...]. Scales that are products are in FP32, and so are offsets."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None


class BlockType(NamedTuple):
    format: Format
    block_bytes: int
    decode: Callable[[Tensor], Decoded]


def _as(data: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since a field of a block need not be aligned."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _half(data: Tensor) -> Tensor:
    return _as(data, torch.float16)


def _in_each_byte(mask: int, words: Tensor) -> int:
    """PyTorch takes about as long for a word as for a byte, so the decoders work on several bytes at once."""
    return int.from_bytes(bytes([mask]) * words.itemsize, "little")


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """One field in each byte, in the order of the values."""
    words = _as(data.unflatten(-1, (-1, 1, run)), torch.uint8 if run % torch.int64.itemsize else torch.int64)
    shifted = words >> torch.arange(0, 8, bits, dtype=words.dtype).unsqueeze(-1)
    return shifted.bitwise_and_(_in_each_byte((1 << bits) - 1, words)).view(torch.uint8).flatten(-3)


def _nibble_pairs(data: Tensor, run: int) -> Tensor:
    """Its fields of 4 bits, two in each byte."""
    words = _as(data, torch.int16).unflatten(-1, (-1, run // 2))
    low, high = words & 0x0F0F, words.bitwise_right_shift_(4).bitwise_and_(0x0F0F)
    return torch.stack([each.bitwise_or_(each >> 4).to(torch.uint8) for each in (low, high)], -2).flatten(-3)


def _five_bits(high_bits: Tensor, nibbles: Tensor) -> Tensor:
    """As INT8's codes, with 16 as the middle."""
    return high_bits * 16 + nibbles + (INT8.middle_code - 16)


def _about_the_middle(codes: Tensor, scales: Tensor, lowest: Tensor, middle: int) -> Decoded:
    """GGUF gives the value of code 0."""
    return Decoded(codes, scales.float(), lowest.float() + middle * scales.float())


def _k_scales(scale: Tensor, minimum: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums of 6 bits. The last four of each keep their top bits with the first four."""
    words = _as(data, torch.int32)
    six_bits, low_four, top_two = (_in_each_byte(mask, words) for mask in (0x3F, 0x0F, 0x30))

    def eight(first_four: Tensor, last_four: Tensor) -> Tensor:
        halves = first_four & six_bits, last_four & low_four | first_four >> 2 & top_two
        return torch.stack(halves, -1).view(torch.uint8)

    scales, minimums, last = words.unbind(-1)
    return _half(scale).float() * eight(scales, last), -_half(minimum).float() * eight(minimums, last >> 4)


def _q4_0(blocks: Tensor) -> Decoded:
    scale, codes = blocks.split([2, 16], -1)
    return Decoded(_nibble_pairs(codes, 16), _half(scale))


def _q4_1(blocks: Tensor) -> Decoded:
    scale, lowest, codes = blocks.split([2, 2, 16], -1)
    return _about_the_middle(_nibble_pairs(codes, 16), _half(scale), _half(lowest), 8)


def _q4_k(blocks: Tensor) -> Decoded:
    scale, minimum, group_scales, codes = blocks.split([2, 2, 12, 128], -1)
    return _about_the_middle(_nibble_pairs(codes, 32), *_k_scales(scale, minimum, group_scales), 8)


def _q5_0(blocks: Tensor) -> Decoded:
    scale, high, low = blocks.split([2, 4, 16], -1)
    return Decoded(_five_bits(_fields(high, 1, 1), _fields(low, 4, 16)), _half(scale))


def _q5_1(blocks: Tensor) -> Decoded:
    scale, lowest, high, low = blocks.split([2, 2, 4, 16], -1)
    return _about_the_middle(_five_bits(_fields(high, 1, 1), _fields(low, 4, 16)), _half(scale), _half(lowest), 16)


def _q5_k(blocks: Tensor) -> Decoded:
    scale, minimum, group_scales, high, low = blocks.split([2, 2, 12, 32, 128], -1)
    codes = _five_bits(_fields(high, 1, 32), _fields(low, 4, 32))
    return _about_the_middle(codes, *_k_scales(scale, minimum, group_scales), 16)


def _q6_k(blocks: Tensor) -> Decoded:
    low, high, group_scales, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64).add_(_fields(high, 2, 32), alpha=16).add_(INT8.middle_code - 32)
    return Decoded(codes, _half(scale).float() * group_scales.view(torch.int8))


def _q8_0(blocks: Tensor) -> Decoded:
    scale, signed = blocks.split([2, 32], -1)
    return Decoded(signed ^ INT8.middle_code, _half(scale))


def _iq4_xs(blocks: Tensor) -> Decoded:
    scale, high, low, codes = blocks.split([2, 2, 4, 128], -1)
    group_scales = (_fields(high, 2, 1) * 16 + _fields(low, 4, 1)).float() - 32
    return Decoded(_nibble_pairs(codes, 16), _half(scale).float() * group_scales)


def _mxfp4(blocks: Tensor) -> Decoded:
    scale, codes = blocks.split([1, 16], -1)
    return Decoded(_nibble_pairs(codes, 16), scale)


def _nvfp4(blocks: Tensor) -> Decoded:
    scales, codes = blocks.split([4, 32], -1)
    return Decoded(_nibble_pairs(codes, 8), scales & 0x7F)  # its E4M3 has no sign


TYPES = {
    "Q4_0": BlockType(INT4, 18, _q4_0),
    "Q4_1": BlockType(AFFINE4, 20, _q4_1),
    "Q4_K": BlockType(AFFINE4, 144, _q4_k),
    "IQ4_NL": BlockType(IQ4, 18, _q4_0),  # the same bytes, whose codes go into a table
    "IQ4_XS": BlockType(IQ4, 136, _iq4_xs),
    "MXFP4": BlockType(MXFP4, 17, _mxfp4),
    "NVFP4": BlockType(NVFP4, 36, _nvfp4),
    "Q5_0": BlockType(INT8, 22, _q5_0),
    "Q5_1": BlockType(AFFINE8, 24, _q5_1),
    "Q5_K": BlockType(AFFINE8, 176, _q5_k),
    "Q6_K": BlockType(INT8, 210, _q6_k),
    "Q8_0": BlockType(INT8, 34, _q8_0),
}
