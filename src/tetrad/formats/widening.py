"""Bringing weights of different formats into one, so that a single GEMM can hold them all. No code loses a bit."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tetrad.formats.affine import AFFINE4, AFFINE8
from tetrad.formats.int4 import INT4
from tetrad.formats.int8 import INT8
from tetrad.formats.integer import Integer
from tetrad.formats.slices import parts, stacked
from tetrad.formats.weight import QuantizedWeight, format_of, rows_of


def describe(w: QuantizedWeight) -> str:
    """Weights with the same description need no widening."""
    return f"{w.format} with {w.scales.dtype} scales"


def in_one_format(weights: Sequence[QuantizedWeight], may_round_scales: bool = False) -> list[QuantizedWeight] | None:
    """The same values in the narrowest format that holds them all, or None if none does exactly."""
    if len(set(map(describe, weights))) == 1:
        return list(weights)
    target = _narrowest(weights)
    if target is None:
        return None
    scales = [_step_sizes(w) for w in weights]
    exact = [
        dtype for dtype in target.scale_dtypes if all(torch.equal(each.to(dtype).double(), each) for each in scales)
    ]
    if not exact and not may_round_scales:
        return None
    dtype = (exact or target.scale_dtypes)[0]
    return [widened(w, target, own.to(dtype)) for w, own in zip(weights, scales, strict=True)]


def _narrowest(weights: Sequence[QuantizedWeight]) -> Integer | None:
    formats = {format_of(w) for w in weights}
    if not any(format.has_offsets for format in formats):
        return INT4 if formats == {INT4} else INT8
    with_zeros = {format_of(w) for w in weights if w.zeros is not None}
    target = AFFINE4 if formats <= {AFFINE4, INT4} and not with_zeros else AFFINE8
    groups_fit = all(w.group_size % min(target.group_sizes) == 0 for w in weights)
    return target if groups_fit and INT8 not in with_zeros else None


def _step_sizes(w: QuantizedWeight) -> Tensor:
    """In float64: what one step of a code is worth in each group."""
    sizes = format_of(w).scale_values(w.scales).double() * format_of(w).code_step
    if w.global_scale is None:
        return sizes
    return (stacked(sizes) * w.global_scale.reshape(-1, 1, 1)).view_as(sizes)


def widened(w: QuantizedWeight, target: Integer, step_sizes: Tensor) -> QuantizedWeight:
    """`step_sizes` become its scales."""
    source = format_of(w)
    if source is target:
        return replace(w, scales=step_sizes)
    codes = w.codes.new_empty(*w.shape[:-1], target.code_bytes(w.shape[-1]))
    for part in parts(len(stacked(codes)), *w.shape[-2:]):
        rows = rows_of(w, part)
        steps = source.code_values(source.codes_by_group(rows), rows.zeros, torch.float32) / source.code_step
        stacked(codes)[part] = target.join_codes((steps + target.middle_code).to(torch.uint8).flatten(-2))
    if not target.has_offsets:
        return QuantizedWeight(codes, step_sizes, target.name)
    repeats = w.group_size // math.gcd(w.group_size, max(target.group_sizes))
    offsets = torch.zeros_like(step_sizes) if w.offsets is None else w.offsets
    scales, offsets = (each.repeat_interleave(repeats, -1) for each in (step_sizes, offsets))
    return QuantizedWeight(codes, scales, target.name, offsets=offsets)
