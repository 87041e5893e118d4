"""The packed order of weights, as named reshapes and their inverses. docs/design.md draws it.

An expert is a run of pieces in the order [panel, depth, slab], then a trailer. A piece is 64 rows by 128 columns:
4096 bytes of codes and 512 of scales, each in the order in which a warpgroup's threads read them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tetrad.formats import GROUP_SIZE

PANEL_ROWS = 128
PIECE_COLUMNS = 128
PIECE_CODES = 4096
PIECE_BYTES = 4608
FACTOR_BYTES = 128  # 16 copies of two floats: threads load their own, and every expert starts on a cache line


@dataclass(frozen=True)
class Order:
    """A permutation of named axes. `panel` and `depth` are sized by the matrix; the others are in _SIZES."""

    plain: str
    packed: str

    def pack(self, values: Tensor, panels: int, depth: int) -> Tensor:
        return _permute(values, self.plain, self.packed, panels, depth).reshape(len(values), panels, depth, 2, -1)

    def unpack(self, pieces: Tensor, rows: int) -> Tensor:
        _, panels, depth, _, _ = pieces.shape
        return _permute(pieces, self.packed, self.plain, panels, depth).reshape(len(pieces), rows, -1)


# Thread 4 * quad + lane holds rows 4 * quad + 2 * slab + parity of a panel: four adjacent rows. Of each 16 columns,
# wgmma's A fragment gives it columns 8 * k8 + 2 * lane + pair. A byte of codes holds both parities of one column.
_SIZES = {"quad": 32, "slab": 2, "parity": 2, "k64": 2, "k16": 4, "k8": 2, "lane": 4, "pair": 2, "group": 4}
CODES = Order("panel quad slab depth k64 k16 k8 lane pair", "panel depth slab k64 quad lane k16 pair k8")
SCALES = Order("panel quad slab parity depth group", "panel depth slab quad group parity")


def _permute(values: Tensor, source: str, target: str, panels: int, depth: int) -> Tensor:
    sizes, axes = {**_SIZES, "panel": panels, "depth": depth}, source.split()
    shaped = values.reshape(len(values), *(sizes[axis] for axis in axes))
    return shaped.permute(0, *(1 + axes.index(axis) for axis in target.split()))


def _transpose_nibbles(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes that pair columns become bytes that pair rows, and back."""
    return a & 0x0F | b << 4, a >> 4 | b & 0xF0


def to_pieces(codes: Tensor, scales: Tensor) -> Tensor:
    """Codes [E, N, K / 2] and scales [E, N, K / 32] -> bytes [E, panel, depth, slab, 4608], padded with zeros."""
    n, k = scales.shape[1], scales.shape[2] * GROUP_SIZE
    panels, depth = grid(n, k)
    rows, columns = panels * PANEL_ROWS - n, depth * PIECE_COLUMNS - k
    codes = torch.nn.functional.pad(codes, (0, columns // 2, 0, rows))
    scales = torch.nn.functional.pad(scales, (0, columns // GROUP_SIZE, 0, rows))
    row_pairs = torch.stack(_transpose_nibbles(codes[:, 0::2], codes[:, 1::2]), dim=-1)
    scale_bytes = SCALES.pack(scales, panels, depth).contiguous().view(torch.uint8)
    return torch.cat([CODES.pack(row_pairs, panels, depth), scale_bytes], dim=-1)


def from_pieces(pieces: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
    """The inverse of to_pieces."""
    rows = pieces.shape[1] * PANEL_ROWS
    row_pairs = CODES.unpack(pieces[..., :PIECE_CODES], rows // 2)
    codes = torch.stack(_transpose_nibbles(row_pairs[..., 0::2], row_pairs[..., 1::2]), dim=2).flatten(1, 2)
    scales = SCALES.unpack(pieces[..., PIECE_CODES:].view(torch.bfloat16), rows)
    return codes[:, :n, : k // 2], scales[:, :n, : k // GROUP_SIZE]


def grid(n: int, k: int) -> tuple[int, int]:
    """Panels and depth."""
    return -(-n // PANEL_ROWS), -(-k // PIECE_COLUMNS)


def expert_bytes(n: int, k: int, has_bias: bool) -> int:
    panels, depth = grid(n, k)
    return panels * depth * 2 * PIECE_BYTES + FACTOR_BYTES + has_bias * panels * PANEL_ROWS * 4


def sections(data: Tensor, n: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of packed experts [E, bytes]: the pieces, the factors [E, copy, row parity], and the bias [E, N or 0]."""
    panels, depth = grid(n, k)
    size = panels * depth * 2 * PIECE_BYTES
    trailer = data[:, size:].view(torch.float32)
    bias = trailer[:, FACTOR_BYTES // 4 :][:, :n]
    return (
        data[:, :size].unflatten(1, (panels, depth, 2, PIECE_BYTES)),
        trailer[:, : FACTOR_BYTES // 4].unflatten(1, (-1, 2)),
        bias,
    )
