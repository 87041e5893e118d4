"""The table order, for FP8 inputs: a kernel looks weights up in a table of their group's eight magnitudes.

Subtiles are as large as in the fragment order, and a thread has the same rows. But it holds 32 adjacent columns of
each, so one table serves 32 weights. The inputs' columns are reordered to match as they are quantized.
"""

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, Scheme
from tetrad.packing.orders import fragments
from tetrad.packing.orders.permutation import Permutation

K_TILE_COLUMNS = fragments.K_TILE_COLUMNS
k_tile_bytes = fragments.k_tile_bytes

_SIZES = {"quad": 32, "slab": fragments.SLABS, "parity": 2, "lane": 4, "byte": 16}
_CODES = Permutation("panel quad slab parity k_tile lane byte", "panel k_tile slab parity quad lane byte", _SIZES)


def pack(scheme: Scheme, rows: Encoded) -> Tensor:
    k_tiles = rows.codes.shape[-1] * 2 // K_TILE_COLUMNS
    codes = _CODES.pack(scheme.format.pack_table_codes(rows.codes, rows.scales), k_tiles)
    scales = fragments.SCALES.pack(rows.scales, k_tiles).contiguous().view(torch.uint8)
    return fragments.join_subtiles([codes, scales])


def unpack(scheme: Scheme, body: Tensor) -> Encoded:
    codes, scale_bytes, _ = fragments.split_subtiles(scheme, body)
    scales = fragments.SCALES.unpack(fragments.as_stored_scales(scheme, scale_bytes))
    return Encoded(scheme.format.unpack_table_codes(_CODES.unpack(codes), scales), scales)
