"""Where an engine's GPU time goes, from a trace of its profiler."""

import collections
import gzip
import json
from pathlib import Path

IDLE = "(no kernel)"
_ON_THE_GPU = "kernel", "gpu_memcpy", "gpu_memset"
_NAME_LENGTH = 80


def profiler_option(traces: Path) -> str:
    settings = {
        "profiler": "torch",
        "torch_profiler_dir": str(traces),
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return f"--profiler-config={json.dumps(settings)}"


def of_trace(trace: Path, is_decoding: bool) -> dict[str, float]:
    """Each kernel's share of the time, the largest first. Where kernels overlap, the first to end gets that time."""
    with gzip.open(trace) as file:
        events = [each for each in json.load(file)["traceEvents"] if each.get("cat") in _ON_THE_GPU]
    events.sort(key=lambda each: each["ts"] + each["dur"])
    if is_decoding:  # the first steps are prefill, and the last have fewer requests
        events = events[len(events) // 3 : 2 * len(events) // 3]
    times: collections.defaultdict[str, float] = collections.defaultdict(float)
    now = min((each["ts"] for each in events), default=0)
    for each in events:
        start, end = max(each["ts"], now), each["ts"] + each["dur"]
        times[IDLE] += start - now
        times[each["name"][:_NAME_LENGTH]] += end - start
        now = end
    total = sum(times.values())
    return {name: times[name] / total for name in sorted(times, key=times.__getitem__, reverse=True)}
