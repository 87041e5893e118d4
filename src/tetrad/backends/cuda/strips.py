"""How the kernels for a few tokens cut a GEMM, and which calls they get. kernels/strips/strip.cuh has the words.

The constants are fitted to an H200. A call that these kernels would not make faster goes to the main one.
"""

import functools
from typing import NamedTuple

from tetrad.backends.cuda.config import Config
from tetrad.backends.operations import Gemm, Layer
from tetrad.packing.layout import Layout
from tetrad.packing.orders import fragments
from tetrad.specs.routing import TopK
from tetrad.specs.sizes import ceil_div

# Of a warp's ring. down's is shorter, so that its blocks fit beside gate_up's.
STAGES, DOWN_STAGES = 3, 2

_MAX_ROUTES = 32  # one for each lane
_MAX_LAYER_TOKENS, _MAX_DENSE_TOKENS = 4, 2
# With several tokens, an expert of more bytes is read sooner by the main kernel, whose fixed costs then count little.
_SMALL_EXPERT_BYTES = 4 << 20
_MAX_SIDE = 1 << 17  # of a matrix, so that the kernels' divisions are exact
_WARPS_PER_SM = 24
_MAX_BLOCK_STRIPS = 8
_LONG_STRIP_STEPS = 128
_STATIC_SHARED_BYTES = 1024


class Memory(NamedTuple):
    """Dynamic shared memory, as kernels/strips/loaders.cuh and block_sums.cuh draw it."""

    own_bytes: int
    stage_bytes: int
    ring_bytes: int  # of four warps
    sums_start: int
    total: int


class Matrix(NamedTuple):
    """A layout's sizes, worked out once for all token counts."""

    layout: Layout
    strips: int
    k_tiles: int
    subtile_bytes: int
    body_bytes: int


@functools.cache
def _matrix(layout: Layout) -> Matrix:
    subtile_bytes = sum(fragments.subtile_bytes(layout.scheme))
    return Matrix(layout, 2 * ceil_div(layout.n, 32), layout.k_tiles, subtile_bytes, layout.section_bytes.body)


class Cut(NamedTuple):
    matrix: Matrix
    stages: int
    bundles: int  # that one block takes through its strips, at most
    width: int  # routes in a bundle
    results: int  # rows of the output that a block writes to
    block_strips: int
    parts: int

    @property
    def warps(self) -> int:
        return self.block_strips * self.parts

    @property
    def blocks(self) -> int:
        """For one pass through the weights' rows."""
        return ceil_div(self.matrix.strips, self.block_strips)

    @property
    def steps(self) -> int:
        """Of one strip."""
        return self.bundles * self.matrix.k_tiles

    @property
    def memory(self) -> Memory:
        row_scales, bias, x_line, sums = 64, 128, fragments.K_TILE_COLUMNS * 2 + 16, 16 * 4
        own = row_scales + bias + self.width * x_line
        stage = self.matrix.subtile_bytes + 4 * own
        ring = min(self.stages, ceil_div(self.steps, self.parts)) * stage
        rings = ceil_div(self.warps, 4) * ring
        return Memory(own, stage, ring, rings, rings + self.warps * self.results * sums)


class LayerCuts(NamedTuple):
    gate_up: Cut
    down: Cut


def for_layer(config: Config, sms: int, layer: Layer, routing: TopK) -> LayerCuts | None:
    tokens, top_k = routing.ids.shape
    if (routes := tokens * top_k) > _MAX_ROUTES or tokens > _MAX_LAYER_TOKENS:
        return None
    if layer.batch_invariant or layer.input_kind.quantizes or max(layer.gate_up.n, layer.gate_up.k) > _MAX_SIDE:
        return None
    first, second = _matrix(layer.gate_up), _matrix(layer.down)
    if tokens > 1 and first.body_bytes + second.body_bytes > _SMALL_EXPERT_BYTES:
        return None
    width = 1 << (tokens - 1).bit_length()
    global_experts = layer.experts if routing.expert_map is None else max(len(routing.expert_map), layer.experts)
    likely_bundles = min(ceil_div(routes * layer.experts, global_experts), layer.experts)

    # gate_up has many small blocks, which the GPU deals out as SMs come free.
    parts = _power_of_two_up_to(sms * _WARPS_PER_SM // (likely_bundles * first.strips))
    if tokens > 1:  # they may all choose the same experts
        parts = max(parts, _power_of_two_up_to(first.k_tiles // 7))
    parts = min(parts, 16)
    gate_up = Cut(first, STAGES, 1, width, results=width, block_strips=ceil_div(4, parts), parts=parts)

    # down has at most one block for each SM, so that all of them start early.
    block_strips = min(1 << (ceil_div(second.strips, sms) - 1).bit_length(), _MAX_BLOCK_STRIPS)
    warps = _down_warps(block_strips, steps=likely_bundles * second.k_tiles)
    down = Cut(second, DOWN_STAGES, routes, width, tokens, block_strips, parts=warps // block_strips)
    return LayerCuts(_fitted(gate_up, config), _fitted(down, config))


def for_dense(config: Config, sms: int, gemm: Gemm, tokens: int) -> Cut | None:
    weights = gemm.weights
    if gemm.batch_invariant or gemm.input_kind.quantizes or tokens > _MAX_DENSE_TOKENS or weights.k > _MAX_SIDE:
        return None
    matrix = _matrix(weights)
    to_fill_the_gpu, to_keep_runs_short = sms * 16 // matrix.strips, ceil_div(matrix.k_tiles, 12)
    parts = min(max(to_fill_the_gpu, to_keep_runs_short), _WARPS_PER_SM)
    cut = Cut(
        matrix, STAGES, 1, width=tokens, results=tokens, block_strips=_power_of_two_up_to(4 // parts), parts=parts
    )
    return _fitted(cut, config)


def _down_warps(block_strips: int, steps: int) -> int:
    """More warps keep more bytes under way, but leave gate_up less room, and make more sums to add."""
    if block_strips == 1:
        return 16
    return 32 if steps >= _LONG_STRIP_STEPS else _WARPS_PER_SM


def _fitted(cut: Cut, config: Config) -> Cut:
    """With no warp that would have no step, and within the chip's shared memory."""
    if cut.parts > cut.steps:
        cut = cut._replace(parts=cut.steps)
    while cut.memory.total + _STATIC_SHARED_BYTES > config.shared_kib * 1024:
        cut = cut._replace(parts=cut.parts // 2)
    return cut


def _power_of_two_up_to(bound: int) -> int:
    """At least 1."""
    return 1 << max(bound, 1).bit_length() - 1
