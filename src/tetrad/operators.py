"""The `torch.ops.tetrad` operators: checked arguments in, a backend call out. Each fills tensors that it is given.

What depends on addresses and strides is settled here, because torch.compile does not know them while it traces.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from tetrad import dispatch
from tetrad.activations import Activation
from tetrad.backends import Layer, LayerCall
from tetrad.packing import PackedWeight
from tetrad.routing import MAX_INPUT_BYTES, Contiguous, Indexed, Masked, TopK

_P = ParamSpec("_P")
_MAX_STRIDE = 1 << 30


def is_plain_eager(tensor: object) -> bool:
    """False while anything traces or intercepts operators."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and not torch._C._len_torch_dispatch_stack()


def _operator(*written: str) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Register a function. Plain eager calls go around the dispatcher, which would double their host time."""

    def register(function: Callable[_P, None]) -> Callable[_P, None]:
        op = torch.library.custom_op(f"tetrad::{function.__name__}", function, mutates_args=written)
        op.register_fake(lambda *_: None)

        @functools.wraps(function)
        def call(first: Tensor, *rest: Any) -> None:
            if not is_plain_eager(first):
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
    _check_span("x", _end(x) - x.data_ptr())
    if (out.ndim == 3 and not out.is_contiguous()) or not _has_aligned_rows(out := out.flatten(0, -2)):
        raise ValueError(
            "out must be contiguous, or a matrix of contiguous rows, with each row aligned to 16 bytes; "
            f"got strides {list(out.stride())} at storage offset {out.storage_offset()}"
        )
    if not may_overlap and x.data_ptr() < _end(out) and out.data_ptr() < _end(x):
        raise ValueError("out overlaps x, and would be overwritten while x is still being read")
    return x, out


def _check_span(name: str, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise ValueError(f"{name} spans {size} bytes; the limit is {MAX_INPUT_BYTES >> 30} GiB in one call")


def _end(matrix: Tensor) -> int:
    return matrix.data_ptr() + 2 * ((matrix.shape[0] - 1) * matrix.stride(0) + matrix.shape[1])


def _gemm(x: Tensor, data: Tensor, routing: Indexed | Contiguous | Masked, invariant: bool, out: Tensor) -> None:
    if out.numel():
        x, out = _operands(x, out)
        dispatch.backend(x.device).gemm(
            x, PackedWeight(data.contiguous(), out.shape[1], x.shape[1]), routing, invariant, out
        )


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
    function = Activation(activation, gated, limit, alpha, beta)
    layer = Layer(down.shape[0], x.shape[-1], intermediate, gate_up_bias, down_bias, invariant, function)
    run_layer(layer, x, gate_up, down, ids_or_counts, topk_weights, expert_map, out)


def run_layer(
    layer: Layer,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids_or_counts: Tensor,
    topk_weights: Tensor | None,
    expert_map: Tensor | None,
    out: Tensor,
) -> LayerCall | None:
    """If no argument had to be converted, returns a function that repeats the call on tensors just like these."""
    if not out.numel():
        return None
    given = x, gate_up, down, ids_or_counts, topk_weights, expert_map, out
    routing: TopK | Masked
    if topk_weights is None:
        routing, routes = Masked(ids_or_counts.contiguous(), x.shape[1]), x.shape[0] * x.shape[1]
    else:
        routing, routes = _top_k(ids_or_counts, expert_map), ids_or_counts.numel()
        topk_weights, expert_map = topk_weights.float().contiguous(), routing.expert_map
    _check_span("the intermediate that x makes", routes * layer.intermediate * 2)
    # The weighted sum starts only when x has been read for the last time, so it may replace x.
    x, out = _operands(x, out, may_overlap=topk_weights is not None)
    call = dispatch.backend(x.device).layer(layer, x, routing, out)
    used = x, gate_up, down, routing[0], topk_weights, expert_map, out
    call(*used)
    return call if all(map(operator.is_, given, used)) else None
