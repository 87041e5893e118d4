"""Weights in the kernels' own order. That order is private and may change in any release: do not store it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tetrad import checks, formats, inputs, layouts, scaling, weights
from tetrad.formats import Scheme
from tetrad.routing import MAX_EXPERTS
from tetrad.weights import QuantizedWeight, slices, stacked


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """The result of `pack`. Row e of `data` is all of expert e, so moving an expert is copying that row."""

    data: Tensor
    n: int
    k: int
    has_bias: bool = False
    dense: bool = False  # the source had no expert axis
    scheme: Scheme = field(default_factory=Scheme)
    fp16_fault: str | None = None  # why FP16 activations are refused

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={list(self.shape)}, device={self.device})"

    @property
    def format(self) -> str:
        return self.scheme.format

    @property
    def num_experts(self) -> int:
        return self.data.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.n, self.k) if self.dense else (self.num_experts, self.n, self.k))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        return replace(self, data=self.data.to(torch.device(device)))

    def unpack(self) -> QuantizedWeight:
        """The packed values, exactly. An NVFP4 scale's sign, or its being zero, comes back in the codes."""
        groups = (*self.shape[:-1], self.k // (self.scheme.group or self.k))
        codes = self.data.new_empty((*self.shape[:-1], self.k // 2))
        scales = self.data.new_empty(groups, dtype=self.scheme.scale_dtype)
        zeros = self.data.new_empty(groups) if self.scheme.zeros else None
        for part in slices(self.num_experts, self.n, self.k):
            for whole, values in zip((codes, scales, zeros), read(self, *part), strict=True):
                if whole is not None and values is not None:
                    stacked(whole)[part] = values
        global_scale = sections(self).global_scales[:, 0, 0].clone() if self.format == formats.NVFP4 else None
        input_scale = sections(self).input_scale.flatten().clone()
        return QuantizedWeight(
            codes, scales, self.format, zeros, global_scale, input_scale if input_scale.any() else None
        )


@dataclass(frozen=True)
class Matrix:
    """One input of `write`, under the name that errors give it."""

    name: str
    weight: QuantizedWeight
    bias: Tensor | None = None


def pack(w: QuantizedWeight, *, out: PackedWeight | None = None, input_format: str | None = None) -> PackedWeight:
    """Reorder a weight for the kernels, on its own device. The result keeps no reference to `w`.

    With `out`, overwrite an earlier result of the same shape and kind; CUDA graphs that use it then see the new values.
    With `input_format`, use the order that is fastest for it. Calls must then ask for that format.
    """
    checks.instance("w", w, QuantizedWeight)
    matrices = [Matrix("w", w)]
    scheme = choose_scheme(matrices, input_format)
    if out is not None:
        checks.instance("out", out, PackedWeight)
        if out.shape != w.shape:
            raise ValueError(f"out has shape {list(out.shape)}, but w has {list(w.shape)}")
        if out.scheme != scheme:
            raise ValueError(f"out holds {out.scheme.name}, but w and input_format give {scheme.name}")
    fp16_fault = check_values(matrices, scheme)
    out = out or allocate(matrices, scheme, w.device)
    write(matrices, out)
    object.__setattr__(out, "fp16_fault", fp16_fault)
    return out


def choose_scheme(matrices: Sequence[Matrix], input_format: str | None) -> Scheme:
    """The one scheme that holds all of these exactly: scales are repeated, and zero points of 8 added, as needed."""
    first = matrices[0].weight
    inputs.check_format(input_format, first.format, matrices[0].name)
    for matrix in matrices:
        if (w := matrix.weight).scales.dtype != first.scales.dtype:
            raise ValueError(
                f"{matrix.name} is {w.format} with {w.scales.dtype} scales, but {matrices[0].name} is {first.format} "
                f"with {first.scales.dtype} scales; a layer has one format"
            )
    sizes, allowed = {matrix.weight.group_size for matrix in matrices}, formats.GROUP_SIZES[first.format]
    group = math.gcd(max(allowed), *sizes)
    if first.format == formats.INT4 and all(matrix.weight.scales.shape[-1] == 1 for matrix in matrices):
        group = group if sizes == {group} and group in allowed else formats.WHOLE_ROW
    elif group not in allowed:
        found = ", ".join(f"{matrix.name} {matrix.weight.group_size}" for matrix in matrices)
        raise ValueError(f"the group sizes ({found}) must all be multiples of {min(allowed)}, or all whole rows")
    zeros = any(matrix.weight.zeros is not None for matrix in matrices)
    return Scheme(first.format, group, zeros, first.scales.dtype == torch.float16).packed_for(input_format)


def allocate(matrices: Sequence[Matrix], scheme: Scheme, device: torch.device) -> PackedWeight:
    """Room for one matrix, or for two of one shape whose rows will alternate."""
    first = matrices[0]
    experts, n, k = _size(matrices)
    if experts > MAX_EXPERTS:
        raise ValueError(f"{first.name} has {experts} experts; the limit is {MAX_EXPERTS} on one device")
    has_bias = any(matrix.bias is not None for matrix in matrices)
    size = sum(layouts.expert_parts(scheme, n, k, has_bias))
    data = torch.zeros(experts, size, dtype=torch.uint8, device=device)
    return PackedWeight(data, n, k, has_bias, len(first.weight.shape) == 2, scheme)


@torch.no_grad()
def check_values(matrices: Sequence[Matrix], scheme: Scheme) -> str | None:
    """Raises for values that would not decode exactly, so that `write` cannot fail. Returns an `fp16_fault`."""
    fp16_fault = None
    for matrix in matrices:
        w = matrix.weight
        if w.global_scale is not None and (bad := ~(w.global_scale.abs() < scaling.LARGEST_GLOBAL_SCALE)).any():
            problem = "is a NaN or an infinity, or reaches 2^121"
            raise ValueError(f"{matrix.name}.global_scale of expert {_first(bad.reshape(-1, 1))} {problem}")
        for part in slices(*_size([matrix])):
            codes, scales, zeros = weights.tensors(w, part)
            for bad, problem, dtype in scaling.faults(scheme, codes, scales, zeros):
                if bad.any():
                    message = f"{matrix.name}.{problem.format(part[0].start + _first(bad))}"
                    if dtype is None:
                        raise ValueError(message)
                    fp16_fault = fp16_fault or f"{message}; use torch.bfloat16 activations"
    return fp16_fault


@torch.no_grad()
def write(matrices: Sequence[Matrix], out: PackedWeight) -> None:
    scheme, count, target = out.scheme, len(matrices), sections(out)
    target.bias.zero_()
    target.input_scale.fill_(weights.input_scale(matrix.weight for matrix in matrices))
    for parity, matrix in enumerate(matrices):
        if matrix.bias is not None:
            target.bias[:, parity::count] = matrix.bias
        if matrix.weight.global_scale is not None:
            target.global_scales[..., parity::count] = matrix.weight.global_scale.reshape(-1, 1, 1)

    def stored(w: QuantizedWeight, experts: slice, rows: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        codes, scales, zeros = weights.tensors(w, (experts, slice(rows.start // count, rows.stop // count)))
        codes, scales = codes.to(out.device), scales.to(out.device)
        zeros = codes.new_full(scales.shape, formats.ZERO_CODE) if zeros is None else zeros.to(out.device)
        if scheme.group and (repeats := w.group_size // scheme.group) > 1:
            scales, zeros = scales.repeat_interleave(repeats, 2), zeros.repeat_interleave(repeats, 2)
        return *scaling.to_stored(scheme, codes, scales), zeros

    for experts, rows in slices(*_size(matrices)):
        each = zip(*(stored(matrix.weight, experts, rows) for matrix in matrices), strict=True)
        codes, scales, factors, zeros = (torch.stack(tensors, 2).flatten(1, 2) for tensors in each)
        target.factors[experts, rows] = factors
        target.pieces[experts, _panels(rows)] = layouts.to_pieces(
            scheme, codes, scales, zeros if scheme.zeros else None
        )


def read(p: PackedWeight, experts: slice, rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and zeros of some experts, and of rows that start and stop on a panel's edge."""
    source = sections(p)
    factors = source.factors[experts, rows]
    codes, stored, zeros = layouts.from_pieces(p.scheme, source.pieces[experts, _panels(rows)], factors.shape[1], p.k)
    return codes, scaling.from_stored(p.scheme, stored, factors), zeros


def sections(p: PackedWeight) -> layouts.Sections:
    return layouts.sections(p.data, p.scheme, p.n, p.k, p.has_bias)


def _size(matrices: Sequence[Matrix]) -> tuple[int, int, int]:
    """(E, N, K) when their rows alternate."""
    experts, n, pairs = stacked(matrices[0].weight.codes).shape
    return experts, n * len(matrices), pairs * 2


def _first(bad: Tensor) -> int:
    """The first expert that has any."""
    return bad.flatten(1).any(1).tolist().index(True)


def _panels(rows: slice) -> slice:
    return slice(rows.start // layouts.PANEL_ROWS, rows.stop // layouts.PANEL_ROWS)
