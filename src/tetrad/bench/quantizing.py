"""Quantizing activations to FP4 once per token, beside doing it once per route."""

import functools

import torch
from torch import Tensor

from tetrad import formats, inputs
from tetrad.backends.triton import programs
from tetrad.backends.triton.driver import Device
from tetrad.bench import timing
from tetrad.bench.floors import Floors
from tetrad.bench.runner import WrongResultError

TOKENS, HIDDEN, TOP_K = 8192, 7168, 8


def measure(device: torch.device, method: timing.Method, floors: Floors) -> dict[str, dict[str, float]]:
    """By format. The per-route rows are gathered beforehand, and that is not timed."""
    x = torch.randn(TOKENS, HIDDEN, device=device, generator=torch.Generator(device).manual_seed(0)).bfloat16()
    results = {}
    for format in inputs.FP4_FORMATS:
        time = functools.partial(_time, format, method)
        us, size = time(x)
        results[format] = {"us": us, "per_route_us": time(x.repeat_interleave(TOP_K, 0))[0], "bytes": size}
        results[format]["read_us"] = floors.read_us(size)
    return results


def _time(format: str, method: timing.Method, x: Tensor) -> tuple[float, int]:
    """The microseconds, and the bytes read and written."""
    launch = Device(x.device.index).load(programs.quantize(format, x.dtype, HIDDEN))
    no_scale = x.new_zeros(1, dtype=torch.float32)
    codes, row_scales = x.new_empty(len(x), HIDDEN // 2, dtype=torch.uint8), no_scale.new_empty(len(x))
    scales = codes.new_empty(len(x), HIDDEN // formats.GROUP_SIZES[format][0])
    call = functools.partial(launch, len(x), x, codes, scales, row_scales, no_scale, x, x, 0, HIDDEN // 8, HIDDEN // 8)
    call()
    stored = scales[-TOKENS:].view(formats.SCALE_DTYPES[format][0])
    values = formats.dequantize(format, codes[-TOKENS:], stored, None, torch.float32) * row_scales[-TOKENS:, None]
    if not torch.equal(values, inputs.rounded(x[-TOKENS:], format, no_scale)):
        raise WrongResultError(f"tetrad is wrong on quantizing to {format}")
    size = sum(each.nbytes for each in (x, codes, scales, row_scales))
    return timing.microseconds(timing.as_graph(call), x.device, method), size
