"""Which backend runs on which chip: one ordered table."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from tetrad import inputs, repeats
from tetrad.backends import Backend
from tetrad.formats import FP8
from tetrad.target import CHIPS, Target, chip

MEASURED, RUN, COMPILED = "measured", "run on another chip", "compiled only"
_OWN_CHIP = "sm_90"  # the one that Tetrad's tests and benchmarks have run on


@dataclass(frozen=True)
class Entry:
    """`like` is the chip whose configuration to use, which is the target's own unless TETRAD_BACKEND names another."""

    name: str
    summary: str
    refusal: Callable[[Target, str | None], str | None]  # why it does not run there, with that input format
    load: Callable[[torch.device, Target, str, str | None], Backend]  # (device, target, like, input format)
    needs: str | None = None  # a module


def _cuda_refusal(wgmma: bool, target: Target, input_format: str | None) -> str | None:
    if wgmma and target.arch != "sm_90":
        return f"it needs a Hopper GPU (sm_90), and this is {target.arch}"
    if not (target.arch in CHIPS and target.arch.startswith("sm_")):
        return f"it needs a known NVIDIA GPU from Ampere on, and this is {target.arch}"
    takes = (None, FP8) if wgmma else (None,)
    return None if input_format in takes else f"it does not take {input_format} activations"


def _load_cuda(wgmma: bool, device: torch.device, target: Target, like: str, _: str | None) -> Backend:
    from tetrad.backends.cuda import compiler, designs

    compiler.nvrtc_version()  # says what to install, where the imports below would only fail
    from tetrad.backends.cuda.driver import Device
    from tetrad.backends.cuda.launchers import Cuda

    design = designs.WGMMA if wgmma else designs.mma(like)
    return Cuda(Device(device.index, design.compiler_arch(target.arch), design.bulk), design, target.sms)


def _triton_refusal(target: Target, input_format: str | None) -> str | None:
    if input_format == FP8:
        return f"it does not take {input_format} activations"
    if not target.arch.startswith(("sm_", "gfx", "xpu")):
        return f"it needs an NVIDIA, AMD or Intel GPU, and this is {target.arch}"
    return "it needs BF16 tensor cores (sm_80)" if target.arch.startswith("sm_") and int(target.arch[3:]) < 80 else None


def _load_triton(device: torch.device, target: Target, like: str, input_format: str | None) -> Backend:
    from tetrad.backends.triton import programs
    from tetrad.backends.triton.driver import Device
    from tetrad.backends.triton.launchers import Triton

    design, where = programs.design(like, target.arch), f"{target.name} ({target.arch})"
    if target.arch not in CHIPS:
        _warn(f"Tetrad does not know {where}, and runs its Triton backend there. Check it with `tetrad bench`.")
    if input_format is not None and input_format not in chip(target.arch).fp4_formats:
        _warn(
            f"{where} has no {input_format} instruction, so input_format emulates one. That is slower than without it."
        )
    elif input_format is not None and input_format not in design.native:
        _warn(f"On {where}, {input_format} is emulated, which is slow. Triton 3.8 and later use its instruction.")
    return Triton(Device(device.index), design)


def _load_pytorch(device: torch.device, target: Target, *_: str | None) -> Backend:
    from tetrad.backends.reference import Reference

    if device.type != "cpu":
        _warn(
            f"Tetrad runs its PyTorch backend on {target.name} ({target.arch}). That is much slower than a kernel, and "
            "cannot be captured in a CUDA graph. `tetrad info` says why."
        )
    return Reference()


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


TABLE = (
    Entry("wgmma", "CUDA, for Hopper", functools.partial(_cuda_refusal, True), functools.partial(_load_cuda, True)),
    Entry("mma", "CUDA on mma.sync", functools.partial(_cuda_refusal, False), functools.partial(_load_cuda, False)),
    Entry("triton", "Triton, for any GPU and for FP4 activations", _triton_refusal, _load_triton, needs="triton"),
    Entry("pytorch", "plain PyTorch: the same results, slowly", lambda *_: None, _load_pytorch),
)


