"""The decode of FP4 codes, which MXFP4 and NVFP4 share. tetrad/formats/fp4.py explains the order of a word's bits."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common

# An FP32 with a code in these bits is that FP4 value times 2^-126.
CODE_BITS = tl.constexpr(0x81C00000 - (1 << 32))
K_TILE_CODE_BYTES = tl.constexpr(16384)  # in the block-scaled orders


@triton.jit
def _rows(low: tl.tensor, high: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From the two views of a word that hold a row's lower and higher 8 columns."""
    first, ninth = common.as_float(low << 16 & CODE_BITS) * scales, common.as_float(high << 16 & CODE_BITS) * scales
    second, tenth = common.as_float(low & CODE_BITS) * scales, common.as_float(high & CODE_BITS) * scales
    return tl.join(tl.join(first.to(DTYPE), ninth.to(DTYPE)), tl.join(second.to(DTYPE), tenth.to(DTYPE)))


@triton.jit
def decode_words(words: tl.tensor, scale_pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """In the fragment order. A pair is the even and the odd row's scale, in BF16."""
    even = _rows(words, words << 6 ^ common.rotate_left(words, 10), common.widen(scale_pairs, 0, False), DTYPE)
    odd = _rows(words << 4, words << 6 ^ common.rotate_left(words, 12), common.widen(scale_pairs, 1, False), DTYPE)
    return even, odd


@triton.jit
def decode_plain(codes: tl.tensor, scales: tl.tensor, SCALE_VALUES: tl.constexpr) -> tl.tensor:
    """Plain codes [rows, columns / 2] and their scales' bytes -> BF16, which holds every product."""
    ROWS: tl.constexpr = codes.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    pairs = codes.to(tl.int32).reshape(ROWS, GROUPS, codes.shape[1] // GROUPS)
    scales = SCALE_VALUES(scales.to(tl.int32))[:, :, None]
    even = common.as_float((pairs & 7) << 22 | (pairs & 8) << 28) * 2.0**126 * scales
    odd = common.as_float((pairs & 0x70) << 18 | (pairs & 0x80) << 24) * 2.0**126 * scales
    return tl.join(even.to(tl.bfloat16), odd.to(tl.bfloat16)).reshape(ROWS, 2 * codes.shape[1])
