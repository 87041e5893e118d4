"""The one way from a public function to its launches.

A call that is like an earlier one goes straight to that one's launcher. Any other is checked first, and is then either
prepared and remembered, or handed to its operator if something traces it. A call that needs a gradient goes to an
operator that has one.
"""

from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from tetrad.backends.operations import GemmTensors, LayerTensors
from tetrad.runtime import call_cache, gradients
from tetrad.specs.routing import GemmRouting, LayerRouting
from tetrad.specs.selection import Logits

Tensors = TypeVar("Tensors", bound=GemmTensors | LayerTensors)
Routing = TypeVar("Routing", bound=GemmRouting | LayerRouting | Logits)
_Tensors = TypeVar("_Tensors", contravariant=True)
_Routing = TypeVar("_Routing", contravariant=True)


class Operation(Protocol[_Tensors, _Routing]):
    """A GEMM or a layer."""

    @property
    def settings(self) -> Hashable:
        """All that its methods depend on, besides their arguments."""

    def check(self, tensors: _Tensors, routing: _Routing, out: Tensor | None) -> Tensor:
        """Gives `out`, which it makes if there is none."""

    def prepare(
        self, tensors: _Tensors, routing: _Routing, out: Tensor
    ) -> Callable[[_Tensors, _Routing, Tensor], None]:
        """Gives a launcher."""

    def trace(self, tensors: _Tensors, routing: _Routing, out: Tensor) -> None: ...

    def with_gradient(self, tensors: _Tensors, routing: _Routing) -> Tensor | None:
        """Makes a checked call, if it can have a gradient."""


def run(operation: Operation[Tensors, Routing], tensors: Tensors, routing: Routing, out: Tensor | None) -> Tensor:
    signature, given_out = None, out
    if call_cache.is_plain_eager(tensors.x):
        signature = call_cache.signature_of(operation.settings, type(routing), (*tensors, *routing, out))
    if signature is None:
        return _run_traced(operation, tensors, routing, out)

    known = call_cache.look_up(signature)
    if known is None:
        out = operation.check(tensors, routing, out)
        requires_grad = bool(gradients.requiring_grad((*tensors, *routing, out)))
        known = call_cache.KnownCall(operation.prepare(tensors, routing, out), _maker_of(out, tensors.x), requires_grad)
        call_cache.remember(signature, known)
    needs_gradient = known.requires_grad and torch.is_grad_enabled()
    if needs_gradient and given_out is None and (y := operation.with_gradient(tensors, routing)) is not None:
        return y
    if out is None:
        out = known.new_out(tensors.x)
    known.launcher(tensors, routing, out)
    return gradients.with_refusing_backward(out, (*tensors, *routing)) if needs_gradient else out


def _run_traced(
    operation: Operation[Tensors, Routing], tensors: Tensors, routing: Routing, given_out: Tensor | None
) -> Tensor:
    out = operation.check(tensors, routing, given_out)
    needs_gradient = torch.is_grad_enabled() and len(gradients.requiring_grad((*tensors, *routing, out))) > 0
    if needs_gradient and given_out is None and (y := operation.with_gradient(tensors, routing)) is not None:
        return y
    operation.trace(tensors, routing, out)
    return gradients.traced_with_refusing_backward(out, (*tensors, *routing)) if needs_gradient else out


def _maker_of(out: Tensor, x: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from a tensor like x to a new one like `out`. empty_like is microseconds faster, where it will do."""
    shape, dtype = tuple(out.shape), out.dtype
    if (shape, dtype) == (x.shape, x.dtype) and x.is_contiguous():
        return lambda x: torch.empty_like(x)
    return lambda x: x.new_empty(*shape, dtype=dtype)
