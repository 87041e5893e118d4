"""A model's quantized matrices under the names that other programs load, and what those programs get wrong."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tetrad.checkpoints import architectures
from tetrad.checkpoints.writer import matrices, settings
from tetrad.checkpoints.writer.matrices import Kind
from tetrad.formats.base import Format
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.formats.weight import QuantizedWeight, format_of

_MISREAD: dict[Format, list[str]] = {
    NVFP4: ["transformers loads NVFP4 experts without complaint, but computes wrong results with them"],
    MXFP4: [
        "vLLM on Blackwell quantizes the activations of MXFP4 experts too, whatever the config says",
        "SGLang takes MXFP4 experts in this form only for some models, and not for Qwen3",
    ],
}
_LEFT_RANDOM = "transformers does not read this model's experts one by one, and leaves them random"
_GPT_OSS = "vLLM, SGLang and transformers load gpt-oss only in MXFP4, and with nothing else quantized"
_TWO_GLOBAL_SCALES = (
    "gate and up have different global scales, so vLLM uses the gate's for both, and SGLang raises; "
    "`tetrad quantize` gives them one"
)
_MIXED_LAYER = "vLLM and SGLang take only one format for an expert's three matrices"
_ROUNDED_GLOBAL_SCALES = "the form holds a global scale's reciprocal in FP32, so some come back with another last bit"


class Place(NamedTuple):
    """Of one expert's projection in the source checkpoint."""

    prefix: str
    in_stack: int | None  # its number, if the tensors stack all experts

    def per_expert(self, role: str) -> str:
        """The name of its module. Servers take quantized experts only one by one."""
        if self.in_stack is None:
            owner, _, name = self.prefix.rpartition(".")
            return f"{owner}.{role}_proj" if name == "gate_up_proj" else self.prefix
        block = re.sub(r"(\.experts)?\.\w+$", "", self.prefix)
        return f"{block}.experts.{self.in_stack}.{role}_proj"


class ExpertMatrix(NamedTuple):
    place: Place
    weight: QuantizedWeight  # [N, K]
    bias: Tensor | None


class Writer:
    """Gives each matrix's tensors on the CPU, and at the end the config for them all."""

    def __init__(self, model_types: list[str], has_dense_matrices: bool = False) -> None:
        self._is_gpt_oss = any(architectures.by_name(each) is architectures.GPT_OSS for each in model_types)
        self._is_left_random = not any(map(_transformers_joins_experts, model_types))
        self._may_stack = self._is_gpt_oss and not has_dense_matrices
        self._kinds: dict[str, Kind] = {}
        self._caveats: list[str] = []

    def dense(self, module: str, weight: QuantizedWeight, bias: Tensor | None) -> dict[str, Tensor]:
        self._kinds[module] = Kind.of(module, weight)
        if weight.global_scale is not None and matrices.storable(weight.global_scale) != weight.global_scale:
            self._note(_ROUNDED_GLOBAL_SCALES)
        tensors = matrices.tensors_of(weight) | ({} if bias is None else {"bias": bias})
        return {f"{module}.{suffix}": _own_copy(tensor) for suffix, tensor in tensors.items()}

    def experts(self, by_role: dict[str, list[ExpertMatrix]]) -> dict[str, Tensor]:
        """Gate comes with up, and the experts of one stack come together."""
        first = next(iter(by_role.values()))[0]
        formats = list(dict.fromkeys(format_of(own[0].weight) for own in by_role.values()))
        if self._may_stack and formats == [MXFP4] and first.place.in_stack is not None:
            return _as_gpt_oss(by_role)
        for format in formats:
            self._note_readers(format)
        if len(formats) > 1:
            self._note(_MIXED_LAYER)
        for gate, up in zip(by_role.get("gate", ()), by_role.get("up", ()), strict=False):
            if gate.weight.global_scale != up.weight.global_scale:
                self._note(_TWO_GLOBAL_SCALES)
        tensors: dict[str, Tensor] = {}
        for role, own in by_role.items():
            for matrix in own:
                tensors |= self.dense(matrix.place.per_expert(role), matrix.weight, matrix.bias)
        return tensors

    def quantization_config(self, plain_names: Iterable[str]) -> dict[str, Any]:
        return settings.compressed_tensors(self._kinds, plain_names) if self._kinds else settings.GPT_OSS

    @property
    def caveats(self) -> list[str]:
        """Where a loader is known to misread what has been written."""
        return self._caveats

    def _note_readers(self, format: Format) -> None:
        if self._is_gpt_oss:
            self._note(_GPT_OSS)
        else:
            self._note(*_MISREAD.get(format, ()), *([_LEFT_RANDOM] if self._is_left_random else []))

    def _note(self, *caveats: str) -> None:
        self._caveats += [each for each in caveats if each not in self._caveats]


def _transformers_joins_experts(model_type: str) -> bool:
    conversions = get_checkpoint_conversion_mapping(model_type) or ()
    return any("experts.*" in pattern for each in conversions for pattern in each.source_patterns)


def _as_gpt_oss(by_role: dict[str, list[ExpertMatrix]]) -> dict[str, Tensor]:
    """Its loaders know only its own layout: stacks of all experts, in which the rows of gate and up alternate."""
    tensors = {}
    for roles in ("gate", "up"), ("down",):
        if roles[0] not in by_role:
            continue
        experts, prefix = list(zip(*(by_role[role] for role in roles), strict=True)), by_role[roles[0]][0].place.prefix
        codes = _stacked([[each.weight.codes for each in own] for own in experts])
        tensors[f"{prefix}_blocks"] = codes.unflatten(2, (-1, MXFP4.group_sizes[0] // 2))
        tensors[f"{prefix}_scales"] = _stacked([[each.weight.scales for each in own] for own in experts])
        if experts[0][0].bias is not None:
            tensors[f"{prefix}_bias"] = _stacked([[each.bias for each in own] for own in experts])
    return tensors


def _stacked(experts: list[list[Any]]) -> Tensor:
    return torch.stack([torch.stack(own, 1).flatten(0, 1).cpu() for own in experts])


def _own_copy(tensor: Tensor) -> Tensor:
    """safetensors takes no two views of one storage."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
