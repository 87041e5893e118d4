"""How a call is timed."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Method:
    name: str
    warmup_ms: int
    measure_ms: int
    statistic: str = "mean"


SUSTAINED = Method("sustained", 100, 700)  # long enough for a GPU to reach its power limit
BURST = Method("burst", 5, 40)
_REPLAYS = 41


def microseconds(call: Callable[[], object], device: torch.device, method: Method) -> float:
    """The time of a call. On a GPU: between CUDA events, with L2 flushed before each call."""
    if device.type == "cuda":
        from triton.testing import do_bench

        return float(do_bench(call, warmup=method.warmup_ms, rep=method.measure_ms, return_mode=method.statistic)) * 1e3
    call()
    start, calls = time.perf_counter(), 0
    while calls == 0 or time.perf_counter() - start < method.measure_ms / 1e3:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls * 1e6


def as_graph(call: Callable[[], object]) -> Callable[[], object]:
    """A replay of `call`, which must have run once already."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def replay_microseconds(replay: Callable[[], object]) -> float:
    """The median time of a graph's replays, one straight after another."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1e3
