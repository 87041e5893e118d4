"""Loading and launching Triton's compiled kernels."""

import torch
import triton

from tetrad.backends.triton import compiler
from tetrad.backends.triton.device import Argument, Kernel


def load(device_index: int, program: compiler.Program) -> Kernel:
    with torch.accelerator.device_index(device_index):
        kernel = compiler.build(program, triton.runtime.driver.active.get_current_target()).kernel
        kernel[1, 1, 1]  # loads it now, so that no later token count waits for that
    names, constants = program.parameters, dict.fromkeys(program.constants)  # Triton wants a place for each

    def launch(programs: int, /, **arguments: Argument) -> None:
        values = constants | arguments
        with torch.accelerator.device_index(device_index):
            kernel[programs, 1, 1](*[values[name] for name in names])

    return launch
