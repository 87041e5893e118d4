"""The codes of weights that are packed for FP8 activations. kernels/tables.cuh is the other half.

A word is eight adjacent columns of a row. The low three bits of each nibble pick a magnitude from the group's table.
"""

from torch import Tensor

from tetrad import formats


def pack(format: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Plain codes [..., K / 2], and their scales [..., groups]."""
    if format == formats.INT4:
        return _reverse_negatives(codes) ^ _flips(codes, scales)
    # The signs of a word's first four codes lie where a byte has its sign; those of the others, a nibble lower.
    nibbles = formats.split_nibbles(codes).unflatten(-1, (-1, 2, 4))
    return formats.join_nibbles(nibbles.flatten(-3) & 7 | nibbles.flip(-2).mT.flatten(-3) & 8)


def unpack(format: str, codes: Tensor, scales: Tensor) -> Tensor:
    if format == formats.INT4:
        return _reverse_negatives(codes ^ _flips(codes, scales))
    nibbles = formats.split_nibbles(codes)
    return formats.join_nibbles(nibbles & 7 | nibbles.unflatten(-1, (-1, 4, 2)).mT.flip(-2).flatten(-3) & 8)


def _reverse_negatives(codes: Tensor) -> Tensor:
    """INT4's code 8 - m becomes m, for m from 1 to 7, and back. Magnitude 8 shares its index with magnitude 0."""
    nibbles = formats.split_nibbles(codes)
    return formats.join_nibbles(nibbles.where(nibbles >= 8, 8 - nibbles & 7))


def _flips(codes: Tensor, scales: Tensor) -> Tensor:
    """A nibble's top bit says that the weight is positive, whatever its scale's sign."""
    return (scales.signbit().byte() * 0x88).repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)
