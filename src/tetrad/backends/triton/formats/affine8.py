"""(code - 128) * scale + offset, with the codes of INT8. formats/affine.py says how an offset is stored."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common, int8, integer

row_scales = int8.row_scales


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
    STEP: tl.constexpr = integer.step_exponent(DTYPE, 8)
    second_plane, scales = common.code_words(subtiles + common.PLANE_BYTES, SUBTILE_BYTES), subtiles + int8.CODE_BYTES
    even_scales, odd_scales = integer.constants(scales, SUBTILE_BYTES, GROUP, False, STEP)
    even_offsets, odd_offsets = integer.constants(scales + 128 * 128 // GROUP, SUBTILE_BYTES, GROUP, False, STEP + 7)
    even = int8.rows_of_bytes(words, second_plane, 128, even_scales, even_offsets, nothing, 0, DTYPE)
    return even, int8.rows_of_bytes(words, second_plane, 128, odd_scales, odd_offsets, nothing, 1, DTYPE)
