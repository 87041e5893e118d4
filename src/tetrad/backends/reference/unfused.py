"""The steps of backends/unfused.py, one expert at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad.backends.operations import Gemm
from tetrad.backends.reference import routing as forms
from tetrad.backends.reference.backend import Weights, weighted_sum
from tetrad.backends.unfused import ADAPTER_BLOCK_M, Rows
from tetrad.specs.activations import Activation
from tetrad.specs.adapters import Adaptation, LowRank
from tetrad.specs.routing import GemmRouting, Indexed, TopK


class ReferenceUnfused:
    def transposed_gemm(self, gemm: Gemm, rows: Rows, weights: Tensor, routing: GemmRouting, out: Tensor) -> None:
        matrices = Weights(weights, gemm.weights, gemm.input_kind, batch_invariant=False)
        route_experts = forms.of_gemm(routing, gemm.block_m, out)
        for expert, routes in forms.routes_by_expert(route_experts, gemm.experts):
            out[routes] = matrices.multiply_transposed(rows.matrix[routes // rows.top_k], expert).to(out.dtype)

    def add_low_rank(self, term: LowRank, rows: Rows, blocks: Indexed, out: Tensor | None) -> Tensor:
        slots, experts, rank, _ = term.a.shape
        narrow = rows.matrix.new_empty(len(rows.matrix) * rows.top_k, rank)
        for group, routes, own in _by_group(rows, blocks, slots * experts):
            a, b = (factor[divmod(group, experts)] for factor in term)
            narrow[routes] = _product(own, a.T).to(narrow.dtype)
            if out is not None:
                out[routes] = (out[routes] + _product(narrow[routes], b.T)).to(out.dtype)
        return narrow

    def outer_products(self, narrow: Tensor, rows: Rows, blocks: Indexed, out: Tensor) -> None:
        out.zero_()
        for group, routes, own in _by_group(rows, blocks, len(out)):
            out[group] = _product(narrow[routes].T, own)

    def activate(self, activation: Activation, products: Tensor) -> Tensor:
        return activation.apply(products.float()).to(products.dtype)

    def combine(self, results: Tensor, routing: TopK, experts: int, out: Tensor) -> None:
        out.copy_(weighted_sum(results, routing, experts))

    def activate_with_terms(
        self, activation: Activation, products: Tensor, x: Tensor, routing: TopK, adaptation: Adaptation
    ) -> tuple[Tensor, Tensor]:
        groups, sums = list(_by_slot_and_expert(routing, adaptation)), products.float()
        roles = ("gate", "up") if activation.gated else ("up",)
        for parity, role in enumerate(roles):
            for own, routes in groups if role in adaptation.terms else ():
                a, b = adaptation.terms[role]
                shrunk = _product(x[routes // routing.ids.shape[1]], a[own].T)
                sums[routes, parity :: len(roles)] += _product(shrunk, b[own].T)
        intermediate = activation.apply(sums).to(products.dtype)
        narrow = sums.new_zeros(len(sums), adaptation.largest_rank)
        if term := adaptation.terms.get("down"):
            for own, routes in groups:
                narrow[routes, : term.a.shape[2]] = _product(intermediate[routes], term.a[own].T)
        return intermediate, narrow

    def combine_with_term(
        self, results: Tensor, narrow: Tensor, routing: TopK, adaptation: Adaptation, out: Tensor
    ) -> None:
        sums = results.float()
        if term := adaptation.terms.get("down"):
            for own, routes in _by_slot_and_expert(routing, adaptation):
                sums[routes] += _product(narrow[routes, : term.b.shape[3]], term.b[own].T)
        out.copy_(weighted_sum(sums, routing, adaptation.experts))


def groups_of(route_experts: Tensor, adaptation: Adaptation) -> Tensor:
    """From each route's local expert or -1, as [tokens, top_k]: slot * E + expert, or a number out of range."""
    if adaptation.adapter_ids is None:
        return route_experts
    slot = adaptation.adapter_ids.clamp(-1, adaptation.slots)[:, None]
    return torch.where(route_experts < 0, -1, route_experts + slot * adaptation.experts)


def _by_slot_and_expert(routing: TopK, adaptation: Adaptation) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """With their routes."""
    experts = adaptation.experts
    groups = groups_of(forms.of_top_k(routing.ids, routing.expert_map, experts).view_as(routing.ids), adaptation)
    for group, routes in forms.routes_by_expert(groups.flatten(), adaptation.slots * experts):
        yield divmod(group, experts), routes


def _by_group(rows: Rows, blocks: Indexed, groups: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """With its routes, and their rows."""
    route_groups = forms.of_indexed(blocks, ADAPTER_BLOCK_M, len(rows.matrix) * rows.top_k)
    for group, routes in forms.routes_by_expert(route_groups, groups):
        yield group, routes, rows.matrix[routes // rows.top_k]


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.float()
