"""Loading one of vLLM's expert layers, and packing it.

All the checkpoint's tensors for a matrix are views of one allocation, which the packed matrix then takes over. So:
- the layer ends with two parameters, [experts, bytes] each, and load balancing moves an expert by copying two rows;
- a reload can view the same memory as the checkpoint again, and leaves the addresses that CUDA graphs captured;
- nothing is kept twice.
"""

import itertools
import math
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import move_parameter, set_weight_attrs

from tetrad import formats, layouts
from tetrad.experts import Experts
from tetrad.formats import Scheme
from tetrad.integrations.vllm import kernels, sources, support
from tetrad.integrations.vllm.sources import GPT_OSS, Slot, Source

_ALIGNMENT = 256


class TetradMethod(FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(self, moe: Any, source: Source) -> None:
        super().__init__(moe)
        self.source = source
        self.experts_cls = kernels.TetradBatchedExperts if moe.use_batched_activation_format else kernels.TetradExperts
        if source.writer == GPT_OSS:
            self.weight_dtype = "gpt_oss_mxfp4"  # that model's loader asks
        # A rank's share of down may cut its groups. Their scales are then repeated as they load, which is exact.
        self._input_group = source.group and math.gcd(source.group, max(formats.GROUP_SIZES[source.format]))
        group = source.group and math.gcd(self._input_group, self._padded(moe.intermediate_size_per_partition))
        self.scheme = Scheme(source.format, group, source.zeros, source.fp16_scales)
        self._slots: dict[str, dict[str, Slot]] = {}

    @property
    def supports_eplb(self) -> bool:
        return True

    def describe(self) -> str:
        form = "batched" if self.moe.use_batched_activation_format else "standard"
        weights = f"{self.source.writer} checkpoint, format {self.scheme.name}"
        activations = f"{str(self.moe.in_dtype).removeprefix('torch.')} activations in the {form} form"
        return f"{weights}, {activations}{', batch-invariant' * envs.VLLM_BATCH_INVARIANT}"

    def _padded(self, intermediate: int) -> int:
        """gpt-oss deals out whole groups, so its last rank may be short."""
        return -(-intermediate // 32) * 32 if self.source.writer == GPT_OSS else intermediate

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
        for prefix, source, n, k in (
            ("w13", self.source._replace(group=self._input_group), halves * share, hidden_size),
            ("w2", self.source._replace(group=self.scheme.group), hidden_size, share),
        ):
            slots = self._slots[prefix] = sources.slots(source, n, k, halves if prefix == "w13" else 0)
            if self.moe.has_bias:
                slots["bias"] = Slot("bias", (n,), params_dtype, "channel")
            packed_bytes = num_experts * sum(layouts.expert_parts(self.scheme, n, k, self.moe.has_bias))
            for role, tensor in _views(slots, num_experts, packed_bytes).items():
                parameter = torch.nn.Parameter(tensor, requires_grad=False)
                own = {"quant_method": slots[role].split, "is_transposed": source.transposed and role != "bias"}
                if role == "global":
                    own["dummy_weight_value"] = 1e-3 if source.writer == sources.MODELOPT else 1e3
                if role == "shape" and prefix == "w13":  # a layerwise reload counts values, and gets these twice
                    own["weight_loader_numel"] = tensor.numel() * halves
                if role in ("scales", "zeros") and source.group != self.source.group:
                    own["weight_loader"] = MethodType(_load_in_smaller_groups, layer)
                    own["group_repeats"] = self.source.group // source.group
                set_weight_attrs(parameter, attributes | own)
                layer.register_parameter(f"{prefix}_{slots[role].suffix}", parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        loaded = {
            prefix: {role: getattr(layer, f"{prefix}_{slot.suffix}") for role, slot in slots.items()}
            for prefix, slots in self._slots.items()
        }
        try:
            experts = self._pack(loaded["w13"], loaded["w2"])
        except ValueError as error:
            raise ValueError(f"Tetrad cannot load {layer.layer_name}: {error}") from error
        for prefix, packed in ("w13", experts.gate_up), ("w2", experts.down):
            _take_over(loaded[prefix], packed)
            if (suffix := self._slots[prefix]["codes"].suffix) != "weight":
                move_parameter(layer, f"{prefix}_{suffix}", f"{prefix}_weight")  # the name that vLLM expects
        self.moe_quant_config = kernels.quant_config(experts)
        if self.moe_kernel is None:
            tables = layer._expert_routing_tables()
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, self.experts_cls, tables)

    def _pack(self, w13: dict[str, Tensor], w2: dict[str, Tensor]) -> Experts:
        share, hidden = self.moe.intermediate_size_per_partition, self.moe.hidden_dim
        arguments: dict[str, Any] = {"gate": None, **support.activation_options(self.moe, self.source)}
        inputs = [
            (name, w13, half, slice(half, None, 2) if self.source.writer == GPT_OSS else slice(start, start + share))
            for half, (name, start) in enumerate(
                zip(("gate", "up")[-self.moe.w13_num_shards :], (0, share), strict=False)
            )
        ]
        for name, loaded, half, rows in *inputs, ("down", w2, 0, slice(0, hidden)):
            arguments[name] = sources.read(self.source, {role: each.data for role, each in loaded.items()}, half, rows)
            arguments[f"{name}_bias"] = loaded["bias"].data[:, rows] if "bias" in loaded else None
        return Experts(**arguments, dtype=self.moe.in_dtype, batch_invariant=envs.VLLM_BATCH_INVARIANT)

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


def _views(slots: dict[str, Slot], experts: int, least_bytes: int) -> dict[str, Tensor]:
    """Zeros, on vLLM's current device. The codes come first."""
    sizes = [experts * math.prod(slot.shape) * slot.dtype.itemsize for slot in slots.values()]
    *starts, end = itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
    memory = torch.zeros(-(-max(end, least_bytes) // _ALIGNMENT) * _ALIGNMENT, dtype=torch.uint8)
    return {
        role: memory[start : start + size].view(slot.dtype).view(experts, *slot.shape)
        for (role, slot), start, size in zip(slots.items(), starts, sizes, strict=True)
    }


def _take_over(loaded: dict[str, Tensor], packed: Tensor) -> None:
    """The codes become the packed matrix. The others become empty, but stay where a direct reload will look."""
    codes = loaded["codes"]
    memory = codes.untyped_storage()
    # Offloading and a layerwise reload give each parameter memory of its own, which is too small.
    if memory.nbytes() >= packed.nbytes and not codes.storage_offset():
        packed = packed.new_empty(0).set_(memory, 0, packed.shape, packed.stride()).copy_(packed)
    for parameter in loaded.values():
        if parameter is codes:
            parameter.data = packed
        elif parameter.untyped_storage().data_ptr() == memory.data_ptr():
            parameter.data = parameter.data[:0]
        else:
            parameter.data = parameter.data[:0].clone()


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
