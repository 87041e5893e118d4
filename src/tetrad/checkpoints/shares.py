"""From the projections of a rank's experts to the weights of its `Experts`."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tetrad.checkpoints.readers.module import DAMAGED, RUNS
from tetrad.checkpoints.readers.projections import Projection
from tetrad.formats.base import Encoded
from tetrad.formats.weight import QuantizedWeight, encoded_of, format_of, regrouped, with_encoded
from tetrad.formats.widening import describe, in_one_format
from tetrad.specs import checks


def check_split(name: str, split: tuple[int, int]) -> None:
    if not isinstance(split, tuple | list) or len(split) != 2:
        raise TypeError(f"{name} must be a pair (rank, size), got {split!r}")
    checks.integer(f"the size in {name}", split[1], 1, 1 << 30)
    checks.integer(f"the rank in {name}", split[0], 0, split[1] - 1)


def share(name: str, split: tuple[int, int], count: int, what: str) -> range:
    """A rank's run of `count` things. As in vLLM, the first ranks take the remainder."""
    rank, size = split
    if size > count:
        way_out = f"give {'tp' if name == 'ep' else 'ep'} the other ranks"
        raise ValueError(f"the size in {name}, for {count} {what}, must be at most {count}, got {size}; {way_out}")
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def assemble(layer: dict[str, list[Projection]], tp: tuple[int, int]) -> dict[str, Any]:
    """The weights, biases and input_columns of `Experts`."""
    _check_agreement(layer)
    arguments: dict[str, Any] = {"gate": None}
    downs = _in_one_format({"down": layer["down"]})["down"]
    inputs = _in_one_format({name: each for name, each in layer.items() if name != "down"})
    features, unit = features_of(downs, tp)
    for name, projections in inputs.items():
        # Down's shuffled groups cost nothing: the features are computed in its order.
        own = [
            projection.rows(features if down.order is None else down.order[features])
            for projection, down in zip(projections, downs, strict=True)
        ]
        arguments |= {name: joined([each.weight for each in own]), f"{name}_bias": _biases(own)}
    arguments["down"] = joined([columns(down.weight, features, unit) for down in downs])
    arguments["down_bias"] = _biases(downs) if tp[0] == 0 else None  # the ranks' outputs are summed
    if any(each.order is not None for projections in inputs.values() for each in projections):
        arguments |= _shuffled_inputs(inputs, arguments)
    return {name: value for name, value in arguments.items() if value is not None or name == "gate"}


def _check_agreement(layer: dict[str, list[Projection]]) -> None:
    first = layer["up"][0]
    intermediate, hidden = first.weight.shape
    # Tensors that all contradict the settings are believed. One that does so alone is damaged.
    stated_groups = any(not each.unstated_groups and each.weight.scales.shape[1] > 1 for each in chain(*layer.values()))
    for name, projections in layer.items():
        shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        biased = any(each.bias is not None for each in projections)
        for each in projections:
            module = each.module
            if each.weight.shape != shape:
                problem = f"gives the shape {list(each.weight.shape)} as {each.weight.format}"
                module.refuse(
                    each.suffix, f"{problem}, but {first.module.name(first.suffix)} makes it {list(shape)}. {RUNS}"
                )
            if each.unstated_groups and stated_groups:
                module.refuse(each.scales_suffix, f"has a shape that fits no group_size of the config; {DAMAGED}")
            if biased and each.bias is None:
                module.refuse("bias", f"is missing, though other experts have one; {DAMAGED}")


def _in_one_format(by_role: dict[str, list[Projection]]) -> dict[str, list[Projection]]:
    """Those of one GEMM. GGUF's scales may be rounded for that, as they are where a block has two."""
    every = list(chain(*by_role.values()))
    first = every[0]
    is_gguf = first.suffix == "weight" and first.module.checkpoint.block_type(first.module.name("weight")) is not None
    weights = in_one_format([each.weight for each in every], may_round_scales=is_gguf)
    if weights is None:
        odd = next(each for each in every if describe(each.weight) != describe(first.weight))
        other = f"{first.module.name(first.scales_suffix)} to {describe(first.weight)}"
        way_out = "no one format holds both exactly, so use a copy that has one for all of these experts"
        odd.module.refuse(odd.scales_suffix, f"belongs to {describe(odd.weight)}, but {other}; {way_out}")
    widened = iter(weights)
    return {role: [replace(each, weight=next(widened)) for each in own] for role, own in by_role.items()}


