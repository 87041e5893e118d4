"""A routed GEMM: plan_indexed or plan_masked, then quantize if the input is, then the GEMM kernel."""

from torch import Tensor

from tetrad.backends.cuda import arguments, programs
from tetrad.backends.cuda.device import Gpu, LaunchShape
from tetrad.backends.cuda.launchers import steps
from tetrad.backends.cuda.launchers.base import Launcher
from tetrad.backends.operations import Gemm, GemmTensors
from tetrad.backends.scratch import ScratchLayout
from tetrad.specs.routing import Contiguous, GemmRouting, Indexed, Masked
from tetrad.specs.sizes import ceil_div


class GemmScratch(ScratchLayout):
    def __init__(self, gpu: Gpu, gemm: Gemm, rows: int, runs: int, slots: int) -> None:
        self.plan = self._add(
            steps.plan_bytes(gpu.config.for_routed(gemm.input_kind, gemm.weights.scheme), runs, slots)
        )
        self.quantized_x = self._add(steps.quantized_bytes(gemm.input_kind, rows, gemm.weights.k))


class RoutedGemmLauncher(Launcher[GemmTensors, GemmRouting, Tensor]):
    def __init__(self, gpu: Gpu, gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> None:
        x, kind, scheme, routes = tensors.x, gemm.input_kind, gemm.weights.scheme, len(out)
        program = programs.gemm(gpu.config, programs.Operands((scheme,), kind, out.dtype))
        planners = programs.routing(gpu.config.for_routed(kind, scheme))
        gpu.device.load(program, planners)

        slots = routes
        if isinstance(routing, Indexed):
            slots = min(routing.sorted_ids.numel(), routing.expert_ids.numel() * gemm.block_m)
        if isinstance(routing, Masked):
            runs, self._planner = gemm.experts, steps.plan_masked(gpu, planners, gemm.experts, routes)
        else:
            runs = ceil_div(slots, gemm.block_m)  # each block of slots may be one
            sizes = arguments.PlanIndexedArgs(
                blocks=runs, block_m=gemm.block_m, slots=slots, routes=routes, experts=gemm.experts
            )
            threads = steps.routing_threads(max(2 * gemm.experts, runs // 4))  # padding may follow each expert
            self._planner = gpu.device.prepare(planners, "plan_indexed", LaunchShape(1, threads), sizes)

        self._quantizer = None
        if kind.quantizes:
            x_runs = gemm.experts if isinstance(routing, Masked) else 1
            self._quantizer = steps.quantize(
                gpu, kind, gemm.weights, x, tensors.x_scale, out.dtype, runs=x_runs, follows=steps.Follows.PLAN
            )

        self._args = arguments.GemmArgs(routes=routes, may_split=not gemm.batch_invariant)
        self._args.gemms[0] = steps.gemm_sizes(
            gemm.weights, kind, x_stride=x.stride(0), out_stride=out.stride(0), top_k=gemm.top_k
        )
        self._gemm = self._args.gemms[0]
        self._scratch = GemmScratch(gpu, gemm, len(x), runs, slots)
        kernel = steps.gemm_kernel(gpu, program, self._args, gpu.sms)
        super().__init__(gpu, self._scratch.total, self._planner, self._quantizer, kernel)

    def _bind(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor, scratch: int) -> None:
        planner, counts = self._planner.arguments, 0
        planner.plan = self._args.plan = scratch + self._scratch.plan.start
        if isinstance(routing, Indexed):
            planner.sorted_ids = self._args.sorted_ids = routing.sorted_ids.data_ptr()
            planner.expert_ids = routing.expert_ids.data_ptr()
            planner.live_slots = routing.num_tokens_padded.data_ptr()
        elif isinstance(routing, Contiguous):
            planner.expert_ids = routing.m_indices.data_ptr()
        elif isinstance(routing, Masked):
            planner.counts = counts = routing.counts.data_ptr()
        quantized_x = scratch + self._scratch.quantized_x.start
        self._gemm.x = steps.bind_input(self._quantizer, tensors.x, tensors.x_scale, counts, quantized_x)
        self._gemm.weights = tensors.weights.data_ptr()
        self._gemm.out = out.data_ptr()
