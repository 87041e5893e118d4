"""The parameters of an engine's expert layer, from their creation to their packing. Its two GEMMs are w13 and w2."""

import os
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import nn

from tetrad.api.layer_weights import PackedLayer, pack_layer
from tetrad.formats import catalog, inputs
from tetrad.formats.base import WHOLE_ROW, Scheme
from tetrad.formats.inputs import InputKind
from tetrad.formats.mxfp4 import MXFP4
from tetrad.integrations.engines import memory, sources
from tetrad.integrations.engines.intake import HIDDEN, INTERMEDIATE, Axis, ImpliedSizes, Intake, Padding
from tetrad.integrations.engines.sources import GPT_OSS, ParameterSpec, Source
from tetrad.packing.layout import Layout
from tetrad.packing.packer import shared_group
from tetrad.specs.activations import Activation

ByRole = dict[str, Any]  # parameters, with the attributes that engines put on them
_BY_GROUP = "scales", "zeros"


def input_kind() -> InputKind:
    """What the user asks the plugins to make of activations."""
    name = os.environ.get("TETRAD_INPUT_FORMAT", "").strip().lower()
    if name and name not in inputs.NAMES:
        raise ValueError(f"TETRAD_INPUT_FORMAT must be empty or one of {', '.join(inputs.NAMES)}, got {name!r}")
    return inputs.kind_named(name or None)


class EngineLayer(NamedTuple):
    """As the engine has planned it."""

    name: str
    hidden: int
    share: int  # a rank's part of the intermediate size
    ranks: int  # that share it
    gated: bool
    dtype: torch.dtype
    bias_suffix: str | None  # None without biases


class _Gemm(NamedTuple):
    stored: Source  # in the checkpoint
    source: Source  # in the parameters, whose groups may be smaller
    sizes: tuple[str, str]  # which of the layer's sizes its rows and its columns have
    rows: int  # of one projection
    columns: int
    projections: int


class LayerParameters:
    def __init__(self, source: Source, layer: EngineLayer) -> None:
        self.source, self._layer, self.share = source, layer, source.padded(layer.share)
        self._input_kind = input_kind()
        for own in source.gemms:
            catalog.check_meets(self._input_kind, own.scheme.format, "with TETRAD_INPUT_FORMAT set, the checkpoint")
        self._implied_sizes = ImpliedSizes(layer.name)
        self.names: dict[str, dict[str, str]] = {}  # by GEMM and role

    def describe(self) -> str:
        activations = self._input_kind.name or str(self._layer.dtype).removeprefix("torch.")
        format = catalog.layer_scheme_name(*self._packed_schemes())
        return f"{self.source.writer} checkpoint, format {format}, {activations} activations"

    def create(self, module: nn.Module, experts: int, hidden: int) -> dict[str, ByRole]:
        """Registers them, with the attributes that tell both engines' loaders how to cut a tensor."""
        layer = self._layer = self._layer._replace(hidden=hidden)  # an all-to-all may have rounded it up
        for (name, gemm), scheme in zip(self._gemms().items(), self._packed_schemes(), strict=True):
            n, k = gemm.projections * gemm.rows, gemm.columns
            specs = sources.parameter_specs(gemm.source, n, k, gemm.projections if name == "w13" else None)
            if layer.bias_suffix is not None:
                specs["bias"] = ParameterSpec(layer.bias_suffix, (n,), layer.dtype, "channel")
            self.names[name] = {role: f"{name}_{spec.suffix}" for role, spec in specs.items()}
            packed_bytes = experts * Layout(scheme, n, k, "bias" in specs).expert_bytes
            for role, tensor in memory.allocate_views(specs, experts, packed_bytes).items():
                parameter: Any = nn.Parameter(tensor, requires_grad=False)
                parameter.quant_method = specs[role].split
                parameter.is_transposed = gemm.source.transposed and role != "bias"
                parameter.intake = self._intake(gemm, role, specs[role])
                module.register_parameter(self.names[name][role], parameter)
        return self.of(module)

    def of(self, module: nn.Module) -> dict[str, ByRole]:
        """Engines may have replaced them since."""
        return {gemm: {role: getattr(module, name) for role, name in own.items()} for gemm, own in self.names.items()}

    def pack(self, module: nn.Module, activation: Activation, batch_invariant: bool) -> PackedLayer:
        """From the filled parameters, which it leaves as they are."""
        layer = self._layer
        gate_up, down = ({role: each.data for role, each in own.items()} for own in self.of(module).values())
        try:
            weights = sources.read_layer(self.source, gate_up, down, layer.hidden, self.share, layer.gated)
            return pack_layer(
                weights, activation, input_kind=self._input_kind, dtype=layer.dtype, batch_invariant=batch_invariant
            )
        except ValueError as error:
            raise ValueError(f"Tetrad cannot load {layer.name}: {error}") from error

    def _gemms(self) -> dict[str, _Gemm]:
        """A rank's share of down may cut its groups. Their scales are then repeated as they load, which is exact."""
        (first, second), hidden, share = self.source.gemms, self._layer.hidden, self.share
        return {
            "w13": _Gemm(first, first.cut_at(hidden), (INTERMEDIATE, HIDDEN), share, hidden, 1 + self._layer.gated),
            "w2": _Gemm(second, second.cut_at(share), (HIDDEN, INTERMEDIATE), hidden, share, 1),
        }

    def _packed_schemes(self) -> tuple[Scheme, Scheme]:
        """Those that `pack_layer` will choose."""

        def shared_by(*gemms: _Gemm) -> Scheme:
            schemes = [gemm.source.scheme for gemm in gemms]
            groups = [(gemm.source.scheme.group or gemm.columns, gemm.columns) for gemm in gemms]
            group, zeros = shared_group(schemes[0].format, groups), any(scheme.zeros for scheme in schemes)
            return self._input_kind.fastest_order(schemes[0]._replace(group=group, zeros=zeros))

        first, second = self._gemms().values()
        if first.source.scheme.format is second.source.scheme.format:
            return shared_by(first, second), shared_by(first, second)
        return shared_by(first), shared_by(second)

    def _intake(self, gemm: _Gemm, role: str, spec: ParameterSpec) -> Intake:
        intake, scheme = Intake(self._implied_sizes), gemm.source.scheme
        if spec.split == "tensor" or gemm.source.writer == GPT_OSS:  # gpt-oss has a loader of its own
            return intake
        row_dim, column_dim = (-1, -2) if gemm.source.transposed or role == "bias" else (-2, -1)
        has_groups = role in _BY_GROUP and scheme.group != WHOLE_ROW
        repeats = gemm.stored.scheme.group // scheme.group if has_groups else 1
        lengths = {row_dim: spec.shape[row_dim] // gemm.projections}  # of one projection on this rank
        axes = [Axis(row_dim, gemm.sizes[0], Fraction(gemm.rows, lengths[row_dim]))]
        if role == "codes" or has_groups:
            lengths[column_dim] = spec.shape[column_dim]
            axes.append(Axis(column_dim, gemm.sizes[1], Fraction(gemm.columns * repeats, lengths[column_dim])))
        for axis in axes:
            if axis.size == INTERMEDIATE and self.share != self._layer.share:
                intake = intake._replace(padding=Padding(axis.dim, self._layer.ranks * lengths[axis.dim]))
        if role == "scales":  # ModelOpt's may hold the rows of both gate and up
            del axes[0]
        holds_exponents = role == "scales" and scheme.format is MXFP4
        return intake._replace(
            axes=tuple(axes), holds_exponents=holds_exponents, group_dim=column_dim, group_repeats=repeats
        )
