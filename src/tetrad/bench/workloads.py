"""Seeded weights and inputs for a case, and the float64 results that they should give."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tetrad import activations
from tetrad.bench.cases import MASKED_CAPACITY, Case, Shape
from tetrad.formats import GROUP_SIZE
from tetrad.weights import QuantizedWeight

STAGES = ("gate_up", "down")


@dataclass(frozen=True)
class Model:
    """One layer: gate_up holds the gate's rows, then up's. `options` are further arguments of `Experts`."""

    shape: Shape
    weights: dict[str, QuantizedWeight]
    options: dict[str, Any] = field(default_factory=dict)

    def projections(self) -> tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight]:
        both = self.weights["gate_up"]
        gate, up = (
            QuantizedWeight(*half, "int4") for half in zip(both.codes.chunk(2, 1), both.scales.chunk(2, 1), strict=True)
        )
        return gate, up, self.weights["down"]


def random_model(shape: Shape, device: torch.device) -> Model:
    generator = torch.Generator(device).manual_seed(0)

    def weight(n: int, k: int) -> QuantizedWeight:
        codes = torch.randint(256, (shape.experts, n, k // 2), dtype=torch.uint8, device=device, generator=generator)
        scales = torch.empty(shape.experts, n, k // GROUP_SIZE, dtype=torch.bfloat16, device=device)
        return QuantizedWeight(codes, scales.uniform_(0.002, 0.01, generator=generator), "int4")

    gate_up, down = weight(2 * shape.intermediate, shape.hidden), weight(shape.hidden, shape.intermediate)
    return Model(shape, {"gate_up": gate_up, "down": down})


class Workload:
    """The inputs of one timed call: a case's whole layer, or one stage of it."""

    def __init__(self, model: Model, case: Case, stage: str) -> None:
        self.model, self.case, self.stage = model, case, stage
        self.weights = list(model.weights.values()) if stage == "layer" else [model.weights[stage]]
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
            self.router_weights = torch.rand(self.ids.shape, device=device, generator=generator).softmax(1)
            self.route_experts = torch.where(self.ids < experts, self.ids, -1).flatten()
            self.top_k = 1 if stage == "down" else case.shape.top_k
            if case.ranks > 1:
                every = torch.arange(experts * case.ranks, dtype=torch.int32, device=device)
                self.expert_map = torch.where(every < experts, every, -1)

        routes = len(self.route_experts)
        self.x = torch.randn(
            routes // self.top_k, self.weights[0].shape[2], device=device, generator=generator
        ).bfloat16()
        self.out = self.x.new_empty(len(self.x) if stage == "layer" else routes, self.weights[-1].shape[1])

    def weight_bytes(self) -> int:
        active = self.route_experts[self.route_experts >= 0].unique().numel()
        return active * sum(w.codes[0].nbytes + w.scales[0].nbytes for w in self.weights)

    def least_bytes(self) -> int:
        """Active weights, live inputs and live outputs, once each."""
        live = float((self.route_experts >= 0).float().mean()) if self.case.grouped else 1
        return self.weight_bytes() + round(live * (self.x.nbytes + self.out.nbytes))

    def flops(self) -> int:
        return 2 * int((self.route_experts >= 0).sum()) * sum(w.shape[1] * w.shape[2] for w in self.weights)

    def expected(self) -> Tensor:
        """float64, with NaN in the rows that are not to be written."""
        result = torch.full_like(self.out, 0 if self.stage == "layer" else torch.nan, dtype=torch.float64)
        for expert in self.route_experts[self.route_experts >= 0].unique().tolist():
            routes = (self.route_experts == expert).nonzero()[:, 0]
            first, *second = (
                QuantizedWeight(w.codes[expert], w.scales[expert], "int4").dequantize(torch.float64)
                for w in self.weights
            )
            y = self.x[routes // self.top_k].double() @ first.T
            if second:
                y = self._activate(y, expert) @ second[0].T + self._bias("down", expert)
                result.index_add_(0, routes // self.top_k, y * self.router_weights.flatten()[routes, None])
            else:
                result[routes] = y
        return result

    def _bias(self, projection: str, expert: int) -> Tensor | int:
        bias: Tensor | None = self.model.options.get(f"{projection}_bias")
        return 0 if bias is None else bias[expert].to(self.x.device)

    def _activate(self, y: Tensor, expert: int) -> Tensor:
        options, (gate, up) = self.model.options, y.chunk(2, 1)
        activation = activations.resolve(options.get("activation", "silu"), True, options.get("limit"), None, None)
        pairs = torch.stack([gate + self._bias("gate", expert), up + self._bias("up", expert)], dim=-1)
        return activation.apply(pairs.flatten(1))


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error of a row that should have been written. NaN if such a row holds one."""
    worst = []
    for got, want in zip(actual.split(8192), expected.split(8192), strict=True):
        errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-300)
        worst.append(torch.where(want[:, 0].isnan(), 0, errors).max())
    return float(torch.stack(worst).max())
