"""Activations to MXFP4 or NVFP4, one row per program. tetrad/inputs.py defines the values.

It rounds with FP32 and integer steps alone, so chips without FP4 or FP8 conversions give the same bits.
"""

import triton
import triton.language as tl

from tetrad import inputs

SMALLEST_ROW_SCALE = tl.constexpr(inputs.SMALLEST_ROW_SCALE)
UNITS = tl.constexpr(2.0**23)  # beside this, a sum is rounded to a whole number, which its low bits then hold
EIGHT_UNITS = tl.constexpr((0x4B000000 * 0x11111111 + 2**31) % 2**32 - 2**31)  # what its bits add to a word of codes


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _load(row: tl.tensor, vectors: tl.tensor, count: tl.tensor) -> tl.tensor:
    """[vectors, 8]: each is one thread's."""
    at = row + vectors[:, None] * 8 + tl.arange(0, 8)[None, :]
    return tl.load(at, (vectors < count)[:, None], other=0).to(tl.float32)


@triton.jit
def _nearest_fp4(values: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    """A word of codes for each vector. A code grows by 2 per unit up to 2, by 1 up to 4, and then by a half."""
    size, multiplier = tl.abs(values), multiplier[:, None]
    code = tl.minimum(tl.fma(size, 2 * multiplier, UNITS), tl.fma(size, multiplier, UNITS + 2))  # ties go to even
    code = tl.minimum(code, tl.minimum(tl.fma(size, 0.5 * multiplier, UNITS + 4), UNITS + 7))
    places = 1 << 4 * tl.arange(0, 8)
    return tl.sum((_as_bits(code) | _as_bits(values) >> 28 & 8) * places[None, :], 1) - EIGHT_UNITS


@triton.jit
def quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    fixed_scale: tl.tensor,
    sorted_ids: tl.tensor,
    live_slots: tl.tensor,
    routes: tl.tensor,
    vectors: tl.tensor,
    x_stride: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,  # at a time. Each is one thread's, so that threads exchange nothing.
) -> None:
    """If `routes` is 0, every row; otherwise only those of the sorted routes, because the others hold nothing.

    Sizes count 8 values. The results' rows are filled up with zeros to a multiple of 256 values.
    """
    row = tl.program_id(0)
    if routes > 0:
        row = tl.load(sorted_ids + row, row < tl.load(live_slots), other=routes)
        if row >= routes:
            return
    row, width = row.to(tl.int64), tl.cdiv(vectors, 32) * (256 // GROUP)  # in groups
    x += row * x_stride * 8
    PARTS: tl.constexpr = GROUP // 8  # vectors in a group

    # An NVFP4 row's own scale comes from its first groups, which stay in registers, and from a read of any others.
    row_scale, later = 1.0, 0.0
    if GROUP == 16:
        row_scale = tl.load(fixed_scale)
        for first in range(2 * GROUPS, tl.where(row_scale == 0, vectors, 0), 2 * GROUPS):
            later = tl.maximum(later, tl.max(tl.abs(_load(x, first + tl.arange(0, 2 * GROUPS), vectors))))

    worst = tl.zeros([GROUPS], tl.int32)
    for first in range(0, width, GROUPS):
        groups, largest = first + tl.arange(0, GROUPS), tl.zeros([GROUPS], tl.float32)
        parts = ()  # type: tuple[tl.tensor, ...]
        for part in tl.static_range(PARTS):
            parts += (_load(x, groups * PARTS + part, vectors),)
            largest = _larger(largest, tl.reduce(tl.abs(parts[part]), 1, _larger))
        bits = _as_bits(largest) & 0x7FFFFFFF
        worst = tl.maximum(worst, bits)
        if GROUP == 16:
            if row_scale == 0:
                row_scale = tl.maximum(tl.max(largest), later) * (1 / (6 * 448))
            row_scale = tl.maximum(row_scale, SMALLEST_ROW_SCALE)
            inverse = tl.div_rn(1.0, row_scale)
            wanted = tl.minimum(largest * inverse * (1 / 6), 448.0)
            coarse = tl.maximum(_as_float(_as_bits(wanted) & 0x7F800000), 2.0**-6) * 2.0**20  # its unit is E4M3's step
            scale = (wanted + coarse) - coarse
            stored = _as_bits(scale * 2.0**-120) >> 20
            multiplier = tl.where(scale > 0, tl.div_rn(inverse, tl.maximum(scale, 2.0**-9)), 0)
        else:
            stored = tl.maximum((tl.minimum(bits, 0x7F7FFFFF) + 0x3FFFFF >> 23) - 2, 1)
            multiplier = _as_float(254 - stored << 23)
        at = row * width + groups
        words = tl.join(_nearest_fp4(parts[0], multiplier), _nearest_fp4(parts[1], multiplier))
        if GROUP == 32:
            more = tl.join(_nearest_fp4(parts[2], multiplier), _nearest_fp4(parts[3], multiplier))
            words = tl.join(words, more).permute(0, 2, 1).reshape(GROUPS, 4)
        tl.store(codes + at[:, None] * PARTS + tl.arange(0, PARTS)[None, :], words, (groups < width)[:, None])
        tl.store(scales + at, stored.to(tl.uint8), groups < width)
    tl.store(row_scales + row, tl.where(tl.max(worst) < 0x7F800000, row_scale, float("nan")))
