"""INT4: (code - zero point) * scale, in FP32 and then rounded once."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common, integer


@triton.jit
def _rows(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, nothing: tl.tensor, ODD: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Under the exponent of BASE, a nibble in MASK counts ones. Both products are exact in FP32."""
    BASE: tl.constexpr = 128.0 if ODD else 2048.0
    MASK: tl.constexpr = 0xF0000 if ODD else 0xF000
    # BASE's bits. An instruction takes one constant, so with two, masking and setting would be two instructions.
    exponent = nothing + (0x43000000 if ODD else 0x45000000)
    offsets = -(BASE + zeros) * scales
    first = (common.as_float(words << 12 & MASK | exponent) * scales + offsets).to(DTYPE)
    ninth = (common.as_float(words << 4 & MASK | exponent) * scales + offsets).to(DTYPE)
    second = (common.as_float(words >> 4 & MASK | exponent) * scales + offsets).to(DTYPE)
    tenth = (common.as_float(words >> 12 & MASK | exponent) * scales + offsets).to(DTYPE)
    return tl.join(tl.join(first, ninth), tl.join(second, tenth))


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
    even_scales, odd_scales, even_zeros, odd_zeros = 1.0, 1.0, 8, 8
    if GROUP:
        STEP: tl.constexpr = integer.step_exponent(DTYPE, 4)
        scales = subtiles + common.PLANE_BYTES
        even_scales, odd_scales = integer.constants(scales, SUBTILE_BYTES, GROUP, FP16_SCALES, STEP)
    if ZEROS:
        both = common.per_group(subtiles + common.PLANE_BYTES + SCALE_BYTES, SUBTILE_BYTES, GROUPS)
        even_zeros, odd_zeros = both & 15, both >> 4
    even = _rows(words, even_scales, even_zeros, nothing, 0, DTYPE)
    return even, _rows(words, odd_scales, odd_zeros, nothing, 1, DTYPE)


@triton.jit
def row_scales(
    at: tl.tensor,
    rows: tl.tensor,
    GROUP: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    return integer.row_scales(at, rows, GROUP, FP16_SCALES, integer.step_exponent(DTYPE, 4))
