"""Loading one of vLLM's expert layers, and packing it. vLLM calls its two GEMMs w13 and w2."""

import math
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import move_parameter, set_weight_attrs

from tetrad.api.layer_weights import PackedLayer, pack_layer
from tetrad.formats.base import WHOLE_ROW
from tetrad.integrations.engines import memory, sources
from tetrad.integrations.engines.sources import GPT_OSS, ParameterSpec, Source
from tetrad.integrations.vllm import kernels, support
from tetrad.packing.layout import Layout
from tetrad.specs.sizes import round_up


class TetradMethod(FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(self, moe: Any, source: Source) -> None:
        super().__init__(moe)
        self.source = source
        self.experts_cls = kernels.TetradBatchedExperts if moe.use_batched_activation_format else kernels.TetradExperts
        if source.writer == GPT_OSS:
            self.weight_dtype = "gpt_oss_mxfp4"  # that model's loader asks
        # A rank's share of down may cut its groups. Their scales are then repeated as they load, which is exact.
        self._w13_source = self._w2_source = source
        if source.scheme.group != WHOLE_ROW:
            group = math.gcd(source.scheme.group, max(source.scheme.format.group_sizes))
            share = self._padded(moe.intermediate_size_per_partition)
            self._w13_source, self._w2_source = source.in_groups_of(group), source.in_groups_of(math.gcd(group, share))
        self.scheme = self._w2_source.scheme
        self._specs: dict[str, dict[str, ParameterSpec]] = {}

    @property
    def supports_eplb(self) -> bool:
        return True

    def describe(self) -> str:
        form = "batched" if self.moe.use_batched_activation_format else "standard"
        weights = f"{self.source.writer} checkpoint, format {self.scheme.name}"
        activations = f"{str(self.moe.in_dtype).removeprefix('torch.')} activations in the {form} form"
        return f"{weights}, {activations}{', batch-invariant' if envs.VLLM_BATCH_INVARIANT else ''}"

    def _padded(self, intermediate: int) -> int:
        """gpt-oss deals out whole groups, so its last rank may be short."""
        return round_up(intermediate, self.source.scheme.group) if self.source.writer == GPT_OSS else intermediate

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *others: Any) -> Any:
        return super().maybe_roundup_sizes(hidden_size, self._padded(intermediate_size_per_partition), *others)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        halves, share = self.moe.w13_num_shards, intermediate_size_per_partition
        for prefix, source, n, k, projections in (
            ("w13", self._w13_source, halves * share, hidden_size, halves),
            ("w2", self._w2_source, hidden_size, share, None),
        ):
            specs = self._specs[prefix] = sources.parameter_specs(source, n, k, projections)
            if self.moe.has_bias:
                specs["bias"] = ParameterSpec("bias", (n,), params_dtype, "channel")
            packed_bytes = num_experts * Layout(self.scheme, n, k, self.moe.has_bias).expert_bytes
            for role, tensor in memory.allocate_views(specs, num_experts, packed_bytes).items():
                parameter = torch.nn.Parameter(tensor, requires_grad=False)
                own = {"quant_method": specs[role].split, "is_transposed": source.transposed and role != "bias"}
                if role == "global":
                    own["dummy_weight_value"] = 1e-3 if source.writer == sources.MODELOPT else 1e3
                if role == "shape" and prefix == "w13":  # a layerwise reload counts values, and gets these twice
                    own["weight_loader_numel"] = tensor.numel() * halves
                if role in ("scales", "zeros") and source != self.source:
                    own["weight_loader"] = MethodType(_load_in_smaller_groups, layer)
                    own["group_repeats"] = self.source.scheme.group // source.scheme.group
                set_weight_attrs(parameter, attributes | own)
                layer.register_parameter(f"{prefix}_{specs[role].suffix}", parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        loaded = {
            prefix: {role: getattr(layer, f"{prefix}_{spec.suffix}") for role, spec in specs.items()}
            for prefix, specs in self._specs.items()
        }
        try:
            packed = self._pack(loaded["w13"], loaded["w2"])
        except ValueError as error:
            raise ValueError(f"Tetrad cannot load {layer.layer_name}: {error}") from error
        for prefix, data in ("w13", packed.gate_up), ("w2", packed.down):
            codes, address = loaded[prefix]["codes"], loaded[prefix]["codes"].data_ptr()
            memory.take_over(loaded[prefix], data)
            if codes.data_ptr() != address:  # under --cpu-offload-gb, vLLM offloads again what has lost this mark
                vars(codes).pop("_vllm_is_uva_offloaded", None)
            if (suffix := self._specs[prefix]["codes"].suffix) != "weight":
                move_parameter(layer, f"{prefix}_{suffix}", f"{prefix}_weight")  # the name that vLLM expects
        self.moe_quant_config = kernels.quant_config(packed.runner, packed.down.device)
        if self.moe_kernel is None:
            tables = layer._expert_routing_tables()
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, self.experts_cls, tables)

    def _pack(self, w13: dict[str, Tensor], w2: dict[str, Tensor]) -> PackedLayer:
        activation = support.activation(self.moe, self.source)
        weights = sources.read_layer(
            self.source,
            gate_up={role: parameter.data for role, parameter in w13.items()},
            down={role: parameter.data for role, parameter in w2.items()},
            hidden=self.moe.hidden_dim,
            intermediate=self.moe.intermediate_size_per_partition,
            gated=activation.gated,
        )
        return pack_layer(weights, activation, dtype=self.moe.in_dtype, batch_invariant=envs.VLLM_BATCH_INVARIANT)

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


def _load_in_smaller_groups(
    layer: Any,
    param: Any,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> Any:
    repeated = loaded_weight.repeat_interleave(param.group_repeats, -2 if param.is_transposed else -1)
    return layer.weight_loader(param, repeated, weight_name, shard_id, expert_id, return_success)


_load_in_smaller_groups.supports_moe_loading = True  # type: ignore[attr-defined]
