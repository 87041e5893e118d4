"""Each operation as a chain of launches: sort the routes, quantize the rows if asked, multiply, and sum."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tetrad import formats, layouts, routing
from tetrad.activations import Activation
from tetrad.backends import Gemm, Layer, widths
from tetrad.backends.triton import programs
from tetrad.backends.triton.gemm import ACTIVATIONS
from tetrad.backends.triton.programs import Design, Program
from tetrad.backends.triton.routing import FEATURES
from tetrad.formats import Scheme
from tetrad.repeats import Repeat
from tetrad.routing import TopK

if TYPE_CHECKING:
    from tetrad.backends.triton.driver import Device, Launch

# The mean routes per expert up to which a block is this wide. Each further block decodes the weights again.
_MEAN_ROUTES = {16: 14, 64: 56}


class _Blocks(NamedTuple):
    """Routes sorted into blocks. The tensors are those of `align`."""

    sorted_ids: Tensor
    expert_ids: Tensor
    live_slots: Tensor
    width: int
    most: int  # blocks
    routes: int


class _Scratch:
    """Named parts of one allocation, each aligned to 128 bytes."""

    def __init__(self, **sizes: int) -> None:
        *starts, self.size = itertools.accumulate((-(-size // 128) * 128 for size in sizes.values()), initial=0)
        self._parts = {
            name: slice(start, start + size) for (name, size), start in zip(sizes.items(), starts, strict=True)
        }

    def views(self, like: Tensor, workspace: Tensor | None = None) -> Callable[[str, torch.dtype], Tensor]:
        memory = (
            like.new_empty(self.size, dtype=torch.uint8) if workspace is None else workspace.view(-1).view(torch.uint8)
        )
        return lambda name, dtype: memory[self._parts[name]].view(dtype)


class Triton:
    def __init__(self, device: "Device", design: Design) -> None:
        self._device, self._design = device, design
        self._kernels: dict[str, Launch] = {}

    def _kernel(self, program: Program) -> "Launch":
        if program.name not in self._kernels:
            self._kernels[program.name] = self._device.load(program)
        return self._kernels[program.name]

    def align(
        self, top_k: TopK, experts: int, block_m: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor
    ) -> None:
        blocks = _Blocks(sorted_ids, expert_ids, padded, block_m, len(expert_ids), top_k.ids.numel())
        self._sort(programs.TOP_K, _top_k_items(*top_k), padded.new_empty(experts), blocks, len(sorted_ids))

    def gemm(self, gemm: Gemm, x: Tensor, given: Sequence[Tensor], out: Tensor) -> Repeat:
        if gemm.k % 8:
            return widths.padded_gemm(self, gemm, x, given, out)
        routes, fp4, dense = len(out), gemm.input_format is not None, gemm.form == routing.DENSE
        count = min(given[0].numel(), given[1].numel() * gemm.block_m) if gemm.form == routing.INDEXED else routes
        width = self._width(gemm.scheme, fp4, routes, gemm.experts, gemm.form == routing.MASKED)
        blocks = -(-routes // width) if dense else _most_blocks(count, gemm.experts, width)
        rows = len(x) * fp4
        scratch = _Scratch(
            **_routing_bytes(gemm.experts, 0 if dense else blocks, width), **_fp4_bytes(gemm.scheme, rows, gemm.k)
        )
        multiply = self._multiplier(gemm.scheme, x.dtype, fp4, width, (gemm.n, gemm.k, False), None)
        strides, top_k = (x.stride(0), out.stride(0)), 0 if dense else gemm.top_k

        def call(x: Tensor, data: Tensor, *others: Tensor) -> None:
            *given, out = others
            part = scratch.views(x)
            sorted_routes = _blocks_in(part, width, blocks, routes)
            if gemm.form == routing.INDEXED:
                items = given[1], given[0], given[2], count, gemm.block_m, routes
                self._sort(programs.INDEXED, items, part("counts", torch.int32), sorted_routes)
            elif gemm.form == routing.MASKED:
                self._sort(programs.MASKED, _masked_items(given[0], routes), part("counts", torch.int32), sorted_routes)
            elif not dense:
                self._sort(programs.TOP_K, _top_k_items(given[0], None), part("counts", torch.int32), sorted_routes)
            multiply(x, data, out, strides, top_k, sorted_routes, part, given[0].float() if dense and given else None)

        return call

    def layer(self, layer: Layer, x: Tensor, top_k: TopK | None, out: Tensor) -> Repeat:
        # The packed padding computes zeros.
        layer = layer._replace(intermediate=widths.whole_vectors(layer.intermediate))
        if layer.hidden % 8 or layer.gathered % 8:
            return widths.padded_layer(self, layer, x, top_k, out)
        slots, fp4 = top_k.ids.shape[1] if top_k else 1, layer.input_format is not None
        routes = len(out) * slots
        known = layer.experts if top_k is None or top_k.expert_map is None else len(top_k.expert_map)
        width = self._width(layer.scheme, fp4, routes, known, top_k is None)
        blocks = _most_blocks(routes, layer.experts, width)
        scratch = _layer_scratch(layer, len(out), top_k and slots, width)
        first, second = (
            self._multiplier(layer.scheme, x.dtype, fp4, width, shape, activation)
            for shape, activation in zip(layer.gemms(), (layer.activation, None), strict=True)
        )
        combine = self._kernel(programs.combine(x.dtype))
        x_stride, out_stride, routes_per_row = x.stride(0), out.stride(0), routes // len(x)
        form = programs.MASKED if top_k is None else programs.TOP_K
        sum_programs = len(out) * -(-layer.hidden // FEATURES.value)

        def call(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor | None, *others: Any) -> None:
            expert_map, workspace, out = others
            part = scratch.views(x, workspace)
            sorted_routes, hidden = _blocks_in(part, width, blocks, routes), part("hidden", x.dtype)
            items = _masked_items(ids, routes) if weights is None else _top_k_items(ids, expert_map)
            self._sort(form, items, part("counts", torch.int32), sorted_routes)
            first(x, gate_up, hidden, (x_stride, layer.intermediate), routes_per_row, sorted_routes, part)
            y, y_stride = (out, out_stride) if weights is None else (part("y", x.dtype), layer.hidden)
            second(hidden, down, y, (layer.intermediate, y_stride), 1, sorted_routes, part)
            if weights is not None:
                sizes = layer.experts, slots, layer.hidden // 8, out_stride // 8
                combine(sum_programs, y, out, weights, *items[:2], *items[4:], *sizes)

        return call

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        every = programs.widths(self._design, layer.scheme, layer.input_format is not None)
        return max(_layer_scratch(layer, rows, top_k, width).size for width in every)

    def _width(self, scheme: Scheme, fp4_inputs: bool, routes: int, experts: int, masked: bool) -> int:
        mean = routes / experts / (8 if masked else 1)  # a dispatcher's capacity is for the worst case
        *narrow, widest = programs.widths(self._design, scheme, fp4_inputs)
        return next((width for width in narrow if mean <= _MEAN_ROUTES[width]), widest)

    def _sort(self, form: str, items: tuple[Any, ...], counts: Tensor, blocks: _Blocks, slots: int = 0) -> None:
        count, place = map(self._kernel, programs.sort(form))
        count(len(counts), *items, counts)
        place(len(counts), *items, counts, *blocks[:4], blocks.routes, slots)

    def _multiplier(
        self,
        scheme: Scheme,
        dtype: torch.dtype,
        fp4_inputs: bool,
        width: int,
        shape: tuple[int, int, bool],
        activation: Activation | None,
    ) -> Callable[..., None]:
        """One GEMM of a shape (n, k, has_bias), with the quantization of its rows."""
        if fp4_inputs and scheme.format in self._design.native and not scheme.blocks:
            warnings.warn(
                "This GPU multiplies FP4 by FP4, but only from weights that are packed for it, so Tetrad decodes these "
                f"by hand, which is slower. Use tetrad.pack(w, input_format={scheme.format!r}).",
                RuntimeWarning,
                stacklevel=1,
            )
        ending = "ragged" if shape[0] % 8 else "plain"
        ending = ending if activation is None else "gated" if activation.gated else "ungated"
        kernels = {  # all of them, so that no later token count compiles
            each: self._kernel(programs.gemm(self._design, scheme, dtype, fp4_inputs, ending, each))
            for each in programs.widths(self._design, scheme, fp4_inputs)
        }
        quantize = self._kernel(programs.quantize(scheme.format, dtype, shape[1])) if fp4_inputs else None
        (n, k, has_bias), dies = shape, self._design.dies
        parts = layouts.expert_parts(scheme, *shape)
        formula = (0, 0.0, 0.0, 0.0) if activation is None else (ACTIVATIONS[activation.name], *activation[2:])

        def multiply(
            x: Tensor,
            data: Tensor,
            out: Tensor,
            strides: tuple[int, int],
            top_k: int,
            blocks: _Blocks,
            part: Callable[[str, torch.dtype], Tensor],
            bias: Tensor | None = None,
        ) -> None:
            floats, x_stride = data.view(torch.float32)[0], strides[0] // 8
            rows = x, data, floats  # the last two stand in for what only FP4 has
            if quantize is not None:
                rows = part("codes", torch.uint8), part("scales", torch.uint8), part("row_scales", torch.float32)
                fixed_scale = floats[(parts[0] + parts[1] + layouts.INPUT_SCALE_AT) // 4 :] if parts[2] else floats
                # A token that has several routes is quantized once. A row that is one route's, only if that is live.
                count = blocks.most * width if top_k == 1 else blocks.routes // max(top_k, 1)
                chosen = blocks.sorted_ids, blocks.live_slots, blocks.routes * (top_k == 1)
                quantize(count, x, rows[0].view(torch.int32), *rows[1:], fixed_scale, *chosen, k // 8, x_stride)
                x_stride = _fp4_columns(k) // 32
            bias_stride = sum(parts) // 4 if has_bias else -1 if bias is None else 0
            bias = floats[sum(parts[:3]) // 4 * has_bias :] if bias is None else bias
            sizes = blocks.routes, top_k, n, k // 8, x_stride, strides[1], sum(parts) // 16, bias_stride
            count = -(-blocks.most * -(-n // layouts.PANEL_ROWS) // dies) * dies
            kernels[width](count, *rows, data, bias, out, *blocks[:3], *sizes, *formula)

        return multiply


def _top_k_items(ids: Tensor, expert_map: Tensor | None) -> tuple[Any, ...]:
    """The first arguments of the sort's kernels. Where a form has no such tensor, another stands in."""
    words, wide = ids.reshape(-1).view(torch.int32), ids.dtype == torch.int64
    known = 0 if expert_map is None else len(expert_map)
    return words, words if expert_map is None else expert_map, words, ids.numel(), int(wide), known


