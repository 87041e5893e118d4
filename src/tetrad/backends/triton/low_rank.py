"""Adapters' terms and their gradients, for routes in blocks of one slot and expert: one *group*.

Sizes and strides count VECTOR values, which is 8 if all of them allow it, and otherwise 1. RANK is a power of two.
"""

import triton
import triton.language as tl

from tetrad.backends.unfused import ADAPTER_BLOCK_M

BLOCK_M = tl.constexpr(ADAPTER_BLOCK_M)


@triton.jit
def tetrad_add_low_rank(
    rows: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    narrow: tl.tensor,
    out: tl.tensor,
    sorted_ids: tl.tensor,
    group_ids: tl.tensor,
    live_slots: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    rank: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    row_stride: tl.tensor,
    out_stride: tl.tensor,
    a_slot_stride: tl.tensor,
    a_expert_stride: tl.tensor,
    b_slot_stride: tl.tensor,
    b_expert_stride: tl.tensor,
    b_row_stride: tl.tensor,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUT_STEP: tl.constexpr,  # between the columns of `out`
    VECTOR: tl.constexpr,
) -> None:
    """A program takes one block through both factors."""
    if tl.program_id(0) * BLOCK_M >= tl.load(live_slots):
        return
    own = tl.load(sorted_ids + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    group, live = tl.load(group_ids + tl.program_id(0)).to(tl.int64), own < routes
    ranks, steps = tl.arange(0, RANK), tl.arange(0, COLUMNS)
    in_rank = ranks // VECTOR < rank
    rows += (own // top_k * row_stride)[:, None] * VECTOR
    a += (group // experts * a_slot_stride + group % experts * a_expert_stride + ranks * k)[:, None] * VECTOR
    b += (group // experts * b_slot_stride + group % experts * b_expert_stride) * VECTOR + ranks[None, :]

    sums = tl.zeros([BLOCK_M, RANK], tl.float32)
    for start in range(0, k * VECTOR, COLUMNS):
        columns = (start + steps)[None, :]
        values = tl.load(rows + columns, live[:, None] & (columns // VECTOR < k), other=0)
        sums = tl.dot(values, tl.load(a + columns, in_rank[:, None] & (columns // VECTOR < k), other=0).T, sums)
    shrunk = sums.to(narrow.dtype.element_ty)
    tl.store(narrow + own[:, None] * rank * VECTOR + ranks[None, :], shrunk, live[:, None] & in_rank[None, :])

    out += own[:, None] * out_stride * VECTOR
    for start in range(0, n * VECTOR, COLUMNS):
        features = start + steps
        inside = features // VECTOR < n
        factor = tl.load(b + features[:, None] * b_row_stride * VECTOR, inside[:, None] & in_rank[None, :], other=0)
        at, wanted = out + features[None, :] * OUT_STEP, live[:, None] & inside[None, :]
        total = tl.dot(shrunk, factor.T, tl.load(at, wanted, other=0).to(tl.float32))
        tl.store(at, total.to(out.dtype.element_ty), wanted)


@triton.jit
def tetrad_outer_products(
    narrow: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    sorted_ids: tl.tensor,
    first_blocks: tl.tensor,  # of each group, and then the number of blocks
    routes: tl.tensor,
    top_k: tl.tensor,
    rank: tl.tensor,
    k: tl.tensor,
    row_stride: tl.tensor,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program adds up some columns over all the blocks of one group, in their order."""
    parts = tl.cdiv(k * VECTOR, COLUMNS)
    group, ranks = tl.program_id(0) // parts, tl.arange(0, RANK)
    columns = (tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    in_rank, inside = ranks // VECTOR < rank, columns // VECTOR < k

    sums = tl.zeros([RANK, COLUMNS], tl.float32)
    for block in range(tl.load(first_blocks + group), tl.load(first_blocks + group + 1)):
        own = tl.load(sorted_ids + block * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        left = tl.load(narrow + own * rank * VECTOR + ranks[None, :], (own < routes) & in_rank[None, :], other=0)
        right = tl.load(rows + own // top_k * row_stride * VECTOR + columns, (own < routes) & inside, other=0)
        sums = tl.dot(left.T, right, sums)
    out += ((group.to(tl.int64) * rank * VECTOR + ranks) * k * VECTOR)[:, None]
    tl.store(out + columns, sums.to(out.dtype.element_ty), in_rank[:, None] & inside)
