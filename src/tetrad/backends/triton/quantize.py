"""Rows of x to MXFP4 or NVFP4, one row per program. tetrad/formats/inputs/fp4.py defines the values.

It rounds with FP32 and integer steps alone, so chips without FP4 or FP8 conversions give the same bits.
"""

import triton
import triton.language as tl

from tetrad.backends.triton.formats.common import as_float
from tetrad.formats.inputs import base

SMALLEST_TOKEN_SCALE = tl.constexpr(base.SMALLEST_TOKEN_SCALE)
UNITS = tl.constexpr(2.0**23)  # beside this, a sum is rounded to a whole number, which its low bits then hold
UNIT_BITS = tl.constexpr(0x4B000000)
# What those bits add to a word of eight codes, as an int32.
EIGHT_UNITS = tl.constexpr((UNIT_BITS.value * 0x11111111 + 2**31) % 2**32 - 2**31)


@triton.jit
def _as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _load(row: tl.tensor, vectors: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Words [vectors, 4] of two values each. A vector is one thread's."""
    at = row.to(tl.pointer_type(tl.uint32)) + vectors[:, None] * 4 + tl.arange(0, 4)[None, :]
    return tl.load(at, (vectors < count)[:, None], other=0)


@triton.jit
def _largest(words: tl.tensor) -> tl.tensor:
    """Each vector's largest magnitude, in the top 15 bits. Among such integers a NaN is above everything."""
    return tl.max(tl.maximum(words << 1, words << 17), 1)


@triton.jit
def _widen(bits: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The low 16 bits, as a value of x's type."""
    return bits.to(tl.uint16).to(x.dtype.element_ty, bitcast=True).to(tl.float32)


@triton.jit
def _code(values: tl.tensor, multiplier: tl.tensor, CLIP: tl.constexpr) -> tl.tensor:
    """Beside UNITS. A code grows by 2 per unit up to 2, by 1 up to 4, and then by a half. Ties go to even."""
    size = tl.abs(values)
    code = tl.minimum(_as_bits(tl.fma(size, 2 * multiplier, UNITS)), _as_bits(tl.fma(size, multiplier, UNITS + 2)))
    code = tl.minimum(code, _as_bits(tl.fma(size, 0.5 * multiplier, UNITS + 4)))
    return tl.minimum(code, UNIT_BITS + 7) if CLIP else code


@triton.jit
def _nearest_fp4(words: tl.tensor, x: tl.tensor, multiplier: tl.tensor, CLIP: tl.constexpr) -> tl.tensor:
    """A word of codes for each vector."""
    low = _code(_widen(words, x), multiplier[:, None], CLIP)
    high = _code(_widen(words >> 16, x), multiplier[:, None], CLIP)
    sizes = tl.sum((low + high * 16) * (1 << 8 * tl.arange(0, 4))[None, :], 1) - EIGHT_UNITS
    # Two words' signs at a time: those of the low values in bits 3 and 11, and of the high ones 16 bits above.
    even, odd = (words & 0x80008000).reshape(words.shape[0], 2, 2).split()
    first, second = ((even >> 12) + (odd >> 4)).split()
    return sizes + ((first & 0xFFFF | second << 16) + (first >> 16 | second & 0xFFFF0000) * 16).to(tl.int32)


@triton.jit
def _encode(
    parts: tl.tuple, largest: tl.tensor, x: tl.tensor, inverse: tl.tensor, TOKEN_SCALED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Groups, as their two or four vectors -> their words and scales. `inverse` is that of the token scale."""
    if TOKEN_SCALED:
        wanted = tl.minimum(largest * inverse * (1 / 6), 448.0)
        coarse = tl.maximum(as_float(_as_bits(wanted) & 0x7F800000), 2.0**-6) * 2.0**20  # its unit is E4M3's step
        scale = (wanted + coarse) - coarse
        stored = _as_bits(scale * 2.0**-120) >> 20  # the biases of E4M3 and FP32 are 7 and 127
        multiplier = tl.where(scale > 0, tl.div_rn(inverse, tl.maximum(scale, 2.0**-9)), 0)
    else:  # the addition carries into the exponent from a mantissa above 1.5, and the largest code is 1.5 * 2^2
        stored = tl.maximum((tl.minimum(_as_bits(largest), 0x7F7FFFFF) + 0x3FFFFF >> 23) - 2, 1)
        multiplier = as_float(254 - stored << 23)
    CLIP: tl.constexpr = TOKEN_SCALED  # powers of two are rounded up
    words = tl.join(_nearest_fp4(parts[0], x, multiplier, CLIP), _nearest_fp4(parts[1], x, multiplier, CLIP))
    if len(parts) == 4:
        more = tl.join(_nearest_fp4(parts[2], x, multiplier, CLIP), _nearest_fp4(parts[3], x, multiplier, CLIP))
        words = tl.join(words, more).permute(0, 2, 1).reshape(words.shape[0], 4)
    return words, stored.to(tl.uint8)


@triton.jit
def tetrad_quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    token_scales: tl.tensor,
    fixed_scale: tl.tensor,
    sorted_ids: tl.tensor,
    live_slots: tl.tensor,
    routes: tl.tensor,
    vectors: tl.tensor,
    x_stride: tl.tensor,
    GROUP: tl.constexpr,
    TOKEN_SCALED: tl.constexpr,  # groups have E4M3 scales under a token scale, as in NVFP4; or else powers of two
    GROUPS: tl.constexpr,  # in a span. Each is one thread's, so that threads exchange nothing.
    SPANS: tl.constexpr,  # held at a time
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
    codes, scales = codes + row * width * PARTS, scales + row * width

    # A row's own token scale comes from its first spans, which stay in registers, and from a read of any others.
    token_scale, inverse, row_top, tops = 1.0, 1.0, tl.zeros([], tl.uint32), tl.zeros([GROUPS], tl.uint32)
    if TOKEN_SCALED:
        token_scale = tl.load(fixed_scale)
        for first in range(2 * GROUPS * SPANS, vectors, 2 * GROUPS):
            tops = tl.maximum(tops, tl.max(_largest(_load(x, first + tl.arange(0, 2 * GROUPS), vectors))))

    for first in range(0, width, GROUPS * SPANS):
        held = ()  # type: tuple[tuple[tuple[tl.tensor, ...], tl.tensor], ...]
        for span in tl.static_range(SPANS):
            parts, top = (), tl.zeros([GROUPS], tl.uint32)  # type: tuple[tl.tensor, ...], tl.tensor
            for part in tl.static_range(PARTS):
                parts += (_load(x, (first + span * GROUPS + tl.arange(0, GROUPS)) * PARTS + part, vectors),)
                top = tl.maximum(top, _largest(parts[part]))
            held, tops = held + ((parts, top),), tl.maximum(tops, top)  # noqa: RUF005 (Triton has no unpacking)
        if TOKEN_SCALED:
            row_top = tl.max(tops)
            token_scale = tl.where(token_scale == 0, _widen(row_top >> 17, x) * (1 / (6 * 448)), token_scale)
            token_scale = tl.maximum(token_scale, SMALLEST_TOKEN_SCALE)
            inverse = tl.div_rn(1.0, token_scale)
        for span in tl.static_range(SPANS):
            if first + span * GROUPS < width:
                groups = first + span * GROUPS + tl.arange(0, GROUPS)
                words, stored = _encode(held[span][0], _widen(held[span][1] >> 17, x), x, inverse, TOKEN_SCALED)
                at = codes + groups[:, None] * PARTS + tl.arange(0, PARTS)[None, :]
                tl.store(at, words, (groups < width)[:, None])
                tl.store(scales + groups, stored, groups < width)
    row_top = row_top if TOKEN_SCALED else tl.max(tops)
    tl.store(token_scales + row, tl.where(_widen(row_top >> 17, x) < float("inf"), token_scale, float("nan")))
