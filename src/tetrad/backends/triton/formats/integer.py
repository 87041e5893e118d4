"""What the integer formats share. A weight is made in FP32, and then rounded once."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common


@triton.constexpr_function
def step_exponent(dtype: tl.dtype, step_bits: int) -> int:
    """Of one step of a code under a scale of its row's top binade. In FP16, 2^step_bits steps then just fit."""
    return 15 - step_bits if dtype == tl.float16 else 1


@triton.jit
def constants(
    at: tl.tensor, SUBTILE_BYTES: tl.constexpr, GROUP: tl.constexpr, FP16: tl.constexpr, STEP_EXPONENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The even rows' and the odd rows' scales or offsets, which are stored up to their type's top binade."""
    pairs = common.per_group(common.as_words(at), SUBTILE_BYTES // 4, 128 // GROUP)
    FROM_TOP_BINADE: tl.constexpr = 2.0 ** (STEP_EXPONENT - (15 if FP16 else 127))
    return common.widen(pairs, 0, FP16) * FROM_TOP_BINADE, common.widen(pairs, 1, FP16) * FROM_TOP_BINADE


@triton.jit
def row_scales(
    at: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr, FP16_SCALES: tl.constexpr, STEP_EXPONENT: tl.constexpr
) -> tl.tensor:
    if GROUP:
        return common.exponent_row_scales(at, rows) * 2.0**-STEP_EXPONENT
    else:
        return common.widen(tl.load(at.to(tl.pointer_type(tl.int16)) + rows).to(tl.int32), 0, FP16_SCALES)


@triton.jit
def fragment(first: tl.tensor, second: tl.tensor, ninth: tl.tensor, tenth: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From a thread's four of each 16 columns, the axes [k8, pair]."""
    return tl.join(tl.join(first.to(DTYPE), ninth.to(DTYPE)), tl.join(second.to(DTYPE), tenth.to(DTYPE)))


@triton.jit
def steps(words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, zeros: tl.tensor, nothing: tl.tensor) -> tl.tensor:
    """The code at this bit, less its zero point. Under the exponent of 2^23, FP32's lowest bit counts ones."""
    return common.as_float(words >> SHIFT & (1 << BITS) - 1 | nothing + 0x4B000000) - (2.0**23 + zeros)
