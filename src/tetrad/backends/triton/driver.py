"""Loading and launching Triton's compiled kernels, on one device and its current stream."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from tetrad.backends.triton import programs
from tetrad.backends.triton.programs import Program

# (programs, *the kernel's arguments before its constants)
Launch = Callable[..., None]


class Device:
    def __init__(self, index: int) -> None:
        self._index = index

    def load(self, program: Program) -> Launch:
        with torch.accelerator.device_index(self._index):
            kernel = programs.build(program, triton.runtime.driver.active.get_current_target()).kernel
            kernel[1, 1, 1]  # loads it now, so that no later token count waits for that
        placeholders = [None] * len(program.constants)

        def launch(count: int, *arguments: Any) -> None:
            with torch.accelerator.device_index(self._index):
                kernel[count, 1, 1](*arguments, *placeholders)

        return launch
