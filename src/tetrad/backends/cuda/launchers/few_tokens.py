"""A layer in two launches, or a GEMM in one. Their x has a few rows.

[quantize] ──► gate_up ──► [quantize] ──► down
"""

import ctypes
import functools

import torch
from torch import Tensor

from tetrad.backends.cuda import arguments, programs, strips
from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.device import Gpu, Launch, LaunchShape
from tetrad.backends.cuda.launchers import steps
from tetrad.backends.cuda.launchers.base import Launcher, WorkspaceLauncher, address
from tetrad.backends.cuda.launchers.selection import LogitSizes, bind_selection, select_args
from tetrad.backends.operations import Gemm, GemmTensors, Layer, LayerTensors
from tetrad.backends.scratch import ScratchLayout
from tetrad.formats.inputs import UNQUANTIZED, InputKind
from tetrad.specs.routing import GemmRouting, TopK
from tetrad.specs.selection import Logits, Selection
from tetrad.specs.sizes import ceil_div


class FewTokenScratch(ScratchLayout):
    def __init__(self, layer: Layer, x_rows: int, routes: int) -> None:
        self.intermediate = self._add(routes * layer.intermediate * steps.ELEMENT_BYTES)
        self.quantized_x = self._add(steps.quantized_bytes(layer.input_kind, x_rows, layer.gate_up.k))
        self.quantized_intermediate = self._add(steps.quantized_bytes(layer.input_kind, routes, layer.intermediate))


class _BothGemms:
    """The arguments of gate_up and of down. Their parts are looked up once, since that takes ctypes a while."""

    def __init__(self, gate_up: ctypes.Structure, down: ctypes.Structure) -> None:
        self.gate_up, self.down, self._down_args = gate_up.gemm, down.gemm, down
        self._first_ids, self._second_ids = gate_up.routing, down.routing

    def bind_matrices(self, tensors: LayerTensors, *, x: int, intermediate: int, out: Tensor) -> None:
        gate_up, down = self.gate_up, self.down
        gate_up.x, gate_up.weights, gate_up.out = x, tensors.gate_up.data_ptr(), intermediate
        down.x, down.weights, down.out = intermediate, tensors.down.data_ptr(), out.data_ptr()

    def bind_routing(self, *, ids: int, weights: int, expert_map: Tensor | None) -> None:
        self._first_ids.ids = self._second_ids.ids = ids
        self._first_ids.expert_map = self._second_ids.expert_map = address(expert_map)
        self._down_args.router_weights = weights


class FewTokenLayerLauncher(WorkspaceLauncher[TopK]):
    def __init__(
        self, gpu: Gpu, layer: Layer, cuts: strips.LayerCuts, tensors: LayerTensors, routing: TopK, out: Tensor
    ) -> None:
        x, kind, routes = tensors.x, layer.input_kind, routing.ids.numel()
        program = steps.load_layer(gpu, layer, out.dtype).few_tokens
        gate_up_args, down_args = _layer_sizes(layer, cuts, x, routing, out)
        self._gemms = _BothGemms(gate_up_args, down_args)
        gate_up = _kernel(gpu, program, "_gate_up", cuts.gate_up, gate_up_args, passes=routes)
        down = _kernel(gpu, program, "_down", cuts.down, down_args)

        self._x_quantizer = self._intermediate_quantizer = None
        if kind.quantizes:
            quantize = functools.partial(steps.quantize, gpu, kind, dtype=out.dtype, runs=1)
            intermediate = torch.empty(routes, layer.intermediate, dtype=out.dtype, device="meta")
            self._x_quantizer = quantize(layer.gate_up, x, tensors.x_scale, follows=steps.Follows.ANY_KERNEL)
            self._intermediate_quantizer = quantize(layer.down, intermediate, None, follows=steps.Follows.GATE_UP)
        self._scratch = FewTokenScratch(layer, x.shape[0], routes)
        super().__init__(gpu, self._scratch.total, self._x_quantizer, gate_up, self._intermediate_quantizer, down)

    def _bind(self, tensors: LayerTensors, routing: TopK, out: Tensor, scratch: int) -> None:
        regions, gemms = self._scratch, self._gemms
        x = steps.bind_input(self._x_quantizer, tensors.x, tensors.x_scale, 0, scratch + regions.quantized_x.start)
        gemms.bind_matrices(tensors, x=x, intermediate=scratch + regions.intermediate.start, out=out)
        gemms.bind_routing(
            ids=routing.ids.data_ptr(), weights=routing.weights.data_ptr(), expert_map=routing.expert_map
        )
        if quantizer := self._intermediate_quantizer:
            quantizer.arguments.x = gemms.gate_up.out
            quantizer.arguments.out = gemms.down.x = scratch + regions.quantized_intermediate.start


