"""The packed order of weights, as named reshapes and their inverses. docs/design.md draws it.

An expert is a run of pieces in the order [panel, depth, slab], then its factors, then its bias. A piece is 64 rows by
128 columns: its codes, its scales and its zero points, each in the order in which a warpgroup's threads read them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad import fp4_words
from tetrad.formats import INT4, MXFP4, NVFP4, WHOLE_ROW, Scheme

PANEL_ROWS = 128
PIECE_COLUMNS = 128
PIECE_CODES = 4096
_GLOBAL_SCALE_BYTES = 128  # 16 copies of two floats, so that every expert starts on a cache line


@dataclass(frozen=True)
class Order:
    """A permutation of named axes. `panel` and `depth` are sized by the matrix, and `group` by what is left."""

    plain: str
    packed: str

    def pack(self, values: Tensor, panels: int, depth: int) -> Tensor:
        return _permute(values, self.plain, self.packed, panels, depth).reshape(len(values), panels, depth, 2, -1)

    def unpack(self, pieces: Tensor) -> Tensor:
        """[E, panel * quad, the rest]: the caller says how many rows a quad has."""
        _, panels, depth, _, _ = pieces.shape
        return _permute(pieces, self.packed, self.plain, panels, depth).reshape(len(pieces), panels * 32, -1)


# Thread 4 * quad + lane holds rows 4 * quad + 2 * slab + parity of a panel: four adjacent rows. Of each 16 columns,
# wgmma's A fragment gives it columns 8 * k8 + 2 * lane + pair. A byte of codes or zeros holds both parities.
_SIZES = {"quad": 32, "slab": 2, "parity": 2, "k64": 2, "k16": 4, "k8": 2, "lane": 4, "pair": 2, "group": -1}
CODES = Order("panel quad slab depth k64 k16 k8 lane pair", "panel depth slab k64 quad lane k16 pair k8")
SCALES = Order("panel quad slab parity depth group", "panel depth slab quad group parity")
BYTE_SCALES = Order("panel quad slab parity depth group pair", "panel depth slab quad group parity pair")
ZEROS = Order("panel quad slab depth group", "panel depth slab quad group")

# A word of four byte scales is rotated left by this much, so that a mask alone makes two of them BF16 values.
_SCALE_ROTATION = {MXFP4: 7, NVFP4: 4}


class Sections(NamedTuple):
    """Views of packed experts."""

    pieces: Tensor  # bytes [E, panel, depth, slab, piece]
    factors: Tensor  # bytes [E, N, 0 to 2]
    global_scales: Tensor  # FP32 [E, 16 copies or 0, row parity]
    bias: Tensor  # FP32 [E, N or 0]


def grid(n: int, k: int) -> tuple[int, int]:
    """Panels and depth."""
    return -(-n // PANEL_ROWS), -(-k // PIECE_COLUMNS)


def _piece_parts(scheme: Scheme) -> tuple[int, int, int]:
    """The bytes of a piece's codes, scales and zero points."""
    groups = PIECE_COLUMNS // scheme.group if scheme.group else 0
    return PIECE_CODES, 64 * groups * scheme.scale_dtype.itemsize, 32 * max(groups, 1) * scheme.zeros


def piece_bytes(scheme: Scheme) -> int:
    return sum(_piece_parts(scheme))


def expert_parts(scheme: Scheme, n: int, k: int, has_bias: bool) -> tuple[int, int, int, int]:
    """The bytes of each of its Sections."""
    panels, depth = grid(n, k)
    rows, nvfp4 = panels * PANEL_ROWS, scheme.format == NVFP4
    factors = 0 if nvfp4 else 2 * rows if scheme.group == WHOLE_ROW else rows
    return panels * depth * 2 * piece_bytes(scheme), factors, _GLOBAL_SCALE_BYTES * nvfp4, 4 * rows * has_bias


