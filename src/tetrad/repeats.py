"""Calls that have been checked before.

Checking arguments and sizing launches takes longer than a small layer runs. Both depend only on a call's signature,
so they are done once for all the layers of a model.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

Repeat = Callable[..., None]  # takes the tensors of a call: x first, out last

_PLAIN = Tensor, torch.nn.Parameter
_LIMIT = 4096
known: dict[Hashable, Repeat] = {}


def is_plain_eager(tensor: object) -> bool:
    """False while anything traces or intercepts operators."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and not torch._C._len_torch_dispatch_stack()


def signature(settings: Hashable, *tensors: Any) -> Hashable:
    """All that a call's checks and launches depend on, or None if it has to go through its operator."""
    if not is_plain_eager(tensors[0]):
        return None
    facts: list[object] = [settings]
    for tensor in tensors:
        if tensor is None:
            facts.append(None)
        elif type(tensor) in _PLAIN:
            facts += tensor.device, tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16
        else:
            return None
    return tuple(facts)


def remember(key: Hashable, repeat: Repeat | None) -> None:
    if repeat is not None:
        if len(known) >= _LIMIT:
            known.clear()
        known[key] = repeat
