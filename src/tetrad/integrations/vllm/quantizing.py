"""TETRAD_QUANTIZE: rounding a 16-bit model's experts as they load, one matrix at a time."""

import os
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from tetrad.formats.base import Scheme
from tetrad.formats.catalog import rounded_format_named
from tetrad.formats.rounding import quantize
from tetrad.integrations.engines.sources import ROUNDED, Source
from tetrad.integrations.vllm.method import TetradMethod


def source_asked_for(dtype: torch.dtype) -> Source | None:
    if not (name := os.environ.get("TETRAD_QUANTIZE", "").strip().lower()):
        return None
    format = rounded_format_named(name, "TETRAD_QUANTIZE")
    fp16_scales = dtype == torch.float16 and dtype in format.scale_dtypes
    return Source(ROUNDED, Scheme(format, format.group_sizes[0], fp16_scales=fp16_scales))


class TetradQuantizingMethod(TetradMethod):
    """The checkpoint has only each GEMM's `weight`, which fills the scales too."""

    def create_weights(self, layer: Any, *arguments: Any, **attributes: Any) -> None:
        super().create_weights(layer, *arguments, **attributes)
        for parameters in self._parameters.of(layer).values():
            parameters["codes"].weight_loader = MethodType(_round_and_load, layer)

    def tensors_of(self, gemm: str, matrix: Tensor) -> dict[str, Tensor]:
        """By parameter, as a quantized checkpoint would have them."""
        names, scheme = self._parameters.names[gemm], self.source.scheme
        w = quantize(matrix.to(self.moe.device, self.moe.in_dtype), scheme.format.name)
        tensors = {"codes": w.codes.view(torch.int32) if "shape" in names else w.codes, "scales": w.scales}
        if w.global_scale is not None:
            tensors["global"] = w.global_scale[0]
        return {names[role]: tensor for role, tensor in tensors.items()}


def _round_and_load(
    layer: Any,
    param: Any,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> Any:
    if layer.quant_method.moe_kernel is not None:
        raise RuntimeError(f"{layer.layer_name} was quantized by TETRAD_QUANTIZE, and its weights cannot be reloaded")
    is_local = layer._map_global_expert_id_to_local_expert_id(expert_id) != -1
    if is_local:
        if loaded_weight.ndim != 2:
            raise ValueError(f"TETRAD_QUANTIZE needs one expert at a time, but this model loads all of {weight_name}")
        for name, tensor in layer.quant_method.tensors_of("w2" if shard_id == "w2" else "w13", loaded_weight).items():
            parameter = getattr(layer, name)
            layer.weight_loader(parameter, parameter.intake.fitted(tensor, name), name, shard_id, expert_id)
    return is_local if return_success else None


_round_and_load.supports_moe_loading = True  # type: ignore[attr-defined]
