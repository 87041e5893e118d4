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
    """gate(a, alpha) * up(b, beta), and the constants' defaults. Without `up`, b is taken as it is, or is absent."""

    gate: Callable[[Tensor, float], Tensor]
    up: Callable[[Tensor, float], Tensor] | None = None
    limit: float = math.inf
    alpha: float | None = None
    beta: float | None = None


def _soft_clip(value: Tensor, bound: float) -> Tensor:
    return bound * torch.tanh(value / bound)


FORMULAS = {
    "silu": Formula(lambda a, _: functional.silu(a)),
    "gelu": Formula(lambda a, _: functional.gelu(a)),
    "gelu_tanh": Formula(lambda a, _: functional.gelu(a, approximate="tanh")),
    "relu2": Formula(lambda a, _: a.relu().square()),
    "gpt_oss_swiglu": Formula(
        lambda a, alpha: a * torch.sigmoid(alpha * a), lambda b, beta: b + beta, limit=7.0, alpha=1.702, beta=1.0
    ),
    "situ": Formula(lambda a, alpha: _soft_clip(a, alpha) * torch.sigmoid(a), _soft_clip, alpha=4.0, beta=25.0),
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
