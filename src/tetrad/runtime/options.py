"""The backends in order of preference: where each runs, and how it is loaded."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from tetrad.backends.operations import Backend
from tetrad.backends.unfused import UnfusedBackend
from tetrad.formats.inputs import FP4, FP8_INPUT, UNQUANTIZED, InputKind
from tetrad.specs.chips import CHIPS, Target, chip, compute_capability

if TYPE_CHECKING:
    from tetrad.backends.cuda.config import Config
    from tetrad.backends.triton.device import Gpu as TritonGpu


class Request(NamedTuple):
    device: torch.device
    target: Target
    input_kind: InputKind
    configured_for: str  # an architecture: the target's own, unless TETRAD_BACKEND names another


class BackendOption(NamedTuple):
    name: str
    summary: str
    input_kinds: tuple[InputKind, ...]
    chip_refusal: Callable[[str], str | None]  # why it does not run on an architecture
    load: Callable[[Request], Backend]
    needs: str | None = None  # a module

    def missing_module(self) -> str | None:
        return f"{self.needs} is not installed" if self.needs and not importlib.util.find_spec(self.needs) else None


def _wgmma_refusal(arch: str) -> str | None:
    return None if arch == "sm_90" else f"it needs a Hopper GPU (sm_90), and this is {arch}"


def _mma_refusal(arch: str) -> str | None:
    if arch in CHIPS and arch.startswith("sm_"):
        return None
    return f"it needs a known NVIDIA GPU from Ampere on, and this is {arch}"


def _triton_refusal(arch: str) -> str | None:
    if not arch.startswith(("sm_", "gfx", "xpu")):
        return f"it needs an NVIDIA, AMD or Intel GPU, and this is {arch}"
    return "it needs BF16 tensor cores (sm_80)" if arch.startswith("sm_") and compute_capability(arch) < 80 else None


def _load_wgmma(request: Request) -> Backend:
    from tetrad.backends.cuda.config import WGMMA_CONFIG

    return _load_cuda(request, WGMMA_CONFIG)


def _load_mma(request: Request) -> Backend:
    from tetrad.backends.cuda.config import mma_config

    return _load_cuda(request, mma_config(request.configured_for))


def _load_cuda(request: Request, config: "Config") -> Backend:
    from tetrad.backends.cuda import compiler

    compiler.nvrtc_version()  # says what to install, where the imports below would only fail
    from tetrad.backends.cuda.backend import CudaBackend
    from tetrad.backends.cuda.device import Gpu
    from tetrad.backends.cuda.driver import DriverDevice

    device = DriverDevice(request.device.index, config.compiler_arch(request.target.arch), overlap=config.bulk)
    return CudaBackend(Gpu(device, config, request.target.sms))


def _load_triton(request: Request) -> Backend:
    from tetrad.backends.triton.backend import TritonBackend

    return TritonBackend(_triton_gpu(request))


def _triton_gpu(request: Request) -> "TritonGpu":
    from tetrad.backends.triton import driver
    from tetrad.backends.triton.config import config_for
    from tetrad.backends.triton.device import Gpu

    target, fp4 = request.target, request.input_kind.name
    config, where = config_for(request.configured_for, target.arch), f"{target.name} ({target.arch})"
    if target.arch not in CHIPS:
        _warn(f"Tetrad does not know {where}, and runs its Triton backend there. Check it with `tetrad bench`.")
    if fp4 is not None and fp4 not in chip(target.arch).fp4_formats:
        _warn(f"{where} has no {fp4} instruction, so input_format emulates one. That is slower than without it.")
    elif fp4 is not None and fp4 not in config.native_formats:
        _warn(f"On {where}, {fp4} is emulated, which is slow. Triton 3.8 and later use its instruction.")
    return Gpu(functools.partial(driver.DriverKernel, request.device.index), config)


def load_unfused(option: BackendOption, request: Request) -> UnfusedBackend:
    """`option` is TRITON or PYTORCH."""
    if option is TRITON:
        from tetrad.backends.triton.unfused import TritonUnfused

        return TritonUnfused(_triton_gpu(request))
    from tetrad.backends.reference.unfused import ReferenceUnfused

    if request.device.type != "cpu":
        _warn(
            f"Without its Triton backend, Tetrad computes gradients and adapters in PyTorch on {request.target.name}. "
            "That is much slower, and cannot be captured in a CUDA graph. `tetrad info` says why."
        )
    return ReferenceUnfused()


def _load_pytorch(request: Request) -> Backend:
    from tetrad.backends.reference.backend import ReferenceBackend

    if request.device.type != "cpu":
        _warn(
            f"Tetrad runs its PyTorch backend on {request.target.name} ({request.target.arch}). That is much slower "
            "than a kernel, and cannot be captured in a CUDA graph. `tetrad info` says why."
        )
    return ReferenceBackend()


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


WGMMA = BackendOption("wgmma", "CUDA, for Hopper", (UNQUANTIZED, FP8_INPUT), _wgmma_refusal, _load_wgmma)
MMA = BackendOption("mma", "CUDA on mma.sync", (UNQUANTIZED, FP8_INPUT), _mma_refusal, _load_mma)
TRITON = BackendOption(
    "triton",
    "Triton, for any GPU and for FP4 activations",
    (UNQUANTIZED, *FP4),
    _triton_refusal,
    _load_triton,
    "triton",
)
PYTORCH = BackendOption(
    "pytorch", "plain PyTorch: the same results, slowly", (UNQUANTIZED, *FP4, FP8_INPUT), lambda _: None, _load_pytorch
)
OPTIONS = WGMMA, MMA, TRITON, PYTORCH
