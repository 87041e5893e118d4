"""NVFP4: fp4 * an E4M3 scale for each 16 columns * a global scale. Its CUDA header derives the constants."""

import triton
import triton.language as tl

from tetrad.backends.triton.formats import common, fp4

STORED_BITS = tl.constexpr(0x0FF00FF0)
HIGH_EXPONENT_BITS = tl.constexpr(0x70007000)
DECODED_TOO_SMALL = tl.constexpr(2.0**7)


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
    first, second = common.scale_words(subtiles, SUBTILE_BYTES, 4)
    pairs = common.by_k32(first, second)
    pairs = tl.join(pairs, common.rotate_left(pairs, 24)).reshape(2, 2, 32, 1, 2, 2)  # a word holds two groups' scales
    return fp4.decode_words(words, pairs & STORED_BITS | HIGH_EXPONENT_BITS, DTYPE)


@triton.jit
def row_scales(
    at: tl.tensor,
    rows: tl.tensor,
    GROUP: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The global scales of the even and of the odd rows."""
    return tl.load(at.to(tl.pointer_type(tl.float32)) + rows % 2) * (1.0 if BLOCK_SCALED else DECODED_TOO_SMALL)


@triton.jit
def load_k_tile(at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This permutation undoes the packer's, and costs nothing on Blackwell."""
    scales = tl.load(at + fp4.K_TILE_CODE_BYTES + tl.arange(0, 2048)).reshape(4, 32, 4, 4).permute(2, 1, 0, 3)
    return tl.load(at + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]), scales.reshape(128, 16)


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    return common.as_float(scales << 20) * 2.0**120  # the biases of E4M3 and FP32 are 7 and 127


@triton.jit
def native_scales(scales: tl.tensor) -> tl.tensor:
    return scales.to(tl.float8e4nv, bitcast=True)
