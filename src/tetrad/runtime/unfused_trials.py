"""As trials.py, for the steps of backends/unfused.py."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.backends.operations import VECTOR, Gemm
from tetrad.backends.reference.backend import ReferenceBackend
from tetrad.backends.reference.unfused import ReferenceUnfused
from tetrad.backends.unfused import ADAPTER_BLOCK_M, Rows, UnfusedBackend
from tetrad.formats.inputs import UNQUANTIZED
from tetrad.packing.layout import Layout
from tetrad.runtime.trials import TOLERANCE, moved, normal, seeded_packed
from tetrad.specs.activations import Activation
from tetrad.specs.adapters import ROLES, Adaptation, LowRank
from tetrad.specs.routing import Contiguous, Indexed, TopK

_EXPERTS, _COLUMNS = 2, 384
_ROUTES = 8, 80, 200  # for a narrow, a middling and the widest tile

_Steps = Callable[[UnfusedBackend, torch.device], list[Tensor]]


class TransposedTrial(NamedTuple):
    layout: Layout
    dtype: torch.dtype

    @staticmethod
    def like(layout: Layout, dtype: torch.dtype) -> "TransposedTrial":
        is_ragged = layout.n % VECTOR or layout.k % VECTOR
        return TransposedTrial(Layout(layout.scheme, _COLUMNS - 3 if is_ragged else _COLUMNS, _COLUMNS), dtype)

    def fault(self, backend: UnfusedBackend, device: torch.device) -> str | None:
        seeded, gemm = torch.Generator().manual_seed(0), Gemm(_EXPERTS, self.layout, UNQUANTIZED, batch_invariant=False)
        weights = seeded_packed(self.layout, _EXPERTS, seeded)
        rows = normal(seeded, max(_ROUTES), self.layout.n).to(self.dtype)

        def steps(backend: UnfusedBackend, device: torch.device) -> list[Tensor]:
            outs = [torch.zeros(routes, _COLUMNS, dtype=self.dtype, device=device) for routes in _ROUTES]
            for out in outs:
                routing = Contiguous(_experts(len(out)).to(device))
                backend.transposed_gemm(gemm, Rows(rows[: len(out)].to(device)), weights.to(device), routing, out)
            return outs

        return _fault(steps, backend, device)


class LowRankTrial(NamedTuple):
    rank: int
    dtype: torch.dtype

    def fault(self, backend: UnfusedBackend, device: torch.device) -> str | None:
        seeded, ids = torch.Generator().manual_seed(0), _experts(_ROUTES[1])[:, None]
        a, b = (normal(seeded, 1, _EXPERTS, self.rank, _COLUMNS).div(16).to(self.dtype) for _ in range(2))
        x, blocks = normal(seeded, len(ids), _COLUMNS).to(self.dtype), Indexed.empty(ids, _EXPERTS, ADAPTER_BLOCK_M)
        ReferenceBackend().align(ids, None, _EXPERTS, ADAPTER_BLOCK_M, blocks)

        def steps(backend: UnfusedBackend, device: torch.device) -> list[Tensor]:
            term, rows, own = moved(LowRank(a, b.mT), device), Rows(x.to(device)), moved(blocks, device)
            dense, alternate, outer = rows.matrix.clone(), rows.matrix.repeat(1, 2), torch.zeros_like(term.a[0])
            backend.add_low_rank(term, rows, own, dense)
            backend.outer_products(backend.add_low_rank(term, rows, own, alternate[:, 1::2]), rows, own, outer)
            return [dense, alternate, outer.flatten(0, 1)]

        return _fault(steps, backend, device)


class ElementwiseTrial(NamedTuple):
    activation: Activation
    dtype: torch.dtype

    def fault(self, backend: UnfusedBackend, device: torch.device) -> str | None:
        seeded = torch.Generator().manual_seed(0)
        products = normal(seeded, _ROUTES[0], _COLUMNS).to(self.dtype)
        routing = TopK(_experts(len(products)).view(-1, 2), normal(seeded, len(products) // 2, 2))

        def steps(backend: UnfusedBackend, device: torch.device) -> list[Tensor]:
            own = products.to(device)
            backend.combine(own, moved(routing, device), _EXPERTS, sums := torch.zeros_like(own[: len(routing.ids)]))
            return [backend.activate(self.activation, own), sums]

        return _fault(steps, backend, device)


class ByRouteTrial(NamedTuple):
    activation: Activation
    rank: int
    dtype: torch.dtype

    def fault(self, backend: UnfusedBackend, device: torch.device) -> str | None:
        seeded, gated, routes = torch.Generator().manual_seed(0), self.activation.gated, _ROUTES[0]
        routing = TopK(_experts(routes).view(-1, 2), normal(seeded, routes // 2, 2))
        x, results = (normal(seeded, rows, _COLUMNS).to(self.dtype) for rows in (len(routing.ids), routes))
        products = normal(seeded, routes, _COLUMNS * (2 if gated else 1)).to(self.dtype)
        terms = {}
        for role in ROLES if gated else ROLES[1:]:
            a, b = normal(seeded, 2, 1, _EXPERTS, self.rank, _COLUMNS).div(16).to(self.dtype)
            terms[role] = LowRank(a, b.mT)

        def steps(backend: UnfusedBackend, device: torch.device) -> list[Tensor]:
            own = moved(routing, device), Adaptation({role: moved(term, device) for role, term in terms.items()})
            intermediate, narrow = backend.activate_with_terms(self.activation, products.to(device), x.to(device), *own)
            backend.combine_with_term(results.to(device), narrow, *own, sums := torch.zeros_like(x, device=device))
            return [intermediate, sums]

        return _fault(steps, backend, device)


def _experts(routes: int) -> Tensor:
    return torch.arange(routes, dtype=torch.int32) % _EXPERTS


def _fault(steps: _Steps, backend: UnfusedBackend, device: torch.device) -> str | None:
    for got, right in zip(steps(backend, device), steps(ReferenceUnfused(), torch.device("cpu")), strict=True):
        errors = (got.cpu().double() - right).norm(dim=1) / right.double().norm(dim=1).clamp(min=1e-30)
        if not (worst := errors.max()) <= TOLERANCE:
            return f"with {len(right)} rows, one is off by {worst:.2g}"
    return None
