"""A layer in two launches, gate_up and down, or a dense GEMM in one. Their x has a few rows, in 16 bits."""

import ctypes
import functools

import torch
from torch import Tensor

from tetrad.backends.cuda import arguments, programs, strips
from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.device import Gpu, Launch, LaunchShape
from tetrad.backends.cuda.launchers import steps
from tetrad.backends.cuda.launchers.base import Launcher, WorkspaceLauncher, address
from tetrad.backends.operations import Gemm, GemmTensors, Layer, LayerTensors
from tetrad.formats.inputs import UNQUANTIZED
from tetrad.specs.routing import GemmRouting, TopK
from tetrad.specs.sizes import ceil_div


class FewTokenLayerLauncher(WorkspaceLauncher[TopK]):
    def __init__(
        self, gpu: Gpu, layer: Layer, cuts: strips.LayerCuts, tensors: LayerTensors, routing: TopK, out: Tensor
    ) -> None:
        x, (tokens, top_k), routes = tensors.x, routing.ids.shape, routing.ids.numel()
        program = steps.load_layer(gpu, layer, out.dtype).few_tokens
        assert program is not None
        sizes = functools.partial(_sizes, tokens=tokens, top_k=top_k)
        self._gate_up = sizes(cuts.gate_up, x_rows=x.shape[0], x_stride=x.stride(0), out_stride=layer.intermediate)
        self._down = sizes(cuts.down, x_rows=routes, x_stride=layer.intermediate, out_stride=out.stride(0))
        self._gate_up.routing = self._down.routing = steps.top_k_ids(layer, routing)
        self._gate_up.constants = steps.activation_constants(layer.activation)
        self._gemms = self._gate_up.gemm, self._down.gemm
        self._ids = self._gate_up.routing, self._down.routing
        gate_up = _kernel(gpu, program, "_gate_up", cuts.gate_up, self._gate_up, passes=routes)
        down = _kernel(gpu, program, "_down", cuts.down, self._down)
        super().__init__(gpu, routes * layer.intermediate * steps.ELEMENT_BYTES, gate_up, down)

    def _bind(self, tensors: LayerTensors, routing: TopK, out: Tensor, scratch: int) -> None:
        """The scratch is the intermediate."""
        (gate_up, down), (first_ids, second_ids) = self._gemms, self._ids
        first_ids.ids = second_ids.ids = routing.ids.data_ptr()
        first_ids.expert_map = second_ids.expert_map = address(routing.expert_map)
        self._down.router_weights = routing.weights.data_ptr()
        gate_up.x, gate_up.weights, gate_up.out = tensors.x.data_ptr(), tensors.gate_up.data_ptr(), scratch
        down.x, down.weights, down.out = scratch, tensors.down.data_ptr(), out.data_ptr()


class FewTokenDenseLauncher(Launcher[GemmTensors, GemmRouting, Tensor]):
    def __init__(self, gpu: Gpu, gemm: Gemm, cut: strips.Cut, tensors: GemmTensors, out: Tensor) -> None:
        x, operands = tensors.x, programs.Operands((gemm.weights.scheme,), UNQUANTIZED, out.dtype)
        steps.load_dense(gpu, operands)
        program = programs.few_token_dense(gpu.config, operands)
        self._args = _sizes(cut, tokens=len(x), top_k=1, x_rows=len(x), x_stride=x.stride(0), out_stride=out.stride(0))
        self._args.bias_is_fp32 = tensors.bias is not None and tensors.bias.dtype == torch.float32
        self._gemm = self._args.gemm
        super().__init__(gpu, 0, _kernel(gpu, program, "", cut, self._args))

    def _bind(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor, scratch: int) -> None:
        self._gemm.x = tensors.x.data_ptr()
        self._gemm.weights, self._gemm.out = tensors.weights.data_ptr(), out.data_ptr()
        self._args.bias = address(tensors.bias)


def _sizes(
    cut: strips.Cut, *, tokens: int, top_k: int, x_rows: int, x_stride: int, out_stride: int
) -> ctypes.Structure:
    matrix, memory, routes = cut.matrix, cut.memory, tokens * top_k
    return arguments.StripArgs(
        gemm=steps.gemm_sizes(
            matrix.layout, UNQUANTIZED, x_stride=x_stride, out_stride=out_stride, top_k=routes // x_rows
        ),
        body_bytes=matrix.body_bytes,
        tokens=tokens,
        width=cut.width,
        strip_shift=cut.block_strips.bit_length() - 1,
        routes=_divisor(routes),
        routes_per_row=_divisor(routes // x_rows),
        top_k=_divisor(top_k),
        k_tiles=_divisor(matrix.k_tiles),
        parts=_divisor(cut.parts),
        memory=arguments.StripMemory(
            own_bytes=memory.own_bytes,
            stage_bytes=memory.stage_bytes,
            ring_bytes=memory.ring_bytes,
            sums_start=memory.sums_start,
        ),
    )


@functools.cache
def _divisor(value: int) -> ctypes.Structure:
    return arguments.Divisor(value=value, reciprocal=ceil_div(1 << 31, value))


def _kernel(
    gpu: Gpu, program: Program, suffix: str, cut: strips.Cut, args: ctypes.Structure, passes: int = 1
) -> Launch:
    shape = LaunchShape(cut.blocks * passes, 32 * cut.warps, cut.memory.total)
    return gpu.device.prepare(program, program.name + suffix, shape, args)