class FromLogitsScratch(ScratchLayout):
    def __init__(self, layer: Layer, top_k: int) -> None:
        self.intermediate = self._add(top_k * layer.intermediate * steps.ELEMENT_BYTES)
        self.ids = self._add(top_k * torch.int32.itemsize)
        self.weights = self._add(top_k * torch.float32.itemsize)


class FromLogitsLauncher(Launcher[LayerTensors, Logits, Tensor]):
    """One token, whose experts gate_up chooses."""

    def __init__(
        self,
        gpu: Gpu,
        layer: Layer,
        selection: Selection,
        cuts: strips.LayerCuts,
        tensors: LayerTensors,
        routing: Logits,
        out: Tensor,
    ) -> None:
        program, top_k = steps.load_layer(gpu, layer, out.dtype).few_tokens, selection.top_k
        gpu.device.load(programs.selection(gpu.config))  # for more tokens, which must compile nothing
        logits = LogitSizes(tokens=1, experts=routing.logits.shape[1], dtype=routing.logits.dtype)
        sizes, down_args = _layer_sizes(layer, cuts, tensors.x, routing.empty_top_k(top_k), out)
        both = arguments.FromLogitsArgs(strips=sizes, select=select_args(selection, logits))
        self._gemms, self._select = _BothGemms(both.strips, down_args), both.select
        gate_up = _kernel(
            gpu, program, "_from_logits", cuts.gate_up, both, passes=top_k, least_shared_bytes=logits.shared_bytes
        )
        self._scratch = FromLogitsScratch(layer, top_k)
        super().__init__(gpu, self._scratch.total, gate_up, _kernel(gpu, program, "_down", cuts.down, down_args))

    def _bind(self, tensors: LayerTensors, routing: Logits, out: Tensor, scratch: int) -> None:
        regions, gemms = self._scratch, self._gemms
        ids, weights = scratch + regions.ids.start, scratch + regions.weights.start
        bind_selection(self._select, routing, ids=ids, weights=weights)
        gemms.bind_matrices(tensors, x=tensors.x.data_ptr(), intermediate=scratch + regions.intermediate.start, out=out)
        gemms.bind_routing(ids=ids, weights=weights, expert_map=routing.expert_map)


class FewTokenDenseLauncher(Launcher[GemmTensors, GemmRouting, Tensor]):
    def __init__(self, gpu: Gpu, gemm: Gemm, cut: strips.Cut, tensors: GemmTensors, out: Tensor) -> None:
        x, operands = tensors.x, programs.Operands((gemm.weights.scheme,), UNQUANTIZED, out.dtype)
        steps.load_dense(gpu, operands)
        program = programs.few_token_dense(gpu.config, operands)
        self._args = _sizes(
            cut, kind=UNQUANTIZED, tokens=len(x), top_k=1, x_rows=len(x), x_stride=x.stride(0), out_stride=out.stride(0)
        )
        self._args.bias_is_fp32 = tensors.bias is not None and tensors.bias.dtype == torch.float32
        self._gemm = self._args.gemm
        super().__init__(gpu, 0, _kernel(gpu, program, "", cut, self._args))

    def _bind(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor, scratch: int) -> None:
        self._gemm.x = tensors.x.data_ptr()
        self._gemm.weights, self._gemm.out = tensors.weights.data_ptr(), out.data_ptr()
        self._args.bias = address(tensors.bias)


