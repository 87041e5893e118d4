"""The packed orders, each with its inverse. docs/design.md draws the fragment order.

Every order cuts a matrix into panels of 128 rows, and a panel into k-tiles. It arranges the bytes within a k-tile.
"""

from typing import Protocol

from torch import Tensor

from tetrad.formats.base import Encoded, Order, Scheme
from tetrad.packing.orders import block_scaled, fragments, tables


class Arrangement(Protocol):
    """What an order's module provides. Its rows have stored scales, and are padded to whole panels and k-tiles."""

    K_TILE_COLUMNS: int

    def k_tile_bytes(self, scheme: Scheme) -> int: ...

    def pack(self, scheme: Scheme, rows: Encoded) -> Tensor:
        """[E, N, ...] -> bytes [E, panel, k-tile, the rest]."""

    def unpack(self, scheme: Scheme, body: Tensor) -> Encoded: ...


ARRANGEMENTS: dict[Order, Arrangement] = {
    Order.FRAGMENTS: fragments,
    Order.TABLES: tables,
    Order.CDNA4: block_scaled,
    Order.BLACKWELL: block_scaled,
}
