"""The packed order of weights, as named reshapes and their inverses. docs/design.md draws it.

An expert is a run of pieces in the order [panel, depth, slab], then its factors, then its bias. A piece is 64 rows by
128 columns: its codes, its scales and its zero points, each in the order in which a warpgroup's threads read them.

Weights for FP4 activations are in the *block order* instead. There, two pieces' bytes are one block of 128 rows by 256
columns: its plain codes and then its scales, each shuffled for the instruction that multiplies that format.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad import fp4_words, table_words
from tetrad.formats import INT4, MXFP4, NVFP4, WHOLE_ROW, Scheme

PANEL_ROWS = 128
PIECE_COLUMNS = 128
PIECE_CODES = 4096
BLOCK_COLUMNS = 256
_GLOBAL_SCALE_BYTES = 128  # so that every expert starts on a cache line
INPUT_SCALE_AT = 64  # within those, after 8 copies of the two global scales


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

# Packed for FP8, a thread holds 32 adjacent columns of each of its rows, so it builds one table for each.
TABLE_CODES = Order("panel quad slab parity depth lane byte", "panel depth slab parity quad lane byte")

# The block order. CDNA4's v_mfma_scale 16x16x128 gives lane 16 * k32 + r16 of a wave 16 bytes of codes, and one word
# with the scales of four such instructions. Blackwell's tcgen05 reads plain rows, and scales in tiles of 128 by 4.
_SIZES |= {"r16": 16, "r8": 8, "r32": 32, "r4": 4, "r2": 2, "k128": 2, "k32": 4, "byte": 16, "scales": 4}
_BLOCKS = {
    MXFP4: (
        Order("panel r8 r16 depth k128 k32 byte", "panel depth r8 k128 k32 r16 byte"),
        Order("panel r4 r2 r16 depth k128 k32", "panel depth r4 k32 r16 k128 r2"),
    ),
    NVFP4: (
        Order("panel r8 r16 depth group", "panel depth r8 r16 group"),
        Order("panel r4 r32 depth k128 k64 scales", "panel depth k128 k64 r32 r4 scales"),
    ),
}

# A word of four byte scales is rotated left by this much, so that a mask alone makes two of them BF16 values.
_SCALE_ROTATION = {MXFP4: 7, NVFP4: 4}


class Sections(NamedTuple):
    """Views of packed experts."""

    pieces: Tensor  # bytes [E, panel, depth, slab, piece]
    factors: Tensor  # bytes [E, N, 0 to 2]
    global_scales: Tensor  # FP32 [E, 8 copies or 0, row parity]
    input_scale: Tensor  # FP32 [E, 1 or 0]: the same in every expert, and 0 for none
    bias: Tensor  # FP32 [E, N or 0]


def grid(n: int, k: int, blocks: bool = False) -> tuple[int, int]:
    """Panels and depth."""
    return -(-n // PANEL_ROWS), -(-k // (BLOCK_COLUMNS if blocks else PIECE_COLUMNS))


def _piece_parts(scheme: Scheme) -> tuple[int, int, int]:
    """The bytes of a piece's codes, scales and zero points."""
    groups = PIECE_COLUMNS // scheme.group if scheme.group else 0
    return PIECE_CODES, 64 * groups * scheme.scale_dtype.itemsize, 32 * max(groups, 1) * scheme.zeros


def piece_bytes(scheme: Scheme) -> int:
    return sum(_piece_parts(scheme)) * (2 if scheme.blocks else 1)


def expert_parts(scheme: Scheme, n: int, k: int, has_bias: bool) -> tuple[int, int, int, int]:
    """The bytes of each of its Sections."""
    panels, depth = grid(n, k, scheme.blocks)
    rows, nvfp4 = panels * PANEL_ROWS, scheme.format == NVFP4
    factors = 0 if nvfp4 or scheme.blocks else 2 * rows if scheme.group == WHOLE_ROW else rows
    return panels * depth * 2 * piece_bytes(scheme), factors, _GLOBAL_SCALE_BYTES * nvfp4, 4 * rows * has_bias


def sections(data: Tensor, scheme: Scheme, n: int, k: int, has_bias: bool) -> Sections:
    panels, depth = grid(n, k, scheme.blocks)
    pieces, factors, global_scales, bias = data.split(list(expert_parts(scheme, n, k, has_bias)), dim=1)
    return Sections(
        pieces.unflatten(1, (panels, depth, 2, -1)),
        factors.unflatten(1, (panels * PANEL_ROWS, -1))[:, :n],
        global_scales[:, :INPUT_SCALE_AT].view(torch.float32).unflatten(1, (-1, 2)),
        global_scales[:, INPUT_SCALE_AT:].view(torch.float32)[:, :1],
        bias.view(torch.float32)[:, :n],
    )


def to_pieces(scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Codes [E, N, K / 2], stored scales and zeros [E, N, groups] -> bytes [E, panel, depth, slab, piece]."""
    n = codes.shape[1]
    panels, depth = grid(n, codes.shape[2] * 2, scheme.blocks)

    def padded(tensor: Tensor, per_piece: int) -> Tensor:
        return torch.nn.functional.pad(tensor, (0, depth * per_piece - tensor.shape[2], 0, panels * PANEL_ROWS - n))

    if scheme.blocks:
        plain = padded(codes, BLOCK_COLUMNS // 2), padded(scales, BLOCK_COLUMNS // scheme.group)
        parts = [
            order.pack(each, panels, depth).flatten(3)
            for order, each in zip(_BLOCKS[scheme.format], plain, strict=True)
        ]
        return torch.cat(parts, dim=-1).unflatten(-1, (2, -1))
    codes, groups = padded(codes, PIECE_COLUMNS // 2), PIECE_COLUMNS // (scheme.group or PIECE_COLUMNS)
    if scheme.tables:
        scales = padded(scales, groups)
        codes = TABLE_CODES.pack(table_words.pack(scheme.format, codes, scales), panels, depth)
        return torch.cat([codes, SCALES.pack(scales, panels, depth).contiguous().view(torch.uint8)], dim=-1)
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
    shape, groups = (len(pieces), pieces.shape[1] * PANEL_ROWS, -1), k // (scheme.group or k)
    if scheme.blocks:
        parts = pieces.flatten(3)[..., None, :].tensor_split([4 * PIECE_CODES], dim=-1)
        codes, scales = (
            order.unpack(each).reshape(shape) for order, each in zip(_BLOCKS[scheme.format], parts, strict=True)
        )
        return codes[:, :n, : k // 2], scales[:, :n, :groups], None
    codes, scales, zero_pairs = pieces.split(list(_piece_parts(scheme)), dim=-1)
    if scheme.tables:
        scales = SCALES.unpack(scales.view(scheme.scale_dtype)).reshape(shape)
        codes = table_words.unpack(scheme.format, TABLE_CODES.unpack(codes).reshape(shape), scales)
        return codes[:, :n, : k // 2], scales[:, :n, :groups], None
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
