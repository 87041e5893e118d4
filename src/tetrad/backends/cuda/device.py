"""What the launchers need of a GPU. driver.py provides it, and so does the tests' emulator."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.config import Config


class LaunchShape(NamedTuple):
    blocks: int
    threads: int  # in each
    shared_bytes: int = 0  # of dynamic shared memory
    cluster: int = 1  # blocks in each


class Launch(Protocol):
    """A kernel with its shape and its one argument. Each time it is launched, that has its fields of the moment."""

    arguments: ctypes.Structure


class Device(Protocol):
    def load(self, *programs: Program) -> None:
        """Compiles them side by side, unless they are loaded already."""

    def prepare(self, program: Program, kernel: str, shape: LaunchShape, arguments: ctypes.Structure) -> Launch:
        """The kernel must call wait_for_previous_kernel itself."""

    def launch(self, launches: Sequence[Launch]) -> None:
        """In order, on the current stream. No other thread may be using one of them."""

    def allocate(self, size: int) -> int:
        """The address of scratch for the current stream."""

    def free(self, address: int) -> None:
        """Work that is already on the stream may still use it."""


@dataclass
class Gpu:
    device: Device
    config: Config
    sms: int
