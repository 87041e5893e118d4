"""The orders of the instructions that multiply FP4 by FP4. A k-tile is its plain codes and then its scales, shuffled.

CDNA4's v_mfma_scale 16x16x128 gives lane 16 * k32 + r16 of a wave 16 bytes of codes, and one word with the scales of
four such instructions. Blackwell's tcgen05 reads plain rows, and scales in tiles of 128 by 4.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, Order, Scheme
from tetrad.packing.orders.permutation import PANEL_ROWS, Permutation

K_TILE_COLUMNS = 256
_CODE_BYTES = PANEL_ROWS * K_TILE_COLUMNS // 2


class _Shuffles(NamedTuple):
    codes: Permutation
    scales: Permutation


# An axis named r<size> is a part of a row's index, and k<stride> steps by that many columns.
_SIZES = {"r2": 2, "r4": 4, "r8": 8, "r16": 16, "r32": 32, "row": PANEL_ROWS}
_SIZES |= {"k128": 2, "k64": 2, "k32": 4, "k16": 4, "byte": -1}
_SHUFFLES = {
    Order.CDNA4: _Shuffles(
        Permutation("panel r8 r16 k_tile k128 k32 byte", "panel k_tile r8 k128 k32 r16 byte", _SIZES),
        Permutation("panel r4 r2 r16 k_tile k128 k32", "panel k_tile r4 k32 r16 k128 r2", _SIZES),
    ),
    Order.BLACKWELL: _Shuffles(
        Permutation("panel row k_tile byte", "panel k_tile row byte", _SIZES),
        Permutation("panel r4 r32 k_tile k128 k64 k16", "panel k_tile k128 k64 r32 r4 k16", _SIZES),
    ),
}


def k_tile_bytes(scheme: Scheme) -> int:
    return _CODE_BYTES + PANEL_ROWS * scheme.groups(K_TILE_COLUMNS)


def pack(scheme: Scheme, rows: Encoded) -> Tensor:
    shuffles, k_tiles = _SHUFFLES[scheme.order], rows.codes.shape[-1] * 2 // K_TILE_COLUMNS
    return torch.cat([shuffles.codes.pack(rows.codes, k_tiles), shuffles.scales.pack(rows.scales, k_tiles)], dim=-1)


def unpack(scheme: Scheme, body: Tensor) -> Encoded:
    shuffles = _SHUFFLES[scheme.order]
    return Encoded(shuffles.codes.unpack(body[..., :_CODE_BYTES]), shuffles.scales.unpack(body[..., _CODE_BYTES:]))
