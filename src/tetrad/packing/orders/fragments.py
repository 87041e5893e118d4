"""The fragment order: that in which a warpgroup's threads hold the A operand of wgmma and of mma.sync.

A k-tile is two subtiles, one for each slab of 64 rows. A subtile is its codes, its scales and its origins:
the zero points or offsets, if it has any.

Thread 4 * quad + lane holds rows 4 * quad + 2 * slab + parity of a panel: four adjacent rows. Of each 16 columns, it
holds columns 8 * k8 + 2 * lane + pair. A byte of 4-bit codes or zero points holds both parities. Codes of 8
bits take two planes, one for each k8, in each of which a thread's words lie where its 4-bit words would.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.formats.base import WHOLE_ROW, Encoded, Scheme
from tetrad.packing.orders.permutation import PANEL_ROWS, Permutation

K_TILE_COLUMNS = 128
SLABS = 2
_SLAB_ROWS = PANEL_ROWS // SLABS
_ROW_PAIRS = PANEL_ROWS // 2

_SIZES = {"quad": 32, "slab": SLABS, "parity": 2, "k64": 2, "k16": 4, "k8": 2, "lane": 4, "pair": 2, "group": -1}
_CODES = Permutation(
    "panel quad slab k_tile k64 k16 k8 lane pair", "panel k_tile slab k64 quad lane k16 pair k8", _SIZES, _ROW_PAIRS
)
_BYTE_CODES = Permutation(
    "panel quad slab parity k_tile k64 k16 k8 lane pair", "panel k_tile slab k8 k64 quad lane k16 pair parity", _SIZES
)
_ZEROS = Permutation("panel quad slab k_tile group", "panel k_tile slab quad group", _SIZES, _ROW_PAIRS)
SCALES = Permutation("panel quad slab parity k_tile group", "panel k_tile slab quad group parity", _SIZES)
# Scales of one byte: a word holds two groups', so that each half of it is one row's.
_BYTE_SCALES = Permutation(
    "panel quad slab parity k_tile group pair", "panel k_tile slab quad group parity pair", _SIZES
)


class SubtileBytes(NamedTuple):
    codes: int
    scales: int
    origins: int


def subtile_bytes(scheme: Scheme) -> SubtileBytes:
    """A whole row's scale is not in its subtiles, but its zero point is in each."""
    format, groups = scheme.format, _SLAB_ROWS * scheme.groups(K_TILE_COLUMNS)
    scales = 0 if scheme.group == WHOLE_ROW else groups * scheme.scale_dtype.itemsize
    return SubtileBytes(
        codes=format.code_bytes(_SLAB_ROWS * K_TILE_COLUMNS),
        scales=scales,
        origins=scales if format.has_offsets else format.code_bytes(groups) if scheme.zeros else 0,
    )


def k_tile_bytes(scheme: Scheme) -> int:
    return SLABS * sum(subtile_bytes(scheme))


def join_subtiles(parts: list[Tensor]) -> Tensor:
    """Bytes [E, panel, k-tile, slab * part] for each part -> whole k-tiles."""
    return torch.cat([part.unflatten(-1, (SLABS, -1)) for part in parts], dim=-1).flatten(-2)


def split_subtiles(scheme: Scheme, body: Tensor) -> list[Tensor]:
    """Their codes, scales and origins."""
    parts = body.unflatten(-1, (SLABS, -1)).split(list(subtile_bytes(scheme)), dim=-1)
    return [part.flatten(-2) for part in parts]


def pack(scheme: Scheme, rows: Encoded) -> Tensor:
    format, k_tiles = scheme.format, rows.codes.shape[-1] // scheme.format.code_bytes(K_TILE_COLUMNS)
    if format.code_bits == 8:
        codes = _BYTE_CODES.pack(rows.codes, k_tiles)
    else:
        columns = torch.stack(_transpose_nibbles(rows.codes[:, 0::2], rows.codes[:, 1::2]), dim=-1).flatten(-2)
        codes = _CODES.pack(columns, k_tiles)
    parts = [format.pack_code_words(codes)]
    if scheme.group != WHOLE_ROW:
        scales = _scale_permutation(scheme).pack(rows.scales, k_tiles)
        parts.append(format.pack_scale_words(scales.contiguous().view(torch.uint8)))
    if rows.offsets is not None:
        parts.append(SCALES.pack(rows.offsets, k_tiles).contiguous().view(torch.uint8))
    if rows.zeros is not None:
        zeros = rows.zeros.expand(-1, -1, k_tiles) if scheme.group == WHOLE_ROW else rows.zeros
        if format.code_bits == 8:
            parts.append(SCALES.pack(zeros, k_tiles))
        else:
            parts.append(_ZEROS.pack(zeros[:, 0::2] | zeros[:, 1::2] << 4, k_tiles))
    return join_subtiles(parts)


def unpack(scheme: Scheme, body: Tensor) -> Encoded:
    format, (code_words, scale_words, origins) = scheme.format, split_subtiles(scheme, body)
    if format.code_bits == 8:
        codes = _BYTE_CODES.unpack(format.unpack_code_words(code_words))
    else:
        columns = _CODES.unpack(format.unpack_code_words(code_words))
        codes = _interleave_rows(*_transpose_nibbles(columns[..., 0::2], columns[..., 1::2]))
    scales, zeros = codes[..., :0], None
    if scheme.group != WHOLE_ROW:
        scales = _scale_permutation(scheme).unpack(as_stored_scales(scheme, format.unpack_scale_words(scale_words)))
    if scheme.zeros and format.code_bits == 8:
        zeros = SCALES.unpack(origins)
    elif scheme.zeros:
        zero_pairs = _ZEROS.unpack(origins)
        zeros = _interleave_rows(zero_pairs & 15, zero_pairs >> 4)
    offsets = SCALES.unpack(as_stored_scales(scheme, origins)) if format.has_offsets else None
    return Encoded(codes, scales, zeros, offsets)


def as_stored_scales(scheme: Scheme, data: Tensor) -> Tensor:
    """Those of one byte stay uint8."""
    return data if scheme.scale_dtype.itemsize == 1 else data.view(scheme.scale_dtype)


def _scale_permutation(scheme: Scheme) -> Permutation:
    return _BYTE_SCALES if scheme.scale_dtype.itemsize == 1 else SCALES


def _transpose_nibbles(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes that pair columns become bytes that pair rows, and back."""
    return (a & 0x0F) | (b << 4), (a >> 4) | (b & 0xF0)


def _interleave_rows(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], dim=2).flatten(1, 2)
