"""A layer. One kernel runs both its GEMMs and the activation, and a quantized input has a launch of its own before it.

top-k     sort_routes ──► [quantize] ──► layer ──► combine
masked    plan_masked ──► [quantize] ──► layer
"""

import torch
from torch import Tensor

from tetrad.backends.cuda import arguments, programs
from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.config import Config
from tetrad.backends.cuda.device import Gpu, LaunchShape
from tetrad.backends.cuda.launchers import steps
from tetrad.backends.cuda.launchers.base import WorkspaceLauncher, address
from tetrad.backends.operations import VECTOR, Layer, LayerTensors
from tetrad.backends.scratch import ScratchLayout
from tetrad.specs.routing import LayerRouting, TopK
from tetrad.specs.sizes import ceil_div

_COMBINE_THREADS = 128


class LayerScratch(ScratchLayout):
    """`top_k` is None in the masked form, which needs no sorted ids, and in which down writes to `out` itself."""

    def __init__(self, config: Config, layer: Layer, tokens: int, top_k: int | None) -> None:
        routes, kind = tokens * (top_k or 1), layer.input_kind
        self.intermediate = self._add(routes * layer.intermediate * steps.ELEMENT_BYTES)
        routed = config.for_routed(layer.input_kind, *layer.schemes)
        self.plan = self._add(steps.plan_bytes(routed, layer.experts, routes))
        self.quantized_intermediate = self._add(steps.quantized_bytes(kind, routes, layer.intermediate))
        self.quantized_x = self._add(steps.quantized_bytes(kind, routes if layer.gathered else tokens, layer.gate_up.k))
        self.sorted_ids = self._add(routes * torch.int32.itemsize if top_k else 0)
        self.results = self._add(routes * layer.hidden * steps.ELEMENT_BYTES if top_k else 0)


class _TopKSteps:
    """The sort before the GEMMs, and the weighted sum after them."""

    def __init__(self, gpu: Gpu, program: Program, layer: Layer, routing: TopK, out: Tensor) -> None:
        ids, routes = steps.top_k_ids(layer.experts, routing), routing.ids.numel()
        shape = steps.sort_shape(routes, layer.experts)
        shape = shape._replace(blocks=shape.blocks + 1)  # the last writes the plan
        sizes = arguments.SortArgs(routing=ids, routes=routes, block_m=1, slots=routes)
        self.sort = gpu.device.prepare(program, "sort_routes", shape, sizes)

        vectors = layer.hidden // VECTOR
        shape = LaunchShape(out.shape[0] * ceil_div(vectors, _COMBINE_THREADS), _COMBINE_THREADS)
        sizes = arguments.CombineArgs(routing=ids, vectors=vectors, out_stride=out.stride(0) // VECTOR)
        self.combine = gpu.device.prepare(program, f"combine_{programs.ELEMENTS[out.dtype]}", shape, sizes)
        self._sort_ids, self._combine_ids = self.sort.arguments.routing, self.combine.arguments.routing

    def bind(self, routing: TopK, *, plan: int, sorted_ids: int, results: int, out: int) -> None:
        self._sort_ids.ids = self._combine_ids.ids = routing.ids.data_ptr()
        self._sort_ids.expert_map = self._combine_ids.expert_map = address(routing.expert_map)
        sort, combine = self.sort.arguments, self.combine.arguments
        sort.plan, sort.sorted_ids = plan, sorted_ids
        combine.weights, combine.results, combine.out = routing.weights.data_ptr(), results, out


class FusedLayerLauncher(WorkspaceLauncher[LayerRouting]):
    def __init__(self, gpu: Gpu, layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
        x, kind = tensors.x, layer.input_kind
        loaded, rows = steps.load_layer(gpu, layer, out.dtype), out.shape[0]

        if isinstance(routing, TopK):
            self._top_k = _TopKSteps(gpu, loaded.routing, layer, routing, out)
            self._planner, combine = self._top_k.sort, self._top_k.combine
            top_k, x_runs, result_stride = routing.ids.shape[1], 1, layer.hidden
        else:
            self._planner, combine = steps.plan_masked(gpu, loaded.routing, layer.experts, rows), None
            top_k, x_runs, result_stride = None, layer.experts, out.stride(0)
        routes = rows * (top_k or 1)

        self._quantizer = None
        if kind.quantizes:
            self._quantizer = steps.quantize(
                gpu, kind, layer.gate_up, x, tensors.x_scale, out.dtype, runs=x_runs, follows=steps.Follows.PLAN
            )

        self._args = arguments.GemmArgs(
            routes=routes,
            may_split=not layer.batch_invariant,
            constants=steps.activation_constants(layer.activation),
        )
        self._args.gemms[:] = (
            steps.gemm_sizes(
                layer.gate_up, kind, x_stride=x.stride(0), out_stride=layer.intermediate, top_k=routes // x.shape[0]
            ),
            steps.gemm_sizes(layer.down, kind, x_stride=layer.intermediate, out_stride=result_stride, top_k=1),
        )
        self._gate_up, self._down = self._args.gemms
        kernel = steps.gemm_kernel(gpu, loaded.main, self._args, gpu.sms)

        self._scratch = LayerScratch(gpu.config, layer, rows, top_k)
        self._down_input = self._scratch.quantized_intermediate if kind.quantizes else self._scratch.intermediate
        super().__init__(gpu, self._scratch.total, self._planner, self._quantizer, kernel, combine)

    def _bind(self, tensors: LayerTensors, routing: LayerRouting, out: Tensor, scratch: int) -> None:
        regions, gate_up, down = self._scratch, self._gate_up, self._down
        self._args.plan = plan = scratch + regions.plan.start
        if isinstance(routing, TopK):
            counts, results = 0, scratch + regions.results.start
            self._args.sorted_ids = sorted_ids = scratch + regions.sorted_ids.start
            self._top_k.bind(routing, plan=plan, sorted_ids=sorted_ids, results=results, out=out.data_ptr())
        else:
            counts, results = routing.counts.data_ptr(), out.data_ptr()
            self._planner.arguments.plan, self._planner.arguments.counts = plan, counts
        quantized_x = scratch + regions.quantized_x.start
        gate_up.x = steps.bind_input(self._quantizer, tensors.x, tensors.x_scale, counts, quantized_x)
        gate_up.weights, gate_up.out = tensors.gate_up.data_ptr(), scratch + regions.intermediate.start
        down.x, down.weights, down.out = scratch + self._down_input.start, tensors.down.data_ptr(), results
