"""Runs the CUDA kernels' own source on the CPU, behind the real launchers, so that CI tests them without a GPU."""

import ctypes
import itertools
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from tetrad.backends import binaries
from tetrad.backends.cuda.backend import CudaBackend
from tetrad.backends.cuda.device import Gpu, LaunchShape

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-Og", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]
CHECKS = ["-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero", "-fsanitize-undefined-trap-on-error"]
ALWAYS_CHECKED = "gemm_int4_g32_bf16", "dense_int4_g32_bf16", "layer_silu_int4_g32_bf16"


def _expanded(files, name):
    """A file's text and all that it includes, each once."""
    names = [name]
    for each in names:
        names += [found for found in re.findall(r'#include "(.+)"', files[each]) if found not in names]
    return "".join(files[each] for each in names)


class Launch(NamedTuple):
    name: str
    function: Callable
    shape: LaunchShape
    arguments: ctypes.Structure


class Emulator:
    """A Device. CHECKS doubles a build's time, so without check_all only the small kernels and INT4's get them."""

    def __init__(self, folder, config, check_all):
        self.folder, self.config, self.check_all = folder, config, check_all
        self.libraries, self.allocations, self.seeds = {}, {}, itertools.count()

    def backend(self, sms):
        return CudaBackend(Gpu(self, self.config, sms))

    def allocate(self, size):
        scratch = torch.full((size,), 0xFF, dtype=torch.uint8)
        self.allocations[scratch.data_ptr()] = scratch
        return scratch.data_ptr()

    def free(self, address):
        del self.allocations[address]

    def load(self, *programs):
        """Only a program that is launched is built: a layer loads several, and each takes seconds."""

    def prepare(self, program, kernel, shape, arguments):
        assert shape.blocks > 0 and shape.blocks % shape.cluster == 0 and shape.cluster <= 8
        assert shape.threads % 32 == 0 and 0 < shape.threads <= 1024
        if program.name not in self.libraries:
            self.libraries[program.name] = self.build(program)
        binaries.note(binaries.digest(repr(program).encode()))
        return Launch(kernel, getattr(self.libraries[program.name], f"run_{kernel}"), shape, arguments)

    def launch(self, launches):
        for name, function, shape, arguments in launches:
            for _ in range(2 if shape.cluster > 1 else 1):  # the second time, each block finds what the others write
                ended = function(shape.blocks, shape.threads, shape.cluster, next(self.seeds), ctypes.byref(arguments))
                assert ended, f"{name} deadlocked"

    def build(self, program):
        files = {name: '#include "ptx.h"' if name.startswith("ptx/") else text for name, text in program.headers}
        files |= {name: (HERE / name).read_text() for name in ("ptx.h", "cuda.h")}
        files["main.cpp"] = '#include "cuda.h"\n' + program.source
        kernels = r"__global__ .* tetrad_(\w+)\(const (?:__grid_constant__ )?(\w+) args"
        for name, struct in re.findall(kernels, _expanded(files, "main.cpp")):
            files["main.cpp"] += (
                f'extern "C" int run_{name}(int blocks, int threads, int cluster, unsigned seed, const {struct}* args) '
                f"{{ static const {struct}* given; given = args; "
                f"return emulator::run(blocks, threads, cluster, seed, [] {{ tetrad_{name}(*given); }}); }}\n"
            )
        for name, text in files.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(text)
        library = self.folder / f"{program.name}.so"
        checked = self.check_all or program.name.startswith(("routing", "quantize", *ALWAYS_CHECKED))
        command = ["g++", *FLAGS, *(CHECKS if checked else ()), "-I.", "main.cpp", "-o", library]
        subprocess.run(command, cwd=self.folder, check=True)
        return ctypes.CDLL(str(library))
