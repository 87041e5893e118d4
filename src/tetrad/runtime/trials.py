"""Small seeded calls that use the same compiled kernels as a real one, with the PyTorch backend's results beside."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tetrad.backends.operations import VECTOR, Backend, Gemm, GemmTensors, Layer, LayerTensors
from tetrad.backends.reference.backend import ReferenceBackend
from tetrad.formats.inputs import InputKind
from tetrad.formats.seeded import seeded_weight
from tetrad.packing import packer
from tetrad.packing.layout import Layout
from tetrad.specs import activations
from tetrad.specs.routing import Contiguous, Dense, GemmRouting, Indexed, LayerRouting, Masked, TopK
from tetrad.specs.selection import Chosen, Selection, SelectionTensors

_EXPERTS, _TOP_K, _BLOCK_M = 3, 2, 16
_TOKENS = 2, 9, 50, 200  # for the few-token kernels, and for a narrow, a middling and the widest tile
_MASKED_SLACK = 4  # capacity over tokens
_SHORT, _LONG = 384, 4224  # columns. Rows of more than 4096 are quantized by another kernel, and cut along K.
TOLERANCE = 3e-2  # for a row, in norm. A right kernel stays under half of it.
# A last bit of the intermediate can move one of its values to the next code, so a few rows may be this far off.
_REQUANTIZED_TOLERANCE = 0.5
_REFERENCE, _CPU = ReferenceBackend(), torch.device("cpu")

_Tensors = TypeVar("_Tensors", bound=tuple[Tensor | None, ...])


class SelectionTrial(NamedTuple):
    selection: Selection
    experts: int
    dtype: torch.dtype

    def fault(self, backend: Backend, device: torch.device) -> str | None:
        """No rounding can reorder the experts: the logits are given, and the selection bias has wide gaps."""
        seeded = torch.Generator().manual_seed(0)
        logits, vector = normal(seeded, _TOKENS[1], self.experts).to(self.dtype), normal(seeded, self.experts)
        for tensors in SelectionTensors(logits), SelectionTensors(logits, vector, vector.argsort().float() * 8, vector):
            given = moved(tensors, device)
            got, right = Chosen.empty(given.logits, self.selection.top_k), Chosen.empty(logits, self.selection.top_k)
            backend.select(self.selection, given, got)
            _REFERENCE.select(self.selection, tensors, right)
            if not torch.equal(got.ids.cpu(), right.ids) or not got.weights.cpu().allclose(right.weights, rtol=1e-3):
                return "its chosen experts or their weights differ"
        return None


class AlignTrial(NamedTuple):
    def fault(self, backend: Backend, device: torch.device) -> str | None:
        ids = _ids(_TOKENS[-1], torch.Generator().manual_seed(0))
        got, right = _aligned(backend, ids.to(device)), _aligned(_REFERENCE, ids)
        return None if all(map(torch.equal, moved(got, _CPU), right)) else "its sorted routes differ"


class GemmTrial(NamedTuple):
    gemm: Gemm
    form: type[GemmRouting]
    dtype: torch.dtype

    @staticmethod
    def like(gemm: Gemm, routing: GemmRouting, dtype: torch.dtype) -> "GemmTrial":
        dense, indexed = isinstance(routing, Dense), isinstance(routing, Indexed)
        n = _SHORT - 3 if gemm.weights.n % VECTOR else _SHORT
        k = _LONG if dense and not gemm.input_kind.quantizes else _columns_like(gemm.weights, gemm.input_kind)
        small = Gemm(
            experts=1 if dense else _EXPERTS,
            weights=Layout(gemm.weights.scheme, n, k),
            input_kind=gemm.input_kind,
            batch_invariant=False,
            top_k=_TOP_K if indexed else 1,
            block_m=_BLOCK_M if indexed else 1,
        )
        return GemmTrial(small, type(routing), dtype)

    def fault(self, backend: Backend, device: torch.device) -> str | None:
        gemm, seeded = self.gemm, torch.Generator().manual_seed(0)
        weights = seeded_packed(gemm.weights, gemm.experts, seeded)

        def result(backend: Backend, device: torch.device, x: Tensor, routing: GemmRouting) -> Tensor:
            out = torch.zeros(len(x) * gemm.top_k, gemm.weights.n, dtype=self.dtype, device=device)
            call = moved(GemmTensors(x, weights), device), moved(routing, device), out
            backend.gemm(gemm, *call)(*call)
            return out.cpu()

        return _first_fault(result, backend, device, self._calls(seeded), requantized=False)

    def _calls(self, seeded: torch.Generator) -> Iterator[tuple[Tensor, GemmRouting]]:
        for tokens in _TOKENS:
            ids, rows = _ids(tokens, seeded), tokens
            routing: GemmRouting = Dense()
            if self.form is Indexed:
                routing = _aligned(_REFERENCE, ids)
            elif self.form is Contiguous:
                routing, rows = Contiguous(ids.flatten().sort().values), ids.numel()
            elif self.form is Masked:
                routing, rows = _masked(tokens)
            yield normal(seeded, rows, self.gemm.weights.k).to(self.dtype), routing


class LayerTrial(NamedTuple):
    layer: Layer
    form: type[LayerRouting]
    dtype: torch.dtype

    @staticmethod
    def like(layer: Layer, routing: LayerRouting, dtype: torch.dtype) -> "LayerTrial":
        kind, gated = layer.input_kind, layer.activation.gated
        hidden, intermediate = _columns_like(layer.gate_up, kind), _columns_like(layer.down, kind)
        small = Layer(
            experts=_EXPERTS,
            gate_up=Layout(layer.gate_up.scheme, intermediate * (1 + gated), hidden, has_bias=True),
            down=Layout(layer.down.scheme, hidden, intermediate, has_bias=True),
            activation=activations.resolve(layer.activation.name, gated),
            input_kind=kind,
            batch_invariant=False,
        )
        return LayerTrial(small, type(routing), dtype)

    def fault(self, backend: Backend, device: torch.device) -> str | None:
        layer, seeded = self.layer, torch.Generator().manual_seed(0)
        gate_up, down = seeded_packed(layer.gate_up, _EXPERTS, seeded), seeded_packed(layer.down, _EXPERTS, seeded)

        def result(backend: Backend, device: torch.device, x: Tensor, routing: LayerRouting) -> Tensor:
            out = torch.zeros_like(x, device=device)
            call = moved(LayerTensors(x, gate_up, down), device), moved(routing, device), out
            backend.layer(layer, *call)(*call)
            return out.cpu()

        return _first_fault(result, backend, device, self._calls(seeded), requantized=layer.input_kind.quantizes)

    def _calls(self, seeded: torch.Generator) -> Iterator[tuple[Tensor, LayerRouting]]:
        for tokens in _TOKENS:
            routing: LayerRouting
            if self.form is Masked:
                routing, rows = _masked(tokens)
            else:
                routing, rows = TopK(_ids(tokens, seeded), normal(seeded, tokens, _TOP_K).sigmoid()), tokens
            yield normal(seeded, rows, self.layer.hidden).to(self.dtype), routing


def _first_fault(
    result: Callable[..., Tensor],
    backend: Backend,
    device: torch.device,
    calls: Iterator[tuple[Tensor, object]],
    requantized: bool,
) -> str | None:
    """Rows without an expert are zero on both sides."""
    by_call = []
    for x, routing in calls:
        got, right = result(backend, device, x, routing).double(), result(_REFERENCE, _CPU, x, routing).double()
        errors = (got - right).norm(dim=1) / right.norm(dim=1).clamp(min=1e-30)
        if not (worst := errors.max()) <= (_REQUANTIZED_TOLERANCE if requantized else TOLERANCE):
            return f"with {len(x)} rows, one is off by {worst:.2g}"
        by_call.append(errors[right.any(dim=1)])
    usual = torch.cat(by_call).quantile(0.9)
    return None if usual <= TOLERANCE else f"a tenth of its rows are off by {usual:.2g}"


def _columns_like(weights: Layout, kind: InputKind) -> int:
    return _LONG if kind.quantizes and weights.k > 4096 else _SHORT


def normal(seeded: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=seeded, dtype=torch.float32)


def _ids(tokens: int, seeded: torch.Generator) -> Tensor:
    return normal(seeded, tokens, _EXPERTS).topk(_TOP_K).indices.int()


def _masked(tokens: int) -> tuple[Masked, int]:
    """And the rows of x."""
    return Masked(torch.tensor([tokens, 0, tokens // 2], dtype=torch.int32)), _EXPERTS * _MASKED_SLACK * tokens


def _aligned(backend: Backend, ids: Tensor) -> Indexed:
    out = Indexed.empty(ids, _EXPERTS, _BLOCK_M)
    backend.align(ids, None, _EXPERTS, _BLOCK_M, out)
    return out


def seeded_packed(layout: Layout, experts: int, seeded: torch.Generator) -> Tensor:
    w = seeded_weight(layout.scheme, experts, layout.n, layout.k, seeded)
    projections = [packer.Projection("w", w, normal(seeded, experts, layout.n) / 4 if layout.has_bias else None)]
    packer.write(projections, layout, data := packer.allocate(projections, layout, _CPU))
    return data


def moved(tensors: _Tensors, device: torch.device) -> _Tensors:
    make: Callable[..., _Tensors] = type(tensors)
    return make(*(None if tensor is None else tensor.to(device) for tensor in tensors))
