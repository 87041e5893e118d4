"""Loading and launching Triton's compiled kernels."""

import torch
import triton

from tetrad.backends import binaries
from tetrad.backends.triton import cache, compiler
from tetrad.backends.triton.device import Argument


class DriverKernel:
    def __init__(self, device_index: int, program: compiler.Program) -> None:
        with torch.accelerator.device_index(device_index), cache.in_use():  # Triton also compiles its host code
            self._kernel = compiler.build(program, triton.runtime.driver.active.get_current_target()).kernel
            self._kernel[1, 1, 1]  # loads it now, so that no later token count waits for that
        self.digest = binaries.digest(self._kernel.kernel)
        self._device_index, self._names = device_index, program.parameters
        self._constants = dict.fromkeys(program.constants)  # Triton wants a place for each

    def __call__(self, programs: int, /, **arguments: Argument) -> None:
        values = self._constants | arguments
        with torch.accelerator.device_index(self._device_index):
            self._kernel[programs, 1, 1](*[values[name] for name in self._names])
