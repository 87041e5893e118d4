"""Which backend runs: the first that fits the chip, the input, what is installed, and TETRAD_BACKEND."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tetrad.backends.operations import Backend
from tetrad.backends.unfused import UnfusedBackend
from tetrad.formats.inputs import FP8_INPUT, UNQUANTIZED, InputKind
from tetrad.runtime import call_cache
from tetrad.runtime.first_use import TriedBackend, TriedUnfused
from tetrad.runtime.options import MMA, OPTIONS, PYTORCH, TRITON, WGMMA, BackendOption, Request, load_unfused
from tetrad.specs.chips import CHIPS, MEASURED_ARCH, Target, chip, compute_capability

_FIRST_WITH_FP8 = 89


class _Forced(NamedTuple):
    option: BackendOption | None
    configured_for: str


def refusal(option: BackendOption, target: Target, input_kind: InputKind = UNQUANTIZED) -> str | None:
    """Why it would not run there."""
    wanted, configured_for = _forced(target)
    if reason := option.chip_refusal(target.arch):
        return reason
    if input_kind not in option.input_kinds:
        return f"it does not take {input_kind.name} activations"
    if option is MMA and input_kind is FP8_INPUT and not _mma_takes_fp8(target.arch, configured_for):
        return f"mma.sync has no FP8 on {target.arch}"
    if wanted is not None and OPTIONS.index(option) < OPTIONS.index(wanted):
        return f"TETRAD_BACKEND asks for {wanted.name}"
    return option.missing_module()


def _mma_takes_fp8(arch: str, configured_for: str) -> bool:
    """Any later chip can check the kernels of one that has the instruction."""
    return chip(configured_for).fp8_in_mma_sync and compute_capability(arch) >= _FIRST_WITH_FP8


def choose(target: Target, input_kind: InputKind = UNQUANTIZED) -> BackendOption:
    return next(option for option in OPTIONS if refusal(option, target, input_kind) is None)


def default_for(arch: str) -> BackendOption:
    """With everything installed, and nothing forced."""
    return next(option for option in OPTIONS if option.chip_refusal(arch) is None)


@functools.cache
def backend(device: torch.device, input_kind: InputKind) -> Backend:
    target = Target.of(device)
    option, forced = choose(target, input_kind), _forced(target)
    if input_kind is FP8_INPUT and target.arch != "cpu" and option is PYTORCH and forced.option is not PYTORCH:
        raise ValueError(
            f"input_format 'fp8' has no kernel here: for wgmma, {refusal(WGMMA, target, input_kind)}; for mma, "
            f"{refusal(MMA, target, input_kind)}. Leave it out, or set TETRAD_BACKEND=pytorch for the same "
            "results, slowly."
        )
    loaded = option.load(Request(device, target, input_kind, forced.configured_for))
    if option is PYTORCH or target.arch == MEASURED_ARCH:
        return loaded
    later = OPTIONS[OPTIONS.index(option) + 1 :]
    alternative = next(each for each in later if refusal(each, target, input_kind) is None)
    return TriedBackend(loaded, device, target, option.name, alternative.name)


@functools.cache
def unfused_backend(device: torch.device) -> UnfusedBackend:
    """Triton serves the CUDA backends too."""
    target = Target.of(device)
    option = TRITON if refusal(TRITON, target) is None else PYTORCH
    loaded = load_unfused(option, Request(device, target, UNQUANTIZED, _forced(target).configured_for))
    if option is PYTORCH or target.arch == MEASURED_ARCH:
        return loaded
    return TriedUnfused(loaded, device, target, option.name, PYTORCH.name)


def parse_setting(setting: str, given_as: str = "TETRAD_BACKEND") -> tuple[BackendOption, str]:
    """NAME, or NAME:ARCH for the configuration of another chip. Returns the backend, and ARCH or an empty string."""
    name, _, other = setting.strip().partition(":")
    option = next((option for option in OPTIONS if option.name == name), None)
    if option is None or (other and (other not in CHIPS or option.chip_refusal(other))):
        names = ", ".join(option.name for option in OPTIONS)
        raise ValueError(
            f"{given_as} must be one of {names}, or such as mma:sm_86 with a chip that it runs on; got {setting!r}"
        )
    return option, other


def _forced(target: Target) -> _Forced:
    """TETRAD_BACKEND does not apply to the CPU."""
    setting = os.environ.get("TETRAD_BACKEND", "").strip()
    if not setting or target.arch == "cpu":
        return _Forced(None, target.arch)
    option, other = parse_setting(setting)
    reason = option.chip_refusal(target.arch)
    if not reason and other and option is not PYTORCH:
        needs_bulk_copies = option is MMA and compute_capability(other) >= 90 > compute_capability(target.arch)
        if needs_bulk_copies or CHIPS[other].shared_kib > chip(target.arch).shared_kib:
            reason = f"{other} has instructions or shared memory that {target.arch} lacks"
    if reason := reason or option.missing_module():
        raise ValueError(f"TETRAD_BACKEND={setting} cannot run: {reason}")
    return _Forced(option, other or target.arch)


@contextlib.contextmanager
def forcing(setting: str | None) -> Iterator[None]:
    """TETRAD_BACKEND for a while, in all threads. None leaves it as it is."""
    before = os.environ.get("TETRAD_BACKEND", "")

    def change(value: str) -> None:
        if value != os.environ.get("TETRAD_BACKEND", ""):
            os.environ["TETRAD_BACKEND"] = value
            backend.cache_clear()
            unfused_backend.cache_clear()
            call_cache.forget_all()

    change(before if setting is None else setting)
    try:
        yield
    finally:
        change(before)
