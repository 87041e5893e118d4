"""What a backend must provide. Backends get checked arguments, never import each other, and are loaded on first use."""

from typing import Protocol

from torch import Tensor

from tetrad.activations import Activation
from tetrad.packing import PackedWeight
from tetrad.routing import Contiguous, Indexed, Masked, TopK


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

    def layer(
        self,
        x: Tensor,
        weights: tuple[PackedWeight, PackedWeight],
        activation: Activation,
        routing: tuple[TopK, Tensor] | Masked,
        invariant: bool,
        out: Tensor,
    ) -> None:
        """With top-k ids and their FP32 weights, write each token's weighted sum; with counts, the live rows."""
