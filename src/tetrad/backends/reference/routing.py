"""Each routing form as one expert for each route. A number that is out of range means none."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad.specs.routing import Contiguous, GemmRouting, Indexed, Masked


def routes_by_expert(route_experts: Tensor, experts: int) -> Iterator[tuple[int, Tensor]]:
    """Each valid expert that occurs, with its routes in order."""
    ordered, routes = route_experts.sort(stable=True)
    values, sizes = ordered.unique_consecutive(return_counts=True)
    for expert, own in zip(values.tolist(), routes.split(sizes.tolist()), strict=False):
        if 0 <= expert < experts:
            yield expert, own


def of_top_k(topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """Here, none is always -1."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[torch.where(known, ids, 0)], -1)
    return torch.where((ids >= 0) & (ids < experts), ids, -1)


def of_gemm(routing: GemmRouting, block_m: int, out: Tensor) -> Tensor:
    """`out` has a row for each route."""
    if isinstance(routing, Indexed):
        return of_indexed(routing, block_m, len(out))
    if isinstance(routing, Masked):
        return of_masked(routing, len(out))
    return routing.m_indices if isinstance(routing, Contiguous) else out.new_zeros(len(out), dtype=torch.int32)


def of_masked(routing: Masked, routes: int) -> Tensor:
    counts = routing.counts
    live = torch.arange(routes // len(counts), device=counts.device) < counts[:, None]
    return torch.where(live, torch.arange(len(counts), device=counts.device)[:, None], -1).flatten()


def of_indexed(routing: Indexed, block_m: int, routes: int) -> Tensor:
    ids = routing.sorted_ids[: max(int(routing.num_tokens_padded), 0)]
    slot_experts = routing.expert_ids.repeat_interleave(block_m)[: len(ids)]
    ids = ids[: len(slot_experts)]
    live = (ids >= 0) & (ids < routes) & (slot_experts >= 0)
    route_experts = ids.new_full((routes,), -1)
    route_experts[ids[live]] = slot_experts[live]
    return route_experts
