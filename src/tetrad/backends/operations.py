"""What a backend is given, and what it must provide."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from tetrad.formats.base import Scheme
from tetrad.formats.inputs.base import InputKind
from tetrad.packing.layout import Layout
from tetrad.specs.activations import Activation
from tetrad.specs.routing import GemmRouting, Indexed, LayerRouting, TopK
from tetrad.specs.selection import Chosen, Logits, Selection, SelectionTensors
from tetrad.specs.sizes import round_up

VECTOR = 8  # values that the kernels move at a time


class Gemm(NamedTuple):
    """Everything about a single GEMM but its tensors."""

    experts: int
    weights: Layout
    input_kind: InputKind
    batch_invariant: bool
    top_k: int = 1  # these two are for the indexed form
    block_m: int = 1


class GemmTensors(NamedTuple):
    x: Tensor
    weights: Tensor  # packed: uint8 [experts, bytes]
    x_scale: Tensor | None = None  # if x is E4M3: FP32, of any strides
    bias: Tensor | None = None  # for the dense form


class Layer(NamedTuple):
    """Everything about a layer but its tensors. Each of its GEMMs has a scheme of its own."""

    experts: int
    gate_up: Layout
    down: Layout
    activation: Activation
    input_kind: InputKind
    batch_invariant: bool
    gathered: bool = False  # each route has its own row of x, gathered through input_columns

    @property
    def schemes(self) -> tuple[Scheme, Scheme]:
        return self.gate_up.scheme, self.down.scheme

    @property
    def hidden(self) -> int:
        return self.down.n

    @property
    def intermediate(self) -> int:
        return self.down.k


class LayerTensors(NamedTuple):
    x: Tensor
    gate_up: Tensor  # both packed: uint8 [experts, bytes]
    down: Tensor
    x_scale: Tensor | None = None
    input_columns: Tensor | None = None  # a backend gets x already gathered through them
    workspace: Tensor | None = None  # without one, the call allocates its scratch


def intermediate_in(workspace: Tensor, layer: Layer, routes: int, dtype: torch.dtype) -> Tensor:
    """A view of each live route's activated values, before any quantization."""
    width = round_up(layer.intermediate, VECTOR)
    return workspace.view(-1).view(dtype)[: routes * width].view(routes, width)[:, : layer.intermediate]


# (tensors, routing, out)
GemmLauncher = Callable[[GemmTensors, GemmRouting, Tensor], None]
LayerLauncher = Callable[[LayerTensors, LayerRouting, Tensor], None]
LogitsLauncher = Callable[[LayerTensors, Logits, Tensor], None]


class Backend(Protocol):
    """All arguments have been checked.

    `gemm` and `layer` get x and out as matrices, not empty, with dense and aligned rows. The other tensors but x_scale
    are contiguous, and router weights are FP32. They only look at these, and keep none. Each returns a launcher for all
    tensors of the same shapes, strides and types, to which x and out may come with their rows on several axes.
    """

    def select(self, selection: Selection, tensors: SelectionTensors, out: Chosen) -> None:
        """Writes a router's choice into `out`. There is at least one token, and all tensors are contiguous."""

    def align(self, topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, out: Indexed) -> None:
        """Sorts the routes into `out`."""

    def gemm(self, gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
        """Its launcher writes the rows of `out` that have an expert, and no others."""

    def layer(self, layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
        """Its launcher writes each token's weighted sum, or in the masked form the rows that have an expert."""

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        """For up to this many rows of `out`. `top_k` is None for the masked form.

        A call leaves its intermediate at the start of the workspace, for `intermediate_in`.
        """


@runtime_checkable
class ChoosingBackend(Protocol):
    """One that can make a router's choice within some layers' launches."""

    def layer_from_logits(
        self, layer: Layer, selection: Selection, tensors: LayerTensors, routing: Logits, out: Tensor
    ) -> LogitsLauncher | None:
        """The same bits as `select` and then `layer`, from arguments like theirs. None if those two are as fast."""


@runtime_checkable
class SortlessBackend(Protocol):
    """One that can multiply a few routes without sorting them."""

    def gemm_by_ids(self, gemm: Gemm, tensors: GemmTensors, routing: TopK, out: Tensor) -> bool:
        """Fills the rows of `out` as `gemm` does, and ignores the router's weights. False if a sort is as fast."""
