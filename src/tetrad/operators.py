"""The `torch.ops.tetrad` operators: checked arguments in, a backend call out. Each fills tensors that it is given.

What depends on addresses and strides is settled here, because torch.compile does not know them while it traces.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from tetrad import dispatch
from tetrad.activations import Activation
from tetrad.packing import PackedWeight
from tetrad.routing import Contiguous, Indexed, Masked, TopK

_P = ParamSpec("_P")
_MAX_STRIDE = 1 << 30


def _operator(*written: str) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Register a function. Plain eager calls go around the dispatcher, which would double their host time."""

    def register(function: Callable[_P, None]) -> Callable[_P, None]:
        op = torch.library.custom_op(f"tetrad::{function.__name__}", function, mutates_args=written)
        op.register_fake(lambda *_: None)

        @functools.wraps(function)
        def call(first: Tensor, *rest: Any) -> None:
            if torch.compiler.is_compiling() or type(first) is not Tensor or torch._C._len_torch_dispatch_stack():
                op(*[_without_gradient(value) for value in (first, *rest)])
            else:
                function(first, *rest)  # type: ignore[call-arg, arg-type]

        return call  # type: ignore[return-value]

    return register


def _without_gradient(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _has_aligned_rows(matrix: Tensor) -> bool:
    rows, columns = matrix.shape
    row_stride, column_stride = matrix.stride()
    elements = math.gcd(columns, 8)
    spaced = rows == 1 or (row_stride % elements == 0 and columns <= row_stride)
    dense = column_stride == 1 or columns == 1
    return dense and spaced and row_stride < _MAX_STRIDE and matrix.data_ptr() % (2 * elements) == 0


def _operands(x: Tensor, out: Tensor, may_overlap: bool = False) -> tuple[Tensor, Tensor]:
    """`x` and `out` as matrices that kernels can address. An awkward `x` is copied; an awkward `out` is refused."""
    if not _has_aligned_rows(x := x.flatten(0, 1) if x.ndim == 3 else x):
        x = x.clone(memory_format=torch.contiguous_format)
    if (out.ndim == 3 and not out.is_contiguous()) or not _has_aligned_rows(out := out.flatten(0, -2)):
        raise ValueError(
            "out must be contiguous, or a matrix of contiguous rows, with each row aligned to 16 bytes; "
            f"got strides {list(out.stride())} at storage offset {out.storage_offset()}"
        )
    if not may_overlap and x.data_ptr() < _end(out) and out.data_ptr() < _end(x):
        raise ValueError("out overlaps x, and would be overwritten while x is still being read")
    return x, out


def _end(matrix: Tensor) -> int:
    return matrix.data_ptr() + 2 * ((matrix.shape[0] - 1) * matrix.stride(0) + matrix.shape[1])


def _gemm(x: Tensor, data: Tensor, routing: Indexed | Contiguous | Masked, invariant: bool, out: Tensor) -> None:
    if out.numel():
        x, out = _operands(x, out)
        dispatch.backend(x.device).gemm(x, PackedWeight(data, out.shape[1], x.shape[1]), routing, invariant, out)


def _top_k(ids: Tensor, expert_map: Tensor | None) -> TopK:
    return TopK(ids.contiguous(), None if expert_map is None else expert_map.contiguous())


@_operator("sorted_ids", "expert_ids", "padded")
def align(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    block_m: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    padded: Tensor,
) -> None:
    backend = dispatch.backend(topk_ids.device)
    backend.align(_top_k(topk_ids, expert_map), num_experts, block_m, sorted_ids, expert_ids, padded)


@_operator("out")
def indexed(
    x: Tensor,
    data: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    padded: Tensor,
    top_k: int,
    block_m: int,
    invariant: bool,
    out: Tensor,
) -> None:
    _gemm(x, data, Indexed(sorted_ids.contiguous(), expert_ids.contiguous(), padded, top_k, block_m), invariant, out)


@_operator("out")
def grouped_contiguous(x: Tensor, data: Tensor, m_indices: Tensor, invariant: bool, out: Tensor) -> None:
    _gemm(x, data, Contiguous(m_indices.contiguous()), invariant, out)


@_operator("out")
def grouped_masked(x: Tensor, data: Tensor, counts: Tensor, invariant: bool, out: Tensor) -> None:
    _gemm(x, data, Masked(counts.contiguous(), x.shape[1]), invariant, out)


@_operator("out")
def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids_or_counts: Tensor,
    topk_weights: Tensor | None,  # None: the masked form
    expert_map: Tensor | None,
    out: Tensor,
    intermediate: int,
    gate_up_bias: bool,
    down_bias: bool,
    invariant: bool,
    activation: str,
    gated: bool,
    limit: float,
    alpha: float,
    beta: float,
) -> None:
    if not out.numel():
        return
    routing: tuple[TopK, Tensor] | Masked
    if topk_weights is None:
        routing = Masked(ids_or_counts.contiguous(), x.shape[1])
    else:
        routing = _top_k(ids_or_counts, expert_map), topk_weights.float().contiguous()
    # The weighted sum starts only when x has been read for the last time, so it may replace x.
    x, out = _operands(x, out, may_overlap=topk_weights is not None)
    hidden = x.shape[1]
    weights = (
        PackedWeight(gate_up, intermediate * (1 + gated), hidden, gate_up_bias),
        PackedWeight(down, hidden, intermediate, down_bias),
    )
    function = Activation(activation, gated, limit, alpha, beta)
    dispatch.backend(x.device).layer(x, weights, function, routing, invariant, out)
