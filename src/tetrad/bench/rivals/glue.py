"""The two fused kernels that turn a rival's GEMMs into a layer. Both skip routes whose expert is -1."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tetrad.specs.activations import Activation


@triton.jit
def _swiglu(
    both: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    routes: int,
    n: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
    limit: tl.constexpr,
    alpha: tl.constexpr,
    beta: tl.constexpr,
) -> None:
    route = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    feature = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    live = (tl.load(experts + route, route < routes, -1) >= 0) & (feature < n)
    gate = tl.load(both + route * 2 * n + feature, live).to(tl.float32)
    up = tl.load(both + route * 2 * n + n + feature, live).to(tl.float32)
    if limit is not None:
        gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit)
    tl.store(out + route * n + feature, (gate * tl.sigmoid(alpha * gate) * (up + beta)).to(tl.bfloat16), live)


@triton.jit
def _weighted_sum(
    y: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    n: tl.constexpr,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for slot in tl.static_range(top_k):
        route = token * top_k + slot
        live = (tl.load(experts + route) >= 0) & (feature < n)
        total += tl.load(y + route * n + feature, live, 0).to(tl.float32) * tl.load(weights + route)
    tl.store(out + token * n + feature, total.to(tl.bfloat16), feature < n)


def swiglu(both: Tensor, experts: Tensor, out: Tensor, activation: Activation) -> None:
    routes, n = out.shape
    constants = None if math.isinf(activation.limit) else activation.limit, activation.alpha or 1.0, activation.beta
    _swiglu[triton.cdiv(routes, 8), triton.cdiv(n, 256)](both, experts, out, routes, n, 8, 256, *constants)


def weighted_sum(y: Tensor, experts: Tensor, weights: Tensor, out: Tensor) -> None:
    tokens, n = out.shape
    _weighted_sum[tokens, triton.cdiv(n, 1024)](y, experts, weights, out, n, weights.shape[1], 1024)
