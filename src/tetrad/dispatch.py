"""Which backend runs on which chip: one ordered table."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tetrad.backends import Backend
from tetrad.target import Target


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    refusal: Callable[[Target], str | None]  # why it does not run there
    load: Callable[[torch.device, Target], Backend]


def _load_wgmma(device: torch.device, target: Target) -> Backend:
    from tetrad.backends.cuda import compiler

    compiler.nvrtc_version()  # says what to install, where the imports below would only fail
    from tetrad.backends.cuda.driver import Device
    from tetrad.backends.cuda.launchers import Wgmma

    return Wgmma(Device(device.index), target.sms)


def _load_pytorch(device: torch.device, target: Target) -> Backend:
    from tetrad.backends.reference import Reference

    if device.type != "cpu":
        warnings.warn(
            f"Tetrad has no kernel for {target.name} ({target.arch}), and runs its PyTorch backend there. That is "
            "much slower, and cannot be captured in a CUDA graph. `tetrad info` says more.",
            RuntimeWarning,
            stacklevel=1,
        )
    return Reference()


TABLE = (
    Entry(
        "wgmma",
        "Tetrad's Hopper kernel",
        lambda target: None if target.arch == "sm_90" else f"it needs a Hopper GPU (sm_90), and this is {target.arch}",
        _load_wgmma,
    ),
    Entry("pytorch", "plain PyTorch: the same results, slowly", lambda _: None, _load_pytorch),
)


def choose(target: Target) -> Entry:
    return next(entry for entry in TABLE if entry.refusal(target) is None)


@functools.cache
def backend(device: torch.device) -> Backend:
    target = Target.of(device)
    return choose(target).load(device, target)
