"""The steps of a layer that is taken apart, for its gradients or for adapters. Triton and PyTorch provide them.

The packed GEMMs of such a layer run on its ordinary backend. Unless a step says otherwise, it reads and writes only the
rows of routes that have an expert. Every sum has a fixed order.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from tetrad.backends.operations import Gemm
from tetrad.specs.activations import Activation
from tetrad.specs.adapters import Adaptation, LowRank
from tetrad.specs.routing import GemmRouting, Indexed, TopK

ADAPTER_BLOCK_M = 16  # the fewest rows that the tensor cores take


class Rows(NamedTuple):
    """Route r reads row r // top_k."""

    matrix: Tensor
    top_k: int = 1


class UnfusedBackend(Protocol):
    """`blocks` are routes that are sorted by slot * E + expert, in blocks of ADAPTER_BLOCK_M."""

    def transposed_gemm(self, gemm: Gemm, rows: Rows, weights: Tensor, routing: GemmRouting, out: Tensor) -> None:
        """out[route] = its row @ weights[expert], for rows of N columns. `out` is contiguous."""

    def add_low_rank(self, term: LowRank, rows: Rows, blocks: Indexed, out: Tensor | None) -> Tensor:
        """out[route] += its row @ a.T @ b.T. Returns row @ a.T for each route. `out` may have every second column."""

    def outer_products(self, narrow: Tensor, rows: Rows, blocks: Indexed, out: Tensor) -> None:
        """Fills all of out [slots * E, rank, columns] with the sums of narrow[route].T @ its row."""

    def activate(self, activation: Activation, products: Tensor) -> Tensor:
        """The intermediate, for every row."""

    def combine(self, results: Tensor, routing: TopK, experts: int, out: Tensor) -> None:
        """Each token's weighted sum. All tensors are contiguous."""

    # The same two with the terms inside, for routes that are not sorted. All tensors but the factors are contiguous.

    def activate_with_terms(
        self, activation: Activation, products: Tensor, x: Tensor, routing: TopK, adaptation: Adaptation
    ) -> tuple[Tensor, Tensor]:
        """The intermediate; and that times the first factor of down's term, in FP32 and filled up with zeros."""

    def combine_with_term(
        self, results: Tensor, narrow: Tensor, routing: TopK, adaptation: Adaptation, out: Tensor
    ) -> None:
        """`narrow` is the second result of `activate_with_terms`."""
