"""Seeded weights and inputs for a case, and the float64 results that they should give."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tetrad.api.experts import Experts
from tetrad.bench import blocks
from tetrad.bench.cases import MASKED_CAPACITY, Case, Shape
from tetrad.formats.base import Encoded
from tetrad.formats.catalog import ROUNDED_FORMATS, SCHEMES
from tetrad.formats.inputs import UNQUANTIZED
from tetrad.formats.seeded import seeded_weight
from tetrad.formats.slices import Part
from tetrad.formats.weight import QuantizedWeight, encoded_of, format_of, rows_of, shared_input_scale, with_encoded
from tetrad.formats.widening import describe
from tetrad.packing import global_shifts, packer
from tetrad.specs import activations
from tetrad.specs.adapters import LowRank
from tetrad.specs.sizes import ceil_div

STAGES = ("gate_up", "down")
_COLD_BYTES = 256 << 20  # of a dense weight's copies: five times Hopper's L2


@dataclass(frozen=True)
class Model:
    """One layer. `options` are further arguments of `Experts`."""

    shape: Shape
    gate: QuantizedWeight | None
    up: QuantizedWeight
    down: QuantizedWeight
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def activation(self) -> activations.Activation:
        constants = (self.options.get(name) for name in ("limit", "alpha", "beta"))
        return activations.resolve(self.options.get("activation", "silu"), self.gate is not None, *constants)

    @property
    def has_common_formats(self) -> bool:
        """One of those that other libraries run too, throughout."""
        formats = {w.format for w in (self.gate, self.up, self.down) if w is not None}
        return len(formats) == 1 and formats <= ROUNDED_FORMATS.keys()

    def experts(self) -> Experts:
        return Experts(self.gate, self.up, self.down, input_format=self.shape.input_format, **self.options)

    def adapters(self, count: int) -> dict[str, LowRank]:
        return blocks.seeded_adapters(self.shape, count, self.up.device)

    @functools.cached_property
    def shared_expert(self) -> blocks.SharedExpert | None:
        return blocks.SharedExpert(self.shape, self.up.device) if self.shape.shared_width else None

    @functools.cached_property
    def stages(self) -> dict[str, QuantizedWeight]:
        """The weight of each single GEMM. gate_up has the gate's rows, then up's, under up's global scale."""
        gate, both = self.gate, self.up
        if gate is not None:
            alike = describe(gate) == describe(both) and gate.group_size == both.group_size
            first = gate if alike and (gate.zeros is None) == (both.zeros is None) else both
            rows = Encoded.join([encoded_of(first), encoded_of(both)], lambda halves: torch.cat(halves, 1))
            both = with_encoded(both, rows)
        return {"gate_up": both, "down": self.down, "dense": self.up}


def random_model(shape: Shape, device: torch.device) -> Model:
    generator = torch.Generator(device).manual_seed(0)
    schemes = [SCHEMES[name] for name in shape.scheme.split("+")]
    sizes = {"gate": shape.intermediate, "up": shape.intermediate, "down": shape.hidden}
    gate, up = (seeded_weight(schemes[0], shape.experts, shape.intermediate, shape.hidden, generator) for _ in range(2))
    down = seeded_weight(schemes[-1], shape.experts, shape.hidden, shape.intermediate, generator)
    source: dict[str, Any] = {"device": device, "generator": generator}
    options: dict[str, Any] = {}
    if shape.gpt_oss:
        options = {f"{name}_bias": torch.randn(shape.experts, n, **source).bfloat16() for name, n in sizes.items()}
        options["activation"] = "gpt_oss_swiglu"
    return Model(shape, gate, up, down, options)


