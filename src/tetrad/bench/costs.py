"""What a layer costs besides its GPU time: start-up, host time and memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from tetrad.api.experts import Experts
from tetrad.bench import cases, timing
from tetrad.bench.workloads import Workload, random_model


def measure(device: torch.device) -> dict[str, float]:
    """On the Kimi EP8 layer. Keys end in their unit."""
    with tempfile.TemporaryDirectory() as cache:
        costs = {"cold_start_s": _start_up(cache), "warm_start_s": _start_up(cache)}

    model = random_model(cases.EP8, device)
    held: list[Experts] = []
    packing = _peak_bytes(lambda: held.append(model.experts()))
    experts = held[0]
    costs["packing_extra_mib"] = (packing - experts.gate_up.nbytes - experts.down.nbytes) / 2**20

    def call_with(tokens: int) -> Callable[[], object]:
        work = Workload(model, cases.Case(cases.EP8, "layer", tokens), "layer")
        return lambda: experts(work.x, work.ids, work.router_weights)

    costs["host_us"] = _host_microseconds(call_with(1))
    costs["new_token_count_us"] = _first_call_microseconds([call_with(tokens) for tokens in range(64, 1, -1)])
    for tokens in 16384, 163840:
        call = call_with(tokens)
        costs[f"scratch_{tokens}_tokens_mib"] = (_peak_bytes(call) - tokens * cases.EP8.hidden * 2) / 2**20
        costs[f"time_{tokens}_tokens_ms"] = timing.microseconds(call, device, timing.SUSTAINED) / 1e3
    return costs


def _peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return peak - before


def _host_microseconds(call: Callable[[], object]) -> float:
    """The median over bursts of calls, each short enough that the launch queue never fills."""
    bursts = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        bursts.append((time.perf_counter() - start) * 1e4)
    return statistics.median(bursts)


def _first_call_microseconds(calls: list[Callable[[], object]]) -> float:
    """The median host time, when each is made for the first time."""
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def _start_up(cache: str) -> float:
    environment = {**os.environ, "TETRAD_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-m", __name__], env=environment))


def _time_first_calls() -> float:
    """In a new process that holds packed weights: the seconds until calls from 1 to 16384 tokens have finished."""
    model = random_model(cases.EP8, torch.device("cuda"))
    works = [Workload(model, cases.Case(cases.EP8, "layer", tokens), "layer") for tokens in (1, 64, 1024, 16384)]
    experts = model.experts()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for work in works:
        experts(work.x, work.ids, work.router_weights)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_time_first_calls())
