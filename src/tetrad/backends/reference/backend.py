"""The operations. Each is the plainest statement of what the kernels compute."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.backends.operations import (
    VECTOR,
    Gemm,
    GemmLauncher,
    GemmTensors,
    Layer,
    LayerLauncher,
    LayerTensors,
    intermediate_in,
)
from tetrad.backends.reference import routing as forms
from tetrad.backends.reference.selection import choose
from tetrad.formats.inputs.base import InputKind
from tetrad.formats.inputs.fp8 import in_16_bits
from tetrad.formats.slices import Part, parts
from tetrad.packing import packer
from tetrad.packing.layout import Layout
from tetrad.specs.routing import Dense, GemmRouting, Indexed, LayerRouting, Masked, TopK
from tetrad.specs.selection import Chosen, Selection, SelectionTensors
from tetrad.specs.sizes import ceil_div, round_up

_LARGEST_SCALE_IN_FP32 = 2.0**125  # no FP4 value overflows under it, and INT4's scales are smaller


class ReferenceBackend:
    def select(self, selection: Selection, tensors: SelectionTensors, out: Chosen) -> None:
        chosen = choose(selection, tensors)
        out.ids.copy_(chosen.ids)
        out.weights.copy_(chosen.weights)

    @torch.no_grad()
    def align(self, topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, out: Indexed) -> None:
        out.sorted_ids.fill_(topk_ids.numel())
        out.expert_ids.fill_(-1)
        block = 0
        for expert, routes in forms.routes_by_expert(forms.of_top_k(topk_ids, expert_map, experts), experts):
            blocks = ceil_div(len(routes), block_m)
            out.sorted_ids[block * block_m :][: len(routes)] = routes
            out.expert_ids[block : block + blocks] = expert
            block += blocks
        out.num_tokens_padded.fill_(block * block_m)

    def gemm(self, gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
        return functools.partial(_run_gemm, gemm)

    def layer(self, layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
        return functools.partial(_run_layer, layer)

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        return rows * (top_k or 1) * round_up(layer.intermediate, VECTOR) * torch.bfloat16.itemsize


class Weights(NamedTuple):
    """Those of one GEMM, and how they are multiplied."""

    data: Tensor
    layout: Layout
    input_kind: InputKind
    batch_invariant: bool

    def as_input(self, x: Tensor) -> Tensor:
        return self.input_kind.row_values(x, self.layout.sections(self.data).input_scale[0])

    def multiply(self, rows: Tensor, expert: int) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            y = torch.cat([rows.to(values.dtype) @ values.T for _, values in self._values(expert)], dim=1)
        y = self._with_global_scales(y, expert)
        return y + self.layout.sections(self.data).bias[expert] if self.layout.has_bias else y

    def multiply_transposed(self, rows: Tensor, expert: int) -> Tensor:
        rows = self._with_global_scales(rows.float(), expert)
        with torch.autocast(rows.device.type, enabled=False):
            products = (rows[:, own].to(values.dtype) @ values for own, values in self._values(expert))
            return functools.reduce(torch.add, products)

    def _values(self, expert: int) -> Iterator[tuple[slice, Tensor]]:
        """Some rows at a time."""
        layout, format = self.layout, self.layout.scheme.format
        for part in parts(1, layout.n, layout.k):
            encoded = packer.read(layout, self.data, Part(slice(expert, expert + 1), part.rows))
            # A library's order of summation depends on the batch. In float64 these sums of short products are exact or
            # very nearly so, and the order no longer shows in 16 bits.
            in_float64 = self.batch_invariant or format.scale_values(encoded.scales).max() > _LARGEST_SCALE_IN_FP32
            values = format.dequantize(encoded, torch.float64 if in_float64 else torch.float32)
            yield part.rows, self.input_kind.weight_values(layout.scheme, values, encoded.scales)[0]

    def _with_global_scales(self, features: Tensor, expert: int) -> Tensor:
        if not self.layout.scheme.format.has_global_scale:
            return features
        by_parity = self.layout.sections(self.data).global_scales[expert, 0]
        return features * by_parity.repeat(ceil_div(self.layout.n, 2))[: self.layout.n]


@torch.no_grad()
def _run_gemm(gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> None:
    weights = Weights(tensors.weights, gemm.weights, gemm.input_kind, gemm.batch_invariant)
    rows = weights.as_input(in_16_bits(tensors.x, tensors.x_scale, out.dtype).reshape(-1, gemm.weights.k))
    out = out.view(-1, gemm.weights.n)
    if isinstance(routing, Dense):
        y = weights.multiply(rows, 0)
        out.copy_(y if tensors.bias is None else y + tensors.bias)
        return
    for expert, routes in forms.routes_by_expert(forms.of_gemm(routing, gemm.block_m, out), gemm.experts):
        out[routes] = weights.multiply(rows[routes // gemm.top_k], expert).to(out.dtype)


@torch.no_grad()
def _run_layer(layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
    gate_up = Weights(tensors.gate_up, layer.gate_up, layer.input_kind, layer.batch_invariant)
    down = Weights(tensors.down, layer.down, layer.input_kind, layer.batch_invariant)
    rows = gate_up.as_input(in_16_bits(tensors.x, tensors.x_scale, out.dtype).flatten(0, -2))
    out = out.flatten(0, -2)

    def run_routes(route_experts: Tensor, results: Tensor) -> None:
        routes_per_row = len(results) // len(rows)
        for expert, routes in forms.routes_by_expert(route_experts, layer.experts):
            products = gate_up.multiply(rows[routes // routes_per_row], expert)
            intermediate = layer.activation.apply(products).to(out.dtype)
            if tensors.workspace is not None:
                intermediate_in(tensors.workspace, layer, len(results), out.dtype)[routes] = intermediate
            results[routes] = down.multiply(down.as_input(intermediate), expert).to(out.dtype)

    if isinstance(routing, Masked):
        run_routes(forms.of_masked(routing, len(out)), out)
        return
    results = out.new_empty(routing.ids.numel(), layer.hidden)
    run_routes(forms.of_top_k(routing.ids, routing.expert_map, layer.experts), results)
    out.copy_(weighted_sum(results, routing, layer.experts))


def weighted_sum(results: Tensor, routing: TopK, experts: int) -> Tensor:
    """In FP32 and in slot order. A skipped route's result and weight may hold anything."""
    is_live = forms.of_top_k(routing.ids, routing.expert_map, experts).view_as(routing.ids) >= 0
    total = results.new_zeros(len(is_live), results.shape[1], dtype=torch.float32)
    for slot, own in enumerate(results.unflatten(0, is_live.shape).unbind(1)):
        total += torch.where(is_live[:, slot, None], own * routing.weights[:, slot, None], 0)
    return total
