"""Tetrad's side of the benchmark, through its public API."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tetrad.api import gemms
from tetrad.bench.workloads import Model, Workload
from tetrad.packing.weight import pack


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
            return functools.partial(self._experts(), x, work.ids, work.router_weights, work.expert_map, out)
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
