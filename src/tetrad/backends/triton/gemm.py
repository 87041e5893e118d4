"""The routed GEMM: out[route] = x[route // top_k] @ weights[expert].T, for blocks of WIDTH sorted routes.

A program multiplies one panel of 128 weight rows, on the left, by one block's tokens, on the right. That way round,
few tokens still get the block-scaled instructions. Rows of `out` that no route names are not written.

    weights' order   x              multiplied by
    fragments        BF16 or FP16   a decode by hand, then tl.dot
    either           FP4            the same, on both sides
    blocks           FP4            with NATIVE, tl.dot_scaled
"""

import triton
import triton.language as tl

from tetrad import activations
from tetrad.backends.triton import operands

NEIGHBOURS = tl.constexpr(4)  # blocks that take a panel one after another, so that L2 serves all but the first

# activations.py has the same formulas in PyTorch.
ACTIVATIONS = {name: number for number, name in enumerate(activations.FORMULAS)}
GELU, GELU_TANH = tl.constexpr(ACTIVATIONS["gelu"]), tl.constexpr(ACTIVATIONS["gelu_tanh"])
RELU2, SITU = tl.constexpr(ACTIVATIONS["relu2"]), tl.constexpr(ACTIVATIONS["situ"])
GPT_OSS_SWIGLU = tl.constexpr(ACTIVATIONS["gpt_oss_swiglu"])


