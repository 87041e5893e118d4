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
from tetrad.specs.sizes import ceil_div, round_up

# What the kernels can take.
_MAX_ROUTES, _MAX_BUNDLE_WIDTH = 64, 4
_MAX_BLOCK_WARPS = {4: 24, 8: 16}  # by the bits of a code
_MAX_SIDE = 1 << 17  # of a matrix, so that their divisions are exact
_MAX_MATRIX_BYTES = 1 << 32

# Where they are faster.
_MAX_LAYER_TOKENS, _MAX_DENSE_TOKENS = 8, 4
_MAX_EXPERTS_TO_CHOOSE_FROM = 512
_SMALL_EXPERT_BYTES = 4 << 20  # more tokens than a bundle holds may read an expert twice, which only these can afford
_MAX_FP8_BYTES_ON_HOPPER = 64 << 20  # of a call's weights: there, mma.sync converts FP8, and the main kernel need not

_WARPS_PER_SM = 32  # that its registers hold
_SCHEDULERS = 4  # of an SM, which share out a block's warps
_GATE_UP_WARPS_PER_SM = 28  # down can then start beside it
_MOST_GATE_UP_PARTS = 12
_CHOOSING_WARPS = 8  # in a block that makes the router's choice
# A warp's steps for one bundle: the fewest that repay its start, a good number, and the most that need no third stage.
_FEWEST_STEPS, _SHORT_RUN_STEPS, _LONG_RUN_STEPS = 4, 9, 12
_MAX_PREFETCHED_BYTES = 16 << 20  # a larger matrix would only slow down the previous kernel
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
    least_shared_bytes: int = 0  # to keep more blocks off its SM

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
        total = max(rings + self._sums_bytes(self.most_parts), self.least_shared_bytes)
        return Memory(lines, stage, ring, rings, total)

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


def _call_of(routing: TopK, experts: int, expert_bytes: int) -> _Call | None:
    """None if it has too many routes."""
    tokens, routes = routing.ids.shape[0], routing.ids.numel()
    if routes > _MAX_ROUTES or tokens > (
        _MAX_BUNDLE_WIDTH if expert_bytes > _SMALL_EXPERT_BYTES else _MAX_LAYER_TOKENS
    ):
        return None
    global_experts = experts if routing.expert_map is None else max(len(routing.expert_map), experts)
    return _Call(tokens, routes, min(ceil_div(routes * experts, global_experts), experts))


def for_layer(config: Config, sms: int, layer: Layer, routing: TopK) -> LayerCuts | None:
    if layer.batch_invariant or routing.ids.shape[0] > _MAX_LAYER_TOKENS:
        return None
    first, second = (_matrix(each, layer.input_kind.quantizes) for each in (layer.gate_up, layer.down))
    expert_bytes = first.body_bytes + second.body_bytes
    call = _call_of(routing, layer.experts, expert_bytes)
    if call is None or not (first.is_within_limits and second.is_within_limits) or layer.gate_up.n > _MAX_SIDE:
        return None
    if config.wgmma and layer.input_kind.quantizes and call.likely_bundles * expert_bytes > _MAX_FP8_BYTES_ON_HOPPER:
        return None
    gate_up, down = _fitted(_cut_gate_up(first, call, sms), config), _fitted(_cut_down(second, call, sms), config)
    return LayerCuts(gate_up, _spread_evenly(down, config, sms) if config.wgmma else down)


def for_logits(config: Config, sms: int, layer: Layer, routing: TopK, all_experts: int) -> LayerCuts | None:
    """If gate_up is to make the router's choice. Each of its blocks does that, so they must all run at once."""
    tokens, top_k = routing.ids.shape
    if tokens != 1 or all_experts > _MAX_EXPERTS_TO_CHOOSE_FROM or not config.chooses_in_gate_up(layer.input_kind):
        return None
    if (cuts := for_layer(config, sms, layer, routing)) is None:
        return None
    gate_up = cuts.gate_up._replace(block_strips=ceil_div(_CHOOSING_WARPS, cuts.gate_up.parts))
    return cuts._replace(gate_up=gate_up) if top_k * gate_up.blocks * gate_up.warps <= sms * _WARPS_PER_SM else None


