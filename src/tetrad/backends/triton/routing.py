"""The sort that turns every routing form into blocks of one expert, and the weighted sum that ends a layer.

A form is a list of items, each with an expert and a route. One program per expert goes through all of them, first to
count its own and then to place them, so the sort is stable and needs no atomics. What is out of range is skipped.
"""

import triton
import triton.language as tl

ITEMS = tl.constexpr(2048)  # at a time
FEATURES = tl.constexpr(1024)  # of one token, in a program of the sum
MAX_EXPERTS = tl.constexpr(4096)


@triton.jit
def _top_k_experts(
    routes: tl.tensor, live: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, wide: tl.tensor, known: tl.tensor
) -> tl.tensor:
    """-1 for none. `ids` points to 32-bit words. `known` is the length of expert_map, or 0 if there is none."""
    at = ids + routes.to(tl.int64) * (1 + wide)
    low, high = tl.load(at, live, other=-1), tl.load(at + 1, live & (wide != 0), other=0)
    low = tl.where(high == 0, low, -1)
    mapped = tl.load(expert_map + low, (low >= 0) & (low < known), other=-1)
    return tl.where(known > 0, mapped, low)


@triton.jit
def _read_items(
    items: tl.tensor,
    count: tl.tensor,
    ids: tl.tensor,
    other: tl.tensor,
    detail: tl.tensor,
    limit: tl.tensor,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Their experts and routes. The arguments by form:

    form      ids          other        detail    limit
    top-k     topk_ids     expert_map   wide      the length of expert_map      (also the contiguous form)
    indexed   expert_ids   sorted_ids   block_m   routes
    masked    counts                    capacity
    """
    live, routes = items < count, items
    if FORM == "indexed":
        routes = tl.load(other + items, live, other=-1)
        experts = tl.load(ids + items // detail, live & (routes >= 0) & (routes < limit), other=-1)
    elif FORM == "masked":
        experts = tl.where(items % detail < tl.load(ids + items // detail, live, other=0), items // detail, -1)
    else:
        experts = _top_k_experts(items, live, ids, other, detail, limit)
    return experts, routes


@triton.jit
def count_routes(
    ids: tl.tensor,
    other: tl.tensor,
    live_items: tl.tensor,
    count: tl.tensor,
    detail: tl.tensor,
    limit: tl.tensor,
    counts: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    if FORM == "indexed":
        count = tl.minimum(count, tl.load(live_items))
    own = tl.zeros([ITEMS], tl.int32)
    for first in range(0, count, ITEMS):
        experts, _ = _read_items(first + tl.arange(0, ITEMS), count, ids, other, detail, limit, FORM)
        own += (experts == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(own))


@triton.jit
def _fill(to: tl.tensor, start: tl.tensor, stop: tl.tensor, step: tl.tensor, value: tl.tensor) -> None:
    for first in range(start, stop, step):
        places = first + tl.arange(0, ITEMS)
        tl.store(to + places, value, places < stop)


@triton.jit
def place_routes(
    ids: tl.tensor,
    other: tl.tensor,
    live_items: tl.tensor,
    count: tl.tensor,
    detail: tl.tensor,
    limit: tl.tensor,
    counts: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    live_slots: tl.tensor,
    block_m: tl.tensor,
    sentinel: tl.tensor,
    slots: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Writes the tensors of `align`. Past the live slots, it marks `slots` of them as padding."""
    expert, experts = tl.program_id(0), tl.num_programs(0)
    every = tl.arange(0, MAX_EXPERTS)
    blocks = tl.cdiv(tl.load(counts + every, every < experts, other=0), block_m)
    first_block, all_blocks = tl.sum(tl.where(every < expert, blocks, 0)), tl.sum(blocks)
    own = tl.load(counts + expert)
    end_block, slot = first_block + tl.cdiv(own, block_m), first_block * block_m
    _fill(expert_ids, first_block, end_block, ITEMS, expert)
    _fill(sorted_ids, slot + own, end_block * block_m, ITEMS, sentinel)
    _fill(expert_ids, all_blocks + expert * ITEMS, tl.cdiv(slots, block_m), experts * ITEMS, -1)
    _fill(sorted_ids, all_blocks * block_m + expert * ITEMS, slots, experts * ITEMS, sentinel)
    tl.store(live_slots, all_blocks * block_m, expert == 0)

    if FORM == "indexed":
        count = tl.minimum(count, tl.load(live_items))
    for first in range(0, tl.where(own > 0, count, 0), ITEMS):
        found, routes = _read_items(first + tl.arange(0, ITEMS), count, ids, other, detail, limit, FORM)
        mine = (found == expert).to(tl.int32)
        tl.store(sorted_ids + slot + tl.cumsum(mine, 0) - 1, routes, mine != 0)
        slot += tl.sum(mine)


@triton.jit
def combine(
    y: tl.tensor,
    out: tl.tensor,
    router_weights: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    wide: tl.tensor,
    known: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    vectors: tl.tensor,
    out_stride: tl.tensor,
) -> None:
    """In FP32 and in slot order. A skipped route's row and weight may hold anything. Sizes count 8 features."""
    parts = tl.cdiv(vectors * 8, FEATURES)
    token = tl.program_id(0) // parts
    features = tl.program_id(0) % parts * FEATURES + tl.arange(0, FEATURES)
    inside, total = features // 8 < vectors, tl.zeros([FEATURES], tl.float32)
    for route in tl.range(token * top_k, (token + 1) * top_k, loop_unroll_factor=4):
        route = tl.cast(route, tl.int64)
        expert = _top_k_experts(route, route >= 0, ids, expert_map, wide, known)
        live = (expert >= 0) & (expert < experts)
        row = tl.load(y + route * vectors * 8 + features, inside & live, other=0)
        total = tl.fma(row.to(tl.float32), tl.load(router_weights + route, live, other=0), total)
    tl.store(out + token.to(tl.int64) * out_stride * 8 + features, total.to(out.dtype.element_ty), inside)
