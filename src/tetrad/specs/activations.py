"""The activation functions between a layer's two GEMMs.

backends/cuda/kernels/epilogue/activations.cuh and backends/triton/activations.py have the same formulas.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Formula:
    """gate(a, alpha) * up(b, beta), and the constants' defaults. Without `up`, b is taken as it is, or is absent.

    Each `_backward` multiplies its first argument by the derivative at the others.
    """

    gate: Callable[[Tensor, float], Tensor]
    gate_backward: Callable[[Tensor, Tensor, float], Tensor]
    up: Callable[[Tensor, float], Tensor] | None = None
    up_backward: Callable[[Tensor, Tensor, float], Tensor] = lambda gradient, *_: gradient
    limit: float = math.inf
    alpha: float | None = None
    beta: float | None = None


def _soft_clip(value: Tensor, bound: float) -> Tensor:
    return bound * torch.tanh(value / bound)


def _soft_clip_backward(gradient: Tensor, value: Tensor, bound: float) -> Tensor:
    return gradient / torch.cosh(value / bound).square()


def _situ_backward(gradient: Tensor, a: Tensor, alpha: float) -> Tensor:
    through_sigmoid = gradient * _soft_clip(a, alpha) * torch.sigmoid(-a)
    return (_soft_clip_backward(gradient, a, alpha) + through_sigmoid) * torch.sigmoid(a)


_aten = torch.ops.aten
FORMULAS = {
    "silu": Formula(lambda a, _: functional.silu(a), lambda gradient, a, _: _aten.silu_backward(gradient, a)),
    "gelu": Formula(lambda a, _: functional.gelu(a), lambda gradient, a, _: _aten.gelu_backward(gradient, a)),
    "gelu_tanh": Formula(
        gate=lambda a, _: functional.gelu(a, approximate="tanh"),
        gate_backward=lambda gradient, a, _: _aten.gelu_backward(gradient, a, approximate="tanh"),
    ),
    "relu2": Formula(lambda a, _: a.relu().square(), lambda gradient, a, _: 2 * gradient * a.relu()),
    "gpt_oss_swiglu": Formula(
        gate=lambda a, alpha: a * torch.sigmoid(alpha * a),
        gate_backward=lambda gradient, a, alpha: _aten.silu_backward(gradient, alpha * a),
        up=lambda b, beta: b + beta,
        limit=7.0,
        alpha=1.702,
        beta=1.0,
    ),
    "situ": Formula(
        gate=lambda a, alpha: _soft_clip(a, alpha) * torch.sigmoid(a),
        gate_backward=_situ_backward,
        up=_soft_clip,
        up_backward=_soft_clip_backward,
        alpha=4.0,
        beta=25.0,
    ),
}

# What vLLM and transformers call the same formulas.
ALIASES = {"swiglu": "silu", "swish": "silu", "swigluoai": "gpt_oss_swiglu", "gelu_pytorch_tanh": "gelu_tanh"}


class Activation(NamedTuple):
    """A formula with its constants settled."""

    name: str
    gated: bool
    limit: float
    alpha: float
    beta: float

    def apply(self, values: Tensor) -> Tensor:
        """`values` holds the first GEMM's results; if gated, gate and up alternate along the last axis."""
        return self.of_gate(values[..., 0::2]) * self.of_up(values[..., 1::2]) if self.gated else self.of_gate(values)

    def gradient(self, values: Tensor, incoming: Tensor) -> Tensor:
        """That of `apply`'s values, in their type, from its result's in FP32."""
        formula, is_clamped = FORMULAS[self.name], self.limit != math.inf
        gate = (values[..., 0::2] if self.gated else values).float()
        up = values[..., 1::2].float() if self.gated else None
        for_gate = formula.gate_backward(incoming if up is None else incoming * self.of_up(up), gate, self.alpha)
        for_gate = (for_gate.masked_fill_(gate > self.limit, 0) if is_clamped else for_gate).to(values.dtype)
        if up is None:
            return for_gate
        for_up = formula.up_backward(incoming * self.of_gate(gate), up, self.beta)
        for_up = (for_up.masked_fill_(up.abs() > self.limit, 0) if is_clamped else for_up).to(values.dtype)
        return torch.stack([for_gate, for_up], -1).flatten(-2)

    def of_gate(self, gate: Tensor) -> Tensor:
        return FORMULAS[self.name].gate(gate if self.limit == math.inf else gate.clamp(max=self.limit), self.alpha)

    def of_up(self, up: Tensor) -> Tensor:
        formula, clipped = FORMULAS[self.name], up if self.limit == math.inf else up.clamp(-self.limit, self.limit)
        return formula.up(clipped, self.beta) if formula.up else clipped


def resolve(
    activation: str, gated: bool, limit: float | None = None, alpha: float | None = None, beta: float | None = None
) -> Activation:
    """Check a user's choice, and fill in the formula's own constants where none are given."""
    if not isinstance(activation, str) or ALIASES.get(activation, activation) not in FORMULAS:
        raise ValueError(f"activation must be one of {', '.join(FORMULAS)}; got {activation!r}")
    name = ALIASES.get(activation, activation)
    formula = FORMULAS[name]
    if formula.up and not gated:
        raise ValueError(f"activation {name!r} needs a gate, but gate is None")

    def constant(label: str, given: float | None, default: float | None, positive: bool) -> float:
        if given is None:
            return default or 0.0
        if default is None:
            raise ValueError(f"activation {name!r} takes no {label}")
        if isinstance(given, bool) or not isinstance(given, int | float):
            raise TypeError(f"{label} must be a number, got {type(given).__name__}")
        in_range = abs(given) <= torch.finfo(torch.float32).max or (label == "limit" and given == math.inf)
        if not in_range or (positive and given <= 0):
            raise ValueError(f"{label} must be a {'positive' if positive else 'finite'} FP32 number, got {given}")
        return float(given)

    return Activation(
        name,
        gated,
        constant("limit", limit, formula.limit, positive=True),
        constant("alpha", alpha, formula.alpha, positive=True),
        constant("beta", beta, formula.beta, positive=name == "situ"),
    )
