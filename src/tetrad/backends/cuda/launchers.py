"""Each operation as a short chain of launches. A call allocates its own scratch, unless it is given a workspace."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tetrad import inputs, layouts
from tetrad.backends import Gemm, Layer, widths
from tetrad.backends.cuda import arguments, programs, tiling
from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.designs import Design
from tetrad.formats import FP8, Scheme
from tetrad.repeats import Repeat
from tetrad.routing import DENSE, INDEXED, MASKED, TopK

if TYPE_CHECKING:
    from tetrad.backends.cuda.driver import Device, Launch

_GEMM_THREADS = 384
_COMBINE_THREADS = 128
_SUM_THREADS = 256
_QUANTIZE_THREADS = 256
_NO_SECOND_GEMM = (0,) * 10


class Cuda:
    def __init__(self, device: "Device", design: Design, sms: int) -> None:
        self._device, self._design, self._sms = device, design, sms
        self._small_kernel = functools.cache(lambda name, tables: device.load(programs.routing(design, tables), name))
        self._block_kernel = functools.cache(self._load_block)
        self._sum_kernel = functools.cache(lambda *kind: device.load(programs.dense(design, *kind), "sum_partials"))
        self._quantize_kernel = functools.cache(
            lambda name, tables: device.load(programs.quantize(design, tables), name)
        )

    def _load_block(self, make: Callable[..., Program], scheme: Scheme, *kind: Any, cluster: int = 1) -> "Launch":
        program = make(self._design, scheme, *kind)
        self._device.prepare(program, programs.routing(self._design, scheme.tables))
        return self._device.load(program, program.name, self._design.shared_kib * 1024, cluster)

    def _quantizer(
        self, x: Tensor, scheme: Scheme, dtype: torch.dtype, runs: int, after_plan: bool
    ) -> Callable[..., int]:
        """(x, x_scale, counts, scratch) puts the rows there in FP8, and returns that address."""
        kernel, (rows, k) = self._quantize_kernel(f"quantize_{programs.ELEMENTS[dtype]}", scheme.tables), x.shape
        facts = x.stride(0) * x.element_size(), inputs.fp8_row_bytes(k), k, runs, rows // runs, after_plan
        blocks = runs * min(rows // runs, -(-16 * self._sms // runs))

        def quantize(x: int, x_scale: Tensor | None, counts: int, scratch: int) -> int:
            strides = (0, 0, 0) if x_scale is None else (0, *x_scale.stride())[-3:]
            argument = arguments.QUANTIZE.pack(x, scratch, counts, _address(x_scale), *strides, *facts)
            kernel(blocks, _QUANTIZE_THREADS, argument)
            return scratch

        return quantize

    def align(
        self, top_k: TopK, experts: int, block_m: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor
    ) -> None:
        ids, expert_map = top_k
        given = ids.data_ptr(), _address(expert_map), *_top_k_facts(top_k, experts)
        results = sorted_ids.data_ptr(), 0, expert_ids.data_ptr(), padded.data_ptr()
        argument = arguments.SORT.pack(*given, *results, ids.numel(), block_m, sorted_ids.numel())
        self._small_kernel("sort_routes", False)(*_sort_grid(ids.numel(), experts), argument)

    def gemm(self, gemm: Gemm, x: Tensor, routing: Sequence[Tensor], out: Tensor) -> Repeat:
        if gemm.k % 8:
            return widths.padded_gemm(self, gemm, x, routing, out)
        if gemm.form == DENSE:
            return self._dense(gemm, x, routing, out)
        fp8, masked, routes = gemm.input_format == FP8, gemm.form == MASKED, out.shape[0]
        kernel = self._block_kernel(programs.gemm, gemm.scheme, out.dtype, fp8)
        quantize = self._quantizer(x, gemm.scheme, out.dtype, gemm.experts if masked else 1, True) if fp8 else None
        plan_blocks = self._small_kernel("plan_blocks", gemm.scheme.tables)
        slots = min(routing[0].numel(), routing[1].numel() * gemm.block_m) if gemm.form == INDEXED else routes
        blocks = -(-slots // gemm.block_m)
        rows_at, end = _ends(self._plan_bytes(gemm.experts if masked else blocks, slots), _fp8_bytes(*x.shape) * fp8)
        threads = _threads(max(2 * gemm.experts, blocks // 4))  # each expert may be followed by a run of padding
        sizes = blocks, gemm.block_m, slots, routes, gemm.experts
        facts = _single_gemm_facts(gemm, x, out)

        def call(*tensors: Tensor, x_scale: Tensor | None = None) -> None:
            x, data, *given, out = map(Tensor.data_ptr, tensors)
            sorted_ids, experts, live = given if gemm.form == INDEXED else (0, *given, 0)
            plan = self._device.allocate(end)
            try:
                if masked:
                    self._plan_masked(gemm.scheme, plan, experts, gemm.experts, routes)
                else:
                    plan_blocks(1, threads, arguments.BLOCKS.pack(plan, experts, sorted_ids, live, *sizes))
                x = quantize(x, x_scale, experts * masked, plan + rows_at) if quantize else x
                rest = plan, sorted_ids, routes, not gemm.invariant, 0, 0, 0
                kernel(self._sms, _GEMM_THREADS, arguments.GEMM.pack(x, data, out, *facts, *rest))
            finally:
                self._device.free(plan)

        return call

    def _dense(self, gemm: Gemm, x: Tensor, bias: Sequence[Tensor], out: Tensor) -> Repeat:
        way = tiling.choose(self._design, tokens := x.shape[0], gemm.n, gemm.k, self._sms, gemm.invariant)
        kind = gemm.scheme, x.dtype, (fp8 := gemm.input_format == FP8)
        kernel, sum_partials = self._block_kernel(programs.dense, *kind, cluster=way.cluster), self._sum_kernel(*kind)
        quantize = self._quantizer(x, gemm.scheme, x.dtype, 1, False) if fp8 else None
        facts = *_single_gemm_facts(gemm, x, out), 0, 0, tokens, 0, 0, 0, 0
        rest = any(each.dtype == torch.float32 for each in bias), *way.fields
        rows_at, end = _ends(way.partial_bytes, _fp8_bytes(*x.shape) * fp8)
        sum_blocks = way.tiles * -(-way.slot_bytes // (_SUM_THREADS * 32))  # two float4 per thread

        def call(*tensors: Tensor) -> None:
            x, data, *bias, out = map(Tensor.data_ptr, tensors)
            scratch = end and self._device.allocate(end)
            try:
                x = quantize(x, None, 0, scratch + rows_at) if quantize else x
                argument = arguments.DENSE.pack(x, data, out, *facts, sum(bias), scratch, *rest)
                kernel(way.blocks, _GEMM_THREADS, argument)
                if rows_at:
                    sum_partials(sum_blocks, _SUM_THREADS, argument)
            finally:
                if scratch:
                    self._device.free(scratch)

        return call

    def layer(self, layer: Layer, x: Tensor, routing: TopK | None, out: Tensor) -> Repeat:
        # The packed padding computes zeros.
        layer = layer._replace(intermediate=widths.whole_vectors(layer.intermediate))
        if layer.hidden % 8 or layer.gathered % 8:
            return widths.padded_layer(self, layer, x, routing, out)
        activation, experts, tokens, fp8 = layer.activation, layer.experts, out.shape[0], layer.fp8
        kernel = self._block_kernel(programs.layer, layer.scheme, out.dtype, activation.name, activation.gated, fp8)
        quantize = self._quantizer(x, layer.scheme, out.dtype, 1 if routing else experts, True) if fp8 else None
        top_k = routing.ids.shape[1] if routing else 1
        routes, (gate_up_shape, down_shape) = tokens * top_k, layer.gemms()
        first = _gemm_facts(layer.scheme, fp8, *gate_up_shape, x.stride(0), layer.intermediate, routes // x.shape[0])
        y_stride = layer.hidden if routing else out.stride(0)
        second = _gemm_facts(layer.scheme, fp8, *down_shape, layer.intermediate, y_stride, 1)
        rest = routes, not layer.invariant, activation.limit, activation.alpha, activation.beta
        hidden_at, fp8_hidden_at, fp8_x_at, sorted_at, y_at, end = self._scratch_ends(layer, tokens, top_k)
        down_x_at = fp8_hidden_at if fp8 else hidden_at

        def gemms(x: int, gate_up: Tensor, down: Tensor, plan: int, sorted_ids: int, y: int) -> None:
            both = x, gate_up.data_ptr(), plan + hidden_at, *first, plan + down_x_at, down.data_ptr(), y, *second
            kernel(self._sms, _GEMM_THREADS, arguments.GEMM.pack(*both, plan, sorted_ids, *rest))

        def masked(x: Tensor, gate_up: Tensor, down: Tensor, counts: Tensor, *others: Any, x_scale: Any = None) -> None:
            *_, workspace, out = others
            plan = _address(workspace) or self._device.allocate(sorted_at)
            try:
                self._plan_masked(layer.scheme, plan, counts.data_ptr(), experts, tokens)
                rows = quantize(x.data_ptr(), x_scale, counts.data_ptr(), plan + fp8_x_at) if quantize else x.data_ptr()
                gemms(rows, gate_up, down, plan, 0, out.data_ptr())
            finally:
                if workspace is None:
                    self._device.free(plan)

        if routing is None:
            return masked

        facts, vectors = _top_k_facts(routing, experts), (layer.hidden // 8, out.stride(0) // 8)
        sort = self._small_kernel("sort_routes", layer.scheme.tables)
        combine = self._small_kernel(f"combine_{programs.ELEMENTS[out.dtype]}", layer.scheme.tables)
        sort_blocks, sort_threads = _sort_grid(routes, experts)
        combine_blocks = tokens * -(-vectors[0] // _COMBINE_THREADS)

        def weighted(
            x: Tensor,
            gate_up: Tensor,
            down: Tensor,
            ids: Tensor,
            weights: Tensor,
            expert_map: Tensor | None,
            workspace: Tensor | None,
            out: Tensor,
            x_scale: Tensor | None = None,
        ) -> None:
            plan = _address(workspace) or self._device.allocate(end)
            given = ids.data_ptr(), _address(expert_map), *facts
            try:
                argument = arguments.SORT.pack(*given, plan + sorted_at, plan, 0, 0, routes, 1, routes)
                sort(sort_blocks + 1, sort_threads, argument)  # the last block writes the plan
                rows = quantize(x.data_ptr(), x_scale, 0, plan + fp8_x_at) if quantize else x.data_ptr()
                gemms(rows, gate_up, down, plan, plan + sorted_at, plan + y_at)
                argument = arguments.COMBINE.pack(*given, weights.data_ptr(), plan + y_at, out.data_ptr(), *vectors)
                combine(combine_blocks, _COMBINE_THREADS, argument)
            finally:
                if workspace is None:
                    self._device.free(plan)

        return weighted

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        return self._scratch_ends(layer, rows, top_k or 1)[-1 if top_k else -3]

    def _scratch_ends(self, layer: Layer, tokens: int, top_k: int) -> list[int]:
        """Of the plan, the intermediate, that and x in FP8; in the top-k form, the sorted routes and down's results."""
        hidden, intermediate = widths.whole_vectors(layer.hidden), widths.whole_vectors(layer.intermediate)
        routes = tokens * top_k
        x = (routes, layer.gathered) if layer.gathered else (tokens, hidden)
        in_fp8 = (_fp8_bytes(*shape) * layer.fp8 for shape in ((routes, intermediate), x))
        plan = self._plan_bytes(layer.experts, routes)
        return _ends(plan, routes * intermediate * 2, *in_fp8, routes * 4, routes * hidden * 2)

    def _plan_bytes(self, runs: int, slots: int) -> int:
        return arguments.PLAN.size + (runs + slots // self._design.max_width) * arguments.CHUNK.size

    def _plan_masked(self, scheme: Scheme, plan: int, counts: int, experts: int, rows: int) -> None:
        self._small_kernel("plan_counts", scheme.tables)(
            1, _threads(experts), arguments.COUNTS.pack(plan, counts, experts, rows // experts)
        )


def _ends(*sizes: int) -> list[int]:
    """Of the parts of one allocation, each in whole cache lines."""
    return list(itertools.accumulate(-(-size // 128) * 128 for size in sizes))


def _fp8_bytes(rows: int, columns: int) -> int:
    return rows * inputs.fp8_row_bytes(columns)


def _sort_grid(routes: int, experts: int) -> tuple[int, int]:
    # A block places 32 routes at a time, so more blocks are faster, until their counting of all routes fills L2.
    return max(min(-(-routes // 256), 64), 1), _threads(max(experts, min(routes, 256), routes // 8))


def _threads(items: int) -> int:
    """One thread per item, in whole warps. Warps that have nothing to do would still slow the others down."""
    return min(max(-(-items // 32), 1) * 32, 1024)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _top_k_facts(top_k: TopK, experts: int) -> tuple[int, ...]:
    """The fields of a TopK struct that follow its pointers."""
    ids, expert_map = top_k
    return ids.dtype == torch.int64, experts if expert_map is None else expert_map.numel(), experts, ids.shape[1]


def _gemm_facts(
    scheme: Scheme, fp8: bool, n: int, k: int, has_bias: bool, x_stride: int, out_stride: int, top_k: int
) -> tuple[int, ...]:
    """The fields of a Gemm struct that follow its pointers."""
    _, factors, global_scales, bias = parts = layouts.expert_parts(scheme, n, k, has_bias)
    x_bytes = inputs.fp8_row_bytes(k) if fp8 else x_stride * 2
    return sum(parts), x_bytes, out_stride * 2, n, k, top_k, bias and factors + global_scales


def _single_gemm_facts(gemm: Gemm, x: Tensor, out: Tensor) -> tuple[int, ...]:
    sizes = gemm.n, gemm.k, False, x.stride(0), out.stride(0), gemm.top_k
    return *_gemm_facts(gemm.scheme, gemm.input_format == FP8, *sizes), *_NO_SECOND_GEMM