def refusal(entry: Entry, target: Target, input_format: str | None = None) -> str | None:
    """Unlike the entry's own, it also looks at what is installed and at TETRAD_BACKEND."""
    wanted, _ = _forced(target)
    if reason := entry.refusal(target, input_format):
        return reason
    if wanted is not None and TABLE.index(entry) < TABLE.index(wanted):
        return f"TETRAD_BACKEND asks for {wanted.name}"
    return f"{entry.needs} is not installed" if entry.needs and not importlib.util.find_spec(entry.needs) else None


def choose(target: Target, input_format: str | None = None) -> Entry:
    return next(entry for entry in TABLE if refusal(entry, target, input_format) is None)


@functools.cache
def backend(device: torch.device, input_format: str | None) -> Backend:
    target = Target.of(device)
    entry, (wanted, like) = choose(target, input_format), _forced(target)
    if input_format == FP8 and target.arch != "cpu" and entry is TABLE[-1] is not wanted:
        raise ValueError(
            f"input_format 'fp8' needs the wgmma backend, but {refusal(TABLE[0], target)}. Leave it out, or set "
            "TETRAD_BACKEND=pytorch for the same results, slowly."
        )
    return entry.load(device, target, like, input_format)


def _forced(target: Target) -> tuple[Entry | None, str]:
    """TETRAD_BACKEND is NAME, or NAME:ARCH for the configuration of another chip. It does not apply to the CPU."""
    setting = os.environ.get("TETRAD_BACKEND", "").strip()
    if not setting or target.arch == "cpu":
        return None, target.arch
    name, _, like = setting.partition(":")
    entry = next((entry for entry in TABLE if entry.name == name), None)
    if entry is None or (like and (like not in CHIPS or entry.refusal(Target(like, like), None))):
        names = ", ".join(entry.name for entry in TABLE)
        raise ValueError(
            f"TETRAD_BACKEND must be one of {names}, or such as mma:sm_86 with a chip that it runs on; got {setting!r}"
        )
    reason = entry.refusal(target, None)
    if not reason and like and name != "pytorch":
        newer = name == "mma" and int(like[3:]) >= 90 > int(target.arch[3:])
        if newer or CHIPS[like].shared_kib > chip(target.arch).shared_kib:
            reason = f"{like} has instructions or shared memory that {target.arch} lacks"
    if reason or (entry.needs and not importlib.util.find_spec(entry.needs)):
        raise ValueError(f"TETRAD_BACKEND={setting} cannot run: {reason or f'{entry.needs} is not installed'}")
    return entry, like or target.arch


@contextlib.contextmanager
def forcing(setting: str | None) -> Iterator[None]:
    """TETRAD_BACKEND for a while, in all threads. None leaves it as it is."""
    before = os.environ.get("TETRAD_BACKEND", "")

    def change(value: str) -> None:
        if value != os.environ.get("TETRAD_BACKEND", ""):
            os.environ["TETRAD_BACKEND"] = value
            backend.cache_clear()
            repeats.known.clear()

    change(before if setting is None else setting)
    try:
        yield
    finally:
        change(before)


def support_table() -> list[list[str]]:
    """A heading, then for each known chip what runs there by default, and how far that has been proven."""

    def cell(arch: str, input_format: str | None) -> str:
        entry = next(entry for entry in TABLE if entry.refusal(Target(arch, arch), input_format) is None)
        if input_format in CHIPS[arch].fp4_formats:  # only an emulation of this instruction has run
            return f"{entry.name} on {CHIPS[arch].fp4_instruction}: {COMPILED}"
        return f"{entry.name}{', emulated' * bool(input_format)}: {MEASURED if arch == _OWN_CHIP else RUN}"

    rows = [
        [facts.products, arch, *(cell(arch, each) for each in (None, *inputs.FP4_FORMATS))]
        for arch, facts in CHIPS.items()
    ]
    return [["Chip", "Architecture", "BF16 and FP16", "MXFP4 x MXFP4", "NVFP4 x NVFP4"], *rows]
