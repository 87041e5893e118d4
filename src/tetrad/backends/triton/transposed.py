"""The GEMM of a backward pass: out[route] = rows[route // top_k] @ weights[expert], from the same packed weights.

A program multiplies one chunk's rows by one k-tile of every panel. The sum now runs over the weights' rows, so their
row scales go onto the other operand. That takes BF16's range, whatever type the call has.
"""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common


@triton.jit
def tetrad_transposed_gemm(
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    live_slots: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,  # 0: dense, as in gemm.py
    n_vectors: tl.tensor,  # both matrices are contiguous, and their widths count VECTOR values
    k_vectors: tl.tensor,
    expert_vectors: tl.tensor,  # its bytes / 16
    DECODE: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    K_TILE_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    panels, k_tiles = tl.cdiv(n_vectors * VECTOR, 128), tl.cdiv(k_vectors * VECTOR, 128)
    chunk, k_tile = tl.program_id(0) // k_tiles, tl.program_id(0) % k_tiles
    if chunk * WIDTH >= tl.where(top_k > 0, tl.load(live_slots, top_k > 0, other=0), routes):
        return
    slots = chunk * WIDTH + tl.arange(0, WIDTH)
    own = tl.where(top_k > 0, tl.load(sorted_ids + slots, top_k > 0, other=0), slots)
    live, expert = own < routes, tl.load(expert_ids + chunk, top_k > 0, other=0).to(tl.int64)
    rows += tl.where(live, own // tl.maximum(top_k, 1), 0).to(tl.int64)[:, None] * n_vectors * VECTOR
    weights += expert * expert_vectors * 16
    after_body = weights + panels.to(tl.int64) * k_tiles * K_TILE_BYTES

    sums = tl.zeros([WIDTH, 128], tl.float32)
    for panel in range(panels):
        at = weights + (panel * k_tiles + k_tile).to(tl.int64) * K_TILE_BYTES
        decoded = common.decode_fragments(
            at, routes >> 31, DECODE, GROUP, ZEROS, FP16_SCALES, K_TILE_BYTES // 2, tl.bfloat16
        )
        features = panel * 128 + tl.arange(0, 128)
        values = tl.load(rows + features[None, :], (features // VECTOR < n_vectors)[None, :], other=0).to(tl.float32)
        values *= ROW_SCALES(after_body, features, GROUP, FP16_SCALES, False, tl.bfloat16)[None, :]
        # Into the tensor cores' order, in which the fragments hold their rows.
        values = values.to(tl.bfloat16).reshape(WIDTH, 4, 8, 2, 2).permute(0, 3, 1, 4, 2).reshape(WIDTH, 128)
        sums = tl.dot(values, decoded, sums)

    columns = k_tile * 128 + tl.arange(0, 128)
    inside = live[:, None] & (columns // VECTOR < k_vectors)[None, :]
    tl.store(
        out + own.to(tl.int64)[:, None] * k_vectors * VECTOR + columns[None, :], sums.to(out.dtype.element_ty), inside
    )
