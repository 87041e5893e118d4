"""What MXFP4 and NVFP4 share: codes in E2M1, and the order of their bits in a packed word.

A BF16 whose bits 15, 8, 7 and 6 are an FP4 code, and whose others are zero, is that FP4 value times 2^-126. No four
shifts of this mask tile a word, so two of a word's four pairs are the XOR of two shifts: the instruction that masks
does that for free. The decode is linear over GF(2), and packing applies its inverse.
"""

import functools
from typing import ClassVar

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, RoundedFormat
from tetrad.formats.bits import rotate_words

MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # of codes 0 to 7. Bit 3 is the sign.
FP4_MAX = MAGNITUDES[-1]
SIGN_BITS, MAGNITUDE_BITS = 0x88, 0x77  # in a byte of two codes
_FP32_EXPONENT_BITS = 0x7F800000


class Fp4(RoundedFormat):
    code_step = MAGNITUDES[1]
    # A word of four one-byte scales is rotated left by this much, so that a mask alone makes two of them BF16 values.
    scale_rotation: ClassVar[int]

    def code_values(self, codes: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        magnitudes = torch.tensor(MAGNITUDES, dtype=dtype, device=codes.device)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]

    def all_zero_groups(self, rows: Encoded) -> Tensor:
        pairs = rows.codes.unflatten(-1, (rows.scales.shape[-1], -1))
        return ((pairs & MAGNITUDE_BITS) == 0).all(-1)

    def nearest_values(self, values: Tensor) -> Tensor:
        """The step is 0.5 below 2, 1 below 4, and then 2."""
        step = (values.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32).clamp_(1, 4).div_(2)
        return (values / step).round_().mul_(step).clamp_(-FP4_MAX, FP4_MAX)

    def nearest_codes(self, values: Tensor) -> Tensor:
        magnitudes, codes = values.abs(), (values < 0).to(torch.uint8) << 3
        for code in range(1, len(MAGNITUDES)):
            middle = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
            codes += magnitudes > middle if code % 2 else magnitudes >= middle  # a tie goes to the even code
        return codes

    def pack_code_words(self, data: Tensor) -> Tensor:
        return _map_words(data, _byte_tables(data.device, inverse=True))

    def unpack_code_words(self, data: Tensor) -> Tensor:
        return _map_words(data, _byte_tables(data.device, inverse=False))

    def pack_scale_words(self, data: Tensor) -> Tensor:
        return rotate_words(data, self.scale_rotation)

    def unpack_scale_words(self, data: Tensor) -> Tensor:
        return rotate_words(data, 32 - self.scale_rotation)


def _decode_word(word: int) -> int:
    """What kernels/formats/fp4.cuh makes of a packed word: its codes in plain nibbles, 4 * half + register."""

    def rotated(left: int) -> int:
        return word << left | word >> (32 - left)

    registers = word, word << 4, word << 6 ^ rotated(10), word << 6 ^ rotated(12)
    halves = [register >> shift for shift in (0, 16) for register in registers]
    codes = [(half >> 15 & 1) << 3 | half >> 6 & 7 for half in halves]
    return sum(code << 4 * index for index, code in enumerate(codes))


def _inverted(images: list[int]) -> list[int]:
    """A linear map, given by the image of each bit -> its inverse, by Gauss-Jordan elimination."""
    pairs = [(image, 1 << bit) for bit, image in enumerate(images)]  # each is an image and its source
    for bit in range(len(pairs)):
        pivot_image, pivot_source = pairs.pop(next(i for i in range(bit, len(pairs)) if pairs[i][0] >> bit & 1))
        pairs = [
            (image ^ pivot_image, source ^ pivot_source) if image >> bit & 1 else (image, source)
            for image, source in pairs
        ]
        pairs.insert(bit, (pivot_image, pivot_source))
    return [source for _, source in pairs]


@functools.cache
def _byte_tables(device: torch.device, inverse: bool) -> Tensor:
    """[byte of a word][its value] -> what it adds to the result."""
    images = [_decode_word(1 << bit) for bit in range(32)]
    tables = [[0] for _ in range(4)]
    for bit, image in enumerate(_inverted(images) if inverse else images):
        tables[bit // 8] += [entry ^ image for entry in tables[bit // 8]]
    return torch.tensor(tables).to(device, torch.int32)


def _map_words(data: Tensor, tables: Tensor) -> Tensor:
    by_byte = zip(tables, data.unflatten(-1, (-1, 4)).unbind(-1), strict=True)
    words = functools.reduce(Tensor.bitwise_xor_, (table[byte.int()] for table, byte in by_byte))
    return words.contiguous().view(torch.uint8)
