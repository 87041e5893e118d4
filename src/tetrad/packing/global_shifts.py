"""Moving a power of two from a matrix's global scale into its groups' scales. That changes no value.

A format with a global scale has no row scales. Its FP8 decode needs the largest scale near the top of its type, or
the weights would fall below E4M3. Most writers leave it there, but a rank's share or a file without a global scale
need not.
"""

import torch
from torch import Tensor

from tetrad.formats.base import Order, Scheme
from tetrad.formats.bits import FP32_BIAS, power_of_two
from tetrad.formats.slices import parts, stacked
from tetrad.formats.weight import QuantizedWeight


def exponents(w: QuantizedWeight, scheme: Scheme) -> Tensor:
    """For each expert, the most that leaves its scales within their type and its global scale normal."""
    assert w.global_scale is not None
    scales, top = stacked(w.scales), torch.finfo(w.scales.dtype).max
    largest = scales.new_zeros(len(scales), dtype=torch.float32)
    if scheme.order is not Order.FRAGMENTS:
        return largest.int()
    for part in parts(len(scales), *w.shape[-2:]):
        own = scheme.format.scale_values(scales[part]).abs().amax((1, 2))
        largest[part.experts] = torch.maximum(largest[part.experts], own)
    room_above = torch.frexp(top / torch.where(largest > 0, largest, top)).exponent - 1
    room_below = torch.frexp(w.global_scale.reshape(-1).to(largest.device)).exponent - 1 + (FP32_BIAS - 1)
    return torch.minimum(room_above, room_below).clamp(min=0)


def shifted(values: Tensor, exponents: Tensor) -> Tensor:
    """[E, ...] times 2^exponents, in its own type."""
    factors = power_of_two(exponents.to(values.device)).float()
    return (values.float() * factors.view(-1, *[1] * (values.ndim - 1))).to(values.dtype)
