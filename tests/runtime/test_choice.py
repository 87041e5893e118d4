"""Which backend a chip gets, and what it is told."""

import importlib.util
import os
import warnings

import pytest
import torch

from tetrad.formats.inputs import BY_NAME
from tetrad.runtime import choice
from tetrad.runtime.options import Request
from tetrad.specs.chips import CHIPS, Target

pytest.importorskip("triton")
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("TETRAD_BACKEND", raising=False)


def chosen(arch, input_format=None):
    return choice.choose(Target("Some GPU", arch, 100), BY_NAME[input_format]).name


def load(arch, input_format=None):
    target, kind = Target("Some GPU", arch, 100), BY_NAME[input_format]
    return choice.choose(target, kind).load(Request(GPU, target, kind, arch))


@pytest.mark.parametrize("arch", CHIPS)
def test_known_chips(arch):
    assert chosen(arch) == ("wgmma" if arch == "sm_90" else "mma" if arch.startswith("sm_") else "triton")
    assert chosen(arch, "mxfp4") == chosen(arch, "nvfp4") == "triton"


@pytest.mark.parametrize("arch", ["sm_87", "sm_130", "gfx1201"])
def test_an_unknown_gpu_runs_triton_and_says_so(arch):
    with pytest.warns(RuntimeWarning, match=f"does not know Some GPU .{arch}., and runs its Triton backend"):
        assert type(load(arch)).__name__ == "TritonBackend"


@pytest.mark.parametrize("arch", ["sm_75", "mps"])
def test_a_gpu_without_any_kernel_runs_pytorch_and_says_so(arch):
    with pytest.warns(RuntimeWarning, match="much slower than a kernel"):
        assert type(load(arch)).__name__ == "ReferenceBackend"


def test_only_emulated_fp4_warns():
    with pytest.warns(RuntimeWarning, match="no nvfp4 instruction"):
        load("gfx950", "nvfp4")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        load("gfx950", "mxfp4"), load("sm_100", "nvfp4"), load("gfx942")


def test_without_triton(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert (chosen("sm_80"), chosen("sm_80", "mxfp4"), chosen("gfx950")) == ("mma", "pytorch", "pytorch")
    with choice.forcing("triton"), pytest.raises(ValueError, match="triton is not installed"):
        chosen("sm_90")


@pytest.mark.parametrize("setting", ["wgmma", "mma", "mma:sm_86", "triton", "triton:gfx950", "pytorch"])
def test_any_backend_can_be_forced_on_hopper(setting):
    with choice.forcing(setting):
        assert chosen("sm_90") == setting.split(":")[0] and chosen("cpu") == "pytorch"
    assert chosen("sm_90") == "wgmma" and not os.environ["TETRAD_BACKEND"]


@pytest.mark.parametrize(
    ("setting", "arch", "message"),
    [
        ("marlin", "sm_90", "must be one of wgmma, mma, triton, pytorch"),
        ("mma:gfx950", "sm_90", "with a chip that it runs on"),
        ("mma:sm_70", "sm_90", "with a chip that it runs on"),
        ("wgmma", "sm_100", "needs a Hopper GPU"),
        ("mma:sm_80", "sm_86", "shared memory that sm_86 lacks"),
        ("mma:sm_120", "sm_89", "instructions"),
    ],
)
def test_a_backend_that_cannot_run_is_refused(setting, arch, message):
    with choice.forcing(setting), pytest.raises(ValueError, match=f"TETRAD_BACKEND.*{message}"):
        chosen(arch)
