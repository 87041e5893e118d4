"""The single GEMMs and the routing sort. None waits for the GPU, and all can be captured in a CUDA graph.

Each GEMM computes x @ W[expert].T from BF16 or FP16 rows into the same type, and leaves rows without an expert
unwritten. Equal arguments always give equal bits. With `batch_invariant=True` a row's bits do not depend on the other
rows either. With `input_format`, each row of x is first quantized to it. With "fp8", a routed GEMM's x may also be
float8_e4m3fn, with an FP32 `x_scale` for each 128 columns; the result is then BF16, unless `out` is FP16.
"""

import torch
from torch import Tensor

from tetrad import checks, inputs, operators, repeats
from tetrad.backends import Gemm
from tetrad.formats import ACTIVATION_DTYPES, FP8
from tetrad.packing import PackedWeight
from tetrad.routing import CONTIGUOUS, DENSE, INDEXED, MASKED, MAX_BLOCK_M, MAX_EXPERTS, MAX_ROUTES, aligned_slots

INT32 = (torch.int32,)


def align(
    topk_ids: Tensor, num_experts: int, block_m: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort routes by expert into vLLM's (sorted_ids, expert_ids, num_tokens_padded), for `indexed`.

    Route `token * top_k + slot` goes to expert `topk_ids[token, slot]`, or with `expert_map` [num_experts] to the
    local expert found there. Routes whose expert is negative or too large are dropped. The sort is stable.
    """
    check_top_k(topk_ids, expert_map)
    checks.integer("num_experts", num_experts, 1, MAX_EXPERTS)
    checks.integer("block_m", block_m, 1, MAX_BLOCK_M)
    if expert_map is not None:
        checks.tensor("expert_map", expert_map, INT32, (num_experts,))
    slots = aligned_slots(topk_ids.numel(), num_experts, block_m)
    sorted_ids = topk_ids.new_empty(slots, dtype=torch.int32)
    expert_ids, padded = sorted_ids.new_empty((slots + block_m - 1) // block_m), sorted_ids.new_empty(1)
    run = operators.run_align if repeats.is_plain_eager(topk_ids) else operators.align
    run(topk_ids, expert_map, num_experts, block_m, sorted_ids, expert_ids, padded)
    return sorted_ids, expert_ids, padded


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
    routing = [sorted_ids, expert_ids, num_tokens_padded]
    return _gemm(INDEXED, x, p, routing, out, batch_invariant, input_format, x_scale, top_k, block_m)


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
    return _gemm(CONTIGUOUS, x, p, [m_indices], out, batch_invariant, input_format, x_scale)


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
    return _gemm(MASKED, x, p, [counts], out, batch_invariant, input_format, x_scale)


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
    return _gemm(DENSE, x, p, [] if bias is None else [bias], out, batch_invariant, input_format)


def _gemm(
    form: str,
    x: Tensor,
    p: PackedWeight,
    routing: list[Tensor],
    out: Tensor | None,
    invariant: bool,
    input_format: str | None,
    x_scale: Tensor | None = None,
    top_k: int = 1,
    block_m: int = 1,
) -> Tensor:
    checks.instance("p", p, PackedWeight)
    if input_format is not None or p.scheme.input_format:
        inputs.check_format(input_format, p.format, "p")
        if p.scheme.input_format not in (None, input_format):
            raise ValueError(f"p was packed for input_format={p.scheme.input_format!r}, so the call needs that too")
    gemm = Gemm(form, top_k, block_m, bool(invariant), p.num_experts, p.n, p.k, p.scheme, input_format)
    key = repeats.signature((gemm, p.fp16_fault), x, p.data, *routing, out, x_scale)
    repeat = None if key is None else repeats.known.get(key)
    if repeat is None:
        _check_gemm(gemm, x, x_scale, p, routing)
    if repeat is None or out is None:
        out = output(out, x, (x.shape[0] * top_k, p.n) if form == INDEXED else (*x.shape[:-1], p.n))
    if repeat is not None:
        operators.with_scale(repeat, x_scale)(x, p.data, *routing, out)
    elif key is None:
        operators.gemm(x, p.data, routing, out, *gemm[:4], p.scheme.name, input_format, x_scale)
    else:
        repeats.remember(key, operators.run_gemm(gemm, x, p.data, routing, out, x_scale))
    return out


def _check_gemm(gemm: Gemm, x: Tensor, x_scale: Tensor | None, p: PackedWeight, routing: list[Tensor]) -> None:
    shape = None if gemm.form == DENSE else (gemm.experts, "capacity", p.k) if gemm.form == MASKED else ("M", p.k)
    check_x(x, x_scale, gemm.input_format, ACTIVATION_DTYPES, shape, p.device)
    check_fp16(x.dtype, None if gemm.input_format else p.fp16_fault)
    if gemm.form == DENSE:
        return _check_linear(x, p, *routing)
    check_routes("x", x.shape[0] * gemm.top_k)
    if gemm.form == MASKED:
        check_counts(x, *routing)
    elif gemm.form == CONTIGUOUS:
        checks.tensor("m_indices", routing[0], INT32, (x.shape[0],), x.device)
    else:
        _check_indexed(x.device, gemm.block_m, *routing)


def _check_linear(x: Tensor, p: PackedWeight, bias: Tensor | None = None) -> None:
    if p.num_experts != 1:
        raise ValueError(f"p must be one matrix, but it holds {p.num_experts} experts")
    if x.ndim == 0 or x.shape[-1] != p.k:
        raise ValueError(f"x must have shape [..., {p.k}], got {list(x.shape)}")
    check_routes("x", x.numel() // p.k)
    if bias is not None:
        checks.tensor("bias", bias, (x.dtype, torch.float32), (p.n,), x.device)


def _check_indexed(device: torch.device, block_m: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor) -> None:
    checks.tensor("sorted_ids", sorted_ids, INT32, ("slots",), device)
    checks.tensor("expert_ids", expert_ids, INT32, ("blocks",), device)
    checks.tensor("num_tokens_padded", padded, INT32, None, device)
    if padded.numel() != 1:
        raise ValueError(f"num_tokens_padded must hold one number, got shape {list(padded.shape)}")
    slots, blocks = sorted_ids.shape[0], expert_ids.shape[0]
    if blocks < slots // block_m:
        raise ValueError(f"expert_ids has {blocks} entries, too few for {slots} sorted_ids at block_m={block_m}")
    check_routes("sorted_ids", slots, MAX_ROUTES + MAX_EXPERTS * MAX_BLOCK_M)


def check_x(
    x: Tensor,
    x_scale: Tensor | None,
    input_format: str | None,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int | str, ...] | None,
    device: torch.device,
) -> None:
    if x_scale is None and getattr(x, "dtype", None) == torch.float8_e4m3fn:
        raise TypeError("x is float8_e4m3fn, which only a layer or a routed GEMM takes, with x_scale and input_format")
    if x_scale is None:
        return checks.tensor("x", x, dtypes, shape, device)
    if input_format != FP8:
        raise ValueError(f"x_scale needs input_format='fp8', but input_format is {input_format!r}")
    checks.tensor("x, which has an x_scale,", x, (torch.float8_e4m3fn,), shape, device)
    if x.shape[-1] % 16:
        raise ValueError(f"x in FP8 must have a multiple of 16 columns, got {x.shape[-1]}")
    groups = -(-x.shape[-1] // inputs.SCALED_COLUMNS)
    checks.tensor("x_scale", x_scale, (torch.float32,), (*x.shape[:-1], groups), device)


def check_fp16(dtype: torch.dtype | None, fault: str | None) -> None:
    if fault is not None and dtype == torch.float16:
        raise ValueError(fault)


def check_top_k(topk_ids: Tensor, expert_map: Tensor | None, x: Tensor | None = None) -> None:
    tokens, device = ("tokens", None) if x is None else (x.shape[0], x.device)
    checks.tensor("topk_ids", topk_ids, (torch.int32, torch.int64), (tokens, "top_k"), device)
    check_routes("topk_ids", topk_ids.numel())
    if expert_map is not None:
        checks.tensor("expert_map", expert_map, INT32, ("global experts",), topk_ids.device)
        checks.integer("the length of expert_map", expert_map.shape[0], 1, MAX_ROUTES)


def check_counts(x: Tensor, counts: Tensor) -> None:
    checks.tensor("counts", counts, INT32, (x.shape[0],), x.device)
    check_routes("x", x.shape[0] * x.shape[1])


def check_routes(name: str, routes: int, limit: int = MAX_ROUTES) -> None:
    if routes > limit:
        raise ValueError(f"{name} makes {routes} routed rows; the limit is {limit} in one call")


def output(
    out: Tensor | None, x: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = ACTIVATION_DTYPES
) -> Tensor:
    """Of x's type. For an x in FP8, any of `dtypes`, and by default the first."""
    dtypes = (x.dtype,) if x.dtype in dtypes else dtypes
    if out is None:
        return x.new_empty(shape, dtype=dtypes[0])
    checks.tensor("out", out, dtypes, shape, x.device)
    return out
