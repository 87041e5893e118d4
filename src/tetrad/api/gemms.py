"""The single GEMMs and the routing sort. None waits for the GPU, and all can be captured in a CUDA graph.

Each GEMM computes x @ W[expert].T from BF16 or FP16 rows into the same type, and leaves rows without an expert
unwritten. Equal arguments always give equal bits. With `batch_invariant=True` a row's bits do not depend on the other
rows either. With `input_format`, each row of x is first quantized to it. With "fp8", a routed GEMM's x may also be
float8_e4m3fn, with an FP32 `x_scale` for each 128 columns; the result is then BF16, unless `out` is FP16.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.api import arguments
from tetrad.backends.operations import Gemm, GemmLauncher, GemmTensors
from tetrad.formats import inputs
from tetrad.formats.base import Scheme
from tetrad.formats.catalog import check_meets
from tetrad.formats.inputs import InputKind
from tetrad.packing.layout import Layout
from tetrad.packing.weight import PackedWeight, check_data
from tetrad.runtime import call_cache, calls, differentiable, operators, prepare
from tetrad.specs import checks
from tetrad.specs.dtypes import INT32, SIXTEEN_BITS
from tetrad.specs.limits import MAX_BLOCK_M, MAX_EXPERTS, MAX_ROUTES
from tetrad.specs.routing import Contiguous, Dense, GemmRouting, Indexed, Masked


def align(
    topk_ids: Tensor, num_experts: int, block_m: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort routes by expert into vLLM's (sorted_ids, expert_ids, num_tokens_padded), for `indexed`.

    Route `token * top_k + slot` goes to expert `topk_ids[token, slot]`, or with `expert_map` [num_experts] to the
    local expert found there. Routes whose expert is negative or too large are dropped. The sort is stable.
    """
    arguments.check_topk_ids(topk_ids, expert_map)
    checks.integer("num_experts", num_experts, 1, MAX_EXPERTS)
    checks.integer("block_m", block_m, 1, MAX_BLOCK_M)
    if expert_map is not None:
        checks.tensor("expert_map", expert_map, INT32, (num_experts,))
    out = Indexed.empty(topk_ids, num_experts, block_m)
    sort = prepare.align if call_cache.is_plain_eager(topk_ids) else operators.trace_align
    sort(topk_ids, expert_map, num_experts, block_m, out)
    return out.sorted_ids, out.expert_ids, out.num_tokens_padded


def indexed(
    x: Tensor,
    p: PackedWeight,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_padded: Tensor,
    *,
    top_k: int,
    block_m: int,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    input_format: str | None = None,
    x_scale: Tensor | None = None,
) -> Tensor:
    """x [M, K] -> [M * top_k, N], routed by the tensors of `align` or of vLLM's `moe_align_block_size`.

    Route r reads row r // top_k and writes row r. `block_m` is the block size that the routing was made with. It does
    not affect the tiling: an expert's adjacent blocks are merged. Within a block, padding must follow the routes.
    """
    checks.integer("top_k", top_k, 1, MAX_ROUTES)
    checks.integer("block_m", block_m, 1, MAX_BLOCK_M)
    gemm = _operation(p, input_format, batch_invariant, top_k=top_k, block_m=block_m)
    return calls.run(gemm, GemmTensors(x, p.data, x_scale), Indexed(sorted_ids, expert_ids, num_tokens_padded), out)


def grouped_contiguous(
    x: Tensor,
    p: PackedWeight,
    m_indices: Tensor,
    *,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    input_format: str | None = None,
    x_scale: Tensor | None = None,
) -> Tensor:
    """x [M, K] -> [M, N]. `m_indices` [M] is each row's expert, or -1 on padding.

    Any order is right, and it is fast when an expert's rows are adjacent. Runs need no alignment.
    """
    gemm = _operation(p, input_format, batch_invariant)
    return calls.run(gemm, GemmTensors(x, p.data, x_scale), Contiguous(m_indices), out)


def grouped_masked(
    x: Tensor,
    p: PackedWeight,
    counts: Tensor,
    *,
    expected_m: int | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    input_format: str | None = None,
    x_scale: Tensor | None = None,
) -> Tensor:
    """x [E, capacity, K] -> [E, capacity, N], for the first `counts[e]` rows of each expert.

    `expected_m` is accepted for callers that have the hint, and is not used: tiles follow the real counts.
    """
    if expected_m is not None:
        checks.integer("expected_m", expected_m, 0, MAX_ROUTES)
    gemm = _operation(p, input_format, batch_invariant)
    return calls.run(gemm, GemmTensors(x, p.data, x_scale), Masked(counts), out)


