"""The sort that turns every routing form into the indexed one, in blocks of any size.

A form is a list of items, each with an expert and a route. One program per expert goes through all of them: in one
launch to count its own, and in the next to place them. So the sort is stable and needs no atomics. What is out of range
is skipped.
"""

import triton
import triton.language as tl

from tetrad.specs import limits

ITEMS = tl.constexpr(2048)  # at a time
MAX_EXPERTS = tl.constexpr(limits.MAX_EXPERTS)


@triton.jit
def top_k_experts(
    routes: tl.tensor,
    live: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    ids_are_int64: tl.tensor,
    map_length: tl.tensor,
) -> tl.tensor:
    """-1 for none. `topk_ids` points to 32-bit words. `map_length` is 0 if there is no expert_map."""
    at = topk_ids + routes.to(tl.int64) * (1 + ids_are_int64)
    low, high = tl.load(at, live, other=-1), tl.load(at + 1, live & (ids_are_int64 != 0), other=0)
    low = tl.where(high == 0, low, -1)
    mapped = tl.load(expert_map + low, (low >= 0) & (low < map_length), other=-1)
    return tl.where(map_length > 0, mapped, low)


@triton.jit
def _fill(to: tl.tensor, start: tl.tensor, stop: tl.tensor, step: tl.tensor, value: tl.tensor) -> None:
    for first in range(start, stop, step):
        places = first + tl.arange(0, ITEMS)
        tl.store(to + places, value, places < stop)


@triton.jit
def _write_blocks(
    totals: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    live_slots: tl.tensor,
    block_m: tl.tensor,
    routes: tl.tensor,
    slots: tl.tensor,
) -> tl.tensor:
    """This expert's part of everything but the routes themselves. Returns its first slot."""
    expert, experts = tl.program_id(0), tl.num_programs(0)
    every = tl.arange(0, MAX_EXPERTS)
    blocks = tl.cdiv(tl.load(totals + every, every < experts, other=0), block_m)
    first_block, all_blocks = tl.sum(tl.where(every < expert, blocks, 0)), tl.sum(blocks)
    own = tl.load(totals + expert)
    end_block = first_block + tl.cdiv(own, block_m)
    _fill(expert_ids, first_block, end_block, ITEMS, expert)
    _fill(sorted_ids, first_block * block_m + own, end_block * block_m, ITEMS, routes)
    _fill(expert_ids, all_blocks + expert * ITEMS, tl.cdiv(slots, block_m), experts * ITEMS, -1)
    _fill(sorted_ids, all_blocks * block_m + expert * ITEMS, slots, experts * ITEMS, routes)
    tl.store(live_slots, all_blocks * block_m, expert == 0)
    return first_block * block_m


@triton.jit
def tetrad_sort_routes(
    items: tl.tensor,  # how many
    routes: tl.tensor,
    totals: tl.tensor,  # of each expert: the first launch writes them
    # The top-k form. The contiguous form is its case of one id for each token.
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    ids_are_int64: tl.tensor,
    map_length: tl.tensor,
    # The indexed form
    given_sorted_ids: tl.tensor,
    given_expert_ids: tl.tensor,
    given_live_slots: tl.tensor,
    given_block_m: tl.tensor,
    # The masked form
    counts: tl.tensor,
    capacity: tl.tensor,
    # What the second launch writes
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    live_slots: tl.tensor,
    block_m: tl.tensor,
    slots: tl.tensor,  # past the live ones, it marks up to here as padding
    FORM: tl.constexpr,
    PLACING: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    if FORM == "indexed":
        items = tl.minimum(items, tl.load(given_live_slots))
    if PLACING:
        slot = _write_blocks(totals, sorted_ids, expert_ids, live_slots, block_m, routes, slots)
        items = tl.where(tl.load(totals + expert) > 0, items, 0)
    else:
        found = tl.zeros([ITEMS], tl.int32)

    for first in range(0, items, ITEMS):
        item = first + tl.arange(0, ITEMS)
        live, route = item < items, item
        if FORM == "indexed":
            route = tl.load(given_sorted_ids + item, live, other=-1)
            owner = tl.load(given_expert_ids + item // given_block_m, live & (route >= 0) & (route < routes), other=-1)
        elif FORM == "masked":
            owner = tl.where(item % capacity < tl.load(counts + item // capacity, live, other=0), item // capacity, -1)
        else:
            owner = top_k_experts(item, live, topk_ids, expert_map, ids_are_int64, map_length)
        mine = (owner == expert).to(tl.int32)
        if PLACING:
            tl.store(sorted_ids + slot + tl.cumsum(mine, 0) - 1, route, mine != 0)
            slot += tl.sum(mine)
        else:
            found += mine
    if not PLACING:
        tl.store(totals + expert, tl.sum(found))
