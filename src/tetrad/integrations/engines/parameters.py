"""The parameters of an engine's expert layer, from their creation to their packing. Its two GEMMs are w13 and w2."""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn

from tetrad.api.layer_weights import PackedLayer, pack_layer
from tetrad.formats import catalog, inputs
from tetrad.formats.base import WHOLE_ROW
from tetrad.formats.inputs import InputKind
from tetrad.integrations.engines import memory, sources
from tetrad.integrations.engines.sources import GPT_OSS, ParameterSpec, Source
from tetrad.packing.layout import Layout
from tetrad.specs.activations import Activation
from tetrad.specs.sizes import round_up

ByRole = dict[str, Any]  # parameters, with the attributes that engines put on them


def input_kind() -> InputKind:
    """What the user asks the plugins to make of activations."""
    name = os.environ.get("TETRAD_INPUT_FORMAT", "").strip().lower()
    if name and name not in inputs.NAMES:
        raise ValueError(f"TETRAD_INPUT_FORMAT must be empty or one of {', '.join(inputs.NAMES)}, got {name!r}")
    return inputs.kind_named(name or None)


class LayerParameters:
    """For a rank that has `share` of the intermediate. `bias_suffix` is given if the layer has biases."""

    def __init__(self, source: Source, share: int, gated: bool, dtype: torch.dtype, bias_suffix: str | None) -> None:
        self.source, self._gated, self._dtype, self._bias_suffix = source, gated, dtype, bias_suffix
        # gpt-oss deals out whole groups, so its last rank may be short.
        self.share = round_up(share, source.scheme.group) if source.writer == GPT_OSS else share
        # A rank's share of down may cut its groups. Their scales are then repeated as they load, which is exact.
        self._sources = {"w13": source, "w2": source}
        if source.scheme.group != WHOLE_ROW:
            group = math.gcd(source.scheme.group, max(source.scheme.format.group_sizes))
            self._sources = {"w13": source.in_groups_of(group), "w2": source.in_groups_of(math.gcd(group, self.share))}
        self._input_kind = input_kind()
        catalog.check_meets(self._input_kind, source.scheme.format, "with TETRAD_INPUT_FORMAT set, the checkpoint")
        self.scheme = self._input_kind.fastest_order(self._sources["w2"].scheme)
        self.names: dict[str, dict[str, str]] = {}  # by GEMM and role
        self._hidden = 0

    def describe(self) -> str:
        activations = self._input_kind.name or str(self._dtype).removeprefix("torch.")
        return f"{self.source.writer} checkpoint, format {self.scheme.name}, {activations} activations"

    def create(self, layer: nn.Module, experts: int, hidden: int) -> dict[str, ByRole]:
        """Registers them, with the attributes that tell both engines' loaders how to cut a tensor."""
        halves, has_bias, self._hidden = 1 + self._gated, self._bias_suffix is not None, hidden
        for gemm, n, k, projections in ("w13", halves * self.share, hidden, halves), ("w2", hidden, self.share, None):
            source = self._sources[gemm]
            specs = sources.parameter_specs(source, n, k, projections)
            if self._bias_suffix is not None:
                specs["bias"] = ParameterSpec(self._bias_suffix, (n,), self._dtype, "channel")
            self.names[gemm] = {role: f"{gemm}_{spec.suffix}" for role, spec in specs.items()}
            packed_bytes = experts * Layout(self.scheme, n, k, has_bias).expert_bytes
            for role, tensor in memory.allocate_views(specs, experts, packed_bytes).items():
                parameter: Any = nn.Parameter(tensor, requires_grad=False)
                parameter.quant_method = specs[role].split
                parameter.is_transposed = source.transposed and role != "bias"
                is_cut = role in ("scales", "zeros") and source != self.source
                parameter.group_repeats = self.source.scheme.group // source.scheme.group if is_cut else 1
                layer.register_parameter(self.names[gemm][role], parameter)
        return self.of(layer)

    def of(self, layer: nn.Module) -> dict[str, ByRole]:
        """Engines may have replaced them since."""
        return {gemm: {role: getattr(layer, name) for role, name in own.items()} for gemm, own in self.names.items()}

    def pack(self, layer: Any, activation: Activation, batch_invariant: bool) -> PackedLayer:
        """From the filled parameters, which it leaves as they are."""
        gate_up, down = ({role: each.data for role, each in own.items()} for own in self.of(layer).values())
        try:
            weights = sources.read_layer(self.source, gate_up, down, self._hidden, self.share, self._gated)
            return pack_layer(
                weights, activation, input_kind=self._input_kind, dtype=self._dtype, batch_invariant=batch_invariant
            )
        except ValueError as error:
            raise ValueError(f"Tetrad cannot load {layer.layer_name}: {error}") from error


def in_its_groups(parameter: Any, loaded: Tensor) -> Tensor:
    """A checkpoint's tensor for this parameter, whose groups may be smaller."""
    if parameter.group_repeats == 1:
        return loaded
    return loaded.repeat_interleave(parameter.group_repeats, -2 if parameter.is_transposed else -1)
