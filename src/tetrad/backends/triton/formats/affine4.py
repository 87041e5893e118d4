"""(code - 8) * scale + offset, with the codes of INT4. formats/affine.py says how an offset is stored."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common, int4, integer

row_scales = int4.row_scales


@triton.jit
def _rows(
    words: tl.tensor, scales: tl.tensor, offsets: tl.tensor, nothing: tl.tensor, ODD: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return integer.fragment(
        integer.steps(words, 4 * ODD, 4, 8, nothing) * scales + offsets,
        integer.steps(words, 4 * ODD + 16, 4, 8, nothing) * scales + offsets,
        integer.steps(words, 4 * ODD + 8, 4, 8, nothing) * scales + offsets,
        integer.steps(words, 4 * ODD + 24, 4, 8, nothing) * scales + offsets,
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
    STEP: tl.constexpr = integer.step_exponent(DTYPE, 4)
    scales = subtiles + common.PLANE_BYTES
    even_scales, odd_scales = integer.constants(scales, SUBTILE_BYTES, GROUP, False, STEP)
    even_offsets, odd_offsets = integer.constants(scales + 128 * 128 // GROUP, SUBTILE_BYTES, GROUP, False, STEP + 3)
    even = _rows(words, even_scales, even_offsets, nothing, 0, DTYPE)
    return even, _rows(words, odd_scales, odd_offsets, nothing, 1, DTYPE)
