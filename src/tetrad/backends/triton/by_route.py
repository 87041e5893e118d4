"""Adapters' terms for a few routes, inside the activation and the weighted sum.

Such routes seldom share a slot and an expert. So each reads its own factors, with no sort and no tensor cores.
Sizes and strides count VECTOR values, as in low_rank.py. A term that is absent has rank 0.
"""

import triton
import triton.language as tl

from tetrad.backends.triton import activations
from tetrad.backends.triton.sort import top_k_experts

ROUTES = tl.constexpr(8)  # of a token, that the sum takes at a time


@triton.jit
def _slot_of(token: tl.tensor, adapter_ids: tl.tensor, id_words: tl.tensor) -> tl.tensor:
    """An id has one word or two. With none, every token has slot 0."""
    slot = top_k_experts(token, id_words > 0, adapter_ids, adapter_ids, id_words - 1, id_words * 0)
    return tl.where(id_words > 0, slot, 0).to(tl.int64)


@triton.jit
def _columns(
    a: tl.tensor, rank: tl.tensor, ranks: tl.tensor, k: tl.tensor, columns: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """Of a first factor [rank, k]."""
    inside = (ranks // VECTOR < rank)[:, None] & (columns // VECTOR < k)[None, :]
    return tl.load(a + ranks[:, None] * k * VECTOR + columns[None, :], inside, other=0)


@triton.jit
def _rows(starts: tl.tensor, wanted: tl.tensor, rank: tl.tensor, ranks: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Of a second factor, by their addresses."""
    return tl.load(starts[:, None] + ranks[None, :], wanted[:, None] & (ranks // VECTOR < rank)[None, :], other=0)


@triton.jit
def _times(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(matrix.to(tl.float32) * vector.to(tl.float32)[None, :], 1)


@triton.jit
def tetrad_activate_with_terms(
    x: tl.tensor,
    products: tl.tensor,
    intermediate: tl.tensor,
    narrow: tl.tensor,  # FP32 [routes, RANK], for down's term
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    ids_are_int64: tl.tensor,
    map_length: tl.tensor,
    adapter_ids: tl.tensor,
    adapter_id_words: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,  # of the intermediate
    gate_rank: tl.tensor,
    gate_a: tl.tensor,
    gate_a_slot_stride: tl.tensor,
    gate_a_expert_stride: tl.tensor,
    gate_b: tl.tensor,
    gate_b_slot_stride: tl.tensor,
    gate_b_expert_stride: tl.tensor,
    gate_b_row_stride: tl.tensor,
    up_rank: tl.tensor,
    up_a: tl.tensor,
    up_a_slot_stride: tl.tensor,
    up_a_expert_stride: tl.tensor,
    up_b: tl.tensor,
    up_b_slot_stride: tl.tensor,
    up_b_expert_stride: tl.tensor,
    up_b_row_stride: tl.tensor,
    down_rank: tl.tensor,
    down_a: tl.tensor,
    down_a_slot_stride: tl.tensor,
    down_a_expert_stride: tl.tensor,
    activation: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    GATED: tl.constexpr,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program takes one route from x to the first factor of down's term.

    Each step loads all that it needs first. No load could pass the barriers of a sum.
    """
    route = tl.program_id(0).to(tl.int64)
    expert = top_k_experts(route, route >= 0, topk_ids, expert_map, ids_are_int64, map_length).to(tl.int64)
    slot = _slot_of(route // top_k, adapter_ids, adapter_id_words)
    if (expert < 0) | (expert >= experts):
        return
    has_slot = (slot >= 0) & (slot < slots)
    gate_rank, up_rank, down_rank = gate_rank * has_slot, up_rank * has_slot, down_rank * has_slot
    gate_a += (slot * gate_a_slot_stride + expert * gate_a_expert_stride) * VECTOR
    gate_b += (slot * gate_b_slot_stride + expert * gate_b_expert_stride) * VECTOR
    up_a += (slot * up_a_slot_stride + expert * up_a_expert_stride) * VECTOR
    up_b += (slot * up_b_slot_stride + expert * up_b_expert_stride) * VECTOR
    down_a += (slot * down_a_slot_stride + expert * down_a_expert_stride) * VECTOR
    ranks, steps = tl.arange(0, RANK), tl.arange(0, COLUMNS)

    for_gate, for_up = tl.zeros([RANK], tl.float32), tl.zeros([RANK], tl.float32)
    for start in range(0, hidden * VECTOR, COLUMNS):
        columns = start + steps
        values = tl.load(x + route // top_k * hidden * VECTOR + columns, columns // VECTOR < hidden, other=0)
        up_factor = _columns(up_a, up_rank, ranks, hidden, columns, VECTOR)
        if GATED:
            for_gate += _times(_columns(gate_a, gate_rank, ranks, hidden, columns, VECTOR), values)
        for_up += _times(up_factor, values)

    for_down = tl.zeros([RANK], tl.float32)
    for start in range(0, width * VECTOR, COLUMNS):
        features = start + steps
        at, inside = route * width * VECTOR + features, features // VECTOR < width
        up_factor = _rows(up_b + features * up_b_row_stride * VECTOR, inside, up_rank, ranks, VECTOR)
        down_factor = _columns(down_a, down_rank, ranks, width, features, VECTOR)
        if GATED:
            gate_factor = _rows(gate_b + features * gate_b_row_stride * VECTOR, inside, gate_rank, ranks, VECTOR)
            gate, up = tl.load(products + 2 * at, inside, other=0), tl.load(products + 2 * at + 1, inside, other=0)
            result = activations.gate(gate.to(tl.float32) + _times(gate_factor, for_gate), activation, limit, alpha)
            result *= activations.up(up.to(tl.float32) + _times(up_factor, for_up), activation, limit, beta)
        else:
            up = tl.load(products + at, inside, other=0)
            result = activations.gate(up.to(tl.float32) + _times(up_factor, for_up), activation, limit, alpha)
        rounded = result.to(intermediate.dtype.element_ty)
        tl.store(intermediate + at, rounded, inside)
        for_down += _times(down_factor, rounded)
    tl.store(narrow + route * RANK + ranks, for_down)


@triton.jit
def tetrad_combine_with_term(
    results: tl.tensor,
    narrow: tl.tensor,
    out: tl.tensor,
    router_weights: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    ids_are_int64: tl.tensor,
    map_length: tl.tensor,
    adapter_ids: tl.tensor,
    adapter_id_words: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    hidden: tl.tensor,
    down_rank: tl.tensor,
    down_b: tl.tensor,
    down_b_slot_stride: tl.tensor,
    down_b_expert_stride: tl.tensor,
    down_b_row_stride: tl.tensor,
    RANK: tl.constexpr,
    FEATURES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program has some features of one token. Its tiles are [route, feature, rank]."""
    parts = tl.cdiv(hidden * VECTOR, FEATURES)
    token = (tl.program_id(0) // parts).to(tl.int64)
    features, ranks = tl.program_id(0) % parts * FEATURES + tl.arange(0, FEATURES), tl.arange(0, RANK)
    slot = _slot_of(token, adapter_ids, adapter_id_words)
    inside, in_rank = features // VECTOR < hidden, (ranks // VECTOR < down_rank) & (slot >= 0) & (slot < slots)

    total = tl.zeros([FEATURES], tl.float32)
    for first in range(0, top_k, ROUTES):
        places = first + tl.arange(0, ROUTES)
        routes = token * top_k + places
        own = top_k_experts(routes, places < top_k, topk_ids, expert_map, ids_are_int64, map_length).to(tl.int64)
        live = (own >= 0) & (own < experts)
        wanted = live[:, None] & inside[None, :]
        starts = slot * down_b_slot_stride + own[:, None] * down_b_expert_stride + features[None, :] * down_b_row_stride
        at = down_b + starts[:, :, None] * VECTOR + ranks[None, None, :]
        factor = tl.load(at, wanted[:, :, None] & in_rank[None, None, :], other=0)
        shrunk = tl.load(narrow + routes[:, None] * RANK + ranks[None, :], live[:, None], other=0)
        rows = tl.load(results + routes[:, None] * hidden * VECTOR + features[None, :], wanted, other=0)
        weights = tl.load(router_weights + routes, live, other=0)
        rows = rows.to(tl.float32) + tl.sum(factor.to(tl.float32) * shrunk[:, None, :], 2)
        total += tl.sum(rows * weights[:, None], 0)
    tl.store(out + token * hidden * VECTOR + features, total.to(out.dtype.element_ty), inside)
