"""The `torch.ops.tetrad` operators, and the functions behind them. Each fills tensors that it is given.

What depends on addresses and strides is settled here, because torch.compile does not know them while it traces.
Plain eager calls skip the operators, whose dispatch would double their host time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tetrad import dispatch, inputs
from tetrad.activations import Activation
from tetrad.backends import Gemm, Layer
from tetrad.formats import ALL_SCHEMES, FP8
from tetrad.repeats import Repeat
from tetrad.routing import MAX_INPUT_BYTES, TopK

_MAX_STRIDE = 1 << 30
_GATHER_VALUES = 1 << 24  # at a time, which bounds the indices


def run_align(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    block_m: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    padded: Tensor,
) -> None:
    top_k = TopK(topk_ids.contiguous(), _contiguous(expert_map))
    dispatch.backend(topk_ids.device, None).align(top_k, num_experts, block_m, sorted_ids, expert_ids, padded)


def run_gemm(
    gemm: Gemm, x: Tensor, data: Tensor, routing: Sequence[Tensor], out: Tensor, x_scale: Tensor | None = None
) -> Repeat | None:
    if not out.numel():
        return None
    rows, out_rows = _operands(x, out)
    _check_span("x", len(rows) * _row_bytes(gemm.k, gemm.input_format))
    used = rows, data.contiguous(), *(tensor.contiguous() for tensor in routing), out_rows
    call = dispatch.backend(x.device, gemm.input_format).gemm(gemm, rows, used[2:-1], out_rows)
    return _run(_kept_apart(call, rows, out_rows), (x, data, *routing, out), used, x_scale)


def run_layer(
    layer: Layer,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids_or_counts: Tensor,
    topk_weights: Tensor | None,  # None: the masked form
    expert_map: Tensor | None,
    out: Tensor,
    input_columns: Tensor | None = None,
    workspace: Tensor | None = None,
    x_scale: Tensor | None = None,
) -> Repeat | None:
    if not out.numel():
        return None
    top_k = None if topk_weights is None else TopK(ids_or_counts, expert_map)
    rows = x
    if input_columns is not None:
        rows, x_scale = _gathered(inputs.from_fp8(x, x_scale, out.dtype), input_columns, top_k), None
    rows, out_rows = _operands(rows, out)
    routes = top_k.ids.numel() if top_k else len(rows)
    _check_span("x", len(rows) * _row_bytes(rows.shape[1], layer.input_format))
    _check_span("the intermediate that x makes", routes * _row_bytes(layer.intermediate, layer.input_format))
    backend = dispatch.backend(x.device, layer.input_format)
    if workspace is not None:
        needed = backend.workspace_bytes(layer, len(out_rows), top_k.ids.shape[1] if top_k else None)
        _check_workspace(workspace, needed, x.device)
    call = backend.layer(layer, rows, top_k, out_rows)
    # The weighted sum starts only when x has been read for the last time, so it may replace x.
    call = call if top_k else _kept_apart(call, rows, out_rows)
    weights = None if topk_weights is None else topk_weights.float().contiguous()
    used = rows, gate_up, down, ids_or_counts.contiguous(), weights, _contiguous(expert_map), workspace, out_rows
    return _run(call, (x, gate_up, down, ids_or_counts, topk_weights, expert_map, workspace, out), used, x_scale)


def _check_workspace(workspace: Tensor, size: int, device: torch.device) -> None:
    if (
        workspace.nbytes < size
        or workspace.device != device
        or not workspace.is_contiguous()
        or workspace.data_ptr() % 16
    ):
        found = f"{workspace.nbytes} on {workspace.device}"
        raise ValueError(f"workspace must be {size} contiguous bytes on {device}, aligned to 16; got {found}")


def _gathered(x: Tensor, columns: Tensor, top_k: TopK | None) -> Tensor:
    """A row for each route, in the order of columns that its expert wants."""
    x = x.detach()
    if top_k is None:
        return x.gather(2, columns[:, None].expand(-1, x.shape[1], -1))
    ids, expert_map = top_k  # a skipped route's row is never read, so any expert will do for it
    experts = (ids if expert_map is None else expert_map[ids.clamp(0, len(expert_map) - 1)]).clamp(0, len(columns) - 1)
    rows = x.new_empty(*ids.shape, columns.shape[1])
    tokens = max(_GATHER_VALUES // rows[0].numel(), 1)
    for source, chosen, target in zip(x.split(tokens), experts.split(tokens), rows.split(tokens), strict=True):
        torch.gather(source[:, None].expand(-1, ids.shape[1], -1), 2, columns[chosen], out=target)
    return rows


def with_scale(call: Repeat, x_scale: Tensor | None) -> Repeat:
    return call if x_scale is None else functools.partial(call, x_scale=x_scale)


def _run(call: Repeat, given: Sequence[Any], used: Sequence[Any], x_scale: Tensor | None) -> Repeat | None:
    """Makes the call. If no argument had to be copied, returns it for use on other tensors just like the given ones."""
    with_scale(call, x_scale)(*used)
    return call if all(a is b or a.data_ptr() == b.data_ptr() for a, b in zip(given, used, strict=True)) else None


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _operands(x: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `out` as matrices that kernels can address. An awkward `x` is copied; an awkward `out` is refused."""
    if not _has_aligned_rows(x := _matrix(x)):
        x = x.clone(memory_format=torch.contiguous_format)
    _check_span("x", _span(x))
    if (out.ndim > 2 and not out.is_contiguous()) or not _has_aligned_rows(out := _matrix(out)):
        raise ValueError(
            "out must be contiguous, or a matrix of contiguous rows, with each row aligned to 16 bytes; "
            f"got strides {list(out.stride())} at storage offset {out.storage_offset()}"
        )
    return x, out


