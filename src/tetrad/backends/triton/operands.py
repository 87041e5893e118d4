"""From packed bytes to the operands of a dot. layouts.py, scaling.py and fp4_words.py say how weights are packed."""

import triton
import triton.language as tl

FP4_BITS = tl.constexpr(0x81C00000 - (1 << 32))  # an FP32 with a code in these is that FP4 value times 2^-126


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _rotate_left(word: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return word << BY | word >> 32 - BY & (1 << BY) - 1


@triton.jit
def _widen(pairs: tl.tensor, ODD: tl.constexpr, FP16: tl.constexpr) -> tl.tensor:
    if FP16:
        return (pairs >> 16 * ODD).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return _as_float(pairs & -0x10000 if ODD else pairs << 16)


@triton.jit
def _per_quad(at: tl.tensor, SLAB_STRIDE: tl.constexpr, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each quad has COUNT values for its 128 columns. Returns one for each 32, as two [k64, slab, quad, 1].

    The caller joins the two. Without that, Triton lays out the decode like this load, and then moves every weight.
    """
    index = tl.arange(0, 256)
    values = tl.load(at + index // 128 * SLAB_STRIDE + index % 128 // (4 // COUNT)).to(tl.int32)
    return values.reshape(2, 32, 2, 2).permute(2, 0, 1, 3).reshape(2, 2, 32, 1, 2).split()


@triton.jit
def _int4_rows(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, nothing: tl.tensor, ODD: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[..., k8, pair]. Under the exponent of BASE, a nibble counts ones; both products are exact in FP32."""
    BASE: tl.constexpr = 128.0 if ODD else 2048.0
    MASK: tl.constexpr = 0xF0000 if ODD else 0xF000
    exponent = nothing + (0x43000000 if ODD else 0x45000000)
    offsets = -(BASE + zeros) * scales
    first = (_as_float(words << 12 & MASK | exponent) * scales + offsets).to(DTYPE)
    ninth = (_as_float(words << 4 & MASK | exponent) * scales + offsets).to(DTYPE)
    second = (_as_float(words >> 4 & MASK | exponent) * scales + offsets).to(DTYPE)
    tenth = (_as_float(words >> 12 & MASK | exponent) * scales + offsets).to(DTYPE)
    return tl.join(tl.join(first, ninth), tl.join(second, tenth))


@triton.jit
def _fp4_rows(low: tl.tensor, high: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[..., k8, pair], from the two views of a word that hold a row's lower and higher 8 columns."""
    first, ninth = _as_float(low << 16 & FP4_BITS) * scales, _as_float(high << 16 & FP4_BITS) * scales
    second, tenth = _as_float(low & FP4_BITS) * scales, _as_float(high & FP4_BITS) * scales
    return tl.join(tl.join(first.to(DTYPE), ninth.to(DTYPE)), tl.join(second.to(DTYPE), tenth.to(DTYPE)))


@triton.jit
def decode_pieces(
    pieces: tl.tensor,
    nothing: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    PIECE_BYTES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Both slabs of 128 columns in the fragment order -> [128 rows, 128], each row divided by its factor.

    The rows come in the tensor cores' order, [slab, warp, parity, quad of the warp]. So on NVIDIA chips every value
    stays in the thread that loaded its word. `nothing` is a 0 that the compiler does not know: an instruction takes
    only one constant, so with two, masking a nibble and setting its exponent would be two instructions.
    """
    WORDS: tl.constexpr = PIECE_BYTES // 4
    GROUPS: tl.constexpr = 128 // GROUP if GROUP else 1
    SCALE_WORDS: tl.constexpr = GROUPS // 2 if FORMAT != "int4" else GROUPS if GROUP else 0  # of a quad
    as_words, index = tl.multiple_of(pieces.to(tl.pointer_type(tl.int32)), 16), tl.arange(0, 2048)
    words = tl.load(as_words + index // 512 % 2 * WORDS + index // 1024 * 512 + index % 512)
    words = words.reshape(2, 2, 32, 4, 2, 2)  # [k64, slab, quad, lane, k32, k16]
    if GROUP:
        first, second = _per_quad(as_words + 1024, WORDS, SCALE_WORDS)
        if FORMAT == "mxfp4":  # a word holds two groups' scales
            second = _rotate_left(second, 24)
        pairs = tl.join(first, second).reshape(2, 2, 32, 1, 2, 1)

    if FORMAT == "int4":
        even_scales, odd_scales, even_zeros, odd_zeros = 1.0, 1.0, 8, 8
        if GROUP:  # from the top of their type to the top of DTYPE, less 4 bits for the code
            SHIFT: tl.constexpr = 2.0 ** ((11 if DTYPE == tl.float16 else 1) - (15 if FP16_SCALES else 127))
            even_scales, odd_scales = _widen(pairs, 0, FP16_SCALES) * SHIFT, _widen(pairs, 1, FP16_SCALES) * SHIFT
        if ZEROS:
            first, second = _per_quad(pieces + 4096 + 128 * SCALE_WORDS, PIECE_BYTES, GROUPS)
            both = tl.join(first, second).reshape(2, 2, 32, 1, 2, 1)
            even_zeros, odd_zeros = both & 15, both >> 4
        even = _int4_rows(words, even_scales, even_zeros, nothing, 0, DTYPE)
        odd = _int4_rows(words, odd_scales, odd_zeros, nothing, 1, DTYPE)
    else:
        if FORMAT == "mxfp4":
            pairs &= 0x7F807F80
        else:
            pairs = tl.join(pairs, _rotate_left(pairs, 24)).reshape(2, 2, 32, 1, 2, 2) & 0x0FF00FF0 | 0x70007000
        even = _fp4_rows(words, words << 6 ^ _rotate_left(words, 10), _widen(pairs, 0, False), DTYPE)
        odd = _fp4_rows(words << 4, words << 6 ^ _rotate_left(words, 12), _widen(pairs, 1, False), DTYPE)

    # [k64, slab, warp, quad, lane, k16, k8, pair, parity]
    values = tl.join(even, odd).reshape(2, 2, 4, 8, 4, 4, 2, 2, 2)
    return values.permute(1, 2, 8, 3, 0, 5, 6, 4, 7).reshape(128, 128)


@triton.jit
def row_factors(
    factors: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    BLOCKS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """What the rows' decoded weights were divided by."""
    if FORMAT == "nvfp4":
        return tl.load(factors.to(tl.pointer_type(tl.float32)) + rows % 2) * (1.0 if BLOCKS else 2.0**7)
    elif BLOCKS:
        return tl.full(rows.shape, 1, tl.float32)
    elif GROUP == 0:
        return _widen(tl.load(factors.to(tl.pointer_type(tl.int16)) + rows).to(tl.int32), 0, FP16_SCALES)
    else:
        DECODED: tl.constexpr = 2.0**-11 if FORMAT == "int4" and DTYPE == tl.float16 else 0.5
        return _as_float(tl.load(factors + rows).to(tl.int32) << 23) * DECODED


@triton.jit
def load_block(block: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """128 rows by 256 columns in the block order -> codes [128, 128] and scales [128, groups].

    These permutations undo the packer's, and cost nothing on the chip whose instruction wants that order.
    """
    if FORMAT == "mxfp4":
        codes = tl.load(block + tl.arange(0, 16384))
        scales = tl.load(block + 16384 + tl.arange(0, 1024)).reshape(4, 4, 16, 2, 2).permute(0, 4, 2, 3, 1)
        return codes.reshape(8, 8, 16, 16).permute(0, 2, 1, 3).reshape(128, 128), scales.reshape(128, 8)
    else:
        scales = tl.load(block + 16384 + tl.arange(0, 2048)).reshape(4, 32, 4, 4).permute(2, 1, 0, 3)
        return tl.load(block + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]), scales.reshape(128, 16)


@triton.jit
def decode_fp4(codes: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Plain codes [rows, columns / 2] and their scales -> BF16, which holds every product."""
    ROWS: tl.constexpr = codes.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    pairs, scales = codes.to(tl.int32).reshape(ROWS, GROUPS, codes.shape[1] // GROUPS), scales.to(tl.int32)
    if FORMAT == "mxfp4":
        scales = _as_float(tl.maximum(scales << 23, 1 << 22))[:, :, None]  # byte 0 is 2^-127
    else:
        scales = (_as_float(scales << 20) * 2.0**120)[:, :, None]
    even = _as_float((pairs & 7) << 22 | (pairs & 8) << 28) * 2.0**126 * scales
    odd = _as_float((pairs & 0x70) << 18 | (pairs & 0x80) << 24) * 2.0**126 * scales
    return tl.join(even.to(tl.bfloat16), odd.to(tl.bfloat16)).reshape(ROWS, 2 * codes.shape[1])
