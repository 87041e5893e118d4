"""Scales as the kernel wants them, and back. kernels/decode.cuh is the other half.

The kernel reads a code as a tiny float, so scales are stored as large as their type allows: each row's are shifted
until the largest is in the top binade. The shift is the row's *factor*, which the kernel applies to its FP32 sums.
NVFP4's scales span too little to need one. A whole-row scale is itself the factor.
The block order keeps scales as they are, for instructions that read them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tetrad import formats
from tetrad.formats import INT4, MXFP4, NVFP4, WHOLE_ROW, Scheme

_TOP_EXPONENT = {torch.bfloat16: 127, torch.float16: 15}
_LARGEST_SCALE = 2.0**122  # of INT4; from here on the factor overflows FP32
LARGEST_GLOBAL_SCALE = 2.0**121

# A decoded weight must be a multiple of its type's smallest step. So a scale must be a multiple of its row's largest
# binade times 2^-bits.
_EXACT_BITS = {INT4: {torch.bfloat16: 127, torch.float16: 35}, MXFP4: {torch.bfloat16: 133, torch.float16: 24}}

# An NVFP4 scale is stored as the 8 bits after the sign of this multiple of it in FP16, where none is subnormal.
_NVFP4_MULTIPLE = 128


def faults(
    scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> Iterator[tuple[Tensor, str, torch.dtype | None]]:
    """(where [E, N, ...], what is wrong there, the activation type that it rules out or None for both)."""
    values = formats.scale_values(scheme.format, scales)
    yield ~values.isfinite(), "scales of expert {} hold a NaN or an infinity", None
    if zeros is not None:
        yield zeros > 15, "zeros of expert {} exceed 15", None
    if scheme.format == INT4:
        yield values.abs() >= _LARGEST_SCALE, "scales of expert {} reach 2^122, which is too large to decode", None
    if scheme.format == NVFP4 or scheme.group == WHOLE_ROW or scheme.blocks:
        return
    relative = values * formats.power_of_two(-_exponents(values))
    for dtype, bits in _EXACT_BITS[scheme.format].items():
        if (inexact := (relative * 2.0**bits).frac() != 0).any():
            inexact &= ~formats.all_zero_groups(scheme.format, codes, scales.shape[-1], zeros)
            problem = f"scales of expert {{}} span too wide a range in one row to decode exactly to {dtype}"
            yield inexact, problem, dtype if dtype == torch.float16 else None


def _exponents(values: Tensor) -> Tensor:
    """Of each row's largest binade: [E, N, 1]."""
    return (torch.frexp(values.abs().amax(-1, keepdim=True)).exponent - 1).clamp(min=-126)


def to_stored(scheme: Scheme, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes of the same values, the stored scales [E, N, groups or 0], and the factors' bytes [E, N, 0 to 2]."""
    if scheme.group == WHOLE_ROW:
        return codes, scales[..., :0], scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    values = formats.scale_values(scheme.format, scales)
    if scheme.format == NVFP4:  # a stored scale is positive: a sign or a zero goes into the codes
        flips, kept = (values < 0).to(torch.uint8) * 0x88, (values != 0).to(torch.uint8) * 0xFF
        codes = ((codes.unflatten(-1, (-1, 8)) ^ flips[..., None]) & kept[..., None]).flatten(-2)
        stored = ((values.abs() * _NVFP4_MULTIPLE).half().view(torch.int16) >> 7).to(torch.uint8)
        return codes, scales.view(torch.uint8) & 0x7F if scheme.blocks else stored, stored[..., :0]
    if scheme.blocks:
        return codes, scales, scales[..., :0]
    exponents = _exponents(values)
    if scheme.format == MXFP4:
        stored = (scales + (127 - exponents)).to(torch.uint8)
    else:
        stored = (values * formats.power_of_two(_TOP_EXPONENT[scales.dtype] - exponents)).to(scales.dtype)
    return codes, stored, (exponents + 127).to(torch.uint8)


def from_stored(scheme: Scheme, stored: Tensor, factors: Tensor) -> Tensor:
    """The scales that go with to_stored's codes."""
    if scheme.group == WHOLE_ROW:
        return factors.view(scheme.scale_dtype)
    if scheme.blocks:
        return stored.view(scheme.scale_dtype)
    if scheme.format == NVFP4:
        return ((stored.short() << 7).view(torch.float16) / _NVFP4_MULTIPLE).to(torch.float8_e4m3fn)
    exponents = factors.int() - 127
    if scheme.format == MXFP4:
        return (stored + (exponents - 127)).to(torch.uint8)
    return (stored * formats.power_of_two(exponents - _TOP_EXPONENT[stored.dtype])).to(stored.dtype)


def in_fp8(scheme: Scheme, values: Tensor, scales: Tensor) -> Tensor:
    """Exact weights [E, N, K] -> those that meet FP8 activations. Only INT4 in groups is rounded again."""
    if scheme.format != INT4 or scheme.group == WHOLE_ROW:
        return values
    factors = formats.power_of_two(_exponents(scales.float()) - 3).to(values.dtype)
    return (values / factors).half().to(torch.float8_e4m3fn).to(values.dtype) * factors
