"""Going through a stack of matrices in parts, which bounds the temporaries of a conversion."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

_PART_VALUES = 1 << 24
_ROW_STEP = 128  # a multiple of a packed panel's rows


class Part(NamedTuple):
    """It indexes a stack."""

    experts: slice
    rows: slice = slice(None)


def parts(experts: int, n: int, k: int) -> Iterator[Part]:
    """Cover [experts, n, k]. Each part is several whole experts, or a multiple of 128 rows of one."""
    rows = max(_PART_VALUES // (max(k, _ROW_STEP) * _ROW_STEP), 1) * _ROW_STEP
    batch = max(rows // max(n, _ROW_STEP), 1)
    for expert in range(0, experts, batch):
        for row in range(0, n, rows):
            yield Part(slice(expert, expert + batch), slice(row, row + rows))


def stacked(matrices: Tensor) -> Tensor:
    """A view that has the expert axis."""
    return matrices if matrices.ndim == 3 else matrices[None]
