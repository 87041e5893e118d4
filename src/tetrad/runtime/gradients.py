"""A call with out= or input_format has no gradient. So that none goes missing, it leaves a node that raises."""

import contextlib
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse() -> NoReturn:
    raise RuntimeError(
        "With out= or input_format, Tetrad's layers and GEMMs are for inference, and have no gradient. Leave those "
        "out; or to back-propagate without their share, call them under torch.no_grad(), or detach their result."
    )


def with_refusing_backward(out: Tensor, arguments: Iterable[Tensor | None]) -> Tensor:
    """`out` has just been filled from `arguments`, by a plain eager call."""
    sources = requiring_grad(arguments)
    is_reused = isinstance(out.grad_fn, _Filled._backward_cls) and not any(out is each for each in sources)
    if is_reused and not out._is_view():  # a buffer would otherwise keep the graph of every call alive
        out.detach_()
    if not sources and not out.requires_grad:
        return out
    with contextlib.suppress(RuntimeError):  # autograd lets no leaf change in place, and only some views
        return _Filled.apply(out, *sources)
    return _Filled.apply(out.detach(), out, *sources)


def traced_with_refusing_backward(out: Tensor, arguments: Iterable[Tensor | None]) -> Tensor:
    """A tracer runs a backward function once to record it, so there the refusal is an operator's."""
    sources = requiring_grad([*arguments, out])
    if not sources:
        return out
    one = _TracedOne.apply(*sources)
    return out * one if out.requires_grad else out.mul_(one)


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def requiring_grad(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: Tensor, *sources: Tensor) -> Tensor:
        context.mark_dirty(out)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        refuse()


@torch.library.custom_op("tetrad::refuse_backward", mutates_args=())
def _refuse_when_run(gradient: Tensor) -> Tensor:
    refuse()


_refuse_when_run.register_fake(torch.empty_like)


class _TracedOne(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *sources: Tensor) -> Tensor:
        context.kinds = [(source.shape, source.dtype) for source in sources]
        return sources[0].new_ones((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        never = _refuse_when_run(gradient)
        return tuple(never.to(dtype).expand(shape) for shape, dtype in context.kinds)
