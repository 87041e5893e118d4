"""Where things are in one packed expert: its body, then its row scales, its global scales and its bias."""

from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, Scheme
from tetrad.packing.orders import ARRANGEMENTS
from tetrad.packing.orders.permutation import PANEL_ROWS
from tetrad.specs.sizes import ceil_div

# The section of global scales is a cache line, so that every expert starts on one. It holds 8 copies of the even and
# the odd rows' scale, then the input scale, and then those rows' exponents of global_shifts.py.
_GLOBAL_SCALE_BYTES = 128
_INPUT_SCALE_START, _GLOBAL_SHIFTS_START = 64, 68


class SectionBytes(NamedTuple):
    body: int
    row_scales: int
    global_scales: int
    bias: int


class Sections(NamedTuple):
    """Views of packed experts. One that a scheme lacks is empty."""

    body: Tensor  # bytes [E, panel, k-tile, the rest]: codes, group scales, and zero points or offsets
    row_scales: Tensor  # bytes [E, N, 0 to 2]
    global_scales: Tensor  # FP32 [E, copy, row parity]
    input_scale: Tensor  # FP32 [E, 1]: the same in every expert, and 0 for none
    global_shifts: Tensor  # bytes [E, row parity]
    bias: Tensor  # FP32 [E, N]


class Layout(NamedTuple):
    """Of a packed matrix [n, k]."""

    scheme: Scheme
    n: int
    k: int
    has_bias: bool = False

    @property
    def panels(self) -> int:
        return ceil_div(self.n, PANEL_ROWS)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, ARRANGEMENTS[self.scheme.order].K_TILE_COLUMNS)

    @property
    def section_bytes(self) -> SectionBytes:
        scheme, rows = self.scheme, self.panels * PANEL_ROWS
        return SectionBytes(
            body=self.panels * self.k_tiles * ARRANGEMENTS[scheme.order].k_tile_bytes(scheme),
            row_scales=rows * scheme.format.row_scale_bytes(scheme),
            global_scales=_GLOBAL_SCALE_BYTES if scheme.format.has_global_scale else 0,
            bias=rows * torch.float32.itemsize if self.has_bias else 0,
        )

    @property
    def expert_bytes(self) -> int:
        return sum(self.section_bytes)

    @property
    def input_scale_start(self) -> int:
        sizes = self.section_bytes
        return sizes.body + sizes.row_scales + _INPUT_SCALE_START

    @property
    def bias_start(self) -> int:
        return self.expert_bytes - self.section_bytes.bias

    def sections(self, data: Tensor) -> Sections:
        """Of uint8 [E, expert_bytes]."""
        body, row_scales, global_scales, bias = data.split(list(self.section_bytes), dim=1)
        return Sections(
            body=body.unflatten(1, (self.panels, self.k_tiles, -1)),
            row_scales=row_scales.unflatten(1, (self.panels * PANEL_ROWS, -1))[:, : self.n],
            global_scales=global_scales[:, :_INPUT_SCALE_START].view(torch.float32).unflatten(1, (-1, 2)),
            input_scale=global_scales[:, _INPUT_SCALE_START:].view(torch.float32)[:, :1],
            global_shifts=global_scales[:, _GLOBAL_SHIFTS_START:][:, :2],
            bias=bias.view(torch.float32)[:, : self.n],
        )

    def to_body(self, rows: Encoded) -> Tensor:
        """Some of the rows, from a panel's edge on and with stored scales -> their panels."""
        arrangement, n = ARRANGEMENTS[self.scheme.order], rows.codes.shape[1]
        columns = self.k_tiles * arrangement.K_TILE_COLUMNS

        def padded(tensor: Tensor, width: int) -> Tensor:
            return torch.nn.functional.pad(tensor, (0, width - tensor.shape[2], 0, -n % PANEL_ROWS))

        whole = rows.map_groups(lambda tensor: padded(tensor, self.scheme.groups(columns)))
        codes = padded(rows.codes, self.scheme.format.code_bytes(columns))
        return arrangement.pack(self.scheme, whole._replace(codes=codes))

    def from_body(self, body: Tensor, n: int) -> Encoded:
        """The first n rows of those panels."""
        rows = ARRANGEMENTS[self.scheme.order].unpack(self.scheme, body)
        codes = rows.codes[:, :n, : self.scheme.format.code_bytes(self.k)]
        return rows.map_groups(lambda tensor: tensor[:, :n, : self.scheme.groups(self.k)])._replace(codes=codes)
