"""How a dense GEMM is cut into work for the blocks: the cheapest of a few ways, by a model of their times."""

from collections.abc import Iterator
from typing import NamedTuple

from tetrad import layouts
from tetrad.backends.cuda.programs import MAX_SPLIT_TOKENS, MAX_WIDTH

_MAX_SHARED_WAVES = 8  # beyond this, whole tiles waste little, and the partial sums would be large


class Tiling(NamedTuple):
    """kernels/dense.cuh explains these."""

    width: int
    split: int
    share: int  # 0: whole tiles
    blocks: int
    tiles: int
    steps: int

    @property
    def partial_bytes(self) -> int:
        return (self.blocks + self.tiles) * self.width * 256 // self.split * 4 if self.share else 0


def choose(m: int, n: int, k: int, sms: int, invariant: bool) -> Tiling:
    ways = candidates(m, n, k, sms)
    return next(ways) if invariant else min(ways, key=_microseconds)


def candidates(m: int, n: int, k: int, sms: int) -> Iterator[Tiling]:
    """The first does not split K."""
    panels, depth = layouts.grid(n, k)
    width = _ceil_div(m, 8 * _ceil_div(m, MAX_WIDTH)) * 8
    for split in 1, 2, 4:
        if width * split > MAX_SPLIT_TOKENS or split > depth:
            return
        tiles, steps = _ceil_div(m, width) * _ceil_div(panels * split, 2), _ceil_div(depth, split)
        yield Tiling(width, split, 0, min(tiles, sms), tiles, steps)
        if split < 4 and tiles < _MAX_SHARED_WAVES * sms:
            least = _ceil_div(tiles * steps, sms)
            aligned = next((share for share in range(least, steps) if steps % share == 0), least)
            for share in dict.fromkeys((least, aligned)):
                yield Tiling(width, split, share, _ceil_div(tiles * steps, share), tiles, steps)


def _microseconds(way: Tiling) -> float:
    stage = max(0.5 + 0.004 * way.width, 0.011 * way.width) + 0.001 * way.width * way.split
    if not way.share:
        return _ceil_div(way.tiles, way.blocks) * (way.steps * stage + 0.5)
    return way.share * stage + 2.5 + way.partial_bytes / 4e6


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