class Workload:
    """The inputs of one timed call: a case's whole layer, or one stage of it."""

    def __init__(self, model: Model, case: Case, stage: str) -> None:
        self.model, self.case, self.stage = model, case, stage
        layer = [w for w in (model.gate, model.up, model.down) if w is not None]
        self.weights = layer if stage == "layer" else [model.stages[stage]]
        device, experts = self.weights[0].device, case.shape.experts
        generator = torch.Generator(device).manual_seed(case.size)
        self.expert_map: Tensor | None = None
        self.top_k = 1  # routes per row of x

        # route_experts: the local expert of each route, or -1.
        if case.grouped:
            rows = MASKED_CAPACITY if case.form == "masked" else case.size
            self.counts = torch.full((experts,), case.size, dtype=torch.int32, device=device)
            slots = torch.arange(experts * rows, dtype=torch.int32, device=device)
            self.route_experts = torch.where(slots % rows < case.size, slots // rows, -1)
        else:
            self.ids = case.top_k_ids(generator)
            self._scores = torch.rand(self.ids.shape, device=device, generator=generator)
            self.router_weights = self._scores.softmax(1)
            self.route_experts = torch.where(self.ids < experts, self.ids, -1).flatten()
            self.top_k = 1 if stage == "down" else case.shape.top_k
            if case.ranks > 1:
                every = torch.arange(experts * case.ranks, dtype=torch.int32, device=device)
                self.expert_map = torch.where(every < experts, every, -1)

        routes = len(self.route_experts)
        columns = case.shape.hidden if stage == "layer" else self.weights[0].shape[2]
        self.x = torch.randn(routes // self.top_k, columns, device=device, generator=generator).bfloat16()
        self.out = self.x.new_empty(len(self.x) if stage == "layer" else routes, self.weights[-1].shape[1])
        # A dense call is too short to time alone, so the timed call goes through this many copies of the weight.
        self.copies = max(ceil_div(_COLD_BYTES, self.weight_bytes()), 8) if stage == "dense" else 1
        self.adapter_ids = torch.arange(len(self.x), dtype=torch.int32, device=device) % max(case.adapters, 1)
        self._terms = model.adapters(case.adapters) if case.adapters else {}
        if case.start != "ids":
            self.route(self.ids)

    def route(self, ids: Tensor) -> None:
        """Sends the tokens to these experts, by whatever the case starts from."""
        experts = self.case.shape.experts
        self.ids, self.route_experts = ids, torch.where(ids < experts, ids, -1).flatten()
        if self.case.start == "ids":
            return
        logits = self.logits = blocks.logits_for(ids, self._scores, experts * self.case.ranks)
        if self.case.start == "x":
            self.router_matrix = blocks.router_matrix_for(logits, self.x)
            logits = self.x.double() @ self.router_matrix.double().T
        self.router_weights = logits.gather(1, ids.long()).float().softmax(1)

    def weight_bytes(self) -> int:
        active = self.route_experts[self.route_experts >= 0].unique().numel()
        zeros = sum(format_of(w).code_bytes(w.zeros[0].numel()) for w in self.weights if w.zeros is not None)
        offsets = sum(w.offsets[0].nbytes for w in self.weights if w.offsets is not None)
        routed = active * (zeros + offsets + sum(w.codes[0].nbytes + w.scales[0].nbytes for w in self.weights))
        if self.case.start != "x":
            return routed
        shared = self.model.shared_expert
        return routed + self.router_matrix.nbytes + (shared.gate_up.nbytes + shared.down.nbytes if shared else 0)

    def least_bytes(self) -> int:
        """Active weights, live inputs and live outputs, once each."""
        live = float((self.route_experts >= 0).float().mean()) if self.case.grouped else 1
        return self.weight_bytes() + round(live * (self.x.nbytes + self.out.nbytes))

    def flops(self) -> int:
        return 2 * int((self.route_experts >= 0).sum()) * sum(w.shape[1] * w.shape[2] for w in self.weights)

    def expected(self, intermediate: Tensor | None = None) -> Tensor:
        """float64, with NaN in the rows that are not to be written. A layer may start from a given `intermediate`."""
        result = torch.full_like(self.out, 0 if self.stage == "layer" else torch.nan, dtype=torch.float64)
        for expert, routes in self._routes_by_expert():
            if self.stage == "layer":
                rows = self._activated(routes, expert) if intermediate is None else intermediate[routes]
                y = self._project(self._as_input(rows, self.weights[-1:]), "down", expert, routes)
                result.index_add_(0, routes // self.top_k, y * self.router_weights.flatten()[routes, None])
            else:
                x = self._as_input(self.x[routes // self.top_k], self.weights[:1])
                result[routes] = x @ self._values(self.weights[0], expert).T
        if self.case.start == "x" and self.model.shared_expert:
            result += self.model.shared_expert(self.x.double())
        return result

    def expected_intermediate(self) -> Tensor:
        """A layer's activated values for each route, as `expected` gives its result."""
        shape = len(self.route_experts), self.case.shape.intermediate
        result = self.x.new_full(shape, torch.nan, dtype=torch.float64)
        for expert, routes in self._routes_by_expert():
            result[routes] = self._activated(routes, expert)
        return result

    def _routes_by_expert(self) -> Iterator[tuple[int, Tensor]]:
        for expert in self.route_experts[self.route_experts >= 0].unique().tolist():
            yield expert, (self.route_experts == expert).nonzero()[:, 0]

    def _as_input(self, rows: Tensor, meets: list[QuantizedWeight]) -> Tensor:
        """In float64, after any quantization."""
        if not (kind := self.case.shape.input_kind).quantizes:
            return rows.double()
        fixed_scale = rows.new_tensor(shared_input_scale(meets), dtype=torch.float32)
        return kind.row_values(rows.bfloat16(), fixed_scale, torch.float64)

    def _activated(self, routes: Tensor, expert: int) -> Tensor:
        x, columns = self.x[routes // self.top_k], self.model.options.get("input_columns")
        x = self._as_input(x if columns is None else x[:, columns[expert]], self.weights[:-1])
        names = ("up",) if self.model.gate is None else ("gate", "up")
        values = torch.stack([self._project(x, name, expert, routes) for name in names], dim=-1).flatten(1)
        return self.model.activation.apply(values)

    def _project(self, rows: Tensor, name: str, expert: int, routes: Tensor) -> Tensor:
        y, bias = rows @ self._values(getattr(self.model, name), expert).T, self.model.options.get(f"{name}_bias")
        if term := self._terms.get(name):
            a, b = (factor[self.adapter_ids[routes // self.top_k], expert].double() for factor in term)
            y += (b @ (a @ rows[..., None]))[..., 0]
        return y if bias is None else y + bias[expert].to(y.device)

    def _values(self, w: QuantizedWeight, expert: int) -> Tensor:
        rows = rows_of(w, Part(slice(expert, expert + 1)))
        values = format_of(w).dequantize(rows, torch.float64)
        if (kind := self.case.shape.input_kind).quantizes:
            scheme = packer.choose_scheme([packer.Projection("w", each) for each in self.weights], UNQUANTIZED)
            shift = 1.0
            if w.global_scale is not None:
                own = QuantizedWeight(rows.codes, rows.scales, w.format, global_scale=w.global_scale[expert, None])
                shift = 2.0 ** int(global_shifts.exponents(own, scheme))
            values = kind.weight_values(scheme, values * shift, rows.scales) / shift
        return values[0] if w.global_scale is None else values[0] * w.global_scale[expert]
