"""Reading the fragment order, for any format. packing/orders/fragments.py defines it."""

import triton
import triton.language as tl

PLANE_BYTES = tl.constexpr(4096)  # a subtile's codes take one plane for every four bits. Its scales follow them.


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def rotate_left(word: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return word << BY | word >> 32 - BY & (1 << BY) - 1


@triton.jit
def widen(pairs: tl.tensor, ODD: tl.constexpr, FP16: tl.constexpr) -> tl.tensor:
    """The low or the high half of each word, from BF16 or FP16."""
    if FP16:
        return (pairs >> 16 * ODD).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return as_float(pairs & -0x10000 if ODD else pairs << 16)


@triton.jit
def as_words(at: tl.tensor) -> tl.tensor:
    return tl.multiple_of(at.to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def per_quad(at: tl.tensor, SLAB_STRIDE: tl.constexpr, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each quad has COUNT values for its 128 columns. Returns one for each 32, as two [k64, slab, quad, 1].

    The caller gives both to `by_k32`. Without that, Triton lays out the decode like this load, and moves every weight.
    """
    index = tl.arange(0, 256)
    return _by_k64(tl.load(at + index // 128 * SLAB_STRIDE + index % 128 // (4 // COUNT)))


@triton.jit
def _by_k64(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return values.to(tl.int32).reshape(2, 32, 2, 2).permute(2, 0, 1, 3).reshape(2, 2, 32, 1, 2).split()


@triton.jit
def by_k32(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """In a shape that meets the words of codes."""
    return tl.join(first, second).reshape(2, 2, 32, 1, 2, 1)


@triton.jit
def scale_words(subtiles: tl.tensor, SUBTILE_BYTES: tl.constexpr, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return per_quad(as_words(subtiles) + PLANE_BYTES // 4, SUBTILE_BYTES // 4, COUNT)


@triton.jit
def per_group(at: tl.tensor, SLAB_STRIDE: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each quad has COUNT values, up to one for each 16 columns. Returns them in a shape that meets the words."""
    if COUNT == 8:
        index = tl.arange(0, 256)
        at += index // 128 * SLAB_STRIDE + index % 128 * 2
        even_first, even_second = _by_k64(tl.load(at))
        odd_first, odd_second = _by_k64(tl.load(at + 1))
        return tl.join(by_k32(even_first, even_second), by_k32(odd_first, odd_second)).reshape(2, 2, 32, 1, 2, 2)
    else:
        first, second = per_quad(at, SLAB_STRIDE, COUNT)
        return by_k32(first, second)


@triton.jit
def code_words(planes: tl.tensor, SUBTILE_BYTES: tl.constexpr) -> tl.tensor:
    """One plane of both subtiles, as [k64, slab, quad, lane, k32, k16]."""
    index = tl.arange(0, 2048)
    words = tl.load(as_words(planes) + index // 512 % 2 * (SUBTILE_BYTES // 4) + index // 1024 * 512 + index % 512)
    return words.reshape(2, 2, 32, 4, 2, 2)


@triton.jit
def exponent_row_scales(at: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """For those that are a byte of exponent each."""
    return as_float(tl.load(at + rows).to(tl.int32) << 23)


@triton.jit
def decode_fragments(
    subtiles: tl.tensor,
    nothing: tl.tensor,
    DECODE: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    FP16_SCALES: tl.constexpr,
    SUBTILE_BYTES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One k-tile -> [128 rows, 128], each row divided by its row scale.

    DECODE gets the `code_words` of the first plane, and adds the axes [k8, pair] to each of its results.
    `nothing` is a 0 that the compiler does not know, for it to keep a constant in a register.

    The rows come in the tensor cores' order, [slab, warp, parity, quad of the warp]. So on NVIDIA chips every value
    stays in the thread that loaded its word.
    """
    words = code_words(subtiles, SUBTILE_BYTES)
    even, odd = DECODE(words, subtiles, nothing, GROUP, ZEROS, FP16_SCALES, SUBTILE_BYTES, DTYPE)
    values = tl.join(even, odd).reshape(
        2, 2, 4, 8, 4, 4, 2, 2, 2
    )  # [k64, slab, warp, quad, lane, k16, k8, pair, parity]
    return values.permute(1, 2, 8, 3, 0, 5, 6, 4, 7).reshape(128, 128)
