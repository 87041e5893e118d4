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

# What the kernels can take.
_MAX_ROUTES, _MAX_BUNDLE_WIDTH = 64, 4
_MAX_BLOCK_WARPS = {4: 24, 8: 16}  # by the bits of a code
_MAX_SIDE = 1 << 17  # of a matrix, so that their divisions are exact
_MAX_MATRIX_BYTES = 1 << 32

# Where they are faster.
_MAX_LAYER_TOKENS, _MAX_DENSE_TOKENS = 8, 2
_MAX_EXPERTS_TO_CHOOSE_FROM = 512
_SMALL_EXPERT_BYTES = 4 << 20  # more tokens than a bundle holds may read an expert twice, which only these can afford
_MAX_FP8_BYTES_ON_HOPPER = 64 << 20  # of a call's weights: there, mma.sync converts FP8, and the main kernel need not

_WARPS_PER_SM = 32  # that its registers hold
_STATIC_SHARED_BYTES = 2048
_LINE_PADDING_BYTES, _STRIP_SUMS_BYTES, _MAX_SUMS_BYTES = 16, 16 * 4, 8192


class Memory(NamedTuple):
    """Dynamic shared memory, as kernels/strips/loaders.cuh and block_sums.cuh draw it."""

    lines_bytes: int  # of one warp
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
    value_bytes: int  # of its x
    max_block_warps: int
    is_within_limits: bool


@functools.cache
def _matrix(layout: Layout, quantized_x: bool = False) -> Matrix:
    return Matrix(
        layout=layout,
        strips=2 * ceil_div(layout.n, 32),
        k_tiles=layout.k_tiles,
        subtile_bytes=sum(fragments.subtile_bytes(layout.scheme)),
        body_bytes=layout.section_bytes.body,
        value_bytes=1 if quantized_x else 2,
        max_block_warps=_MAX_BLOCK_WARPS[layout.scheme.format.code_bits],
        is_within_limits=layout.k <= _MAX_SIDE and layout.expert_bytes < _MAX_MATRIX_BYTES,
    )


class Cut(NamedTuple):
    matrix: Matrix
    stages: int  # of a warp's ring: 2 to 4
    width: int  # routes in a bundle
    places: int  # that a block keeps sums for
    block_strips: int
    parts: int
    teams: int = 1
    prefetched_steps: int = 0

    @property
    def warps(self) -> int:
        return self.block_strips * self.parts * self.teams

    @property
    def blocks(self) -> int:
        """For one pass through the weights' rows."""
        return ceil_div(self.matrix.strips, self.block_strips)

    @property
    def most_parts(self) -> int:
        """If the tokens share their experts, or few of those are local, a block trades teams for parts."""
        parts, teams = self.parts, self.teams
        while teams % 2 == 0 and 4 * parts <= self.matrix.k_tiles and self._sums_bytes(2 * parts) <= _MAX_SUMS_BYTES:
            parts, teams = 2 * parts, teams // 2
        return parts

    @property
    def memory(self) -> Memory:
        lines = self.width * (fragments.K_TILE_COLUMNS * self.matrix.value_bytes + _LINE_PADDING_BYTES)
        stage = self.matrix.subtile_bytes + 4 * lines
        ring = min(self.stages, ceil_div(self.matrix.k_tiles, self.parts)) * stage
        rings = ceil_div(self.warps, 4) * ring
        return Memory(lines, stage, ring, rings, rings + self._sums_bytes(self.most_parts))

    def _sums_bytes(self, parts: int) -> int:
        return self.places * parts * self.block_strips * _STRIP_SUMS_BYTES


class LayerCuts(NamedTuple):
    gate_up: Cut
    down: Cut


class _Call(NamedTuple):
    tokens: int
    routes: int
    likely_bundles: int

    @property
    def width(self) -> int:
        return min(1 << (self.tokens - 1).bit_length(), _MAX_BUNDLE_WIDTH)


