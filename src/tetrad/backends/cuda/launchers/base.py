"""A launcher is an operation's short chain of launches, made for one signature.

Their sizes and strides are filled in once. A call only binds its addresses to them, and launches.
"""

import threading
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torch import Tensor

from tetrad.backends.cuda.device import Gpu, Launch
from tetrad.backends.operations import LayerTensors

Tensors = TypeVar("Tensors")
Routing = TypeVar("Routing")
Out = TypeVar("Out")


class Launcher(ABC, Generic[Tensors, Routing, Out]):
    def __init__(self, gpu: Gpu, scratch_bytes: int, *launches: Launch | None) -> None:
        self._device, self._scratch_bytes = gpu.device, scratch_bytes
        self._launches = [each for each in launches if each is not None]
        self._lock = threading.Lock()  # threads share the launches' arguments

    @abstractmethod
    def _bind(self, tensors: Tensors, routing: Routing, out: Out, scratch: int, /) -> None:
        """Writes one call's addresses into the launches' arguments."""

    def __call__(self, tensors: Tensors, routing: Routing, out: Out) -> None:
        if not self._scratch_bytes:
            return self._launch(tensors, routing, out, 0)
        scratch = self._device.allocate(self._scratch_bytes)
        try:
            self._launch(tensors, routing, out, scratch)
        finally:
            self._device.free(scratch)

    def _launch(self, tensors: Tensors, routing: Routing, out: Out, scratch: int) -> None:
        with self._lock:
            self._bind(tensors, routing, out, scratch)
            self._device.launch(self._launches)


class WorkspaceLauncher(Launcher[LayerTensors, Routing, Tensor]):
    """A layer's, whose caller may supply the scratch."""

    def __call__(self, tensors: LayerTensors, routing: Routing, out: Tensor) -> None:
        if tensors.workspace is None:
            super().__call__(tensors, routing, out)
        else:
            self._launch(tensors, routing, out, tensors.workspace.data_ptr())


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
