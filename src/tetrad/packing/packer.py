"""Moving values between quantized weights and packed bytes, a part at a time.

One GEMM's weights are a list of projections: one matrix, or gate and up, whose rows then alternate.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.formats.base import WHOLE_ROW, Encoded, Format, Scheme
from tetrad.formats.catalog import check_meets
from tetrad.formats.inputs.base import InputKind
from tetrad.formats.slices import Part, parts, stacked
from tetrad.formats.weight import QuantizedWeight, format_of, rows_of, shared_input_scale
from tetrad.packing import global_shifts
from tetrad.packing.layout import Layout
from tetrad.packing.orders.permutation import PANEL_ROWS
from tetrad.specs.limits import MAX_EXPERTS

_LARGEST_GLOBAL_SCALE = 2.0**121  # kernels multiply it by 2^7, in FP32


class Projection(NamedTuple):
    name: str  # for errors
    weight: QuantizedWeight
    bias: Tensor | None = None


def choose_scheme(projections: Sequence[Projection], input_kind: InputKind) -> Scheme:
    """For weights of one format and type of scales. Their scales are repeated, and zero points added, as needed."""
    first, format = projections[0], format_of(projections[0].weight)
    check_meets(input_kind, format, first.name)
    weights = [each.weight for each in projections]
    group = shared_group(format, [(w.group_size, w.shape[-1]) for w in weights])
    if group != WHOLE_ROW and group not in format.group_sizes:
        found = ", ".join(f"{each.name} {each.weight.group_size}" for each in projections)
        unit = min(format.group_sizes)
        raise ValueError(f"the group sizes ({found}) must all be multiples of {unit}, or all whole rows")
    zeros = any(w.zeros is not None for w in weights)
    fp16_scales = first.weight.scales.dtype == torch.float16
    return input_kind.fastest_order(Scheme(format, group, zeros, fp16_scales))


def shared_group(format: Format, matrices: Sequence[tuple[int, int]]) -> int:
    """The largest group that serves them all. Each is given as its group size and its columns."""
    sizes = {size for size, _ in matrices}
    group = math.gcd(max(format.group_sizes), *sizes)
    are_whole_rows = format.allows_whole_rows and all(size >= columns for size, columns in matrices)
    return WHOLE_ROW if are_whole_rows and (sizes != {group} or group not in format.group_sizes) else group


def layout_for(projections: Sequence[Projection], scheme: Scheme) -> Layout:
    n, k = projections[0].weight.shape[-2:]
    return Layout(scheme, n * len(projections), k, has_bias=any(each.bias is not None for each in projections))


def allocate(projections: Sequence[Projection], layout: Layout, device: torch.device) -> Tensor:
    experts = len(stacked(projections[0].weight.codes))
    if experts > MAX_EXPERTS:
        raise ValueError(f"{projections[0].name} has {experts} experts; the limit is {MAX_EXPERTS} on one device")
    return torch.zeros(experts, layout.expert_bytes, dtype=torch.uint8, device=device)


@torch.no_grad()
def check_values(projections: Sequence[Projection], scheme: Scheme) -> str | None:
    """Raises for values that would not decode exactly, so that `write` cannot fail.

    If some would decode only to BF16, returns the message that refuses FP16 inputs.
    """
    fp16_fault = None
    for name, w, _ in projections:
        if w.global_scale is not None and (bad := ~(w.global_scale.abs() < _LARGEST_GLOBAL_SCALE)).any():
            expert = _first_expert(bad.reshape(-1, 1))
            raise ValueError(f"{name}.global_scale of expert {expert} is a NaN or an infinity, or reaches 2^121")
        for part in parts(len(stacked(w.codes)), *w.shape[-2:]):
            for fault in scheme.format.faults(scheme, rows_of(w, part)):
                if not fault.where.any():
                    continue
                expert = part.experts.start + _first_expert(fault.where)
                message = f"{name}.{fault.tensor} of expert {expert} {fault.problem}"
                if not fault.only_in_fp16:
                    raise ValueError(message)
                fp16_fault = fp16_fault or f"{message}; use torch.bfloat16 activations"
    return fp16_fault


def warn_of_new_fp16_fault(before: str | None, after: str | None, device: torch.device) -> None:
    """For values that have been replaced in place. A call checks its type, but a graph's replay is no call."""
    if after and not before and device.type == "cuda":
        message = f"{after}. A CUDA graph that was captured with FP16 activations must not be replayed."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@torch.no_grad()
