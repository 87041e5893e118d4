"""Every operation in plain PyTorch, rounding where the kernels round. It decodes only the experts that are used."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tetrad import layouts
from tetrad.backends import Layer, LayerCall
from tetrad.packing import PackedWeight
from tetrad.routing import Contiguous, Indexed, Masked, TopK


class Reference:
    @torch.no_grad()
    def align(
        self, top_k: TopK, experts: int, block_m: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor
    ) -> None:
        sorted_ids.fill_(top_k.ids.numel())
        expert_ids.fill_(-1)
        block = 0
        for expert, routes in _groups(_local_experts(top_k, experts), experts):
            blocks = -(-len(routes) // block_m)
            sorted_ids[block * block_m :][: len(routes)] = routes
            expert_ids[block : block + blocks] = expert
            block += blocks
        padded.fill_(block * block_m)

    @torch.no_grad()
    def gemm(
        self, x: Tensor, p: PackedWeight, routing: Indexed | Contiguous | Masked, invariant: bool, out: Tensor
    ) -> None:
        top_k = routing.top_k if isinstance(routing, Indexed) else 1
        for expert, routes in _groups(_route_experts(routing, len(out)), p.num_experts):
            out[routes] = _project(x[routes // top_k], p, expert, invariant).bfloat16()

    def layer(self, layer: Layer, x: Tensor, routing: TopK | Masked, out: Tensor) -> LayerCall:
        return functools.partial(_run_layer, layer)


@torch.no_grad()
def _run_layer(
    layer: Layer,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids_or_counts: Tensor,
    router_weights: Tensor | None,
    expert_map: Tensor | None,
    out: Tensor,
) -> None:
    first, second = PackedWeight(gate_up, *layer.gemms()[0]), PackedWeight(down, *layer.gemms()[1])

    def run(experts: Tensor, top_k: int, y: Tensor) -> None:
        for expert, routes in _groups(experts, layer.experts):
            hidden = layer.activation.apply(_project(x[routes // top_k], first, expert, layer.invariant)).bfloat16()
            y[routes] = _project(hidden, second, expert, layer.invariant).bfloat16()

    if router_weights is None:
        return run(_route_experts(Masked(ids_or_counts, len(x) // layer.experts), len(x)), 1, out)
    tokens, top_k = ids_or_counts.shape
    experts = _local_experts(TopK(ids_or_counts, expert_map), layer.experts)
    y = x.new_zeros(tokens, top_k, layer.hidden)
    run(experts, top_k, y.flatten(0, 1))
    scales = torch.where(experts.view(tokens, top_k) >= 0, router_weights, 0)
    total = torch.zeros_like(out, dtype=torch.float32)
    for slot in range(top_k):
        total += y[:, slot] * scales[:, slot, None]
    out.copy_(total)


def _project(x: Tensor, p: PackedWeight, expert: int, invariant: bool) -> Tensor:
    # A library's order of summation depends on the batch. In float64 these sums of BF16 products are exact or very
    # nearly so, and the order no longer shows in BF16.
    dtype = torch.float64 if invariant else torch.float32
    one = replace(p, data=p.data[expert : expert + 1], dense=True)
    with torch.autocast(x.device.type, enabled=False):
        y = x.to(dtype) @ one.unpack().dequantize(torch.bfloat16).to(dtype).T
    return y + layouts.sections(one.data, p.n, p.k)[2] if p.has_bias else y


def _groups(experts: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Each valid expert that occurs, with its routes in order."""
    ordered, routes = experts.sort(stable=True)
    values, sizes = ordered.unique_consecutive(return_counts=True)
    for expert, group in zip(values.tolist(), routes.split(sizes.tolist()), strict=False):
        if 0 <= expert < count:
            yield expert, group


def _local_experts(top_k: TopK, experts: int) -> Tensor:
    """The local expert of each route, or -1."""
    ids = top_k.ids.flatten().long()
    if top_k.expert_map is not None:
        known = (ids >= 0) & (ids < len(top_k.expert_map))
        ids = torch.where(known, top_k.expert_map[ids * known], -1)
    return torch.where((ids >= 0) & (ids < experts), ids, -1)


def _route_experts(routing: Indexed | Contiguous | Masked, routes: int) -> Tensor:
    """The expert of each output row; anything out of range means none."""
    if isinstance(routing, Contiguous):
        return routing.m_indices
    if isinstance(routing, Masked):
        counts = routing.counts[:, None]
        live = torch.arange(routing.capacity, device=counts.device) < counts
        return torch.where(live, torch.arange(len(counts), device=counts.device)[:, None], -1).flatten()
    ids = routing.sorted_ids[: max(int(routing.num_tokens_padded), 0)]
    slot_experts = routing.expert_ids.repeat_interleave(routing.block_m)[: len(ids)]
    ids = ids[: len(slot_experts)]
    live = (ids >= 0) & (ids < routes) & (slot_experts >= 0)
    experts = ids.new_full((routes,), -1)
    experts[ids[live]] = slot_experts[live]
    return experts
