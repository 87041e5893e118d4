"""MXFP4: fp4 * a power of two for each 32 columns."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common, fp4

BF16_EXPONENTS = tl.constexpr(0x7F807F80)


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
    first, second = common.scale_words(subtiles, SUBTILE_BYTES, 2)
    pairs = common.by_k32(first, common.rotate_left(second, 24))  # a word holds two groups' scales
    return fp4.decode_words(words, pairs & BF16_EXPONENTS, DTYPE)


@triton.jit
def row_scales(
    at: tl.tensor,
    rows: tl.tensor,
    GROUP: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if BLOCK_SCALED:
        return tl.full(rows.shape, 1, tl.float32)
    else:  # under a row's largest scale, 2^127, the code 1.0 decodes to 2
        return common.exponent_row_scales(at, rows) * 0.5


@triton.jit
def load_k_tile(at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """These permutations undo the packer's, and cost nothing on CDNA4."""
    codes = tl.load(at + tl.arange(0, fp4.K_TILE_CODE_BYTES))
    scales = tl.load(at + fp4.K_TILE_CODE_BYTES + tl.arange(0, 1024)).reshape(4, 4, 16, 2, 2).permute(0, 4, 2, 3, 1)
    return codes.reshape(8, 8, 16, 16).permute(0, 2, 1, 3).reshape(128, 128), scales.reshape(128, 8)


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    return common.as_float(tl.maximum(scales << 23, 1 << 22))  # byte 0 is 2^-127, a subnormal


@triton.jit
def native_scales(scales: tl.tensor) -> tl.tensor:
    return scales
