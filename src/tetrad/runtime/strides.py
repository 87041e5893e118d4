"""Which tensors a kernel can address as they are. torch.compile does not know strides, so this comes after tracing."""

import functools
import math
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from tetrad.specs import limits

_ALIGNMENT = 16  # bytes
_MAX_ROW_STRIDE = 1 << 30  # elements. Kernels hold it in 32 bits, as bytes.


def input_matrix(x: Tensor) -> Tensor:
    """A view of x if its rows are dense and aligned, and otherwise a copy."""
    matrix = _as_matrix(x)
    return matrix if _has_aligned_rows(matrix) else matrix.clone(memory_format=torch.contiguous_format)


def output_matrix(out: Tensor) -> Tensor:
    """A view of `out`. An awkward one is refused."""
    if (out.ndim > 2 and not out.is_contiguous()) or not _has_aligned_rows(matrix := _as_matrix(out)):
        raise ValueError(
            "out must be contiguous, or a matrix of contiguous rows, with each row aligned to 16 bytes; "
            f"got strides {list(out.stride())} at storage offset {out.storage_offset()}"
        )
    return matrix


def span(matrix: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    return matrix.element_size() * ((matrix.shape[0] - 1) * matrix.stride(0) + matrix.shape[1])


class Rows(NamedTuple):
    """Of a matrix, in bytes."""

    number: int
    length: int
    stride: int


def rows_of(matrix: Tensor) -> Rows:
    length, stride = (matrix.element_size() * size for size in (matrix.shape[1], matrix.stride(0)))
    return Rows(len(matrix), length, stride if len(matrix) > 1 else length)


@functools.lru_cache(256)
def share_bytes(first: Rows, second: Rows, distance: int) -> bool:
    """The second matrix starts `distance` bytes after the first. Column slices of one buffer interleave, but do not."""
    starts = distance + second.stride * numpy.arange(second.number)
    nearest = numpy.minimum((starts + second.length - 1) // first.stride, first.number - 1)  # the last to start by then
    return bool(((nearest >= 0) & (nearest * first.stride + first.length > starts)).any())


def check_packed(name: str, packed: Tensor) -> None:
    if not is_aligned_run(packed):
        raise ValueError(f"{name} must be contiguous, and aligned to 16 bytes")


def check_span(name: str, size: int) -> None:
    if size > limits.MAX_INPUT_BYTES:
        raise ValueError(f"{name} spans {size} bytes; the limit is {limits.MAX_INPUT_BYTES >> 30} GiB in one call")


def is_aligned_run(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0


def _as_matrix(rows: Tensor) -> Tensor:
    if rows.ndim == 2:
        return rows
    return rows[None] if rows.ndim == 1 else rows.flatten(0, -2)


def _has_aligned_rows(matrix: Tensor) -> bool:
    """Rows whose length is no multiple of 16 bytes need only the alignment that their length has."""
    rows, columns = matrix.shape
    row_stride, column_stride = matrix.stride()
    size = matrix.element_size()
    unit = math.gcd(columns, _ALIGNMENT // size)
    spaced = rows == 1 or (row_stride % unit == 0 and columns <= row_stride)
    dense = column_stride == 1 or columns == 1
    return dense and spaced and row_stride < _MAX_ROW_STRIDE and matrix.data_ptr() % (size * unit) == 0
