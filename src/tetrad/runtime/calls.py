"""The one way from a public function to its launches.

A call that is like an earlier one goes straight to that one's launcher. Any other is checked first, and is then either
prepared and remembered, or handed to its operator if something traces it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tetrad.backends.operations import GemmTensors, LayerTensors
from tetrad.runtime import call_cache, gradients
from tetrad.specs.routing import GemmRouting, LayerRouting

Tensors = TypeVar("Tensors", bound=GemmTensors | LayerTensors)
Routing = TypeVar("Routing", bound=GemmRouting | LayerRouting)


@dataclass
class Operation(Generic[Tensors, Routing]):
    """A GEMM or a layer. Each function takes (tensors, routing, out)."""

    settings: Hashable  # all that the functions depend on, besides those
    check: Callable[[Tensors, Routing, Tensor | None], Tensor]  # gives `out`, which it makes if there is none
    prepare: Callable[[Tensors, Routing, Tensor], Callable[[Tensors, Routing, Tensor], None]]  # gives a launcher
    trace: Callable[[Tensors, Routing, Tensor], None]


def run(operation: Operation[Tensors, Routing], tensors: Tensors, routing: Routing, out: Tensor | None) -> Tensor:
    signature = None
    if call_cache.is_plain_eager(tensors.x):
        signature = call_cache.signature_of(operation.settings, type(routing), (*tensors, *routing, out))
    if signature is None:
        out = operation.check(tensors, routing, out)
        operation.trace(tensors, routing, out)
        return gradients.traced_with_refusing_backward(out, (*tensors, *routing)) if torch.is_grad_enabled() else out

    known = call_cache.look_up(signature)
    if known is None:
        out = operation.check(tensors, routing, out)
        known = call_cache.KnownCall(operation.prepare(tensors, routing, out), _maker_of(out, tensors.x))
        call_cache.remember(signature, known)
    elif out is None:
        out = known.new_out(tensors.x)
    known.launcher(tensors, routing, out)
    return gradients.with_refusing_backward(out, (*tensors, *routing)) if torch.is_grad_enabled() else out


def _maker_of(out: Tensor, x: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from a tensor like x to a new one like `out`. empty_like is microseconds faster, where it will do."""
    shape, dtype = tuple(out.shape), out.dtype
    if (shape, dtype) == (x.shape, x.dtype) and x.is_contiguous():
        return lambda x: torch.empty_like(x)
    return lambda x: x.new_empty(*shape, dtype=dtype)
