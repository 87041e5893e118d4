"""Checking and packing a layer's three projections, for `Experts` or for an engine."""

from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.api.arguments import Dtypes
from tetrad.api.layer import LayerRunner
from tetrad.backends.operations import Layer
from tetrad.formats.base import Scheme
from tetrad.formats.catalog import check_meets, layer_scheme_name
from tetrad.formats.inputs import UNQUANTIZED, InputKind
from tetrad.formats.weight import QuantizedWeight, format_of
from tetrad.formats.widening import describe, in_one_format
from tetrad.packing import packer
from tetrad.packing.packer import Projection
from tetrad.specs import checks
from tetrad.specs.activations import Activation
from tetrad.specs.dtypes import FLOATS, SIXTEEN_BITS, check_dtype


class LayerWeights(NamedTuple):
    """As `Experts` takes them."""

    gate: QuantizedWeight | None
    up: QuantizedWeight
    down: QuantizedWeight
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class PackedLayer(NamedTuple):
    runner: LayerRunner
    gate_up: Tensor  # both uint8 [experts, bytes]
    down: Tensor


class _Gemms(NamedTuple):
    """The projections of each."""

    gate_up: list[Projection]
    down: list[Projection]


def pack_layer(
    weights: LayerWeights,
    activation: Activation,
    *,
    input_kind: InputKind = UNQUANTIZED,
    batch_invariant: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    gathered: bool = False,
) -> PackedLayer:
    """The options are those of `Experts`. With `gathered`, each call must bring input_columns."""
    check_dtype(dtype)
    gemms = _checked_gemms(weights, gathered, input_kind)
    first, second = _schemes(gemms, input_kind)
    layer = Layer(
        experts=weights.up.shape[0],
        gate_up=packer.layout_for(gemms.gate_up, first),
        down=packer.layout_for(gemms.down, second),
        activation=activation,
        input_kind=input_kind,
        batch_invariant=bool(batch_invariant),
        gathered=gathered,
    )
    device = weights.up.device if device is None else device
    gate_up = packer.allocate(gemms.gate_up, layer.gate_up, device)
    down = packer.allocate(gemms.down, layer.down, device)
    return _fill(gemms, layer, SIXTEEN_BITS if dtype is None else (dtype,), gate_up, down)


def repack_layer(weights: LayerWeights, packed: PackedLayer) -> PackedLayer:
    """Into the same tensors. The result has a new runner. On an error nothing changes."""
    layer = packed.runner.layer
    gemms = _checked_gemms(weights, layer.gathered, layer.input_kind)
    for name, w, shape in (
        ("up", weights.up, (layer.experts, layer.intermediate, layer.gate_up.k)),
        ("down", weights.down, (layer.experts, layer.hidden, layer.intermediate)),
    ):
        if w.shape != shape:
            raise ValueError(f"{name} must have this layer's shape {list(shape)}, got {list(w.shape)}")
    if (given := _schemes(gemms, layer.input_kind)) != layer.schemes:
        held = layer_scheme_name(*layer.schemes)
        raise ValueError(f"gate, up and down are {layer_scheme_name(*given)}, but this layer holds {held}")
    if (weights.gate is not None) != layer.activation.gated:
        raise ValueError("gate must be None exactly if the layer was built without one")
    for projections, layout in (gemms.gate_up, layer.gate_up), (gemms.down, layer.down):
        if packer.layout_for(projections, layout.scheme).has_bias != layout.has_bias:
            raise ValueError("gate_bias, up_bias and down_bias must be given for the same projections as at first")
    filled = _fill(gemms, layer, packed.runner.dtypes, packed.gate_up, packed.down)
    if torch.float16 in packed.runner.dtypes:
        packer.warn_of_new_fp16_fault(packed.runner.fp16_fault, filled.runner.fp16_fault, packed.down.device)
    return filled