def for_layer(config: Config, sms: int, layer: Layer, routing: TopK) -> LayerCuts | None:
    tokens, top_k = routing.ids.shape
    if (routes := tokens * top_k) > _MAX_ROUTES or tokens > _MAX_LAYER_TOKENS or layer.batch_invariant:
        return None
    first, second = (_matrix(each, layer.input_kind.quantizes) for each in (layer.gate_up, layer.down))
    if not (first.is_within_limits and second.is_within_limits) or layer.gate_up.n > _MAX_SIDE:
        return None
    global_experts = layer.experts if routing.expert_map is None else max(len(routing.expert_map), layer.experts)
    call = _Call(tokens, routes, min(ceil_div(routes * layer.experts, global_experts), layer.experts))
    expert_bytes = first.body_bytes + second.body_bytes
    if tokens > _MAX_BUNDLE_WIDTH and expert_bytes > _SMALL_EXPERT_BYTES:
        return None
    if config.wgmma and layer.input_kind.quantizes and call.likely_bundles * expert_bytes > _MAX_FP8_BYTES_ON_HOPPER:
        return None
    gate_up = _fitted(_cut_gate_up(first, call, sms), config)
    return LayerCuts(gate_up, _fitted(_cut_down(second, call, sms, gate_up), config))


def for_logits(config: Config, sms: int, layer: Layer, routing: TopK, all_experts: int) -> LayerCuts | None:
    """If gate_up is to make the router's choice. Each of its blocks does that, so they must all run at once."""
    tokens, top_k = routing.ids.shape
    if tokens != 1 or all_experts > _MAX_EXPERTS_TO_CHOOSE_FROM or not config.chooses_in_gate_up(layer.input_kind):
        return None
    cuts = for_layer(config, sms, layer, routing)
    return cuts if cuts and top_k * cuts.gate_up.blocks * cuts.gate_up.warps <= sms * _WARPS_PER_SM else None


def _cut_gate_up(matrix: Matrix, call: _Call, sms: int) -> Cut:
    """Many small blocks, which the GPU deals out as SMs come free."""
    is_one = call.tokens == 1
    to_fill_the_gpu = sms * _WARPS_PER_SM // (call.likely_bundles * matrix.strips)
    to_repay_each_start = matrix.k_tiles // (4 if is_one else 7)
    to_keep_runs_short = min(matrix.k_tiles // 9, 4)
    parts = _power_of_two_up_to(max(min(to_fill_the_gpu, to_repay_each_start, 16), to_keep_runs_short))
    stages = 2 if is_one and matrix.k_tiles <= 4 * parts else 3
    block_strips = ceil_div(8 if is_one else 4, parts)
    return Cut(matrix, stages, call.width, places=call.width, block_strips=block_strips, parts=parts)


def _cut_down(matrix: Matrix, call: _Call, sms: int, gate_up: Cut) -> Cut:
    """A block for each strip, and as many warps as are resident at once. For one token, that is beside gate_up's."""
    room = sms * _WARPS_PER_SM
    if call.tokens == 1:
        taken = call.likely_bundles * gate_up.matrix.strips * gate_up.parts
        room = max(sms * (_WARPS_PER_SM + 4) - taken, sms * 12)
    warps = min(max(room // matrix.strips, 8), matrix.max_block_warps)
    teams = min(call.likely_bundles, warps // 8 * 8)
    stages = 3 if call.tokens == 1 else 2
    return Cut(matrix, stages, call.width, places=call.routes, block_strips=1, parts=warps // teams, teams=teams)


def for_dense(config: Config, sms: int, gemm: Gemm, tokens: int) -> Cut | None:
    if gemm.batch_invariant or gemm.input_kind.quantizes or tokens > _MAX_DENSE_TOKENS:
        return None
    if not (matrix := _matrix(gemm.weights)).is_within_limits:
        return None
    to_fill_the_gpu, to_keep_runs_short = sms * 16 // matrix.strips, ceil_div(matrix.k_tiles, 12)
    parts = min(max(to_fill_the_gpu, to_keep_runs_short), matrix.max_block_warps)
    block_strips = _power_of_two_up_to(4 // parts)
    cut = Cut(matrix, stages=3, width=tokens, places=tokens, block_strips=block_strips, parts=parts, prefetched_steps=3)
    return _fitted(cut, config)


def _fitted(cut: Cut, config: Config) -> Cut:
    """With no warp that would have no step, and within the chip's shared memory."""
    if cut.parts > cut.matrix.k_tiles:
        cut = cut._replace(parts=cut.matrix.k_tiles)
    while cut.memory.total + _STATIC_SHARED_BYTES > config.shared_kib * 1024:
        cut = cut._replace(parts=cut.parts // 2) if cut.parts > 1 else cut._replace(teams=cut.teams // 2)
    return cut


def _power_of_two_up_to(bound: int) -> int:
    """At least 1."""
    return 1 << max(bound, 1).bit_length() - 1
