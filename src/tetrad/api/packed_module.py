"""The base of modules whose buffers a cast would spoil: packed weights, indices, a router's FP32 tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class PackedModule(torch.nn.Module):
    """Its own buffers move between devices, but keep their types. `Module.type` would cast even packed bytes."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        own = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}

        def without_cast(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in own.values()):
                return fn(tensor)
            trial = fn(tensor.new_empty(0))
            return fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)

        return super()._apply(without_cast, recurse)
