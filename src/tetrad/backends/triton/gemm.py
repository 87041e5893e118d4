"""The routed GEMM: out[route] = x[route // top_k] @ weights[expert].T, for chunks of WIDTH sorted routes.

A program multiplies one panel of 128 weight rows, on the left, by one chunk's tokens, on the right. That way round,
few tokens still get the block-scaled instructions. Rows of `out` that no route names are not written.

    weights' order   x              multiplied by
    fragments        BF16 or FP16   a decode by hand, then tl.dot
    either           FP4            the same, on both sides
    block-scaled     FP4            with NATIVE, tl.dot_scaled
"""

import triton
import triton.language as tl

from tetrad.backends.triton import activations
from tetrad.backends.triton.formats import common, fp4

NEIGHBOURS = tl.constexpr(4)  # chunks that take a panel one after another, so that L2 serves all but the first


@triton.jit
def tetrad_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,  # these two only for FP4
    token_scales: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    live_slots: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,  # 0: dense. Every row is a route to expert 0, and there are no routing tensors.
    n: tl.tensor,
    vectors: tl.tensor,  # K / 8
    x_stride: tl.tensor,  # in units of 16 bytes
    out_stride: tl.tensor,
    expert_vectors: tl.tensor,  # its bytes / 16
    bias_stride: tl.tensor,  # between experts; negative: no bias
    activation: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    DECODE: tl.constexpr,  # these five are the functions of formats/
    ROW_SCALES: tl.constexpr,
    LOAD_K_TILE: tl.constexpr,
    SCALE_VALUES: tl.constexpr,
    NATIVE_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    K_TILE_BYTES: tl.constexpr,
    FP4_INPUTS: tl.constexpr,
    NATIVE: tl.constexpr,
    ENDING: tl.constexpr,
    WIDTH: tl.constexpr,
    DIES: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = 256 if BLOCK_SCALED else 128
    DTYPE: tl.constexpr = tl.bfloat16 if FP4_INPUTS else out.dtype.element_ty
    chunks = tl.cdiv(tl.where(top_k > 0, tl.load(live_slots, top_k > 0, other=0), routes), WIDTH)
    panels, k_tiles = tl.cdiv(n, 128), tl.cdiv(vectors, COLUMNS // 8)

    # Programs go to the dies in turn. Each die gets one run of the live work, so that neighbours share its L2.
    share = tl.cdiv(chunks * panels, DIES)
    work = tl.program_id(0) % DIES * share + tl.program_id(0) // DIES
    if (tl.program_id(0) // DIES >= share) | (work >= chunks * panels):
        return
    first_chunk = work // (NEIGHBOURS * panels) * NEIGHBOURS
    neighbours, within = tl.minimum(chunks - first_chunk, NEIGHBOURS), work % (NEIGHBOURS * panels)
    chunk, panel = first_chunk + within % neighbours, within // neighbours

    slots = chunk * WIDTH + tl.arange(0, WIDTH)
    own = tl.where(top_k > 0, tl.load(sorted_ids + slots, top_k > 0, other=0), slots)
    live, expert = own < routes, tl.load(expert_ids + chunk, top_k > 0, other=0).to(tl.int64)
    x_rows = tl.where(live, own // tl.maximum(top_k, 1), 0).to(tl.int64)  # padding reads row 0, and is not stored
    weights += expert * expert_vectors * 16
    of_panel = weights + panel.to(tl.int64) * k_tiles * K_TILE_BYTES
    if FP4_INPUTS:
        x += x_rows[:, None] * x_stride * 16 + tl.arange(0, COLUMNS // 2)[None, :]
        x_scales += x_rows[:, None] * tl.cdiv(vectors, 32) * (256 // GROUP) + tl.arange(0, COLUMNS // GROUP)[None, :]
    else:
        x += x_rows[:, None] * x_stride * 8 + tl.arange(0, COLUMNS)[None, :]

    sums = tl.zeros([128, WIDTH], tl.float32)
    for step in range(k_tiles):
        k_tile = of_panel + step * K_TILE_BYTES
        if BLOCK_SCALED:
            codes, scales = LOAD_K_TILE(k_tile)
        if FP4_INPUTS:
            x_codes = tl.load(x + step * (COLUMNS // 2))
            x_group_scales = tl.load(x_scales + step * (COLUMNS // GROUP))
        if NATIVE:
            scales, x_group_scales = NATIVE_SCALES(scales), NATIVE_SCALES(x_group_scales)
            sums = tl.dot_scaled(codes, scales, "e2m1", x_codes.T, x_group_scales, "e2m1", sums)
        else:
            if BLOCK_SCALED:
                decoded = fp4.decode_plain(codes, scales, SCALE_VALUES)
            else:
                nothing = n >> 31
                decoded = common.decode_fragments(
                    k_tile, nothing, DECODE, GROUP, ZEROS, FP16_SCALES, K_TILE_BYTES // 2, DTYPE
                )
            if FP4_INPUTS:
                tokens = fp4.decode_plain(x_codes, x_group_scales, SCALE_VALUES)
            else:
                inside = (step * COLUMNS + tl.arange(0, COLUMNS)) // 8 < vectors
                tokens = tl.load(x + step * COLUMNS, inside[None, :], other=0)
            sums = tl.dot(decoded, tokens.T, sums)

    # Fragments hold their rows in the tensor cores' order.
    results = sums.T if BLOCK_SCALED else sums.reshape(2, 4, 2, 8, WIDTH).permute(4, 1, 3, 0, 2).reshape(WIDTH, 128)
    rows, after_body = panel * 128 + tl.arange(0, 128), weights + panels.to(tl.int64) * k_tiles * K_TILE_BYTES
    results *= ROW_SCALES(after_body, rows, GROUP, FP16_SCALES, BLOCK_SCALED, DTYPE)[None, :]
    if FP4_INPUTS:
        results *= tl.load(token_scales + x_rows)[:, None]
    results += tl.load(bias + expert * bias_stride + rows, (bias_stride >= 0) & (rows < n), other=0)[None, :]

    if ENDING == "gated":
        gate, up = results.reshape(WIDTH, 64, 2).split()
        results = activations.gate(gate, activation, limit, alpha) * activations.up(up, activation, limit, beta)
        features, count = panel * 64 + tl.arange(0, 64), n // 2
    else:
        if ENDING == "ungated":
            results = activations.gate(results, activation, limit, alpha)
        features, count = rows, n
    rounded, out_rows = results.to(out.dtype.element_ty), own.to(tl.int64)[:, None]
    if ENDING != "ragged":  # whole vectors, which the compiler must see
        inside = features // 8 < count // 8
        tl.store(out + out_rows * (out_stride // 8) * 8 + features[None, :], rounded, live[:, None] & inside[None, :])
    else:
        tl.store(out + out_rows * out_stride + features[None, :], rounded, live[:, None] & (features < count)[None, :])
