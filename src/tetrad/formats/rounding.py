"""Rounding floating-point weights to a format."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.formats.base import RoundedFormat
from tetrad.formats.catalog import rounded_format_named
from tetrad.formats.slices import parts, stacked
from tetrad.formats.weight import QuantizedWeight, check_matrix
from tetrad.specs import checks
from tetrad.specs.dtypes import FLOATS


class Rounding(NamedTuple):
    """The arguments of `quantize` but the weight."""

    format: str
    group_size: int | None = None
    search: bool = False

    @staticmethod
    def asked_for(quantize: str | None, group_size: int | None, search: bool) -> "Rounding | None":
        """From a loader's arguments."""
        checks.instance("search", search, bool)
        if quantize is not None:
            return Rounding(rounded_format_named(quantize, "quantize").name, group_size, search)
        if group_size is not None or search:
            raise ValueError(
                f"{'search' if search else 'group_size'} needs quantize=; a quantized checkpoint has its own"
            )
        return None

    def group_for(self, k: int) -> int:
        """The columns under one scale, in rows of k."""
        target, given = rounded_format_named(self.format), self.group_size
        group = target.group_sizes[0] if given is None else k if given == -1 else given
        if not isinstance(group, int) or not target.allows_group(group, k):
            raise ValueError(f"group_size {given!r} is not supported: {target.describe_groups()}")
        if k % group or k % 2:
            raise ValueError(f"weight has K = {k} columns, which is not a whole number of groups of {max(group, 2)}")
        return group

    def apply(self, weight: Tensor) -> QuantizedWeight:
        return quantize(weight, self.format, self.group_size, self.search)

    def apply_together(self, matrices: list[Tensor]) -> list[QuantizedWeight]:
        """Matrices [N, K] of one shape, under one global scale."""
        whole = self.apply(torch.cat(matrices))
        pairs = zip(whole.codes.chunk(len(matrices)), whole.scales.chunk(len(matrices)), strict=True)
        return [dataclasses.replace(whole, codes=codes, scales=scales) for codes, scales in pairs]


@torch.no_grad()
def quantize(weight: Tensor, format: str, group_size: int | None = None, search: bool = False) -> QuantizedWeight:
    """Round a floating-point [E, N, K] or [N, K] to the nearest 4-bit values. K must be a whole number of groups.

    For "int4", `group_size` is 32 (the default), 64, 128, or K or -1 for a whole row. It has no zero points.
    A group's scale follows from its largest magnitude. With `search`, it is the one of several with the least error.
    """
    target = rounded_format_named(format)
    checks.tensor("weight", weight, FLOATS)
    check_matrix("weight", weight)
    checks.instance("search", search, bool)
    *leading, k = weight.shape
    group = Rounding(format, group_size).group_for(k)
    stack, exact = stacked(weight), torch.promote_types(weight.dtype, torch.float32)
    largest = torch.maximum(stack.amax((1, 2)), -stack.amin((1, 2))).float()
    if not (finite := largest.isfinite()).all():
        raise ValueError(f"weight holds a NaN or an infinity, in expert {finite.tolist().index(False)}")

    global_scale = target.choose_global_scale(largest, search)
    codes = weight.new_empty((*leading, k // 2), dtype=torch.uint8)
    scales = weight.new_empty((*leading, k // group), dtype=target.scale_dtypes[0])
    for part in parts(*stack.shape):
        values = stack[part].to(exact)
        if global_scale is not None:
            values = values / global_scale[part.experts, None, None]
        searched = _best_scales(target, values.float().contiguous().unflatten(-1, (-1, group))) if search else None
        rows = target.quantize(values, group, searched)
        stacked(codes)[part], stacked(scales)[part] = rows.codes, rows.scales
    return QuantizedWeight(codes, scales, format, global_scale=global_scale)


def _best_scales(format: RoundedFormat, groups: Tensor) -> Tensor:
    """Of FP32 [..., groups, columns]. The usual scale is kept unless another is better."""
    largest = groups.abs().amax(-1)

    def error(scales: Tensor) -> Tensor:
        """Relative to the largest magnitude, so that no square leaves FP32. A scale of zero gives NaN."""
        divisors = format.scale_values(scales)
        steps = groups / divisors.unsqueeze(-1)
        return torch.linalg.vector_norm(format.nearest_values(steps).sub_(steps), dim=-1) * (divisors.abs() / largest)

    best = format.choose_scales(largest)
    least = error(best).nan_to_num_(nan=torch.inf)
    for scales in format.other_scales(groups, best):
        found = error(scales)
        best, least = torch.where(found < least, scales, best), torch.fmin(found, least)
    return best
