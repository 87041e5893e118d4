"""Rounding the experts of a checkpoint, as a converter for compressed-tensors' writer, which goes shard by shard."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from compressed_tensors.entrypoints.convert import Converter
from compressed_tensors.quantization import QuantizationConfig
from torch import Tensor
from tqdm import tqdm

from tetrad.checkpoints import architectures, names
from tetrad.checkpoints.readers import projections
from tetrad.checkpoints.readers.module import Module
from tetrad.checkpoints.storage.checkpoint import Checkpoint
from tetrad.checkpoints.storage.safetensors_files import Safetensors
from tetrad.checkpoints.writer.matrices import storable
from tetrad.checkpoints.writer.tensors import ExpertMatrix, Place, Writer
from tetrad.formats.rounding import Rounding
from tetrad.specs.dtypes import FLOATS


@dataclass
class LayerError:
    """Sums of squares, over all of a layer's expert matrices."""

    of_differences: float = 0
    of_weights: float = 0

    @property
    def relative(self) -> float:
        return math.sqrt(self.of_differences / self.of_weights) if self.of_weights else 0


@dataclass
class _Job:
    """What is rounded when one of the source's tensors comes by. For each expert, that is gate and up, or down."""

    layer: int
    experts: list[dict[str, Module]]


class ExpertRounder(Converter):
    """It checks every name and shape as it is made, before anything is written."""

    def __init__(self, checkpoint: Safetensors, rounding: Rounding, device: torch.device) -> None:
        self._folder, self._rounding, self._device = checkpoint.folder, rounding, device
        self._jobs: dict[str, _Job] = {}
        self._replaced: set[str] = set()
        for layer in names.expert_layers(checkpoint):
            self._plan(checkpoint, layer)
        self._plain_names = [name for name in checkpoint.contents.names if name not in self._replaced]
        self.writer = Writer(architectures.model_types(checkpoint.contents))
        self.errors: defaultdict[int, LayerError] = defaultdict(LayerError)
        total = sum(len(expert) for job in self._jobs.values() for expert in job.experts)
        self.progress = tqdm(total=total, desc="Quantizing", unit=" matrices")

    def _plan(self, checkpoint: Checkpoint, layer: int) -> None:
        found = names.of_layer(checkpoint, layer).tensors
        architecture = architectures.identify(checkpoint.contents, (each.name for each in found))
        modules = names.find_projections(checkpoint, layer, found, architecture)
        for roles in [role for role in modules if role != "down"], ["down"]:
            for own in zip(*(modules[role] for role in roles), strict=True):
                self._check(own)
                job = self._jobs.setdefault(own[-1].name("weight"), _Job(layer, []))
                job.experts.append(dict(zip(roles, own, strict=True)))
                self._replaced |= {module.name(suffix) for module in own for suffix in ("weight", "bias")}
        for each in found:
            if each.name not in self._replaced:
                raise ValueError(
                    f"{each.name} belongs to an expert's matrix, and would have no place once it is rounded"
                )

    def _check(self, together: tuple[Module, ...]) -> None:
        for module in together:
            if not projections.is_plain(module):
                raise ValueError(f"{module.prefix} is already quantized, and is never requantized")
            shape = module.tensor("weight", shape=tuple(together[0].tensor("weight", shape=(None, None)).shape)).shape
            try:
                self._rounding.group_for(shape[1])
            except ValueError as error:
                module.refuse("weight", f"cannot be quantized: {error}")

    def get_dependencies(self, weight_name: str) -> set[str]:
        """None, because a job finds its tensors in any shard by itself."""
        return set()

    def validate(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors

    def process(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        checkpoint = Safetensors(self._folder)  # a new one, so that no earlier shard stays mapped
        written = {name: tensor for name, tensor in tensors.items() if name not in self._replaced}
        for job in (self._jobs[name] for name in tensors if name in self._jobs):
            by_role = defaultdict(list)
            for expert in job.experts:
                modules = [replace(module, checkpoint=checkpoint) for module in expert.values()]
                for role, matrix in zip(expert, self._rounded(modules, self.errors[job.layer]), strict=True):
                    by_role[role].append(matrix)
            written |= self.writer.experts(by_role)
        return written

    def _rounded(self, together: list[Module], error: LayerError) -> list[ExpertMatrix]:
        stored = [module.tensor("weight") for module in together]
        values = [
            each[module.own_rows(len(each))].to(self._device) for module, each in zip(together, stored, strict=True)
        ]
        for module, each in zip(together, values, strict=True):
            module.check_finite("weight", each)
        matrices = []
        rounded = self._rounding.apply_together(values)
        for module, whole, given, weight in zip(together, stored, values, rounded, strict=True):
            if weight.global_scale is not None:
                weight = replace(weight, global_scale=storable(weight.global_scale))
            error.of_differences += _sum_of_squares(weight.dequantize(torch.float32) - given)
            error.of_weights += _sum_of_squares(given)
            bias = (
                module.tensor("bias", FLOATS, (len(whole),))[module.own_rows(len(whole))]
                if module.has("bias")
                else None
            )
            matrices.append(ExpertMatrix(Place(module.prefix, module.index), weight.to("cpu"), bias))
        self.progress.update(len(together))
        return matrices

    def update_config(self, config: QuantizationConfig | None) -> QuantizationConfig | None:
        stated = self.writer.quantization_config(self._plain_names)
        return QuantizationConfig.model_validate(stated) if "config_groups" in stated else None

    def update_model_config(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """gpt-oss's quantization_config is not of compressed-tensors, so it goes in here."""
        model_config.pop("transformers_weights", None)  # the result's files have the usual names
        return {"quantization_config": self.writer.quantization_config(self._plain_names)} | model_config


def _sum_of_squares(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2
