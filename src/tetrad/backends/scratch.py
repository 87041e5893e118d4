"""The memory that a call needs between its launches: one allocation, in named regions."""

from typing import NamedTuple

from tetrad.specs.sizes import round_up

_ALIGNMENT = 128  # a cache line


class Region(NamedTuple):
    start: int
    size: int


class ScratchLayout:
    """A subclass gives each region an attribute."""

    total = 0

    def _add(self, size: int) -> Region:
        region = Region(self.total, size)
        self.total += round_up(size, _ALIGNMENT)
        return region
