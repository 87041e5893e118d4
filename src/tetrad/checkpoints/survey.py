"""What a checkpoint's expert layers would load as, from its headers alone.

The readers run as usual on one expert of each kind of layer, but on made-up tensors of the right types and shapes.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tetrad.api.layer_weights import LayerWeights, pack_layer
from tetrad.backends.operations import Layer
from tetrad.checkpoints import architectures, formula, names, shares
from tetrad.checkpoints.readers import methods, projections
from tetrad.checkpoints.readers.module import Module, Settings
from tetrad.checkpoints.storage.checkpoint import StoredCheckpoint
from tetrad.specs import activations

_MIDDLE_CODES = {4: 0x88888888 - (1 << 32), 8: 0x80808080 - (1 << 32)}  # an int32 of them, by their bits


@dataclass(frozen=True)
class Experts:
    """One layer's."""

    count: int
    intermediate: int
    on_the_rank: Layer


@dataclass
class Kind:
    """Layers that are alike."""

    experts: Experts | None
    refusal: str | None = None  # why `load_experts` does not load them
    numbers: list[int] = field(default_factory=list)


def survey(stored: StoredCheckpoint, ep: int, tp: int) -> list[Kind]:
    """For the first of `ep` and of `tp` ranks, which has the largest share."""
    shares.check_split("ep", (0, ep))
    shares.check_split("tp", (0, tp))
    checkpoint = _MadeUp(stored)
    kinds: dict[Hashable, Kind] = {}
    for number in names.expert_layers(checkpoint):
        try:
            modules, activation = _find(checkpoint, number)
            key: Hashable = activation, len(modules["up"]), _outlines(checkpoint, number)
            if key not in kinds:
                kinds[key] = _kind(checkpoint, modules, activation, ep, tp)
        except ValueError as error:
            kinds.setdefault(key := str(error), Kind(None, str(error)))
        kinds[key].numbers.append(number)
    return list(kinds.values())


class _MadeUp:
    """A Checkpoint with the headers of another, and values that say nothing beyond its config."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.source, self.contents, self.unanswered = stored.source, stored.contents, stored.unanswered
        self.shape, self.block_type, self.outline = stored.shape, stored.block_type, stored.outline
        self.known: dict[str, list[int]] = {}  # values that follow from shapes

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        dtype, shape = self.outline(name)
        shape = shape if index is None else shape[1:]
        if name in self.known:
            return torch.tensor(self.known[name], dtype=dtype)
        if dtype == torch.float4_e2m1fn_x2:
            return torch.zeros(shape, dtype=torch.uint8).view(dtype)
        return torch.full(shape, self._value(name, dtype), dtype=dtype)

    def _value(self, name: str, dtype: torch.dtype) -> int:
        if name.endswith("g_idx"):
            return -1
        settings = Settings.of(self.contents)
        is_symmetric = True in (settings.anywhere("sym") or [settings.get("quant_method") != "awq"])
        if name.endswith("qzeros") and is_symmetric:
            bits = 32 * self.shape(name)[-1] // self.shape(name.removesuffix("qzeros") + "scales")[-1]
            return _MIDDLE_CODES.get(bits, 0)
        return int(dtype.is_floating_point)


def _find(checkpoint: _MadeUp, number: int) -> tuple[dict[str, list[Module]], activations.Activation]:
    found = names.of_layer(checkpoint, number)
    architecture = architectures.identify(checkpoint.contents, (each.name for each in found.tensors))
    methods.check(checkpoint)
    if found.others:
        raise ValueError("each expert has a step that `Experts` does not have; use from_pretrained")
    options = formula.activation_options(checkpoint, architecture, number, None)
    modules = names.find_projections(checkpoint, number, found.tensors, architecture)
    return modules, activations.resolve(gated="gate" in modules, **options)


def _outlines(checkpoint: _MadeUp, number: int) -> Hashable:
    first = (each for each in names.of_layer(checkpoint, number).tensors if not each.expert)
    return frozenset(
        (
            each.projection,
            each.name.removeprefix(each.prefix),
            checkpoint.outline(each.name),
            checkpoint.block_type(each.name),
        )
        for each in first
    )


def _kind(
    checkpoint: _MadeUp, modules: dict[str, list[Module]], activation: activations.Activation, ep: int, tp: int
) -> Kind:
    count, first = len(modules["up"]), {role: each[:1] for role, each in modules.items()}
    local_count = len(shares.share("ep", (0, ep), count, "experts"))
    _infer_weight_shapes(checkpoint, {role: each[0] for role, each in first.items()})
    try:
        read = projections.read_layer(first, None)
        weights = shares.assemble(read, (0, tp))
    except ValueError as error:
        return Kind(None, str(error))
    layer = pack_layer(LayerWeights(**weights), activation).runner.layer
    return Kind(Experts(count, read["down"][0].weight.shape[1], layer._replace(experts=local_count)))


def _infer_weight_shapes(checkpoint: _MadeUp, modules: dict[str, Module]) -> None:
    """compressed-tensors states each matrix's shape in a tensor, since its words do not show the width of a code."""

    def rows(module: Module) -> int:
        return checkpoint.shape(module.name("weight_packed" if module.has("weight_packed") else "weight"))[-2]

    for role, module in modules.items():
        if module.has("weight_shape") and module.has("weight_packed"):
            other = modules["up" if role == "down" else "down"]
            checkpoint.known[module.name("weight_shape")] = [
                rows(module),
                rows(other) // (1 + (other.half is not None)),
            ]
