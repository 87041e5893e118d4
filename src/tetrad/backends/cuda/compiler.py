"""CUDA source to cubin, through NVRTC and the disk cache. Needs no GPU, toolkit or host compiler."""

import hashlib
import json
import warnings
from dataclasses import dataclass
from typing import Any

from tetrad.backends import kernel_cache

KERNEL_PREFIX = "tetrad_"  # of each kernel's name, for profilers. Launchers leave it out.
# NVRTC knows these from 12.9 on. A cubin also runs on the later chips of its family.
_FAMILY_BASES = {"sm_103": "sm_100", "sm_121": "sm_120"}


class CompileError(RuntimeError):
    """NVRTC is missing, or it refused the source; then the message holds its log."""


@dataclass(frozen=True)
class Program:
    """One translation unit and the headers it may include, as (name, text) pairs."""

    name: str
    source: str
    headers: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str  # includes ptxas's report of registers and spills
    cached: bool


def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise CompileError(
            "NVRTC was not found. CUDA builds of torch 2.11 and later bring it; "
            f"beside any other build, install Tetrad with its [compile] extra. ({error})"
        ) from error
    return major, minor


def build(program: Program, arch: str) -> Binary:
    """The program's binary for an NVRTC architecture such as "sm_90a", from the cache if it is there."""
    version = nvrtc_version()
    if version < (12, 9):
        arch = _FAMILY_BASES.get(arch, arch)
    options = [f"--gpu-architecture={arch}", "--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v"]
    if version >= (12, 4):
        options.append("--minimal")  # leaves out textures and the device runtime, which take time to parse
    if version >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit in it has no log
    key = hashlib.sha256(json.dumps([version, options, program.source, program.headers]).encode()).hexdigest()
    entry = f"{program.name}-{arch}-{key[:32]}.bin"
    if (stored := kernel_cache.read(entry)) is not None:
        log, cubin = stored.split(b"\0", 1)
        binary = Binary(cubin, log.decode(), cached=True)
    else:
        binary = _compile(program, options)
        kernel_cache.write(entry, binary.log.encode() + b"\0" + binary.cubin)
    if "instructions are serialized" in binary.log:
        problem = f"NVRTC {version[0]}.{version[1]} serialises the wgmma instructions of {program.name}"
        warnings.warn(f"{problem}, which is slow. Tetrad's speed is measured with 13.0.", RuntimeWarning, stacklevel=1)
    return binary


def _compile(program: Program, options: list[str]) -> Binary:
    from cuda.bindings import nvrtc

    names = [name.encode() for name, _ in program.headers]
    texts = [text.encode() for _, text in program.headers]
    source, name = program.source.encode(), f"{program.name}.cu".encode()
    status, handle = nvrtc.nvrtcCreateProgram(source, name, len(names), texts, names)
    if status:
        raise CompileError(f"NVRTC could not open {program.name}: {status.name}")

    def fetch(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(get_size(handle)[1])
        get(handle, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).replace(b"\0", b"").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC failed on {program.name} ({status.name}):\n{log}")
        return Binary(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log, cached=False)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
