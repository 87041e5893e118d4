"""IQ4: table[code] * scale. A word's nibbles are [k8, pair, parity]."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common, int8, integer
from tetrad.formats.iq4 import TABLE

row_scales = int8.row_scales

# Four entries in each, as signed bytes
_FIRST, _SECOND, _THIRD, _FOURTH = (
    tl.constexpr(int.from_bytes(bytes(entry % 256 for entry in TABLE[start : start + 4]), "little", signed=True))
    for start in range(0, 16, 4)
)


@triton.jit
def _entries(words: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    codes = words >> SHIFT
    low, high = tl.where(codes & 4 == 0, _FIRST, _SECOND), tl.where(codes & 4 == 0, _THIRD, _FOURTH)
    return (tl.where(codes & 8 == 0, low, high) >> (codes & 3) * 8).to(tl.int8).to(tl.float32)


@triton.jit
def _rows(words: tl.tensor, scales: tl.tensor, ODD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return integer.fragment(
        _entries(words, 4 * ODD) * scales,
        _entries(words, 4 * ODD + 8) * scales,
        _entries(words, 4 * ODD + 16) * scales,
        _entries(words, 4 * ODD + 24) * scales,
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
    STEP: tl.constexpr = integer.step_exponent(DTYPE, 8)
    even_scales, odd_scales = integer.constants(subtiles + common.PLANE_BYTES, SUBTILE_BYTES, GROUP, False, STEP)
    return _rows(words, even_scales, 0, DTYPE), _rows(words, odd_scales, 1, DTYPE)
