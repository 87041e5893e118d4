"""Checks and times cases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from tetrad import dispatch
from tetrad.bench import timing
from tetrad.bench.cases import Case
from tetrad.bench.floors import Floors
from tetrad.bench.ours import Tetrad
from tetrad.bench.workloads import STAGES, Model, Workload, worst_row_error
from tetrad.target import Target

GEMM_TOLERANCE = 6e-3
LAYER_TOLERANCE = 1.2e-2


class WrongResultError(RuntimeError):
    pass


class Contender(Protocol):
    name: str

    def prepare(self, work: Workload) -> Callable[[], object]: ...


@dataclass
class Row:
    """One case. Lists have an entry per timed call: gate_up and down, or the whole layer, or a dense matrix."""

    case: str
    us: dict[str, list[float]]  # by contender
    error: dict[str, float]  # of the worst row, by contender
    bytes: int = 0
    flops: int = 0
    read_us: float = 0
    floor_us: float = 0


class Runner:
    def __init__(self, device: torch.device, method: timing.Method, against: str | None) -> None:
        self._device, self._method, self._against = device, method, against
        self._graphs = dispatch.choose(Target.of(device)).name != "pytorch"
        self.floors = Floors(device, method)

    def run(self, model: Model, cases: list[Case]) -> Iterator[Row]:
        contenders: list[Contender] = [Tetrad(model)]
        if self._against:
            from tetrad.bench.humming import Humming

            contenders.append(Humming(model, cases))
        for case in cases:
            row = Row(case.label, {each.name: [] for each in contenders}, {each.name: 0 for each in contenders})
            for stage in (case.form,) if case.form in ("layer", "dense") else STAGES:
                self._measure(Workload(model, case, stage), contenders, row)
            yield row

    def _measure(self, work: Workload, contenders: list[Contender], row: Row) -> None:
        expected, whole = work.expected(), work.stage == "layer"
        tolerance = LAYER_TOLERANCE if whole else GEMM_TOLERANCE
        for contender in contenders:
            call = prepared = contender.prepare(work)  # `prepared` owns the buffers that a graph only points to
            if work.stage not in STAGES and self._graphs:
                prepared()
                call = timing.as_graph(prepared)
            work.out.fill_(torch.nan)
            call()
            error = worst_row_error(work.out, expected)
            # A rival is only checked for being driven correctly: its own rounding is its own affair.
            if not error <= (tolerance if contender.name == Tetrad.name else 0.05):
                raise WrongResultError(
                    f"{contender.name} is wrong on {row.case} ({work.stage}): a row is off by {error:.2g}"
                )
            row.error[contender.name] = max(row.error[contender.name], error)
            row.us[contender.name].append(timing.microseconds(call, self._device, self._method) / work.copies)
        read_us = self.floors.read_us(work.weight_bytes() * work.copies) / work.copies
        row.bytes += work.least_bytes()
        row.flops += work.flops()
        row.read_us += read_us
        row.floor_us += max(read_us, work.flops() / self.floors.dense_tflops / 1e6)
