"""A layer as an engine loads it: gpt-oss in its own form, and any other as compressed-tensors."""

import functools
import math
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tetrad.bench.cases import Case
from tetrad.bench.workloads import Model
from tetrad.checkpoints.writer import matrices, settings
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.weight import format_of, matrices_of
from tetrad.specs import activations

PREFIX = "model.layers.0.mlp.experts"
_SHARDS = {"gate": "w1", "up": "w3", "down": "w2"}
_GEMMS = {"gate": "w13", "up": "w13", "down": "w2"}


class Loaded(NamedTuple):
    """One call of a parameter's weight loader."""

    parameter: str
    tensor: Tensor
    shard: str
    expert: int


class AsCheckpoint:
    def __init__(self, model: Model, rival: str) -> None:
        activation, has_bias = model.activation, any(name.endswith("_bias") for name in model.options)
        self.is_gpt_oss = activation == activations.resolve("gpt_oss_swiglu", True) and format_of(model.up) is MXFP4
        is_known = has_bias if self.is_gpt_oss else activation.name == "silu" and not has_bias
        if model.gate is None or not is_known or "input_columns" in model.options:
            raise ValueError(f"--against {rival} needs gpt-oss's layer, or SwiGLU without biases on groups in order")
        self.swiglu_limit = activation.limit if math.isfinite(activation.limit) else None
        self._weights, self._options = {"gate": model.gate, "up": model.up, "down": model.down}, model.options

    def quantization_config(self) -> dict[str, Any]:
        if self.is_gpt_oss:
            return dict(settings.GPT_OSS)
        kinds = {f"{PREFIX}.0.{name}_proj": matrices.Kind.of(name, w) for name, w in self._weights.items()}
        return settings.compressed_tensors(kinds, [])

    def tensors(self) -> Iterator[Loaded]:
        for name, stack in self._weights.items():
            for expert, matrix in enumerate(matrices_of(stack)):
                for suffix, tensor in matrices.tensors_of(matrix).items():
                    yield Loaded(f"{_GEMMS[name]}_{suffix}", tensor, _SHARDS[name], expert)

    def gpt_oss_stacks(self, bias_suffix: str) -> Iterator[tuple[str, Tensor]]:
        """By parameter, for all experts. The rows of gate and up alternate."""
        by_projection = {
            name: {"weight": w.codes, "weight_scale": w.scales, bias_suffix: self._options[f"{name}_bias"].bfloat16()}
            for name, w in self._weights.items()
        }
        for suffix, down in by_projection["down"].items():
            yield (
                f"w13_{suffix}",
                torch.stack([by_projection[name][suffix] for name in ("gate", "up")], 2).flatten(1, 2),
            )
            yield f"w2_{suffix}", down


def runs_as_a_layer(case: Case) -> bool:
    """An engine's layer selects its own experts, among those of its ranks, and there is one."""
    return case.form == "layer" and case.start == "logits" and case.ranks == 1


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def rendezvous(engine: str) -> str:
    """For a process group of one."""
    return f"file://{_scratch().name}/{engine}"
