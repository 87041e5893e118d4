"""What a backend must provide. Backends get checked arguments, never import each other, and are loaded on first use."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tetrad.activations import Activation
from tetrad.packing import PackedWeight
from tetrad.routing import Contiguous, Indexed, Masked, TopK

# (x, packed gate_up, packed down, ids or counts, FP32 router weights or None, expert map or None, out)
LayerCall = Callable[[Tensor, Tensor, Tensor, Tensor, Any, Any, Tensor], None]


class Layer(NamedTuple):
    """Everything about a layer but its weights."""

    experts: int
    hidden: int
    intermediate: int
    gate_up_bias: bool
    down_bias: bool
    invariant: bool
    activation: Activation

    def gemms(self) -> tuple[tuple[int, int, bool], tuple[int, int, bool]]:
        """(n, k, has_bias) of gate_up and of down."""
        rows = self.intermediate * (1 + self.activation.gated)
        return (rows, self.hidden, self.gate_up_bias), (self.hidden, self.intermediate, self.down_bias)


class Backend(Protocol):
    """`x` and `out` are BF16 matrices with aligned, dense rows, and not empty. Other tensors are contiguous."""

    def align(
        self, top_k: TopK, experts: int, block_m: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor
    ) -> None:
        """Fill the last three."""

    def gemm(
        self, x: Tensor, p: PackedWeight, routing: Indexed | Contiguous | Masked, invariant: bool, out: Tensor
    ) -> None:
        """Write the routed rows of `out`, and no others."""

    def layer(self, layer: Layer, x: Tensor, routing: TopK | Masked, out: Tensor) -> LayerCall:
        """A function for all tensors of these shapes, strides and dtypes. It keeps none of the given ones.

        With top-k ids it writes each token's weighted sum, and with counts the live rows.
        """
