"""Loading one of vLLM's expert layers, and packing it."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import move_parameter, set_weight_attrs

from tetrad.integrations.engines import memory
from tetrad.integrations.engines.parameters import EngineLayer, LayerParameters
from tetrad.integrations.engines.sources import GPT_OSS, MODELOPT, Source
from tetrad.integrations.vllm import kernels, support


class TetradMethod(FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(self, layer: Any, source: Source) -> None:
        super().__init__(moe := layer.moe_config)
        self.source = source
        self.experts_cls = kernels.TetradBatchedExperts if moe.use_batched_activation_format else kernels.TetradExperts
        if source.writer == GPT_OSS:
            self.weight_dtype = "gpt_oss_mxfp4"  # that model's loader asks
        planned = EngineLayer(
            name=layer.layer_name,
            hidden=moe.hidden_dim,
            share=moe.intermediate_size_per_partition,
            ranks=moe.tp_size,
            gated=moe.w13_num_shards == 2,
            dtype=moe.in_dtype,
            bias_suffix="bias" if moe.has_bias else None,
        )
        self._parameters = LayerParameters(source, planned)

    @property
    def supports_eplb(self) -> bool:
        return True

    def describe(self) -> str:
        form = "batched" if self.moe.use_batched_activation_format else "standard"
        invariant = ", batch-invariant" if envs.VLLM_BATCH_INVARIANT else ""
        return f"{self._parameters.describe()} in the {form} form{invariant}"

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *others: Any) -> Any:
        return super().maybe_roundup_sizes(hidden_size, self._parameters.share, *others)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        for gemm, parameters in self._parameters.create(layer, num_experts, hidden_size).items():
            for role, parameter in parameters.items():
                own: dict[str, Any] = {}
                if role == "global":
                    own["dummy_weight_value"] = 1e-3 if self.source.writer == MODELOPT else 1e3
                if role == "shape" and gemm == "w13":  # a layerwise reload counts values, and gets these twice
                    own["weight_loader_numel"] = parameter.numel() * self.moe.w13_num_shards
                if self.source.writer != GPT_OSS:
                    own["weight_loader"] = MethodType(_fit_and_load, layer)
                set_weight_attrs(parameter, attributes | own)

    def process_weights_after_loading(self, layer: Any) -> None:
        activation, loaded = support.activation(self.moe, self.source), self._parameters.of(layer)
        packed = self._parameters.pack(layer, activation, envs.VLLM_BATCH_INVARIANT)
        for gemm, data in ("w13", packed.gate_up), ("w2", packed.down):
            codes, address = loaded[gemm]["codes"], loaded[gemm]["codes"].data_ptr()
            memory.take_over(loaded[gemm], data)
            if codes.data_ptr() != address:  # under --cpu-offload-gb, vLLM offloads again what has lost this mark
                codes.__dict__.pop("_vllm_is_uva_offloaded", None)
            if (name := self._parameters.names[gemm]["codes"]) != f"{gemm}_weight":
                move_parameter(layer, name, f"{gemm}_weight")  # the name that vLLM expects
        self.moe_quant_config = kernels.quant_config(packed.runner, packed.down.device)
        if self.moe_kernel is None:
            tables = layer._expert_routing_tables()
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, self.experts_cls, tables)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


class TetradModelOptMethod(TetradMethod):
    """vLLM's loader looks for "ModelOpt" in the name of the class."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True


def _fit_and_load(
    layer: Any,
    param: Any,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> Any:
    if layer._map_global_expert_id_to_local_expert_id(expert_id) != -1:
        loaded_weight = param.intake.fitted(loaded_weight, f"expert {expert_id}'s {weight_name}")
    return layer.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, return_success)


_fit_and_load.supports_moe_loading = True  # type: ignore[attr-defined]
