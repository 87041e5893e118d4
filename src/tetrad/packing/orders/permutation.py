"""An order of values, written as a permutation of named axes."""

from torch import Tensor

PANEL_ROWS = 128


class Permutation:
    """`plain` splits a row's index and then a column's into axes, and `packed` lists the same ones in memory order.

    Both start with "panel", which is sized by the matrix, as is "k_tile". The others' sizes are given; one may be -1.
    """

    def __init__(self, plain: str, packed: str, sizes: dict[str, int], panel_rows: int = PANEL_ROWS) -> None:
        self._plain, self._packed, self._sizes, self._panel_rows = plain.split(), packed.split(), sizes, panel_rows

    def pack(self, values: Tensor, k_tiles: int) -> Tensor:
        """[E, rows, columns] -> [E, panel, k-tile, the rest]."""
        panels = values.shape[1] // self._panel_rows
        permuted = self._permute(values, self._plain, self._packed, panels, k_tiles)
        return permuted.reshape(len(values), panels, k_tiles, -1)

    def unpack(self, body: Tensor) -> Tensor:
        experts, panels, k_tiles = body.shape[:3]
        permuted = self._permute(body, self._packed, self._plain, panels, k_tiles)
        return permuted.reshape(experts, panels * self._panel_rows, -1)

    def _permute(self, values: Tensor, source: list[str], target: list[str], panels: int, k_tiles: int) -> Tensor:
        sizes = self._sizes | {"panel": panels, "k_tile": k_tiles}
        shaped = values.reshape(len(values), *(sizes[axis] for axis in source))
        return shaped.permute(0, *(1 + source.index(axis) for axis in target))