def _masked_items(counts: Tensor, rows: int) -> tuple[Any, ...]:
    return counts, counts, counts, rows, rows // len(counts), 0


def _most_blocks(routes: int, experts: int, width: int) -> int:
    return (routes + min(routes, experts) * (width - 1)) // width


def _blocks_in(part: Callable[[str, torch.dtype], Tensor], width: int, count: int, routes: int) -> _Blocks:
    sorted_ids, expert_ids, live_slots = (part(name, torch.int32) for name in _Blocks._fields[:3])
    return _Blocks(sorted_ids, expert_ids, live_slots, width, count, routes)


def _routing_bytes(experts: int, blocks: int, width: int) -> dict[str, int]:
    return {"counts": 4 * experts, "sorted_ids": 4 * blocks * width, "expert_ids": 4 * blocks, "live_slots": 4}


def _fp4_columns(k: int) -> int:
    return -(-k // layouts.BLOCK_COLUMNS) * layouts.BLOCK_COLUMNS


def _fp4_bytes(scheme: Scheme, rows: int, k: int) -> dict[str, int]:
    values = rows * _fp4_columns(k)
    return {"codes": values // 2, "scales": values // formats.GROUP_SIZES[scheme.format][0], "row_scales": 4 * rows}


def _layer_scratch(layer: Layer, tokens: int, top_k: int | None, width: int) -> _Scratch:
    routes = tokens * (top_k or 1)
    hidden, intermediate = widths.whole_vectors(layer.hidden), widths.whole_vectors(layer.intermediate)
    sizes = _routing_bytes(layer.experts, _most_blocks(routes, layer.experts, width), width)
    if layer.input_format is not None:  # first for x, then for the intermediate
        first = _fp4_bytes(layer.scheme, *((routes, layer.gathered) if layer.gathered else (tokens, hidden)))
        sizes |= {name: max(size, first[name]) for name, size in _fp4_bytes(layer.scheme, routes, intermediate).items()}
    return _Scratch(**sizes, hidden=2 * routes * intermediate, y=2 * routes * hidden if top_k else 0)
