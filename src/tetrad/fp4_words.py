"""The order of bits in a packed word of eight FP4 codes. kernels/decode.cuh is the other half.

A BF16 whose bits 15, 8, 7 and 6 are an FP4 code, and whose others are zero, is that FP4 value times 2^-126. No four
shifts of this mask tile a word, so two of the four pairs are the XOR of two shifts: the instruction that masks does
that for free. The decode is linear over GF(2), and packing applies its inverse.
"""

import functools

import torch
from torch import Tensor


def _decode(word: int) -> int:
    """A packed word -> its codes in INT4's order: nibble 4 * half + register."""
    twice = word << 32 | word
    registers = word, word << 4, word << 6 ^ twice >> 22, word << 6 ^ twice >> 20
    halves = [register >> shift for shift in (0, 16) for register in registers]
    return sum((half >> 12 & 8 | half >> 6 & 7) << 4 * index for index, half in enumerate(halves))


@functools.cache
def _tables(inverse: bool, device: torch.device) -> Tensor:
    """[byte of a word][its value] -> what it adds to the result."""
    rows = [_decode(1 << bit) | 1 << 32 + bit for bit in range(32)]  # an image, and above it its source
    for bit in range(32 * inverse):  # Gauss-Jordan elimination, until the images are the unit vectors
        pivot = rows.pop(next(index for index in range(bit, 32) if rows[index] >> bit & 1))
        rows = [row ^ pivot if row >> bit & 1 else row for row in rows]
        rows.insert(bit, pivot)
    tables = [[0] for _ in range(4)]
    for bit, row in enumerate(rows):
        tables[bit // 8] += [entry ^ (row >> 32 if inverse else row & 0xFFFFFFFF) for entry in tables[bit // 8]]
    return torch.tensor(tables).to(device, torch.int32)


def _apply(data: Tensor, inverse: bool) -> Tensor:
    by_byte = zip(_tables(inverse, data.device), data.unflatten(-1, (-1, 4)).unbind(-1), strict=True)
    words = functools.reduce(Tensor.bitwise_xor_, (table[byte.int()] for table, byte in by_byte))
    return words.contiguous().view(torch.uint8)


def pack(data: Tensor) -> Tensor:
    """uint8 [..., 4 * words] in INT4's order -> FP4's."""
    return _apply(data, inverse=True)


def unpack(data: Tensor) -> Tensor:
    return _apply(data, inverse=False)
