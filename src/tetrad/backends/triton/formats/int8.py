"""INT8: (code - zero point) * scale."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common, integer

CODE_BYTES = tl.constexpr(2 * common.PLANE_BYTES.value)


@triton.jit
def rows_of_bytes(
    first_plane: tl.tensor,
    second_plane: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    nothing: tl.tensor,
    ODD: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """In each word, the bytes alternate between the even row and the odd."""
    return integer.fragment(
        integer.steps(first_plane, 8 * ODD, 8, zeros, nothing) * scales + offsets,
        integer.steps(first_plane, 8 * ODD + 16, 8, zeros, nothing) * scales + offsets,
        integer.steps(second_plane, 8 * ODD, 8, zeros, nothing) * scales + offsets,
        integer.steps(second_plane, 8 * ODD + 16, 8, zeros, nothing) * scales + offsets,
        DTYPE,
    )


@triton.jit
def decode(
    words: tl.tensor,
    subtiles: tl.tensor,
    nothing: tl.tensor,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    SUBTILE_BYTES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    GROUPS: tl.constexpr = 128 // GROUP if GROUP else 1
    SCALE_BYTES: tl.constexpr = 128 * GROUPS if GROUP else 0
    second_plane = common.code_words(subtiles + common.PLANE_BYTES, SUBTILE_BYTES)
    even_scales, odd_scales, even_zeros, odd_zeros = 1.0, 1.0, 128, 128
    if GROUP:
        STEP: tl.constexpr = integer.step_exponent(DTYPE, 8)
        even_scales, odd_scales = integer.constants(subtiles + CODE_BYTES, SUBTILE_BYTES, GROUP, FP16_SCALES, STEP)
    if ZEROS:
        pairs = (subtiles + CODE_BYTES + SCALE_BYTES).to(tl.pointer_type(tl.uint16))
        both = common.per_group(pairs, SUBTILE_BYTES // 2, GROUPS)
        even_zeros, odd_zeros = both & 255, both >> 8
    even = rows_of_bytes(words, second_plane, even_zeros, even_scales, 0.0, nothing, 0, DTYPE)
    return even, rows_of_bytes(words, second_plane, odd_zeros, odd_scales, 0.0, nothing, 1, DTYPE)


@triton.jit
def row_scales(
    at: tl.tensor,
    rows: tl.tensor,
    GROUP: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    return integer.row_scales(at, rows, GROUP, FP16_SCALES, integer.step_exponent(DTYPE, 8))
