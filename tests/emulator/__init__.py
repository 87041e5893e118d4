"""Runs the CUDA kernels' own source on the CPU, behind the real launchers, so that CI tests them without a GPU."""

import ctypes
import itertools
import re
import subprocess
from pathlib import Path

import torch

from tetrad.backends.cuda.launchers import Cuda

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-Og", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]
CHECKS = ["-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero", "-fsanitize-undefined-trap-on-error"]


def _expanded(files, name):
    """A file's text and all that it includes, each once."""
    names = [name]
    for each in names:
        names += [found for found in re.findall(r'#include "(.+)"', files[each]) if found not in names]
    return "".join(files[each] for each in names)


class Emulator:
    def __init__(self, folder, design, check_all):
        """CHECKS doubles a build's time. Without check_all, it is left out of other formats and activations."""
        self.design, self.check_all = design, check_all
        self.folder, self.libraries, self.allocations, self.seeds = folder, {}, {}, itertools.count()

    def backend(self, sms):
        return Cuda(self, self.design, sms)

    def allocate(self, size):
        scratch = torch.full((size,), 0xFF, dtype=torch.uint8)
        self.allocations[scratch.data_ptr()] = scratch
        return scratch.data_ptr()

    def free(self, address):
        del self.allocations[address]

    def prepare(self, *programs):
        self.libraries |= {each.name: self.build(each) for each in programs if each.name not in self.libraries}

    def load(self, program, name, shared_bytes=0, cluster=1):
        self.prepare(program)
        kernel = getattr(self.libraries[program.name], f"run_{name}")

        def launch(blocks, threads, argument):
            assert blocks > 0 and blocks % cluster == 0 and cluster <= 8 and threads % 32 == 0 and 0 < threads <= 1024
            for _ in range(1 + (cluster > 1)):  # the second time, each block finds what the others write
                assert kernel(blocks, threads, cluster, next(self.seeds), argument), f"{name} deadlocked"

        return launch

    def build(self, program):
        files = dict(program.headers) | {name: (HERE / name).read_text() for name in ("ptx.cuh", "cuda.h")}
        files |= {"wgmma.cuh": "", "main.cpp": program.source}
        kernels = r"__global__ .*\) (\w+)\(const (?:__grid_constant__ )?(\w+) args"
        for name, struct in re.findall(kernels, _expanded(files, "main.cpp")):
            files["main.cpp"] += (
                f'extern "C" int run_{name}(int blocks, int threads, int cluster, unsigned seed, const {struct}* args) '
                f"{{ static const {struct}* given; given = args; "
                f"return emulator::run(blocks, threads, cluster, seed, [] {{ {name}(*given); }}); }}\n"
            )
        for name, text in files.items():
            (self.folder / name).write_text(text)
        library = self.folder / f"{program.name}.so"
        checked = self.check_all or re.match("routing|quantize|(gemm|dense|layer_silu)_int4_g32_bf16", program.name)
        subprocess.run(
            ["g++", *FLAGS, *(CHECKS if checked else ()), "main.cpp", "-o", library], cwd=self.folder, check=True
        )
        return ctypes.CDLL(str(library))
