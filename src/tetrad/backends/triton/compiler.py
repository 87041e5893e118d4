"""Compiling one Triton kernel, for any chip. It needs no GPU."""

import inspect
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tetrad.backends.triton import cache
from tetrad.specs.chips import compute_capability


class Program(NamedTuple):
    """Arguments that `types` leaves out are i32. A pointer whose type ends in "!" is aligned to 16 bytes."""

    name: str
    function: triton.JITFunction
    types: dict[str, str]
    constants: dict[str, object]
    options: dict[str, object]

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function.fn).parameters)


class Binary(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    cached: bool


def gpu_target(arch: str) -> GPUTarget:
    return GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", compute_capability(arch), 32)


def build(program: Program, gpu: GPUTarget) -> Binary:
    """From the kernel cache, if it is there."""
    names = program.parameters
    types = {name: "constexpr" if name in program.constants else program.types.get(name, "i32") for name in names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if types[name].endswith("!")}
    signature = {name: kind.removesuffix("!") for name, kind in types.items()}
    source = triton.compiler.ASTSource(program.function, signature, program.constants, aligned)
    hits: list[bool] = []
    with cache.in_use(), triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        kernel = triton.compile(source, target=gpu, options={"enable_fp_fusion": True} | program.options)
    return Binary(kernel, all(hits))
