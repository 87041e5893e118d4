import platform
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from tetrad import dispatch, repeats

import samples
from emulator import Emulator

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
BACKENDS = ["pytorch", "emulated", pytest.param("wgmma", marks=pytest.mark.gpu)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("the kernel emulator needs Linux and g++")
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def use_backend(request, monkeypatch):
    """use_backend(name, sms) sends all calls to that backend, and returns the device for their tensors."""

    def use(name, sms=None):
        monkeypatch.setattr(repeats, "known", {})
        if name == "pytorch":
            return torch.device("cpu")
        device = torch.device("cuda:0" if name == "wgmma" else "cpu")
        if name == "emulated":
            backend = request.getfixturevalue("emulator").backend(sms or 6)
            monkeypatch.setattr(dispatch, "backend", lambda _: backend)
        elif sms:
            monkeypatch.setattr(dispatch.backend(device), "_sms", sms)
        return device

    return use


@pytest.fixture(params=BACKENDS)
def device(request, use_backend):
    """Runs a test on every backend."""
    return use_backend(request.param)


@pytest.fixture(
    params=[
        pytest.param((name, scheme, dtype), marks=marks, id=f"{name}-{scheme}-{str(dtype)[6:]}")
        for name, marks in (("pytorch", ()), ("emulated", ()), ("wgmma", pytest.mark.gpu))
        for scheme, dtype in (samples.COVERING if name == "emulated" else samples.KINDS)
    ]
)
def kind(request, use_backend):
    """(device, scheme, activation type): runs a test on every backend, in every format."""
    return use_backend(request.param[0]), *request.param[1:]


@pytest.fixture(params=BACKENDS[1:])
def kernel(request):
    """The name of each way to run the CUDA kernels, for use_backend."""
    return request.param


@pytest.fixture(params=[BACKENDS[0], BACKENDS[2]])
def real_device(request, use_backend):
    """For tests that are too large to emulate."""
    return use_backend(request.param)


@pytest.fixture(autouse=True)
def poisoned_memory(request, monkeypatch):
    """Every output and scratch buffer starts as 0xFF bytes: NaN as floats, -1 as integers."""
    if "unpoisoned" in request.fixturenames:
        return

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.numel() and tensor.is_contiguous():
                tensor.view(-1).view(torch.uint8).fill_(0xFF)
            return tensor

        return wrapper

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    if HOPPER:
        from tetrad.backends.cuda.driver import Device, driver

        allocate = Device.allocate

        def poisoned_scratch(self, size):
            address = allocate(self, size)
            driver.cuMemsetD8Async(address, 0xFF, size, torch.cuda.current_stream(self.index).cuda_stream)
            return address

        monkeypatch.setattr(Device, "allocate", poisoned_scratch)


@pytest.fixture
def unpoisoned():
    """Turns poisoned_memory off, for tests that trace or count operations."""