def sections(data: Tensor, scheme: Scheme, n: int, k: int, has_bias: bool) -> Sections:
    panels, depth = grid(n, k)
    pieces, factors, global_scales, bias = data.split(list(expert_parts(scheme, n, k, has_bias)), dim=1)
    return Sections(
        pieces.unflatten(1, (panels, depth, 2, -1)),
        factors.unflatten(1, (panels * PANEL_ROWS, -1))[:, :n],
        global_scales.view(torch.float32).unflatten(1, (-1, 2)),
        bias.view(torch.float32)[:, :n],
    )


def to_pieces(scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Codes [E, N, K / 2], stored scales and zeros [E, N, groups] -> bytes [E, panel, depth, slab, piece]."""
    n = codes.shape[1]
    panels, depth = grid(n, codes.shape[2] * 2)

    def padded(tensor: Tensor, per_piece: int) -> Tensor:
        return torch.nn.functional.pad(tensor, (0, depth * per_piece - tensor.shape[2], 0, panels * PANEL_ROWS - n))

    codes, groups = padded(codes, PIECE_COLUMNS // 2), PIECE_COLUMNS // (scheme.group or PIECE_COLUMNS)
    parts = [CODES.pack(torch.stack(_transpose_nibbles(codes[:, 0::2], codes[:, 1::2]), dim=-1), panels, depth)]
    if scheme.format != INT4:
        scale_bytes = BYTE_SCALES.pack(padded(scales, groups), panels, depth)
        parts = [fp4_words.pack(parts[0]), _rotate_words(scale_bytes, _SCALE_ROTATION[scheme.format])]
    elif scheme.group != WHOLE_ROW:
        parts.append(SCALES.pack(padded(scales, groups), panels, depth).contiguous().view(torch.uint8))
    if zeros is not None:
        zeros = padded(zeros.expand(-1, -1, depth) if scheme.group == WHOLE_ROW else zeros, groups)
        parts.append(ZEROS.pack(zeros[:, 0::2] | zeros[:, 1::2] << 4, panels, depth))
    return torch.cat(parts, dim=-1)


def from_pieces(scheme: Scheme, pieces: Tensor, n: int, k: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The inverse of to_pieces."""
    codes, scales, zero_pairs = pieces.split(list(_piece_parts(scheme)), dim=-1)
    shape, groups = (len(pieces), pieces.shape[1] * PANEL_ROWS, -1), k // (scheme.group or k)
    if scheme.format != INT4:
        codes = fp4_words.unpack(codes)
        scales = BYTE_SCALES.unpack(_rotate_words(scales, 32 - _SCALE_ROTATION[scheme.format])).reshape(shape)
    elif scheme.group != WHOLE_ROW:
        scales = SCALES.unpack(scales.view(scheme.scale_dtype)).reshape(shape)
    else:
        scales = pieces.new_empty(*shape[:2], 0)

    def rows(even: Tensor, odd: Tensor) -> Tensor:
        return torch.stack([half.unflatten(2, (2, -1)) for half in (even, odd)], dim=3).reshape(shape)[:, :n]

    code_pairs, zeros = CODES.unpack(codes), None
    if scheme.zeros:
        zero_pairs = ZEROS.unpack(zero_pairs)
        zeros = rows(zero_pairs & 15, zero_pairs >> 4)[..., :groups]
    codes = rows(*_transpose_nibbles(code_pairs[..., 0::2], code_pairs[..., 1::2]))
    return codes[..., : k // 2], scales[:, :n, :groups], zeros


def _permute(values: Tensor, source: str, target: str, panels: int, depth: int) -> Tensor:
    sizes, axes = {**_SIZES, "panel": panels, "depth": depth}, source.split()
    shaped = values.reshape(len(values), *(sizes[axis] for axis in axes))
    return shaped.permute(0, *(1 + axes.index(axis) for axis in target.split()))


def _transpose_nibbles(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes that pair columns become bytes that pair rows, and back."""
    return a & 0x0F | b << 4, a >> 4 | b & 0xF0


def _rotate_words(data: Tensor, left: int) -> Tensor:
    words = data.contiguous().view(torch.int32)
    return (words << left | words >> 32 - left & (1 << left) - 1).view(torch.uint8)