class FewTokenGemmLauncher(Launcher[GemmTensors, TopK, Tensor]):
    def __init__(self, gpu: Gpu, gemm: Gemm, cut: strips.Cut, tensors: GemmTensors, routing: TopK, out: Tensor) -> None:
        x, (tokens, top_k) = tensors.x, routing.ids.shape
        program = programs.few_token_gemm(gpu.config, programs.Operands((gemm.weights.scheme,), UNQUANTIZED, out.dtype))
        self._args = _sizes(
            cut,
            kind=UNQUANTIZED,
            tokens=tokens,
            top_k=top_k,
            x_rows=len(x),
            x_stride=x.stride(0),
            out_stride=out.stride(0),
        )
        self._args.routing = steps.top_k_ids(gemm.experts, routing)
        super().__init__(gpu, 0, _kernel(gpu, program, "", cut, self._args, passes=tokens * top_k))

    def _bind(self, tensors: GemmTensors, routing: TopK, out: Tensor, scratch: int) -> None:
        gemm, ids = self._args.gemm, self._args.routing
        gemm.x, gemm.weights, gemm.out = tensors.x.data_ptr(), tensors.weights.data_ptr(), out.data_ptr()
        ids.ids, ids.expert_map = routing.ids.data_ptr(), address(routing.expert_map)


def _layer_sizes(
    layer: Layer, cuts: strips.LayerCuts, x: Tensor, routing: TopK, out: Tensor
) -> tuple[ctypes.Structure, ctypes.Structure]:
    """Of gate_up, and of down."""
    tokens, top_k = routing.ids.shape
    sizes = functools.partial(_sizes, kind=layer.input_kind, tokens=tokens, top_k=top_k)
    gate_up = sizes(cuts.gate_up, x_rows=x.shape[0], x_stride=x.stride(0), out_stride=layer.intermediate)
    down = sizes(cuts.down, x_rows=tokens * top_k, x_stride=layer.intermediate, out_stride=out.stride(0))
    gate_up.routing = down.routing = steps.top_k_ids(layer.experts, routing)
    gate_up.constants = steps.activation_constants(layer.activation)
    return gate_up, down


def _sizes(
    cut: strips.Cut, *, kind: InputKind, tokens: int, top_k: int, x_rows: int, x_stride: int, out_stride: int
) -> ctypes.Structure:
    matrix, memory, routes = cut.matrix, cut.memory, tokens * top_k
    return arguments.StripArgs(
        gemm=steps.gemm_sizes(matrix.layout, kind, x_stride=x_stride, out_stride=out_stride, top_k=routes // x_rows),
        body_bytes=matrix.body_bytes,
        tokens=tokens,
        width=cut.width,
        strip_shift=cut.block_strips.bit_length() - 1,
        k_tiles=matrix.k_tiles,
        stages=cut.stages,
        teams=cut.teams,
        most_parts=cut.most_parts,
        prefetched_steps=cut.prefetched_steps,
        routes=_divisor(routes),
        routes_per_row=_divisor(routes // x_rows),
        parts=_divisor(cut.parts),
        memory=arguments.StripMemory(
            lines_bytes=memory.lines_bytes,
            stage_bytes=memory.stage_bytes,
            ring_bytes=memory.ring_bytes,
            sums_start=memory.sums_start,
        ),
    )


@functools.cache
def _divisor(value: int) -> ctypes.Structure:
    return arguments.Divisor(value=value, reciprocal=ceil_div(1 << 31, value))


def _kernel(
    gpu: Gpu,
    program: Program,
    suffix: str,
    cut: strips.Cut,
    args: ctypes.Structure,
    passes: int = 1,
    least_shared_bytes: int = 0,
) -> Launch:
    shape = LaunchShape(cut.blocks * passes, 32 * cut.warps, max(cut.memory.total, least_shared_bytes))
    return gpu.device.prepare(program, program.name + suffix, shape, args)
