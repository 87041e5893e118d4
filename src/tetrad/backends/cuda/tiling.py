"""How a dense GEMM is cut into work for the blocks: the cheapest of a few ways, by a model of their times."""

from collections.abc import Iterator
from typing import NamedTuple

from tetrad import layouts
from tetrad.backends.cuda.designs import Design

_MAX_CLUSTER = 8
_MAX_SHARED_WAVES = 3  # beyond this, whole tiles are better: they waste little, and meet each other's weights in L2


class Tiling(NamedTuple):
    """kernels/dense.cuh and kernels/partials.cuh explain these."""

    blocks: int
    width: int
    split: int
    steps: int
    chunk_tiles: int
    tiles: int
    share: int = 0
    cluster: int = 1

    @property
    def fields(self) -> tuple[int, ...]:
        """The last ones of DenseArgs."""
        return *self[1:-1], self.steps if self.cluster == 1 else self.cluster * self.share, self.cluster

    @property
    def slot_bytes(self) -> int:
        return self.width * 1024 // min(self.split, 2)

    @property
    def partial_bytes(self) -> int:
        return (self.blocks + self.tiles) * self.slot_bytes if self.share and self.cluster == 1 else 0


def choose(design: Design, m: int, n: int, k: int, sms: int, invariant: bool) -> Tiling:
    ways = candidates(design, m, n, k, sms)
    return min((way for way in ways if not invariant or (way.split == 1 and not way.share)), key=_microseconds)


def candidates(design: Design, m: int, n: int, k: int, sms: int) -> Iterator[Tiling]:
    panels, depth = layouts.grid(n, k)
    for width in dict.fromkeys(_ceil_div(m, 8 * _ceil_div(m, design.max_width) * more) * 8 for more in (1, 2, 3)):
        for split in 1, 2, 4:
            if width * split <= design.max_split_tokens and split <= depth:
                chunk_tiles = _ceil_div(panels * split, 2)
                tiles = _ceil_div(m, width) * chunk_tiles
                whole = Tiling(min(tiles, sms), width, split, _ceil_div(depth, split), chunk_tiles, tiles)
                yield from (way for way in _cuts(whole, sms) if way.cluster == 1 or design.wgmma)


def _cuts(whole: Tiling, sms: int) -> Iterator[Tiling]:
    yield whole
    if whole.steps == 1 or whole.tiles >= _MAX_SHARED_WAVES * sms:
        return
    share = _ceil_div(whole.tiles * whole.steps, sms)
    yield whole._replace(share=share, blocks=_ceil_div(whole.tiles * whole.steps, share))
    # A cluster lies within one of the chip's uneven groups of SMs. So any of more than two blocks leave some SMs over,
    # and one that does not fit waits for a whole second round.
    for size in range(_MAX_CLUSTER, 1, -1):
        if whole.tiles * size <= sms - (size > 2) * max(16, 6 * (size - 1)):
            share = _ceil_div(whole.steps, size)
            cluster = _ceil_div(whole.steps, share)
            yield whole._replace(share=share, blocks=whole.tiles * cluster, cluster=cluster)
            return


def _microseconds(way: Tiling) -> float:
    """Less a constant. Fitted to NVFP4 on an H200, where it picks a way within 5% of the best."""
    stage = max(0.5 + 0.005 * way.width, 0.011 * way.width) + 0.0005 * way.width * way.split
    if not way.share:
        return _ceil_div(way.tiles, way.blocks) * (way.steps * stage + 0.7)
    return way.share * stage + (2 if way.cluster > 1 else 4.5) + way.slot_bytes / 4e4


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
