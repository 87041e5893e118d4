"""Weights in the kernels' own order. That order is private and may change in any release: do not store it.

The kernel reads a code as a BF16 subnormal, code * 2^-133, or 16 times that in an odd row. So scales are stored
multiplied by 2^133 or 2^129, and divided by a power-of-two factor that keeps them finite. Each expert's matrix has
its own factor, and the kernel multiplies its FP32 sums by it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tetrad import checks, formats, layouts
from tetrad.routing import MAX_EXPERTS
from tetrad.weights import QuantizedWeight, slices, stacked

_ROW_EXPONENTS = (133, 129)  # even, odd
_LARGEST_SCALE = 2.0**122  # from here on the factor overflows FP32


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """The result of `pack`. Row e of `data` is all of expert e, so moving an expert is copying that row."""

    data: Tensor
    n: int
    k: int
    has_bias: bool = False
    dense: bool = False  # the source had no expert axis

    def __repr__(self) -> str:
        return f"PackedWeight(int4, shape={list(self.shape)}, device={self.device})"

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
        """The packed values, exactly."""
        pieces, factors, _ = layouts.sections(self.data, self.n, self.k)
        codes = self.data.new_empty((*self.shape[:-1], self.k // 2))
        scales = self.data.new_empty((*self.shape[:-1], self.k // formats.GROUP_SIZE), dtype=torch.bfloat16)
        for experts, rows in slices(self.num_experts, self.n, self.k):
            count = min(rows.stop, self.n) - rows.start
            stacked(codes)[experts, rows], stored = layouts.from_pieces(pieces[experts, _panels(rows)], count, self.k)
            stacked(scales)[experts, rows] = stored.double() / _multipliers(factors[experts, 0], count)
        return QuantizedWeight(codes, scales, "int4")


@dataclass(frozen=True)
class Matrix:
    """One input of `write`, under the name that errors give it."""

    name: str
    weight: QuantizedWeight
    bias: Tensor | None = None


def pack(w: QuantizedWeight, *, out: PackedWeight | None = None) -> PackedWeight:
    """Reorder a weight for the kernels, on its own device. The result keeps no reference to `w`.

    With `out`, overwrite an earlier result of the same shape instead; CUDA graphs that use it then see the new values.
    """
    checks.instance("w", w, QuantizedWeight)
    matrices = [Matrix("w", w)]
    if out is not None:
        checks.instance("out", out, PackedWeight)
        if out.shape != w.shape:
            raise ValueError(f"out has shape {list(out.shape)}, but w has {list(w.shape)}")
    factors = choose_factors(matrices)
    out = out or allocate(matrices, w.device)
    write(matrices, factors, out)
    return out


def allocate(matrices: Sequence[Matrix], device: torch.device) -> PackedWeight:
    """Room for one matrix, or for two of one shape whose rows will alternate."""
    first = matrices[0]
    experts, n, k = len(stacked(first.weight.codes)), first.weight.shape[-2] * len(matrices), first.weight.shape[-1]
    if experts > MAX_EXPERTS:
        raise ValueError(f"{first.name} has {experts} experts; the limit is {MAX_EXPERTS} on one device")
    has_bias = any(matrix.bias is not None for matrix in matrices)
    data = torch.zeros(experts, layouts.expert_bytes(n, k, has_bias), dtype=torch.uint8, device=device)
    return PackedWeight(data, n, k, has_bias, dense=len(first.weight.shape) == 2)


@torch.no_grad()
def choose_factors(matrices: Sequence[Matrix]) -> Tensor:
    """The factors [E, row parity]. Raises for scales that would not decode exactly, so that `write` cannot fail."""
    return torch.stack([_factors(matrix) for matrix in matrices], dim=1).expand(-1, 2)


def _factors(matrix: Matrix) -> Tensor:
    codes, scales = stacked(matrix.weight.codes), stacked(matrix.weight.scales).detach()

    def refuse(bad: Tensor, first: int, problem: str) -> None:
        if bad.any():
            raise ValueError(f"{matrix.name}.scales of expert {first + bad.tolist().index(True)} {problem}")

    largest = torch.maximum(scales.amax((1, 2)), -scales.amin((1, 2))).double()
    refuse(~largest.isfinite(), 0, "hold a NaN or an infinity")
    refuse(largest >= _LARGEST_SCALE, 0, "reach 2^122, which is too large to decode")
    # The largest stored scale lands just under BF16's limit, which leaves the most room below it.
    exponents = (torch.frexp(largest).exponent + _ROW_EXPONENTS[0] - 128).clamp(min=-126)
    factors = (exponents + 127 << 23).view(torch.float32)
    for experts, rows in _slices(matrix.weight, 1):
        # Decoded weights are (code - 8) * scale / factor in BF16, whose smallest step is 2^-133.
        steps = scales[experts, rows].double() * (2.0**133 / factors[experts, None, None].double())
        if (inexact := steps != steps.round()).any():
            inexact &= ~formats.all_zero_groups(codes[experts, rows])
            problem = "span too wide a range to decode exactly: one is more than 2^120 times another"
            refuse(inexact.flatten(1).any(1), experts.start, problem)
    return factors


@torch.no_grad()
def write(matrices: Sequence[Matrix], factors: Tensor, out: PackedWeight) -> None:
    pieces, out_factors, bias = layouts.sections(out.data, out.n, out.k)
    out_factors.copy_(factors[:, None])
    bias.zero_()
    for parity, matrix in enumerate(matrices):
        if matrix.bias is not None:
            bias[:, parity :: len(matrices)] = matrix.bias

    def alternate(tensors: list[Tensor], experts: slice, rows: slice) -> Tensor:
        own_rows = slice(rows.start // len(tensors), rows.stop // len(tensors))
        return torch.stack([stacked(tensor)[experts, own_rows].to(out.device) for tensor in tensors], 2).flatten(1, 2)

    for experts, rows in _slices(matrices[0].weight, len(matrices)):
        codes = alternate([matrix.weight.codes for matrix in matrices], experts, rows)
        scales = alternate([matrix.weight.scales for matrix in matrices], experts, rows)
        stored = scales.double() * _multipliers(out_factors[experts, 0], scales.shape[1])
        pieces[experts, _panels(rows)] = layouts.to_pieces(codes, stored.bfloat16())


def _slices(weight: QuantizedWeight, interleaved: int) -> Iterator[tuple[slice, slice]]:
    return slices(len(stacked(weight.codes)), weight.shape[-2] * interleaved, weight.shape[-1])


def _panels(rows: slice) -> slice:
    return slice(rows.start // layouts.PANEL_ROWS, rows.stop // layouts.PANEL_ROWS)


def _multipliers(factors: Tensor, rows: int) -> Tensor:
    """What turns true scales into stored ones: float64 [E, rows, 1]."""
    powers = torch.tensor([2.0**exponent for exponent in _ROW_EXPONENTS], dtype=torch.float64, device=factors.device)
    return (powers / factors).repeat(1, (rows + 1) // 2)[:, :rows, None]
