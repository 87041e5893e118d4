"""A layer as a decoding model runs it: many calls in one graph, each on other experts than the last few.

An ordinary elementwise kernel follows each call and makes the next one's x, as a residual does. Its time is included.
Flushing L2 and timing one call instead would add microseconds that a model does not pay.
"""

import copy
from collections.abc import Callable

import torch

from tetrad.bench import timing
from tetrad.bench.workloads import Workload

_STEPS = 48


def workloads(first: Workload) -> list[Workload]:
    """They share x and out. Their ids go round all the experts, so that none is in L2 when its turn comes."""
    case, device = first.case, first.x.device
    tokens, top_k, experts = case.size, case.shape.top_k, case.shape.experts
    order = torch.randperm(experts, device=device, generator=torch.Generator(device).manual_seed(0), dtype=torch.int32)
    distinct_tokens = 1 if case.shared else tokens
    places = torch.arange(_STEPS * distinct_tokens * top_k, device=device) % experts
    works = [copy.copy(first) for _ in range(_STEPS)]
    for work, ids in zip(works, order[places].view(_STEPS, distinct_tokens, top_k), strict=True):
        work.route(ids.expand(tokens, -1).contiguous())
    return works


def microseconds(works: list[Workload], prepare: Callable[[Workload], Callable[[], object]]) -> float:
    """Of one step. x is left as it was."""
    x, residual = works[0].x, works[0].x.clone()
    calls = [prepare(work) for work in works]

    def all_steps() -> None:
        for work, call in zip(works, calls, strict=True):
            call()
            torch.add(residual, work.out, alpha=1e-3, out=x)

    all_steps()
    time = timing.replay_microseconds(timing.as_graph(all_steps)) / len(calls)
    x.copy_(residual)
    return time
