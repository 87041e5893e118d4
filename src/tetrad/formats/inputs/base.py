"""What a kind of input must provide. The base class itself is the kind that leaves rows in 16 bits."""

from typing import ClassVar

import torch
from torch import Tensor

from tetrad.formats.base import Format, Scheme

SMALLEST_TOKEN_SCALE = 2.0**-100  # its reciprocal, divided by any group's scale, is finite


class InputKind:
    """Each has one instance. A kind that quantizes gives each row an FP32 *token scale*."""

    name: ClassVar[str | None] = None  # the value of input_format
    quantizes: ClassVar[bool] = False
    takes_x_scale: ClassVar[bool] = False  # x may already be in this format

    def __repr__(self) -> str:
        return "UNQUANTIZED" if self.name is None else f"{self.name.upper()}_INPUT"

    def __reduce__(self) -> str:
        """Copies and pickles refer to the one instance."""
        return repr(self)

    def meets(self, format: Format) -> bool:
        """Whether it can be multiplied by weights of that format."""
        return True

    def fastest_order(self, scheme: Scheme) -> Scheme:
        """From a scheme in the fragment order."""
        return scheme

    def row_bytes(self, columns: int) -> int:
        """The most that one row takes where a GEMM reads it."""
        return 2 * columns

    def row_values(self, x: Tensor, fixed_scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """[M, K] -> the values that a GEMM multiplies. `fixed_scale` is the weights' input_scale, or 0."""
        return x.to(dtype)

    def weight_values(self, scheme: Scheme, values: Tensor, scales: Tensor) -> Tensor:
        """Exact weights [E, N, K] -> the values that a GEMM multiplies."""
        return values


UNQUANTIZED = InputKind()
