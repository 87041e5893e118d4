"""Checks and times cases."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tetrad.bench import check, rivals, steps, timing
from tetrad.bench.cases import Case
from tetrad.bench.floors import Floors
from tetrad.bench.ours import Tetrad
from tetrad.bench.rivals import Contender
from tetrad.bench.workloads import STAGES, Model, Workload
from tetrad.formats.inputs import FP4, FP8_INPUT
from tetrad.runtime import choice
from tetrad.runtime.options import PYTORCH
from tetrad.specs.chips import Target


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
    rival_kernel: str = ""


class Runner:
    def __init__(self, device: torch.device, method: timing.Method, against: str | None) -> None:
        self._device, self._method, self._against = device, method, against
        self._graphs = choice.choose(Target.of(device)) is not PYTORCH
        self.floors = Floors(device, method)

    def run(self, model: Model, cases: list[Case]) -> Iterator[Row]:
        ours, rival = Tetrad(model), None
        if self._against and model.shape.input_kind not in FP4 and model.has_common_formats:
            rival = rivals.build(self._against, model, cases)
        for case in cases:
            # By name: the contender, and the value of TETRAD_BACKEND that it runs under.
            entries: dict[str, tuple[Contender, str | None]] = {ours.name: (ours, None)}
            entries |= {name: (ours, name) for name in case.others if self._runs(name)}
            if rival and rival.serves(case):  # last, since it may replace the output
                entries[rival.name] = rival, None
            row = Row(case.label, {name: [] for name in entries}, dict.fromkeys(entries, 0.0))
            for stage in (case.form,) if case.form in ("layer", "dense") else STAGES:
                self._measure(Workload(model, case, stage), entries, row)
            if rival and rival.name in entries:
                row.rival_kernel = rival.kernel
            yield row

    def _runs(self, backend: str) -> bool:
        with choice.forcing(backend), contextlib.suppress(ValueError):
            return choice.choose(Target.of(self._device)) is not PYTORCH
        return False

    def _measure(self, work: Workload, entries: dict[str, tuple[Contender, str | None]], row: Row) -> None:
        fp8 = work.case.shape.input_kind is FP8_INPUT
        in_steps = steps.workloads(work) if work.case.in_steps else []
        work = in_steps[0] if in_steps else work
        for name, (contender, backend) in entries.items():
            with choice.forcing(backend):
                call = prepared = contender.prepare(work)  # `prepared` owns the buffers that a graph only points to
                if work.stage not in STAGES and self._graphs:
                    prepared()
                    call = timing.as_graph(prepared)
                work.out.fill_(torch.nan)
                call()
                error = check.own_error(work, name) if contender.name == Tetrad.name else check.rival_error(work, name)
                row.error[name] = max(row.error[name], error)
                if in_steps:
                    row.us[name].append(steps.microseconds(in_steps, contender.prepare))
                else:
                    row.us[name].append(timing.microseconds(call, self._device, self._method) / work.copies)
        repeats = len(in_steps) or work.copies
        read_us = self.floors.read_us(work.weight_bytes() * repeats) / repeats
        row.bytes += work.least_bytes()
        row.flops += work.flops()
        row.read_us += read_us
        row.floor_us += max(read_us, work.flops() / (self.floors.fp8_tflops if fp8 else self.floors.dense_tflops) / 1e6)