def for_gemm(config: Config, sms: int, gemm: Gemm, routing: TopK) -> Cut | None:
    matrix = _matrix(gemm.weights)
    if gemm.batch_invariant or gemm.input_kind.quantizes or not matrix.is_within_limits or gemm.weights.n > _MAX_SIDE:
        return None
    call = _call_of(routing, gemm.experts, matrix.body_bytes)
    return None if call is None else _fitted(_cut_gate_up(matrix, call, sms), config)


def _cut_gate_up(matrix: Matrix, call: _Call, sms: int) -> Cut:
    """Many small blocks, which the GPU deals out as SMs come free. Parts are even, or one."""
    wanted = sms * _GATE_UP_WARPS_PER_SM / (call.likely_bundles * matrix.strips)
    to_fill_the_gpu = 2 * round(wanted / 2) if round(wanted) > 1 else 1
    to_repay_each_start = max(matrix.k_tiles // (2 * _FEWEST_STEPS) * 2, _SCHEDULERS)
    to_keep_runs_short = _power_of_two_up_to(min(matrix.k_tiles // _SHORT_RUN_STEPS, _SCHEDULERS))
    parts = max(min(to_fill_the_gpu, to_repay_each_start, _MOST_GATE_UP_PARTS), to_keep_runs_short)
    stages = 3 if matrix.k_tiles > _LONG_RUN_STEPS * parts else 2
    return Cut(matrix, stages, call.width, places=call.width, block_strips=ceil_div(_SCHEDULERS, parts), parts=parts)


def _cut_down(matrix: Matrix, call: _Call, sms: int) -> Cut:
    """All its blocks are resident at once, and its teams take about equal numbers of bundles."""
    strips_per_sm = ceil_div(matrix.strips, sms)
    warps = min(max(_WARPS_PER_SM // strips_per_sm // _SCHEDULERS, 2) * _SCHEDULERS, matrix.max_block_warps)
    rounds = ceil_div(call.likely_bundles, warps)
    teams = min(round_up(ceil_div(call.likely_bundles, rounds), _SCHEDULERS), call.likely_bundles)
    parts = min(max(ceil_div(matrix.k_tiles, _SHORT_RUN_STEPS), ceil_div(_SCHEDULERS, teams)), warps // teams)
    stages = 3 if call.tokens == strips_per_sm == 1 else 2
    # Two strips share the block's list of bundles and its x. That pays where it leaves the SMs' shares as they are.
    takes_pairs = strips_per_sm % 2 == 0 and 2 * teams * parts <= matrix.max_block_warps and matrix.k_tiles > 2
    return Cut(matrix, stages, call.width, call.routes, block_strips=2 if takes_pairs else 1, parts=parts, teams=teams)


def _spread_evenly(cut: Cut, config: Config, sms: int) -> Cut:
    """A kernel that starts early piles its blocks onto the first SMs to come free, unless their memory runs out."""
    one_too_many = ceil_div(cut.blocks, sms) + 1
    if one_too_many * cut.warps > _WARPS_PER_SM:  # their registers run out, and more memory could keep a share out
        return cut
    return cut._replace(least_shared_bytes=config.shared_kib * 1024 // one_too_many)


def for_dense(config: Config, sms: int, gemm: Gemm, tokens: int) -> Cut | None:
    """A block for each strip. An SM's even share of them fills it, so that they cannot pile up."""
    if gemm.batch_invariant or gemm.input_kind.quantizes or tokens > _MAX_DENSE_TOKENS:
        return None
    if not (matrix := _matrix(gemm.weights)).is_within_limits:
        return None
    parts = min(round_up(ceil_div(_WARPS_PER_SM, ceil_div(matrix.strips, sms)), _SCHEDULERS), matrix.max_block_warps)
    prefetched = matrix.k_tiles if matrix.body_bytes <= _MAX_PREFETCHED_BYTES else 0
    cut = Cut(matrix, stages=2, width=tokens, places=tokens, block_strips=1, parts=parts, prefetched_steps=prefetched)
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
