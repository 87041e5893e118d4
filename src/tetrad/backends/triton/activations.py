"""The activation functions, chosen at run time by their number. specs/activations.py has the same formulas."""

import triton
import triton.language as tl

from tetrad.specs.activations import FORMULAS

NUMBERS = {name: number for number, name in enumerate(FORMULAS)}
GELU, GELU_TANH = tl.constexpr(NUMBERS["gelu"]), tl.constexpr(NUMBERS["gelu_tanh"])
RELU2, SITU = tl.constexpr(NUMBERS["relu2"]), tl.constexpr(NUMBERS["situ"])
GPT_OSS_SWIGLU = tl.constexpr(NUMBERS["gpt_oss_swiglu"])
VALUES = tl.constexpr(1024)  # that one program of `activate` makes


@triton.jit
def _soft_clip(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    ratio = value / bound  # near 0 the sigmoid would cancel
    return bound * tl.where(tl.abs(ratio) < 0.02, ratio - ratio * ratio * ratio / 3, 2 * tl.sigmoid(2 * ratio) - 1)


@triton.jit
def gate(a: tl.tensor, activation: tl.tensor, limit: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    a = tl.where(a > limit, limit, a)  # unlike a minimum, this passes a NaN on
    if activation == GELU:
        result = 0.5 * a * (1 + tl.erf(0.707106781 * a))
    elif activation == GELU_TANH:
        result = a * tl.sigmoid(a * (1.59576912 + 0.0713548163 * a * a))
    elif activation == RELU2:
        result = tl.where(a < 0, 0, a * a)
    elif activation == SITU:
        result = _soft_clip(a, alpha) * tl.sigmoid(a)
    else:
        result = a * tl.sigmoid(tl.where(activation == GPT_OSS_SWIGLU, alpha, 1) * a)
    return result


@triton.jit
def up(b: tl.tensor, activation: tl.tensor, limit: tl.tensor, beta: tl.tensor) -> tl.tensor:
    b = tl.where(b > limit, limit, tl.where(b < -limit, -limit, b))
    if activation == SITU:
        b = _soft_clip(b, beta)
    elif activation == GPT_OSS_SWIGLU:
        b += beta
    return b


@triton.jit
def tetrad_activate(
    products: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,  # of out's values
    activation: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    """As a kernel of its own, on contiguous matrices."""
    start = tl.program_id(0).to(tl.int64) * VALUES
    at = start + tl.arange(0, VALUES)
    if GATED:
        pairs = 2 * start + tl.arange(0, 2 * VALUES)
        a, b = tl.load(products + pairs, pairs < 2 * count).to(tl.float32).reshape(VALUES, 2).split()
        result = gate(a, activation, limit, alpha) * up(b, activation, limit, beta)
    else:
        result = gate(tl.load(products + at, at < count).to(tl.float32), activation, limit, alpha)
    tl.store(out + at, result.to(out.dtype.element_ty), at < count)
