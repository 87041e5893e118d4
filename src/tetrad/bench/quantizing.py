"""Quantizing activations to FP4 once per token, beside doing it once per route."""

import functools

import torch
from torch import Tensor

from tetrad.backends.triton import driver, programs
from tetrad.bench import timing
from tetrad.bench.check import WrongResultError
from tetrad.bench.floors import Floors
from tetrad.formats import inputs
from tetrad.formats.base import Encoded
from tetrad.formats.inputs.fp4 import Fp4Input

TOKENS, HIDDEN, TOP_K = 8192, 7168, 8


def measure(device: torch.device, method: timing.Method, floors: Floors) -> dict[str, dict[str, float]]:
    """By format. The per-route rows are gathered beforehand, and that is not timed."""
    x = torch.randn(TOKENS, HIDDEN, device=device, generator=torch.Generator(device).manual_seed(0)).bfloat16()
    results = {}
    for kind in inputs.FP4:
        us, size = _time(kind, method, x)
        per_route_us, _ = _time(kind, method, x.repeat_interleave(TOP_K, 0))
        results[kind.name] = {"us": us, "per_route_us": per_route_us, "bytes": size, "read_us": floors.read_us(size)}
    return results


def _time(kind: Fp4Input, method: timing.Method, x: Tensor) -> tuple[float, int]:
    """The microseconds, and the bytes read and written."""
    format, no_scale = kind.format, x.new_zeros(1, dtype=torch.float32)
    codes, token_scales = x.new_empty(len(x), HIDDEN // 2, dtype=torch.uint8), no_scale.new_empty(len(x))
    scales = codes.new_empty(len(x), HIDDEN // format.group_sizes[0])
    call = functools.partial(
        driver.DriverKernel(x.device.index, programs.quantize(format, x.dtype, HIDDEN)),
        len(x),
        x=x,
        codes=codes,
        scales=scales,
        token_scales=token_scales,
        fixed_scale=no_scale,
        sorted_ids=None,
        live_slots=None,
        routes=0,
        vectors=HIDDEN // 8,
        x_stride=HIDDEN // 8,
    )
    call()
    last_rows = Encoded(codes[-TOKENS:], scales[-TOKENS:].view(format.scale_dtypes[0]))
    values = format.dequantize(last_rows, torch.float32) * token_scales[-TOKENS:, None]
    if not torch.equal(values, kind.row_values(x[-TOKENS:], no_scale)):
        raise WrongResultError(f"tetrad is wrong on quantizing to {kind.name}")
    size = sum(each.nbytes for each in (x, codes, scales, token_scales))
    return timing.microseconds(timing.as_graph(call), x.device, method), size
