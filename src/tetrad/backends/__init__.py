"""What a backend must provide. Backends get checked arguments, never import each other, and are loaded on first use."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from tetrad.activations import Activation
from tetrad.formats import FP8, Scheme
from tetrad.repeats import Repeat
from tetrad.routing import TopK


class Gemm(NamedTuple):
    """Everything about a GEMM but its tensors."""

    form: str  # one of routing.INDEXED, CONTIGUOUS, MASKED and DENSE
    top_k: int  # these two are 1 unless the form is indexed
    block_m: int
    invariant: bool
    experts: int
    n: int
    k: int
    scheme: Scheme
    input_format: str | None = None


class Layer(NamedTuple):
    """Everything about a layer but its weights."""

    experts: int
    hidden: int
    intermediate: int
    gate_up_bias: bool
    down_bias: bool
    invariant: bool
    activation: Activation
    scheme: Scheme
    gathered: int = 0  # if not 0, each route has its own row of x, of this many columns
    fp8: bool = False

    @property
    def input_format(self) -> str | None:
        return FP8 if self.fp8 else self.scheme.input_format

    def gemms(self) -> tuple[tuple[int, int, bool], tuple[int, int, bool]]:
        """(n, k, has_bias) of gate_up and of down."""
        rows = self.intermediate * (1 + self.activation.gated)
        return (rows, self.gathered or self.hidden, self.gate_up_bias), (self.hidden, self.intermediate, self.down_bias)


class Backend(Protocol):
    """`x` and `out` are BF16 or FP16 matrices with aligned, dense rows, and not empty.

    `gemm` and `layer` only look at their tensors, and keep none. They return a function for all tensors of the same
    shapes, strides and dtypes. Its other tensors are contiguous, and in the masked form its `x` and `out` may be 3-D.
    With FP8 activations, `x` may be E4M3. The function then takes its scales, of any strides, as the keyword `x_scale`.
    """

    def align(
        self, top_k: TopK, experts: int, block_m: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor
    ) -> None:
        """Fill the last three."""

    def gemm(self, gemm: Gemm, x: Tensor, routing: Sequence[Tensor], out: Tensor) -> Repeat:
        """(x, packed data, *routing, out) writes the routed rows of `out`, and no others."""

    def layer(self, layer: Layer, x: Tensor, top_k: TopK | None, out: Tensor) -> Repeat:
        """(x, gate_up, down, ids, FP32 weights, expert map, workspace, out) writes each token's weighted sum.

        Without `top_k`, (x, gate_up, down, counts, None, None, workspace, out) writes the live rows.
        The workspace may be None.
        """

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        """For up to this many rows of `out`."""