def linear(
    x: Tensor,
    p: PackedWeight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    input_format: str | None = None,
) -> Tensor:
    """x [..., K] -> x @ W.T + bias [..., N], for a packed matrix [N, K]. `bias` [N] is FP32 or has x's type."""
    gemm = _operation(p, input_format, batch_invariant)
    return calls.run(gemm, GemmTensors(x, p.data, bias=bias), Dense(), out)


class _GemmOperation(NamedTuple):
    """Each call makes one, so it holds only what lies at hand."""

    experts: int
    scheme: Scheme
    n: int
    k: int
    fp16_fault: str | None
    input_kind: InputKind
    batch_invariant: bool
    top_k: int
    block_m: int

    @property
    def settings(self) -> "_GemmOperation":
        return self

    @property
    def gemm(self) -> Gemm:
        weights = Layout(self.scheme, self.n, self.k)
        return Gemm(self.experts, weights, self.input_kind, self.batch_invariant, self.top_k, self.block_m)

    def check(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor | None) -> Tensor:
        return _check(self.gemm, self.fp16_fault, tensors, routing, out)

    def prepare(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
        return prepare.gemm(self.gemm, tensors, routing, out)

    def trace(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> None:
        operators.trace_gemm(self.gemm, tensors, routing, out)

    def with_gradient(self, tensors: GemmTensors, routing: GemmRouting) -> Tensor | None:
        return None if self.input_kind.quantizes else differentiable.gemm(self.gemm, tensors, routing)


def _operation(
    p: PackedWeight, input_format: str | None, batch_invariant: bool, *, top_k: int = 1, block_m: int = 1
) -> _GemmOperation:
    checks.instance("p", p, PackedWeight)
    kind = inputs.kind_named(input_format)
    return _GemmOperation(p.num_experts, p.scheme, p.n, p.k, p.fp16_fault, kind, bool(batch_invariant), top_k, block_m)


def _check(
    gemm: Gemm, fp16_fault: str | None, tensors: GemmTensors, routing: GemmRouting, out: Tensor | None
) -> Tensor:
    x, kind, (scheme, n, k, _) = tensors.x, gemm.input_kind, gemm.weights
    check_data("p.data", tensors.weights, gemm.weights)
    check_meets(kind, scheme.format, "p")
    if (sole := inputs.sole_kind(scheme)) is not None and sole is not kind:
        raise ValueError(f"p was packed for input_format={sole.name!r}, so the call needs that too")
    shape: checks.Shape = (gemm.experts, "capacity", k) if isinstance(routing, Masked) else ("M", k)
    arguments.check_x(
        tensors, kind, SIXTEEN_BITS, None if isinstance(routing, Dense) else shape, tensors.weights.device
    )
    arguments.check_fp16(x.dtype, None if kind.quantizes else fp16_fault)

    if isinstance(routing, Dense):
        _check_linear(gemm, tensors)
    elif isinstance(routing, Masked):
        arguments.check_masked(routing, x)
    elif isinstance(routing, Contiguous):
        arguments.check_routes("x", x.shape[0])
        checks.tensor("m_indices", routing.m_indices, INT32, (x.shape[0],), x.device)
    else:
        arguments.check_routes("x", x.shape[0] * gemm.top_k)
        _check_indexed(routing, gemm.block_m, x.device)
    rows = (x.shape[0] * gemm.top_k,) if isinstance(routing, Indexed) else x.shape[:-1]
    return arguments.checked_out(out, x, (*rows, n), SIXTEEN_BITS)


def _check_linear(gemm: Gemm, tensors: GemmTensors) -> None:
    x, k = tensors.x, gemm.weights.k
    if gemm.experts != 1:
        raise ValueError(f"p must be one matrix, but it holds {gemm.experts} experts")
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"x must have shape [..., {k}], got {list(x.shape)}")
    arguments.check_routes("x", x.numel() // k)
    if tensors.bias is not None:
        checks.tensor("bias", tensors.bias, (x.dtype, torch.float32), (gemm.weights.n,), x.device)


def _check_indexed(routing: Indexed, block_m: int, device: torch.device) -> None:
    checks.tensor("sorted_ids", routing.sorted_ids, INT32, ("slots",), device)
    checks.tensor("expert_ids", routing.expert_ids, INT32, ("blocks",), device)
    checks.tensor("num_tokens_padded", routing.num_tokens_padded, INT32, None, device)
    if routing.num_tokens_padded.numel() != 1:
        raise ValueError(f"num_tokens_padded must hold one number, got shape {list(routing.num_tokens_padded.shape)}")
    slots, blocks = routing.sorted_ids.shape[0], routing.expert_ids.shape[0]
    if blocks < slots // block_m:
        raise ValueError(f"expert_ids has {blocks} entries, too few for {slots} sorted_ids at block_m={block_m}")
    arguments.check_routes("sorted_ids", slots, MAX_ROUTES + MAX_EXPERTS * MAX_BLOCK_M)
