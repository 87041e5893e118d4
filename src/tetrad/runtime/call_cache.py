"""The calls that have been made before.

Checking arguments and sizing launches takes longer than a small layer runs. Both depend only on a call's signature,
so they are done once for all the layers of a model.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_PLAIN_TYPES = Tensor, torch.nn.Parameter
_MAX_CALLS = 4096


class KnownCall(NamedTuple):
    launcher: Callable[..., None]
    new_out: Callable[[Tensor], Tensor]  # from x
    requires_grad: bool  # some argument does


_known: dict[Hashable, KnownCall] = {}
look_up = _known.get
forget_all = _known.clear


def remember(signature: Hashable, call: KnownCall) -> None:
    if len(_known) >= _MAX_CALLS:
        forget_all()
    _known[signature] = call


def is_plain_eager(x: object) -> bool:
    """False while anything traces or intercepts operators."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and not torch._C._len_torch_dispatch_stack()


def signature_of(settings: Hashable, form: type, tensors: Iterable[Tensor | None]) -> Hashable:
    """All that a call's checks and launches depend on, or None if some argument is not an ordinary tensor."""
    signature: list[Hashable] = [settings, form]
    for tensor in tensors:
        if tensor is None:
            signature.append(None)
        elif type(tensor) in _PLAIN_TYPES:
            alignment = tensor.data_ptr() % 16
            signature += tensor.device, tensor.shape, tensor.stride(), tensor.dtype, alignment, tensor.requires_grad
        else:
            return None
    return tuple(signature)
