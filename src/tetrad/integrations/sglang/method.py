"""Loading one of SGLang's expert layers, packing it, and running it between a dispatcher's two halves."""

from typing import Any

import torch
from sglang.srt.layers.moe import token_dispatcher
from sglang.srt.layers.moe import utils as moe_settings
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cuda
from torch import Tensor, nn

from tetrad.api.layer import LayerRunner
from tetrad.backends.operations import LayerTensors
from tetrad.integrations.engines.parameters import EngineLayer, LayerParameters
from tetrad.integrations.engines.sources import GPTQ, Source
from tetrad.integrations.sglang import support
from tetrad.integrations.sglang.updates import Updates
from tetrad.specs.routing import Masked, TopK


class TetradMethod(FusedMoEMethodBase):
    """SGLang's loaders treat some methods apart by words in their class's name. This one has none of them."""

    _runner: LayerRunner

    def __init__(self, layer: Any, source: Source) -> None:
        self._moe = layer.moe_runner_config
        self._activation = support.activation(self._moe, source)
        self._batch_invariant = get_exec().deterministic.enable_deterministic_inference
        planned = EngineLayer(
            name=layer.layer_name,
            hidden=layer.hidden_size,
            share=layer.intermediate_size_per_partition,
            ranks=layer.moe_tp_size,
            gated=self._moe.is_gated,
            dtype=layer.params_dtype,
            bias_suffix="weight_bias" if layer.with_bias else None,
        )
        self._parameters = LayerParameters(source, planned)
        self._updates = Updates(layer.layer_name)

    def describe(self) -> str:
        return self._parameters.describe() + (", batch-invariant" if self._batch_invariant else "")

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, *, weight_loader: Any, **_: Any) -> None:
        def load(param: Any, loaded_weight: Tensor, weight_name: str, shard_id: Any, expert_id: int | None) -> None:
            if expert_id is not None:  # else the model has cut the stack itself
                loaded_weight = param.intake.fitted(loaded_weight, f"expert {expert_id}'s {weight_name}")
            self._updates.before_write(param, shard_id, expert_id)
            weight_loader(param, loaded_weight, weight_name, shard_id, expert_id)

        for gemm, parameters in self._parameters.create(layer, num_experts, hidden_size).items():
            for parameter in parameters.values():
                parameter.weight_loader = load
            if self._parameters.source.writer == GPTQ:  # without desc_act, it only lists the groups in order
                unused: Any = nn.Parameter(torch.empty(0, dtype=torch.int32), requires_grad=False)
                unused.weight_loader = lambda *_, **__: None
                layer.register_parameter(f"{gemm}_g_idx", unused)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """It needs none of SGLang's."""

    def get_moe_runner_backend(self, layer: Any) -> Any:
        """Under this name DeepEP's layer sends 16 bits, asks for no DeepGEMM, and leaves the call to `apply`."""
        return moe_settings.MoeRunnerBackend.HUMMING if moe_settings.get_moe_a2a_backend().is_deepep() else None

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._updates.begin(self._parameters.of(layer))

    def process_weights_after_loading(self, layer: Any) -> None:
        parameters = self._parameters.of(layer)
        if self._updates.needs_packing(parameters):
            packed = self._parameters.pack(layer, self._activation, self._batch_invariant)
            self._updates.store(parameters, {"w13": packed.gate_up, "w2": packed.down})
            self._runner = packed.runner

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, form = dispatch_output.hidden_states, dispatch_output.format
        if form.is_standard():
            chosen = dispatch_output.topk_output
            return token_dispatcher.StandardCombineInput(self._standard(layer, x, chosen.topk_ids, chosen.topk_weights))
        ids, weights = dispatch_output.topk_ids, dispatch_output.topk_weights
        if form.is_deepep_normal():
            return token_dispatcher.DeepEPNormalCombineInput(self._run(layer, x, TopK(ids, weights)), ids, weights)
        return token_dispatcher.DeepEPLLCombineInput(
            self._run(layer, x, Masked(dispatch_output.masked_m)), ids, weights
        )

    def _standard(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The dispatcher has made the ids local."""
        if self._moe.apply_router_weight_on_input:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        # Off CUDA, and after DeepEP, the model scales the result.
        if self._moe.routed_scaling_factor not in (None, 1) and is_cuda():
            weights = weights.float() * self._moe.routed_scaling_factor
        return self._run(layer, x, TopK(ids, weights))

    def _run(self, layer: Any, x: Tensor, routing: TopK | Masked) -> Tensor:
        gate_up, down = (getattr(layer, names["codes"]) for names in self._parameters.names.values())
        return self._runner.run(LayerTensors(x, gate_up, down), routing)