def features_of(downs: list[Projection], tp: tuple[int, int]) -> tuple[slice, int]:
    """A rank's intermediate features, and the size of the groups in which they are dealt out."""
    intermediate = downs[0].weight.shape[1]
    unit = math.gcd(*(down.weight.group_size for down in downs))
    if unit == intermediate and tp[1] > 1:  # one scale for the whole row, which any part of it can keep
        unit = math.gcd(unit, 32)
    while intermediate // unit < tp[1] and unit % 64 == 0:  # both halves of a group keep its scale
        unit //= 2
    groups = share("tp", tp, intermediate // unit, f"groups of {unit} intermediate features")
    return slice(groups.start * unit, groups.stop * unit), unit


def columns(w: QuantizedWeight, features: slice, unit: int) -> QuantizedWeight:
    format = format_of(w)
    codes = w.codes[:, format.code_bytes(features.start) : format.code_bytes(features.stop)]
    if format.allows_whole_rows and w.scales.shape[1] == 1:
        return replace(w, codes=codes)
    groups = slice(features.start // unit, features.stop // unit)
    own = encoded_of(regrouped(w, unit)).map_groups(lambda tensor: tensor[:, groups])
    return with_encoded(w, own._replace(codes=codes))


def joined(matrices: list[QuantizedWeight], join: Callable[[list[Tensor]], Tensor] = torch.stack) -> QuantizedWeight:
    """Matrices as one stack; or with torch.cat, stacks as one."""
    format, group = matrices[0].format, math.gcd(*(w.group_size for w in matrices))
    matrices = [regrouped(w, group) for w in matrices]
    if any(w.zeros is not None for w in matrices):
        matrices = [replace(w, zeros=_zeros(w)) for w in matrices]
    codes, scales, zeros, offsets = Encoded.join([encoded_of(w) for w in matrices], join)
    global_scales = [w.global_scale for w in matrices if w.global_scale is not None]
    if not global_scales:
        return QuantizedWeight(codes, scales, format, zeros, offsets=offsets)
    pairs = zip(matrices, global_scales, strict=True)
    given = torch.cat([torch.zeros_like(own) if w.input_scale is None else w.input_scale for w, own in pairs])
    return QuantizedWeight(codes, scales, format, zeros, torch.cat(global_scales), given if given.any() else None)


def _zeros(w: QuantizedWeight) -> Tensor:
    return w.codes.new_full(w.scales.shape, format_of(w).default_zero or 0) if w.zeros is None else w.zeros


def _biases(projections: list[Projection]) -> Tensor | None:
    biases = [each.bias.float() for each in projections if each.bias is not None]
    return torch.stack(biases) if biases else None


def _shuffled_inputs(inputs: dict[str, list[Projection]], weights: dict[str, Any]) -> dict[str, Any]:
    in_place = torch.arange(weights["up"].shape[2])
    orders = [torch.stack([in_place if each.order is None else each.order for each in own]) for own in inputs.values()]
    if torch.equal(orders[0], orders[-1]):
        return {"input_columns": orders[0]}

    # Gate and up each get their own copy of x, and meet the other's with scales of zero.
    def widened(name: str, half: int) -> QuantizedWeight:
        w = regrouped(weights[name], math.gcd(weights["gate"].group_size, weights["up"].group_size))
        scales = torch.cat([w.scales * (half == 0), w.scales * (half == 1)], dim=2)
        zeros = None if w.zeros is None else w.zeros.repeat(1, 1, 2)
        return QuantizedWeight(w.codes.repeat(1, 1, 2), scales, w.format, zeros)

    return {"gate": widened("gate", 0), "up": widened("up", 1), "input_columns": torch.cat(orders, dim=1)}
