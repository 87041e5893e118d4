"""How a dense GEMM is cut into work for the blocks: the cheapest of a few ways, by a model of their times."""

from collections.abc import Iterator
from typing import NamedTuple

from tetrad import layouts
from tetrad.backends.cuda.programs import MAX_WIDTH, NARROW, WIDE, Block

_MAX_CLUSTER = 8
_MAX_SHARED_WAVES = 8  # beyond this, whole tiles waste little, and the partial sums would be large


class Tiling(NamedTuple):
    """kernels/dense.cuh explains these."""

    width: int
    split: int
    share: int  # 0: whole tiles
    blocks: int
    tiles: int
    steps: int
    cluster: int = 1
    block: Block = WIDE

    @property
    def tile_values(self) -> int:
        return self.width * 256 // min(self.split, 2)

    @property
    def partial_bytes(self) -> int:
        return (self.blocks + self.tiles) * self.tile_values * 4 if self.share and self.cluster == 1 else 0


def choose(m: int, n: int, k: int, sms: int, invariant: bool) -> Tiling:
    ways = candidates(m, n, k, sms)
    return next(ways) if invariant else min(ways, key=_microseconds)


def candidates(m: int, n: int, k: int, sms: int) -> Iterator[Tiling]:
    """The first does not split K."""
    panels, depth = layouts.grid(n, k)
    for width in dict.fromkeys(_ceil_div(m, 8 * _ceil_div(m, MAX_WIDTH) * more) * 8 for more in (1, 2, 3)):
        for split in 1, 2, 4:
            tiles, steps = _ceil_div(m, width) * _ceil_div(panels * split, 2), _ceil_div(depth, split)
            for block in WIDE, NARROW:
                if width <= block.max_width and width * split <= block.max_split_tokens and split <= depth:
                    for n_ in range(1, block.per_sm + 1):
                        yield from _cuts(Tiling(width, split, 0, min(tiles, sms * n_), tiles, steps, 1, block), sms, n_)


def _cuts(whole: Tiling, sms: int, per: int) -> Iterator[Tiling]:
    yield whole
    if whole.steps == 1 or whole.tiles >= _MAX_SHARED_WAVES * sms:
        return
    share = _ceil_div(whole.tiles * whole.steps, sms * per)
    yield whole._replace(share=share, blocks=_ceil_div(whole.tiles * whole.steps, share))
    # A cluster lies within one of the chip's groups of about 16 SMs, so larger ones leave more SMs over.
    fitting = [size for size in range(2, _MAX_CLUSTER + 1) if whole.tiles * size <= per * (sms - max(16, 6 * (size - 1)) * (size > 2))]
    if fitting:
        share = _ceil_div(whole.steps, fitting[-1])
        cluster = _ceil_div(whole.steps, share)
        yield whole._replace(share=share, blocks=whole.tiles * cluster, cluster=cluster)


def _microseconds(way: Tiling) -> float:
    stage = max(0.5 + 0.004 * way.width, 0.011 * way.width) + 0.001 * way.width * way.split
    if not way.share:
        return _ceil_div(way.tiles, way.blocks) * (way.steps * stage + 0.5)
    return way.share * stage + (1.5 if way.cluster > 1 else 3.5) + way.partial_bytes / 4e6


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
