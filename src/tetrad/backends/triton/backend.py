"""Each operation as a chain of steps.

a GEMM    sort ──► [quantize] ──► gemm
a layer   sort ──► [quantize] ──► gemm ──► [quantize] ──► gemm ──► combine
"""

from torch import Tensor

from tetrad.backends import padding
from tetrad.backends.operations import VECTOR, Gemm, GemmLauncher, GemmTensors, Layer, LayerLauncher, LayerTensors
from tetrad.backends.triton import programs, steps
from tetrad.backends.triton.combine import FEATURES
from tetrad.backends.triton.device import Gpu
from tetrad.specs.routing import Dense, GemmRouting, Indexed, LayerRouting, Masked, TopK
from tetrad.specs.selection import Chosen, Selection, SelectionTensors
from tetrad.specs.sizes import ceil_div


class TritonBackend:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def select(self, selection: Selection, tensors: SelectionTensors, out: Chosen) -> None:
        tokens, experts = tensors.logits.shape
        self.gpu.kernel(programs.selection(tensors.logits.dtype, experts))(
            tokens,
            **tensors._asdict(),
            **out._asdict(),
            has_bias=int(tensors.bias is not None),
            has_selection_bias=int(tensors.selection_bias is not None),
            has_expert_scale=int(tensors.expert_scale is not None),
            score=selection.score_number,
            experts=experts,
            top_k=selection.top_k,
            groups=selection.groups,
            kept_groups=selection.kept_groups,
            renormalize=int(selection.renormalize),
            scale=selection.scale,
        )

    def align(self, topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, out: Indexed) -> None:
        given = steps.top_k_arguments(topk_ids, expert_map) | {"items": topk_ids.numel(), "routes": topk_ids.numel()}
        steps.Sorter(self.gpu, "top_k")(given, out.sorted_ids.new_empty(experts), out, block_m, len(out.sorted_ids))

    def gemm(self, gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
        if padding.gemm_needs_copy(gemm):
            return padding.padded_gemm(self, gemm, tensors, routing, out)
        return _GemmLauncher(self.gpu, gemm, tensors.x, routing, out)

    def layer(self, layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
        if padding.layer_needs_copy(layer):
            return padding.padded_layer(self, layer, tensors, routing, out)
        return _LayerLauncher(self.gpu, padding.in_whole_vectors(layer), tensors.x, routing, out)

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        layer, routes = padding.in_whole_vectors(layer), rows * (top_k or 1)
        every = (steps.Chunks.of(routes, layer.experts, width) for width in _layer_widths(self.gpu, layer))
        return max(_LayerScratch(layer, chunks, rows, masked=top_k is None).total for chunks in every)


class _GemmLauncher:
    def __init__(self, gpu: Gpu, gemm: Gemm, x: Tensor, routing: GemmRouting, out: Tensor) -> None:
        routes, kind, dense = len(out), gemm.input_kind, isinstance(routing, Dense)
        widths = gpu.config.widths(gemm.weights.scheme, kind)
        width = steps.choose_width(widths, routes, gemm.experts, isinstance(routing, Masked))
        if isinstance(routing, Dense):
            chunks = steps.dense_chunks(routes, width)
        else:
            items = steps.indexed_items(routing, gemm.block_m) if isinstance(routing, Indexed) else routes
            chunks = steps.Chunks.of(routes, gemm.experts, width, items)
            self._sort = steps.ChunkSorter(gpu, routing, chunks, gemm.block_m)
        self._scratch = steps.Scratch(gemm.experts, None if dense else chunks, kind, (len(x), gemm.weights))
        self._multiply = steps.Multiplier(
            gpu,
            gemm.weights,
            kind,
            x.dtype,
            chunks,
            top_k=0 if dense else gemm.top_k,
            x_stride=x.stride(0),
            out_stride=out.stride(0),
        )

    def __call__(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> None:
        memory = steps.Memory(self._scratch, tensors.x)
        if not isinstance(routing, Dense):
            self._sort(routing, memory)
        self._multiply(tensors.x, tensors.weights, out, memory, tensors.bias)


class _LayerScratch(steps.Scratch):
    def __init__(self, layer: Layer, chunks: steps.Chunks, tokens: int, masked: bool) -> None:
        x_rows = chunks.routes if layer.gathered else tokens
        self.intermediate = self._add(2 * chunks.routes * layer.intermediate)
        super().__init__(layer.experts, chunks, layer.input_kind, (x_rows, layer.gate_up), (chunks.routes, layer.down))
        self.results = self._add(0 if masked else 2 * chunks.routes * layer.hidden)


class _LayerLauncher:
    def __init__(self, gpu: Gpu, layer: Layer, x: Tensor, routing: LayerRouting, out: Tensor) -> None:
        kind, masked, global_experts = layer.input_kind, isinstance(routing, Masked), layer.experts
        top_k = routing.ids.shape[1] if isinstance(routing, TopK) else 1
        if isinstance(routing, TopK) and routing.expert_map is not None:
            global_experts = len(routing.expert_map)
        routes = len(out) * top_k
        width = steps.choose_width(_layer_widths(gpu, layer), routes, global_experts, masked)
        chunks = steps.Chunks.of(routes, layer.experts, width)
        self._scratch = _LayerScratch(layer, chunks, len(out), masked)
        self._sort = steps.ChunkSorter(gpu, routing, chunks)
        self._gate_up = steps.Multiplier(
            gpu,
            layer.gate_up,
            kind,
            x.dtype,
            chunks,
            top_k=routes // len(x),
            x_stride=x.stride(0),
            out_stride=layer.intermediate,
            activation=layer.activation,
        )
        result_stride = out.stride(0) if masked else layer.hidden
        self._down = steps.Multiplier(
            gpu, layer.down, kind, x.dtype, chunks, top_k=1, x_stride=layer.intermediate, out_stride=result_stride
        )
        self._combine = gpu.kernel(programs.combine(x.dtype))
        self._combine_programs = len(out) * ceil_div(layer.hidden, FEATURES.value)
        self._combine_sizes = {
            "experts": layer.experts,
            "top_k": top_k,
            "vectors": layer.hidden // VECTOR,
            "out_stride": out.stride(0) // VECTOR,
        }

    def __call__(self, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
        memory = steps.Memory(self._scratch, tensors.x, tensors.workspace)
        intermediate = memory.view(self._scratch.intermediate, out.dtype)
        results = out if isinstance(routing, Masked) else memory.view(self._scratch.results, out.dtype)
        self._sort(routing, memory)
        self._gate_up(tensors.x, tensors.gate_up, intermediate, memory)
        self._down(intermediate, tensors.down, results, memory)
        if isinstance(routing, TopK):
            self._combine(
                self._combine_programs,
                results=results,
                out=out,
                router_weights=routing.weights,
                **steps.top_k_arguments(routing.ids, routing.expert_map),
                **self._combine_sizes,
            )


def _layer_widths(gpu: Gpu, layer: Layer) -> tuple[int, ...]:
    """Those that both its GEMMs have."""
    first, second = (gpu.config.widths(layout.scheme, layer.input_kind) for layout in (layer.gate_up, layer.down))
    return tuple(width for width in first if width in second)