def _matrix(rows: Tensor) -> Tensor:
    return rows[None] if rows.ndim == 1 else rows.flatten(0, -2)


def _has_aligned_rows(matrix: Tensor) -> bool:
    rows, columns = matrix.shape
    row_stride, column_stride = matrix.stride()
    size = matrix.element_size()
    elements = math.gcd(columns, 16 // size)
    spaced = rows == 1 or (row_stride % elements == 0 and columns <= row_stride)
    dense = column_stride == 1 or columns == 1
    return dense and spaced and row_stride < _MAX_STRIDE and matrix.data_ptr() % (size * elements) == 0


def _span(matrix: Tensor) -> int:
    return matrix.element_size() * ((matrix.shape[0] - 1) * matrix.stride(0) + matrix.shape[1])


def _row_bytes(columns: int, input_format: str | None) -> int:
    return inputs.fp8_row_bytes(columns) if input_format == FP8 else 2 * columns


def _check_span(name: str, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise ValueError(f"{name} spans {size} bytes; the limit is {MAX_INPUT_BYTES >> 30} GiB in one call")


def _kept_apart(call: Repeat, x: Tensor, out: Tensor) -> Repeat:
    x_span, out_span = _span(x), _span(out)

    def checked(*tensors: Tensor, **scale: Tensor) -> None:
        if -out_span < tensors[-1].data_ptr() - tensors[0].data_ptr() < x_span:
            raise ValueError("out overlaps x, and would be overwritten while x is still being read")
        call(*tensors, **scale)

    return checked


def _operator(name: str, *written: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        op = torch.library.custom_op(f"tetrad::{name}", function, mutates_args=written)
        op.register_fake(lambda *_: None)

        def without_gradients(*values: Any) -> None:
            op(*[value.detach() if isinstance(value, Tensor) and value.requires_grad else value for value in values])

        return without_gradients

    return register


align = _operator("align", "sorted_ids", "expert_ids", "padded")(run_align)


@_operator("gemm", "out")
def gemm(
    x: Tensor,
    data: Tensor,
    routing: list[Tensor],
    out: Tensor,
    form: str,
    top_k: int,
    block_m: int,
    invariant: bool,
    scheme: str = "int4_g32",
    input_format: str | None = None,
    x_scale: Tensor | None = None,
) -> None:
    sizes = data.shape[0], out.shape[-1], x.shape[-1]
    facts = Gemm(form, top_k, block_m, invariant, *sizes, ALL_SCHEMES[scheme], input_format)
    run_gemm(facts, x, data, routing, out, x_scale)


@_operator("experts", "out")
def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids_or_counts: Tensor,
    topk_weights: Tensor | None,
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
    scheme: str = "int4_g32",
    input_columns: Tensor | None = None,
    fp8: bool = False,
    x_scale: Tensor | None = None,
) -> None:
    function = Activation(activation, gated, limit, alpha, beta)
    sizes, gathered = (down.shape[0], x.shape[-1], intermediate), 0 if input_columns is None else input_columns.shape[1]
    layer = Layer(*sizes, gate_up_bias, down_bias, invariant, function, ALL_SCHEMES[scheme], gathered, fp8)
    run_layer(layer, x, gate_up, down, ids_or_counts, topk_weights, expert_map, out, input_columns, None, x_scale)
