"""What the launchers need of a GPU. driver.py provides it, and so does the tests' interpreter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from tetrad.backends import binaries
from tetrad.backends.triton.compiler import Program
from tetrad.backends.triton.config import Config

Argument = Tensor | int | float | None  # None is a null pointer


class Kernel(Protocol):
    digest: str  # of its binary

    def __call__(self, programs: int, /, **arguments: Argument) -> None:
        """Launches that many programs on the current stream, with every argument that is not a constant."""


@dataclass
class Gpu:
    load: Callable[[Program], Kernel]
    config: Config
    _kernels: dict[str, Kernel] = field(default_factory=dict)

    def kernel(self, program: Program) -> Kernel:
        if program.name not in self._kernels:
            self._kernels[program.name] = self.load(program)
        binaries.note(self._kernels[program.name].digest)
        return self._kernels[program.name]
