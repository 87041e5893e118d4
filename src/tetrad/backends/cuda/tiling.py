"""How a dense GEMM is cut into work for the blocks: the cheapest of a few ways, by a model of their times."""

from collections.abc import Iterator
from typing import NamedTuple

from tetrad.backends.cuda.config import Config
from tetrad.packing.layout import Layout
from tetrad.specs.sizes import ceil_div

_MAX_CLUSTER = 8
_MAX_SHARED_WAVES = 3  # beyond this, whole tiles are better: they waste little, and meet each other's weights in L2


class Tiling(NamedTuple):
    """kernels/pipeline/dense_work.cuh explains these."""

    blocks: int
    width: int
    split_k: int
    tile_stages: int
    chunk_tiles: int
    tiles: int
    share: int = 0
    cluster: int = 1

    @property
    def period(self) -> int:
        return self.tile_stages if self.cluster == 1 else self.cluster * self.share

    @property
    def partial_bytes(self) -> int:
        """Of one block's FP32 sums for one tile: 256 rows, or 128 if it is split."""
        return self.width * (256 if self.split_k == 1 else 128) * 4

    @property
    def scratch_bytes(self) -> int:
        """For the partial sums that a second kernel adds up."""
        return (self.blocks + self.tiles) * self.partial_bytes if self.share and self.cluster == 1 else 0


def choose(config: Config, weights: Layout, tokens: int, sms: int, batch_invariant: bool) -> Tiling:
    cuts = candidates(config, weights, tokens, sms)
    return min((cut for cut in cuts if not batch_invariant or (cut.split_k == 1 and not cut.share)), key=_microseconds)


def candidates(config: Config, weights: Layout, tokens: int, sms: int) -> Iterator[Tiling]:
    fewest_chunks = ceil_div(tokens, config.for_dense(weights.scheme).max_width)
    for width in dict.fromkeys(ceil_div(tokens, 8 * fewest_chunks * times) * 8 for times in (1, 2, 3)):
        for split_k in 1, 2, 4:
            if width * split_k > config.max_split_tokens or split_k > weights.k_tiles:
                continue
            chunk_tiles = ceil_div(weights.panels * split_k, 2)
            tiles = ceil_div(tokens, width) * chunk_tiles
            whole = Tiling(
                blocks=min(tiles, sms),
                width=width,
                split_k=split_k,
                tile_stages=ceil_div(weights.k_tiles, split_k),
                chunk_tiles=chunk_tiles,
                tiles=tiles,
            )
            yield from (cut for cut in _cuts_along_k(whole, sms) if cut.cluster == 1 or config.wgmma)


def _cuts_along_k(whole: Tiling, sms: int) -> Iterator[Tiling]:
    yield whole
    if whole.tile_stages == 1 or whole.tiles >= _MAX_SHARED_WAVES * sms:
        return
    stages = whole.tiles * whole.tile_stages
    share = ceil_div(stages, sms)
    yield whole._replace(share=share, blocks=ceil_div(stages, share))
    for size in range(_MAX_CLUSTER, 1, -1):
        if whole.tiles * size <= sms - _sms_left_over(size):
            share = ceil_div(whole.tile_stages, size)
            cluster = ceil_div(whole.tile_stages, share)
            yield whole._replace(share=share, blocks=whole.tiles * cluster, cluster=cluster)
            return


def _sms_left_over(cluster: int) -> int:
    """A cluster lies within one of the chip's uneven groups of SMs. One that does not fit waits for a second round."""
    return max(16, 6 * (cluster - 1)) if cluster > 2 else 0


def _microseconds(cut: Tiling) -> float:
    """Less a constant. Fitted to NVFP4 on an H200, where it picks a cut within 5% of the best."""
    decode_bound, tensor_core_bound = 0.5 + 0.005 * cut.width, 0.011 * cut.width
    stage = max(decode_bound, tensor_core_bound) + 0.0005 * cut.width * cut.split_k  # the last is for its tokens' bytes
    if not cut.share:
        epilogue = 0.7
        return ceil_div(cut.tiles, cut.blocks) * (cut.tile_stages * stage + epilogue)
    exchange = 2 if cut.cluster > 1 else 4.5  # through shared memory, or through a second kernel
    return cut.share * stage + exchange + cut.partial_bytes / 4e4
