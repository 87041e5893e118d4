"""Every operation in plain PyTorch, in FP32 on exact weights. It decodes only the experts that are used."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tetrad import formats, inputs, packing, scaling
from tetrad.backends import Gemm, Layer
from tetrad.packing import PackedWeight
from tetrad.repeats import Repeat
from tetrad.routing import DENSE, INDEXED, MASKED, TopK
from tetrad.weights import slices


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

    def gemm(self, gemm: Gemm, x: Tensor, routing: Sequence[Tensor], out: Tensor) -> Repeat:
        return functools.partial(_run_gemm, gemm)

    def layer(self, layer: Layer, x: Tensor, top_k: TopK | None, out: Tensor) -> Repeat:
        return functools.partial(_run_layer, layer)

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        return 0


@torch.no_grad()
def _run_gemm(gemm: Gemm, x: Tensor, data: Tensor, *routing_and_out: Tensor, x_scale: Tensor | None = None) -> None:
    *routing, out = routing_and_out
    x = inputs.from_fp8(x, x_scale, out.dtype)
    x, p = x.reshape(-1, gemm.k), PackedWeight(data, gemm.n, gemm.k, scheme=gemm.scheme)
    x, out = _as_input(x, p, gemm.input_format), out.view(-1, gemm.n)
    if gemm.form == DENSE:
        out.copy_(sum(routing, _project(x, p, 0, gemm)))
        return
    if gemm.form == INDEXED:
        experts = _indexed_experts(gemm.block_m, len(out), *routing)
    else:
        experts = _masked_experts(routing[0], len(out)) if gemm.form == MASKED else routing[0]
    for expert, routes in _groups(experts, gemm.experts):
        out[routes] = _project(x[routes // gemm.top_k], p, expert, gemm).to(out.dtype)


@torch.no_grad()
def _run_layer(
    layer: Layer,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids_or_counts: Tensor,
    router_weights: Tensor | None,
    expert_map: Tensor | None,
    workspace: Tensor | None,
    out: Tensor,
    x_scale: Tensor | None = None,
) -> None:
    x, out = inputs.from_fp8(x, x_scale, out.dtype).flatten(0, -2), out.flatten(0, -2)
    first = PackedWeight(gate_up, *layer.gemms()[0], scheme=layer.scheme)
    second = PackedWeight(down, *layer.gemms()[1], scheme=layer.scheme)
    rows = _as_input(x, first, layer.input_format)

    def run(experts: Tensor, top_k: int, y: Tensor) -> None:
        for expert, routes in _groups(experts, layer.experts):
            hidden = layer.activation.apply(_project(rows[routes // top_k], first, expert, layer))
            hidden = _as_input(hidden.to(y.dtype), second, layer.input_format)
            y[routes] = _project(hidden, second, expert, layer).to(y.dtype)

    if router_weights is None:
        return run(_masked_experts(ids_or_counts, len(x)), 1, out)
    tokens, top_k = ids_or_counts.shape
    experts = _local_experts(TopK(ids_or_counts, expert_map), layer.experts)
    y = x.new_zeros(tokens, top_k, layer.hidden)
    run(experts, 1 if layer.gathered else top_k, y.flatten(0, 1))
    scales = torch.where(experts.view(tokens, top_k) >= 0, router_weights, 0)
    total = torch.zeros_like(out, dtype=torch.float32)
    for slot in range(top_k):
        total += y[:, slot] * scales[:, slot, None]
    out.copy_(total)


def _as_input(x: Tensor, p: PackedWeight, input_format: str | None) -> Tensor:
    if input_format is None:
        return x
    return inputs.rounded(x, input_format, packing.sections(p).input_scale[0])


def _project(x: Tensor, p: PackedWeight, expert: int, call: Gemm | Layer) -> Tensor:
    # A library's order of summation depends on the batch. In float64 these sums of short products are exact or very
    # nearly so, and the order no longer shows in 16 bits. MXFP4's largest values need float64 too.
    sections, parts = packing.sections(p), []
    for _, rows in slices(1, p.n, p.k):
        codes, scales, zeros = packing.read(p, slice(expert, expert + 1), rows)
        wide = call.invariant or (p.format == formats.MXFP4 and scales.max() > 252)
        values = formats.dequantize(p.format, codes, scales, zeros, torch.float64 if wide else torch.float32)
        if call.input_format == formats.FP8:
            values = scaling.in_fp8(p.scheme, values, scales)
        with torch.autocast(x.device.type, enabled=False):
            parts.append(x.to(values.dtype) @ values[0].T)
    y = torch.cat(parts, dim=1)
    if p.format == formats.NVFP4:
        y *= sections.global_scales[expert, 0].repeat(p.n // 2 + 1)[: p.n]
    return y + sections.bias[expert] if p.has_bias else y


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


def _masked_experts(counts: Tensor, rows: int) -> Tensor:
    """The expert of each row, or -1."""
    live = torch.arange(rows // len(counts), device=counts.device) < counts[:, None]
    return torch.where(live, torch.arange(len(counts), device=counts.device)[:, None], -1).flatten()


def _indexed_experts(block_m: int, routes: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor) -> Tensor:
    """The expert of each route; anything out of range means none."""
    ids = sorted_ids[: max(int(padded), 0)]
    slot_experts = expert_ids.repeat_interleave(block_m)[: len(ids)]
    ids = ids[: len(slot_experts)]
    live = (ids >= 0) & (ids < routes) & (slot_experts >= 0)
    experts = ids.new_full((routes,), -1)
    experts[ids[live]] = slot_experts[live]
    return experts