def write(projections: Sequence[Projection], layout: Layout, data: Tensor) -> None:
    count, target = len(projections), layout.sections(data)
    target.bias.zero_()
    target.input_scale.fill_(shared_input_scale(each.weight for each in projections))
    for parity, (_, w, bias) in enumerate(projections):
        if bias is not None:
            target.bias[:, parity::count] = bias
        if w.global_scale is not None:
            exponents = global_shifts.exponents(w, layout.scheme)
            target.global_shifts[:, parity::count] = exponents[:, None]
            target.global_scales[..., parity::count] = global_shifts.shifted(
                w.global_scale.reshape(-1, 1, 1), -exponents
            )

    for part in parts(len(data), layout.n, layout.k):
        own = Part(part.experts, slice(part.rows.start // count, part.rows.stop // count))
        stored, row_scales = [], []
        for parity, (_, w, _) in enumerate(projections):
            rows = rows_of(w, own).map(lambda tensor: tensor.to(data.device))
            shifts = target.global_shifts[part.experts, parity : parity + 1]
            own_rows, own_row_scales = _stored(rows, w.group_size, layout.scheme, shifts)
            stored.append(own_rows)
            row_scales.append(own_row_scales)
        target.row_scales[part] = _alternated(row_scales)
        target.body[part.experts, _panels(part.rows)] = layout.to_body(Encoded.join(stored, _alternated))


def unpack(layout: Layout, data: Tensor, projections: int) -> list[tuple[QuantizedWeight, Tensor | None]]:
    """The inverse of `write`: each projection's stack and its bias."""
    scheme, sections = layout.scheme, layout.sections(data)
    by_group = len(data), layout.n, scheme.groups(layout.k)
    whole = Encoded(
        codes=data.new_empty(len(data), layout.n, scheme.format.code_bytes(layout.k)),
        scales=data.new_empty(by_group, dtype=scheme.scale_dtype),
        zeros=data.new_empty(by_group) if scheme.zeros else None,
        offsets=data.new_empty(by_group, dtype=scheme.scale_dtype) if scheme.format.has_offsets else None,
    )
    for part in parts(len(data), layout.n, layout.k):
        for target, source in zip(whole, read(layout, data, part), strict=True):
            if target is not None and source is not None:
                target[part] = source

    def projection(parity: int) -> tuple[QuantizedWeight, Tensor | None]:
        own = slice(None), slice(parity, None, projections)
        rows, global_scale = whole.map(lambda tensor: tensor[own]), None
        if scheme.format.has_global_scale:
            exponents = sections.global_shifts[:, parity].int()
            global_scale = global_shifts.shifted(sections.global_scales[:, 0, parity], exponents)
            for part in parts(*rows.scales.shape):
                rows.scales[part] = global_shifts.shifted(rows.scales[part], -exponents[part.experts])
        weight = QuantizedWeight(
            **rows._asdict(),
            format=scheme.format.name,
            global_scale=global_scale,
            input_scale=sections.input_scale.flatten().clone() if sections.input_scale.any() else None,
        )
        return weight, sections.bias[own].clone() if layout.has_bias else None

    return [projection(parity) for parity in range(projections)]


def read(layout: Layout, data: Tensor, part: Part) -> Encoded:
    """The part's rows start and stop on a panel's edge. Their scales go with the stored global scales."""
    source, scheme = layout.sections(data), layout.scheme
    row_scales = source.row_scales[part]
    rows = layout.from_body(source.body[part.experts, _panels(part.rows)], row_scales.shape[1])
    return scheme.format.restore_scales(scheme, rows, row_scales)


def _stored(rows: Encoded, group_size: int, scheme: Scheme, shifts: Tensor) -> tuple[Encoded, Tensor]:
    """The rows in the scheme's groups, with stored scales; and their row scales."""
    if scheme.format.has_global_scale:
        rows = rows._replace(scales=global_shifts.shifted(rows.scales, shifts.int()))
    if rows.zeros is None and scheme.zeros and scheme.format.default_zero is not None:
        rows = rows._replace(zeros=rows.codes.new_full(rows.scales.shape, scheme.format.default_zero))
    if scheme.group != WHOLE_ROW and (repeats := group_size // scheme.group) > 1:
        rows = rows.map_groups(lambda tensor: tensor.repeat_interleave(repeats, 2))
    return scheme.format.store_scales(scheme, rows)


def _alternated(tensors: Sequence[Tensor]) -> Tensor:
    """[E, N, ...] of each projection -> [E, N * projections, ...]."""
    return torch.stack(list(tensors), 2).flatten(1, 2)


def _first_expert(where: Tensor) -> int:
    return where.flatten(1).any(1).tolist().index(True)


def _panels(rows: slice) -> slice:
    return slice(rows.start // PANEL_ROWS, rows.stop // PANEL_ROWS)
