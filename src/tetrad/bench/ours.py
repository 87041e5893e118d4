"""Tetrad's side of the benchmark. What is timed goes through the public API."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tetrad.api import gemms
from tetrad.api.adapters import Adapters
from tetrad.api.layer_weights import LayerWeights, pack_layer
from tetrad.api.moe import MoE
from tetrad.api.router import Router
from tetrad.backends.operations import LayerTensors, intermediate_in
from tetrad.bench.cases import ADAPTER_RANK
from tetrad.bench.workloads import Model, Workload
from tetrad.packing.weight import pack
from tetrad.runtime import slices
from tetrad.specs.routing import TopK


class Tetrad:
    name = "tetrad"

    def __init__(self, model: Model) -> None:
        self._options: dict[str, Any] = {"input_format": model.shape.input_format}
        self._packed = functools.cache(lambda stage: pack(model.stages[stage], **self._options))
        self._experts = functools.cache(model.experts)

    def prepare(self, work: Workload) -> Callable[[], object]:
        """The call to time. It fills `work.out`."""
        case, x, out = work.case, work.x, work.out
        if case.form == "layer":
            return self._prepare_layer(work)
        p, options = self._packed(work.stage), self._options
        if case.form == "dense":
            copies = [replace(p, data=p.data.clone()) for _ in range(work.copies)]
            return lambda: [gemms.linear(x, each, out=out, **options) for each in copies]
        if case.form == "contiguous":
            return functools.partial(gemms.grouped_contiguous, x, p, work.route_experts, out=out, **options)
        if case.form == "masked":
            x, out = (rows.unflatten(0, (p.num_experts, -1)) for rows in (x, out))
            return functools.partial(gemms.grouped_masked, x, p, work.counts, out=out, **options)
        routing = gemms.align(work.ids, p.num_experts, case.block_m)
        return functools.partial(
            gemms.indexed, x, p, *routing, top_k=work.top_k, block_m=case.block_m, out=out, **options
        )

    def _prepare_layer(self, work: Workload) -> Callable[[], object]:
        case, experts = work.case, self._experts()
        options: dict[str, Any] = {"out": work.out}
        if case.adapters:
            adapters, terms = Adapters(experts, case.adapters, ADAPTER_RANK), work.model.adapters(case.adapters)
            for slot in range(case.adapters):
                factors: dict[str, Any] = {name: (a[slot], b[slot]) for name, (a, b) in terms.items()}
                adapters.load(slot, **factors)
            options |= {"adapters": adapters, "adapter_ids": work.adapter_ids}
        if case.start == "ids":
            return functools.partial(experts, work.x, work.ids, work.router_weights, work.expert_map, **options)
        if case.start == "logits":
            return functools.partial(MoE(Router(None, case.shape.top_k), experts), work.x, work.logits, **options)
        block = MoE(Router(work.router_matrix, case.shape.top_k), experts, work.model.shared_expert)
        return functools.partial(block, work.x, **options)


def intermediate_of(work: Workload) -> Tensor:
    """What Tetrad's layer holds between its GEMMs. An engine's call gives the same bits, and owns the workspace."""
    model, x, options = work.model, work.x, work.model.options
    biases = (options.get(name) for name in ("gate_bias", "up_bias", "down_bias"))
    columns = options["input_columns"].to(x.device) if "input_columns" in options else None
    runner, gate_up, down = pack_layer(
        LayerWeights(model.gate, model.up, model.down, *biases),
        model.activation,
        input_kind=model.shape.input_kind,
        gathered=columns is not None,
    )
    workspace = x.new_empty(runner.workspace_bytes(x.device, *work.ids.shape), dtype=torch.uint8)
    found = []
    for rows in slices.of_tokens(runner.layer, *work.ids.shape):  # each overwrites that of the one before
        tensors = LayerTensors(x[rows], gate_up, down, input_columns=columns, workspace=workspace)
        runner.run(tensors, TopK(work.ids[rows], work.router_weights[rows], work.expert_map))
        found.append(intermediate_in(workspace, runner.layer, work.ids[rows].numel(), x.dtype).clone())
    return torch.cat(found)