def unpack_layer(packed: PackedLayer) -> dict[str, tuple[QuantizedWeight, Tensor | None]]:
    """Each projection's values and bias, by its name in LayerWeights."""
    layer = packed.runner.layer
    first = ("gate", "up") if layer.activation.gated else ("up",)
    both = packer.unpack(layer.gate_up, packed.gate_up, len(first)) + packer.unpack(layer.down, packed.down, 1)
    return dict(zip((*first, "down"), both, strict=True))


def _fill(gemms: _Gemms, layer: Layer, dtypes: Dtypes, gate_up: Tensor, down: Tensor) -> PackedLayer:
    """Whatever can fail does so before the first write."""
    gate_up_fault = packer.check_values(gemms.gate_up, layer.gate_up.scheme)
    down_fault = packer.check_values(gemms.down, layer.down.scheme)
    runner = LayerRunner(layer, dtypes, gate_up_fault or down_fault)
    packer.write(gemms.gate_up, layer.gate_up, gate_up)
    packer.write(gemms.down, layer.down, down)
    return PackedLayer(runner, gate_up, down)


def _schemes(gemms: _Gemms, input_kind: InputKind) -> tuple[Scheme, Scheme]:
    """GEMMs of one format share a scheme, and so a decoder: a kernel with two takes twice as long to compile."""
    if describe(gemms.gate_up[0].weight) == describe(gemms.down[0].weight):
        shared = packer.choose_scheme([*gemms.gate_up, *gemms.down], input_kind)
        return shared, shared
    return packer.choose_scheme(gemms.gate_up, input_kind), packer.choose_scheme(gemms.down, input_kind)


def _check_one_format(projections: list[Projection], input_kind: InputKind) -> None:
    first = projections[0]
    for name, w, _ in projections:
        check_meets(input_kind, format_of(w), name)
        if describe(w) != describe(first.weight):
            raise ValueError(
                f"{name} is {describe(w)}, but {first.name} is {describe(first.weight)}; "
                "with input_format, a layer has one format"
            )


def _in_one_format(gate_up: list[Projection]) -> list[Projection]:
    weights = in_one_format([each.weight for each in gate_up])
    if weights is None:
        found = " and ".join(f"{name} is {describe(w)}" for name, w, _ in gate_up)
        raise ValueError(f"{found}, but no one format holds both exactly; give them one type of scales")
    return [each._replace(weight=w) for each, w in zip(gate_up, weights, strict=True)]


def _checked_gemms(weights: LayerWeights, gathered: bool, input_kind: InputKind) -> _Gemms:
    up = weights.up
    checks.instance("up", up, QuantizedWeight)
    if len(up.shape) != 3:
        raise ValueError(f"up must have shape [experts, intermediate, hidden], got {list(up.shape)}")
    if weights.gate is None and weights.gate_bias is not None:
        raise ValueError("gate_bias is given, but gate is None")
    checks.instance("down", weights.down, QuantizedWeight)
    experts, intermediate, columns = up.shape
    hidden = weights.down.shape[-2] if gathered else columns

    def checked(name: str, weight: QuantizedWeight, bias: Tensor | None, n: int, k: int) -> Projection:
        checks.instance(name, weight, QuantizedWeight)
        if weight.shape != (experts, n, k):
            raise ValueError(f"{name} must have shape {[experts, n, k]} to match up, got {list(weight.shape)}")
        if weight.device != up.device:
            raise ValueError(f"{name} is on device {weight.device}, but up is on {up.device}")
        if bias is not None:
            checks.tensor(f"{name}_bias", bias, FLOATS, (experts, n))
        return Projection(name, weight, bias)

    gate = [] if weights.gate is None else [checked("gate", weights.gate, weights.gate_bias, intermediate, columns)]
    gate_up = [*gate, checked("up", up, weights.up_bias, intermediate, columns)]
    down = [checked("down", weights.down, weights.down_bias, hidden, intermediate)]
    if input_kind.quantizes:
        _check_one_format(gate_up + down, input_kind)
    return _Gemms(_in_one_format(gate_up), down)
