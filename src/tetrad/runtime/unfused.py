"""A layer as separate steps, which leave room for adapters between them, and its backward pass.

    x ──► gate_up ──► products ──► activation ──► intermediate ──► down ──► results ──► weighted sum
    └───► gate's and up's terms ─┘                       └───► down's term ──┘

With few routes, the terms go inside the activation and the sum, and need no sort of their own.
The backward pass is given only the call's own arguments. It makes the products again, and needs no results.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.backends.operations import Gemm, GemmTensors, Layer, LayerTensors
from tetrad.backends.reference import routing as forms
from tetrad.backends.reference.backend import ReferenceBackend
from tetrad.backends.reference.unfused import ReferenceUnfused, groups_of
from tetrad.backends.unfused import ADAPTER_BLOCK_M, Rows
from tetrad.packing.layout import Layout
from tetrad.runtime import checked, choice, gather, prepare
from tetrad.specs.adapters import Adaptation, LowRank
from tetrad.specs.limits import MAX_EXPERTS
from tetrad.specs.routing import Indexed, LayerRouting, Masked, TopK

_BLOCK_M = 8  # any value gives the same tiles
_MAX_FEW_ROUTES = 1024

_compiled: set[Hashable] = set()  # kinds of forward call that have gone both ways


class Gradients(NamedTuple):
    x: Tensor
    router_weights: Tensor  # FP32, with one for each route
    terms: dict[str, LowRank]


def forward(layer: Layer, tensors: LayerTensors, routing: TopK, adaptation: Adaptation, out: Tensor) -> None:
    """`out` is contiguous and aligned, and may be x."""
    call = _Call(layer, tensors, routing, adaptation)
    if layer.batch_invariant:
        return call.forward(out)
    kind = layer, out.device, out.dtype, *((role, term.a.shape[2]) for role, term in adaptation.terms.items())
    if kind not in _compiled and not isinstance(choice.unfused_backend(out.device), ReferenceUnfused):
        first, unused = call.of_first_token(), torch.empty_like(out[:1])
        first.forward(unused)  # both ways, so that no later token count compiles anything
        first.forward_by_route(unused)
        _compiled.add(kind)
    return call.forward_by_route(out) if routing.ids.numel() <= _MAX_FEW_ROUTES else call.forward(out)


def backward(
    layer: Layer,
    tensors: LayerTensors,
    routing: LayerRouting,
    adaptation: Adaptation,
    y_gradient: Tensor,
    for_terms: bool,
) -> Gradients:
    """In PyTorch it stays in FP32 throughout, so that the kernels can be judged by it."""
    dtype = tensors.x.dtype
    between = torch.float32 if isinstance(choice.unfused_backend(y_gradient.device), ReferenceUnfused) else dtype
    call = _Call(layer, tensors._replace(x=tensors.x.to(between)), routing, adaptation.to(between))
    found = call.backward(y_gradient.to(between), for_terms)
    return Gradients(found.x.to(dtype), found.router_weights, Adaptation(found.terms).to(dtype).terms)


class _Call:
    """It has at least one route. Adapters come only with a TopK routing."""

    def __init__(self, layer: Layer, tensors: LayerTensors, routing: LayerRouting, adaptation: Adaptation) -> None:
        self._layer, self._tensors, self._routing, self._adaptation = layer, tensors, routing, adaptation
        self._steps = choice.unfused_backend(tensors.x.device)
        self._x = Rows(tensors.x.flatten(0, -2), 1 if isinstance(routing, Masked) else routing.ids.shape[1])
        self._routes = len(self._x.matrix) * self._x.top_k

    def of_first_token(self) -> "_Call":
        routing, adapter_ids = self._routing, self._adaptation.adapter_ids
        assert isinstance(routing, TopK)
        return _Call(
            self._layer,
            self._tensors._replace(x=self._tensors.x[:1]),
            routing._replace(ids=routing.ids[:1], weights=routing.weights[:1]),
            self._adaptation._replace(adapter_ids=None if adapter_ids is None else adapter_ids[:1]),
        )

    def forward(self, out: Tensor) -> None:
        products, _ = self._products()
        intermediate = Rows(self._steps.activate(self._layer.activation, products))
        del products
        results = self._multiply(self._layer.down, self._tensors.down, intermediate)
        if term := self._adaptation.terms.get("down"):
            self._steps.add_low_rank(term, intermediate, self._adapter_blocks, results)
        self._steps.combine(results, TopK(self._experts, self._router_weights), self._layer.experts, out)

    def forward_by_route(self, out: Tensor) -> None:
        assert isinstance(self._routing, TopK)
        layer, x, (ids, _, expert_map) = self._layer, self._tensors.x.contiguous(), self._routing
        routing = TopK(ids.contiguous(), self._router_weights, None if expert_map is None else expert_map.contiguous())
        adaptation = self._adaptation
        if adaptation.adapter_ids is not None:
            adaptation = adaptation._replace(adapter_ids=adaptation.adapter_ids.contiguous())
        products = self._multiply_by_ids(layer.gate_up, self._tensors.gate_up, self._gate_up_rows(), routing)
        intermediate, narrow = self._steps.activate_with_terms(layer.activation, products, x, routing, adaptation)
        results = self._multiply_by_ids(layer.down, self._tensors.down, Rows(intermediate), routing)
        self._steps.combine_with_term(results, narrow, routing, adaptation, out)

    def backward(self, y_gradient: Tensor, for_terms: bool) -> Gradients:
        layer, steps, terms = self._layer, self._steps, self._adaptation.terms
        incoming, weights = Rows(y_gradient.flatten(0, -2), self._x.top_k), self._router_weights.view(-1, 1)
        products, shrunk_x = self._products()
        intermediate = Rows(steps.activate(layer.activation, products))
        term_gradients = {}

        # The router's weight stays out of this until it has its own gradient.
        unweighted = self._multiply_transposed(layer.down, self._tensors.down, incoming)
        if term := terms.get("down"):
            shrunk_gradient = steps.add_low_rank(term.transposed(), incoming, self._adapter_blocks, unweighted)
            if for_terms:
                shrunk = steps.add_low_rank(term, intermediate, self._adapter_blocks, None)
                weighted = ((each * weights).to(each.dtype) for each in (shrunk, shrunk_gradient))
                term_gradients["down"] = self._term_gradient(term, intermediate, incoming, *weighted)
        weight_gradient = self._router_weight_gradient(unweighted, intermediate.matrix, incoming.matrix)
        product_gradient = layer.activation.gradient(products, unweighted * weights)
        del products, intermediate, unweighted

        by_route = self._multiply_transposed(layer.gate_up, self._tensors.gate_up, Rows(product_gradient))
        if (columns := self._tensors.input_columns) is not None:
            by_route = gather.scattered_rows(by_route, columns, self._experts.flatten(), layer.hidden)
        for role, shrunk in shrunk_x.items():
            own = Rows(self._columns_of(role, product_gradient).contiguous())
            shrunk_gradient = steps.add_low_rank(terms[role].transposed(), own, self._adapter_blocks, by_route)
            if for_terms:
                term_gradients[role] = self._term_gradient(terms[role], self._x, own, shrunk, shrunk_gradient)
        x_gradient = by_route.new_empty(self._x.matrix.shape)
        steps.combine(by_route, TopK(self._experts, torch.ones_like(self._router_weights)), layer.experts, x_gradient)
        return Gradients(x_gradient.view(self._tensors.x.shape), weight_gradient, term_gradients)

    def _gate_up_rows(self) -> Rows:
        if (columns := self._tensors.input_columns) is None:
            return self._x
        return Rows(gather.gathered_rows(self._tensors.x, columns, self._routing).flatten(0, -2))

    def _products(self) -> tuple[Tensor, dict[str, Tensor]]:
        """And by role, x times each term's first factor."""
        products = self._multiply(self._layer.gate_up, self._tensors.gate_up, self._gate_up_rows())
        return products, {
            role: self._steps.add_low_rank(term, self._x, self._adapter_blocks, self._columns_of(role, products))
            for role, term in self._adaptation.terms.items()
            if role != "down"
        }

    def _columns_of(self, role: str, products: Tensor) -> Tensor:
        return products[:, ("gate", "up").index(role) :: 2] if self._layer.activation.gated else products

    def _gemm(self, layout: Layout, top_k: int) -> Gemm:
        layer = self._layer
        return Gemm(layer.experts, layout, layer.input_kind, layer.batch_invariant, top_k, _BLOCK_M)

    def _multiply(self, layout: Layout, weights: Tensor, rows: Rows) -> Tensor:
        out = rows.matrix.new_empty(self._routes, layout.n)
        gemm, call = self._gemm(layout, rows.top_k), (GemmTensors(rows.matrix, weights), self._sorted, out)
        if out.dtype == torch.float32:
            ReferenceBackend().gemm(gemm, *call)(*call)
        else:
            checked.run_gemm(gemm, *call)
        return out

    def _multiply_by_ids(self, layout: Layout, weights: Tensor, rows: Rows, routing: TopK) -> Tensor:
        """Without a sort, where that is faster."""
        out = rows.matrix.new_empty(self._routes, layout.n)
        is_done = prepare.gemm_by_ids(self._gemm(layout, rows.top_k), GemmTensors(rows.matrix, weights), routing, out)
        return out if is_done else self._multiply(layout, weights, rows)

    def _multiply_transposed(self, layout: Layout, weights: Tensor, rows: Rows) -> Tensor:
        out = rows.matrix.new_empty(self._routes, layout.k)
        self._steps.transposed_gemm(self._gemm(layout, rows.top_k), rows, weights, self._sorted, out)
        return out

    @functools.cached_property
    def _experts(self) -> Tensor:
        """[rows of x, top_k]: local, or -1."""
        if isinstance(routing := self._routing, Masked):
            return forms.of_masked(routing, self._routes)[:, None]
        return forms.of_top_k(routing.ids, routing.expert_map, self._layer.experts).view(routing.ids.shape)

    @functools.cached_property
    def _sorted(self) -> Indexed:
        """For few routes, the launches that find `_experts` would take longer than a sort by global ids."""
        routing, experts = self._routing, self._layer.experts
        if isinstance(routing, TopK):
            groups = experts if routing.expert_map is None else max(len(routing.expert_map), experts)
            if groups <= MAX_EXPERTS and self._routes <= _MAX_FEW_ROUTES:
                return _sorted(routing.ids, routing.expert_map, groups, _BLOCK_M)
        return _sorted(self._experts, None, experts, _BLOCK_M)

    @functools.cached_property
    def _router_weights(self) -> Tensor:
        if isinstance(self._routing, Masked):
            return torch.ones_like(self._experts, dtype=torch.float32)
        return self._routing.weights.float().contiguous()

    @functools.cached_property
    def _adapter_blocks(self) -> Indexed:
        groups = self._adaptation.slots * self._layer.experts
        return _sorted(groups_of(self._experts, self._adaptation), None, groups, ADAPTER_BLOCK_M)

    def _router_weight_gradient(self, unweighted: Tensor, intermediate: Tensor, y_gradient: Tensor) -> Tensor:
        """The incoming gradient times a route's result, which is linear in the intermediate but for down's bias."""
        gradient = (unweighted.float() * intermediate).sum(1).view_as(self._experts)
        if self._layer.down.has_bias:
            with torch.autocast(gradient.device.type, enabled=False):
                by_expert = y_gradient.float() @ self._layer.down.sections(self._tensors.down).bias.T
            gradient += by_expert.gather(1, self._experts.clamp(min=0))
        return gradient.masked_fill_(self._experts < 0, 0)

    def _term_gradient(
        self, term: LowRank, rows: Rows, gradient: Rows, shrunk: Tensor, shrunk_gradient: Tensor
    ) -> LowRank:
        """For a term that took `rows` to `shrunk`, and that to a result with this gradient."""
        a, transposed_b = term.a.new_empty(term.a.shape), term.b.new_empty(term.b.mT.shape)
        self._steps.outer_products(shrunk_gradient, rows, self._adapter_blocks, a.flatten(0, 1))
        self._steps.outer_products(shrunk, gradient, self._adapter_blocks, transposed_b.flatten(0, 1))
        return LowRank(a, transposed_b.mT.contiguous())


def _sorted(ids: Tensor, expert_map: Tensor | None, groups: int, block_m: int) -> Indexed:
    out = Indexed.empty(ids, groups, block_m)
    prepare.align(ids, expert_map, groups, block_m, out)
    return out
