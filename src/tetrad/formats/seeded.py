"""Random weights of any scheme, for the benchmark and for trials of a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tetrad.formats.base import Format, Scheme
from tetrad.formats.integer import Integer
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.formats.weight import QuantizedWeight

_GLOBAL_SCALE = 4e-5
# From scales for INT4 to a format's own, of about the same size.
_FP4_SCALES: dict[Format, Callable[[Tensor], Tensor]] = {
    MXFP4: lambda scales: (scales.float().log2() + 128).byte(),
    NVFP4: lambda scales: (scales * 4e4).to(torch.float8_e4m3fn),
}


def seeded_weight(scheme: Scheme, experts: int, n: int, k: int, generator: torch.Generator) -> QuantizedWeight:
    """Codes and zero points are uniform, and the scales of every format make values of about 0.03."""
    format, source = scheme.format, dict[str, Any](device=generator.device, generator=generator)
    codes = torch.randint(256, (experts, n, format.code_bytes(k)), dtype=torch.uint8, **source)
    scales = torch.rand(experts, n, scheme.groups(k), dtype=torch.bfloat16, **source) * 0.008 + 0.002
    zeros = torch.randint(2**format.code_bits, scales.shape, dtype=torch.uint8, **source) if scheme.zeros else None
    offsets = torch.randn(scales.shape, dtype=torch.bfloat16, **source) * 0.005 if format.has_offsets else None
    global_scale = torch.full((experts,), _GLOBAL_SCALE, device=codes.device) if format.has_global_scale else None
    if isinstance(format, Integer):
        scales = (scales / 2 ** (format.step_bits - 4)).to(scheme.scale_dtype)
    else:
        scales = _FP4_SCALES[format](scales)
    return QuantizedWeight(codes, scales, format.name, zeros, global_scale, offsets=offsets)
