"""Which launcher serves which call."""

import functools
from typing import cast

from torch import Tensor

from tetrad.backends import padding
from tetrad.backends.cuda import strips
from tetrad.backends.cuda.device import Gpu
from tetrad.backends.cuda.launchers.align import AlignLauncher, AlignSizes
from tetrad.backends.cuda.launchers.dense import DenseLauncher
from tetrad.backends.cuda.launchers.few_tokens import (
    FewTokenDenseLauncher,
    FewTokenGemmLauncher,
    FewTokenLayerLauncher,
    FromLogitsLauncher,
)
from tetrad.backends.cuda.launchers.gemm import RoutedGemmLauncher
from tetrad.backends.cuda.launchers.layer import FusedLayerLauncher, LayerScratch
from tetrad.backends.cuda.launchers.selection import LogitSizes, SelectionLauncher
from tetrad.backends.operations import (
    VECTOR,
    Gemm,
    GemmLauncher,
    GemmTensors,
    Layer,
    LayerLauncher,
    LayerTensors,
    LogitsLauncher,
)
from tetrad.specs.routing import Dense, GemmRouting, Indexed, LayerRouting, TopK
from tetrad.specs.selection import Chosen, Logits, Selection, SelectionTensors

_MAX_LAUNCHERS = 1024  # of each operation that the call cache does not remember


class CudaBackend:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._align_launcher = functools.lru_cache(_MAX_LAUNCHERS)(functools.partial(AlignLauncher, gpu))
        self._selection_launcher = functools.lru_cache(_MAX_LAUNCHERS)(functools.partial(SelectionLauncher, gpu))

    def select(self, selection: Selection, tensors: SelectionTensors, out: Chosen) -> None:
        tokens, experts = tensors.logits.shape
        self._selection_launcher(selection, LogitSizes(tokens, experts, tensors.logits.dtype))(tensors, None, out)

    def align(self, topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, out: Indexed) -> None:
        tokens, top_k = topk_ids.shape
        self._align_launcher(AlignSizes(tokens, top_k, topk_ids.dtype, experts, block_m))(topk_ids, expert_map, out)

    def gemm(self, gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
        if padding.gemm_needs_copy(gemm):
            return padding.padded_gemm(self, gemm, tensors, routing, out)
        if not isinstance(routing, Dense):
            return RoutedGemmLauncher(self.gpu, gemm, tensors, routing, out)
        if cut := strips.for_dense(self.gpu.config, self.gpu.sms, gemm, len(out)):
            return FewTokenDenseLauncher(self.gpu, gemm, cut, tensors, out)
        return DenseLauncher(self.gpu, gemm, tensors, out)

    def gemm_by_ids(self, gemm: Gemm, tensors: GemmTensors, routing: TopK, out: Tensor) -> bool:
        has_whole_vectors = not (gemm.weights.k % VECTOR or gemm.weights.n % VECTOR)
        if not has_whole_vectors or (cut := strips.for_gemm(self.gpu.config, self.gpu.sms, gemm, routing)) is None:
            return False
        FewTokenGemmLauncher(self.gpu, gemm, cut, tensors, routing, out)(tensors, routing, out)
        return True

    def layer(self, layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
        if padding.layer_needs_copy(layer):
            return padding.padded_layer(self, layer, tensors, routing, out)
        gpu, layer = self.gpu, padding.in_whole_vectors(layer)
        if isinstance(routing, TopK) and (cuts := strips.for_layer(gpu.config, gpu.sms, layer, routing)):
            return cast("LayerLauncher", FewTokenLayerLauncher(gpu, layer, cuts, tensors, routing, out))
        return FusedLayerLauncher(gpu, layer, tensors, routing, out)

    def layer_from_logits(
        self, layer: Layer, selection: Selection, tensors: LayerTensors, routing: Logits, out: Tensor
    ) -> LogitsLauncher | None:
        if padding.layer_needs_copy(layer):
            return None
        gpu, layer, chosen = self.gpu, padding.in_whole_vectors(layer), routing.empty_top_k(selection.top_k)
        cuts = strips.for_logits(gpu.config, gpu.sms, layer, chosen, all_experts=routing.logits.shape[1])
        return None if cuts is None else FromLogitsLauncher(gpu, layer, selection, cuts, tensors, routing, out)

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        return LayerScratch(self.gpu.config, padding.in_whole_vectors(layer), rows, top_k).total