@triton.jit
def _soft_clip(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    ratio = value / bound  # near 0 the sigmoid would cancel
    return bound * tl.where(tl.abs(ratio) < 0.02, ratio - ratio * ratio * ratio / 3, 2 * tl.sigmoid(2 * ratio) - 1)


@triton.jit
def _gate(a: tl.tensor, activation: tl.tensor, limit: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    a = tl.where(a > limit, limit, a)  # unlike a minimum, this passes a NaN on
    if activation == GELU:
        result = 0.5 * a * (1 + tl.erf(0.707106781 * a))
    elif activation == GELU_TANH:
        result = a * tl.sigmoid(a * (1.59576912 + 0.0713548163 * a * a))
    elif activation == RELU2:
        result = tl.where(a < 0, 0, a * a)
    elif activation == SITU:
        result = _soft_clip(a, alpha) * tl.sigmoid(a)
    else:
        result = a * tl.sigmoid(tl.where(activation == GPT_OSS_SWIGLU, alpha, 1) * a)
    return result


@triton.jit
def _up(b: tl.tensor, activation: tl.tensor, limit: tl.tensor, beta: tl.tensor) -> tl.tensor:
    b = tl.where(b > limit, limit, tl.where(b < -limit, -limit, b))
    if activation == SITU:
        b = _soft_clip(b, beta)
    elif activation == GPT_OSS_SWIGLU:
        b += beta
    return b


@triton.jit
def gemm(
    x: tl.tensor,
    x_scales: tl.tensor,  # these two only for FP4
    x_row_scales: tl.tensor,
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
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PIECE_BYTES: tl.constexpr,
    FP4_INPUTS: tl.constexpr,
    NATIVE: tl.constexpr,
    ENDING: tl.constexpr,
    WIDTH: tl.constexpr,
    DIES: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = 256 if BLOCKS else 128
    DTYPE: tl.constexpr = tl.bfloat16 if FP4_INPUTS else out.dtype.element_ty
    blocks = tl.cdiv(tl.where(top_k > 0, tl.load(live_slots, top_k > 0, other=0), routes), WIDTH)
    panels, depth = tl.cdiv(n, 128), tl.cdiv(vectors, COLUMNS // 8)

    # Programs go to the dies in turn. Each die gets one run of the live work, so that neighbours share its L2.
    share = tl.cdiv(blocks * panels, DIES)
    work = tl.program_id(0) % DIES * share + tl.program_id(0) // DIES
    if (tl.program_id(0) // DIES >= share) | (work >= blocks * panels):
        return
    first_block = work // (NEIGHBOURS * panels) * NEIGHBOURS
    neighbours, within = tl.minimum(blocks - first_block, NEIGHBOURS), work % (NEIGHBOURS * panels)
    block, panel = first_block + within % neighbours, within // neighbours

    slots = block * WIDTH + tl.arange(0, WIDTH)
    own = tl.where(top_k > 0, tl.load(sorted_ids + slots, top_k > 0, other=0), slots)
    live, expert = own < routes, tl.load(expert_ids + block, top_k > 0, other=0).to(tl.int64)
    x_rows = tl.where(live, own // tl.maximum(top_k, 1), 0).to(tl.int64)  # padding reads row 0, and is not stored
    weights += expert * expert_vectors * 16
    pieces = weights + panel.to(tl.int64) * depth * (2 * PIECE_BYTES)
    if FP4_INPUTS:
        x += x_rows[:, None] * x_stride * 16 + tl.arange(0, COLUMNS // 2)[None, :]
        x_scales += x_rows[:, None] * tl.cdiv(vectors, 32) * (256 // GROUP) + tl.arange(0, COLUMNS // GROUP)[None, :]
    else:
        x += x_rows[:, None] * x_stride * 8 + tl.arange(0, COLUMNS)[None, :]

    sums = tl.zeros([128, WIDTH], tl.float32)
    for step in range(depth):
        piece = pieces + step * (2 * PIECE_BYTES)
        if BLOCKS:
            codes, scales = operands.load_block(piece, FORMAT)
        if FP4_INPUTS:
            token_codes = tl.load(x + step * (COLUMNS // 2))
            token_scales = tl.load(x_scales + step * (COLUMNS // GROUP))
        if NATIVE:
            if FORMAT == "nvfp4":
                scales = scales.to(tl.float8e4nv, bitcast=True)
                token_scales = token_scales.to(tl.float8e4nv, bitcast=True)
            sums = tl.dot_scaled(codes, scales, "e2m1", token_codes.T, token_scales, "e2m1", sums)
        else:
            if BLOCKS:
                decoded = operands.decode_fp4(codes, scales, FORMAT)
            else:
                decoded = operands.decode_pieces(piece, n >> 31, FORMAT, GROUP, ZEROS, FP16_SCALES, PIECE_BYTES, DTYPE)
            if FP4_INPUTS:
                tokens = operands.decode_fp4(token_codes, token_scales, FORMAT)
            else:
                inside = (step * COLUMNS + tl.arange(0, COLUMNS)) // 8 < vectors
                tokens = tl.load(x + step * COLUMNS, inside[None, :], other=0)
            sums = tl.dot(decoded, tokens.T, sums)

    # Fragments hold their rows in the tensor cores' order.
    results = sums.T if BLOCKS else sums.reshape(2, 4, 2, 8, WIDTH).permute(4, 1, 3, 0, 2).reshape(WIDTH, 128)
    rows, factors = panel * 128 + tl.arange(0, 128), weights + panels.to(tl.int64) * depth * (2 * PIECE_BYTES)
    results *= operands.row_factors(factors, rows, FORMAT, GROUP, FP16_SCALES, BLOCKS, DTYPE)[None, :]
    if FP4_INPUTS:
        results *= tl.load(x_row_scales + x_rows)[:, None]
    results += tl.load(bias + expert * bias_stride + rows, (bias_stride >= 0) & (rows < n), other=0)[None, :]

    if ENDING == "gated":
        gate, up = results.reshape(WIDTH, 64, 2).split()
        results = _gate(gate, activation, limit, alpha) * _up(up, activation, limit, beta)
        features, count = panel * 64 + tl.arange(0, 64), n // 2
    else:
        if ENDING == "ungated":
            results = _gate(results, activation, limit, alpha)
        features, count = rows, n
    rounded, out_rows = results.to(out.dtype.element_ty), own.to(tl.int64)[:, None]
    if ENDING != "ragged":  # whole vectors, which the compiler must see
        inside = features // 8 < count // 8
        tl.store(out + out_rows * (out_stride // 8) * 8 + features[None, :], rounded, live[:, None] & inside[None, :])
    else:
        tl.store(out + out_rows * out_stride + features[None, :], rounded, live[:, None] & (features < count)[None, :])
