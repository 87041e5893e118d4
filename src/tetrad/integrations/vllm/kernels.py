"""Tetrad as the experts of vLLM's modular kernel, which puts the engine's all-to-all before and after them."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from tetrad.api.layer import LayerRunner
from tetrad.backends.operations import LayerTensors
from tetrad.integrations.vllm import lora
from tetrad.specs.routing import Masked, TopK

Shape = tuple[int, ...]
_WORKSPACE_ELEMENT_BYTES = 2  # vLLM gives it the activations' type


def quant_config(runner: LayerRunner, device: torch.device) -> Any:
    """Says that activations are not quantized. It is all that vLLM gives a kernel, so it also carries the runner."""
    name = runner.layer.gate_up.scheme.format.name
    config = FusedMoEQuantConfig.make(weight_dtype=torch.int8 if name == "int8" else name)
    config.tetrad_runner, config.tetrad_device = runner, device
    return config


class TetradExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    """x [tokens, H] with global ids, of which any may be -1. It weights and sums."""

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

    # vLLM asks these only when it chooses among its own kernels. support.py has chosen this one.
    _supports_current_device = _supports_no_act_and_mul = _supports_batch_invariance = staticmethod(lambda: True)
    _supports_activation = _supports_quant_scheme = _supports_parallel_config = staticmethod(lambda *_: True)

    @property
    def runner(self) -> LayerRunner:
        runner: LayerRunner = self.quant_config.tetrad_runner
        return runner

    def finalize_weight_and_reduce_impl(self) -> Any:
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> Shape:
        n = self.moe_config.w13_num_shards * self.moe_config.intermediate_size_per_partition
        return w1.shape[0], a1.shape[-2], n, a1.shape[-1], topk_ids.shape[1]

    def workspace_shapes(self, m: int, n: int, k: int, top_k: int, *_: Any) -> tuple[Shape, Shape, Shape]:
        """Of workspace13, workspace2 and the output. The first may lie under the output, so only the second is used."""
        size = self.runner.workspace_bytes(self.quant_config.tetrad_device, m, top_k)
        return (0,), (size // _WORKSPACE_ELEMENT_BYTES,), (m, k)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        tensors, routing = (
            LayerTensors(hidden_states, w1, w2, workspace=workspace2),
            TopK(topk_ids, weights, expert_map),
        )
        gated, rows_alternate = self.runner.layer.activation.gated, self.moe_config.activation.value == "swigluoai"
        if adaptation := lora.adaptation_of(self._lora_context, len(hidden_states), gated, rows_alternate):
            self.runner.run_adapted(tensors, routing, adaptation, output)
        else:
            self.runner.run(tensors, routing, output)


class TetradBatchedExperts(TetradExperts):
    """x [local experts, capacity, H] with a count for each, as from DeepEP's low-latency mode. The engine sums."""

    supports_lora = staticmethod(lambda: False)  # nor does vLLM, with such an all-to-all

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return topk_weight_and_reduce.TopKWeightAndReduceDelegate()

    def workspace_shapes(self, m: int, n: int, k: int, top_k: int, *_: Any) -> tuple[Shape, Shape, Shape]:
        size = self.runner.masked_workspace_bytes(self.quant_config.tetrad_device, m)
        return (0,), (size // _WORKSPACE_ELEMENT_BYTES,), (self.runner.layer.experts, m, k)

    def apply(  # type: ignore[override]
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        counts = expert_tokens_meta.expert_num_tokens[: w1.shape[0]]  # some dispatchers size it for all experts
        self.runner.run(LayerTensors(hidden_states, w1, w2, workspace=workspace2), Masked(counts), output)
