import functools
import importlib.util
import platform
import re
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from tetrad import dispatch, repeats
from tetrad.backends.cuda import designs
from tetrad.inputs import FP4_FORMATS
from tetrad.target import Target, default_device

import samples
from emulator import Emulator

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Values of TETRAD_BACKEND. On Hopper, mma has sm_100's configuration.
ON_GPU = ["wgmma", "mma", "mma:sm_80", "mma:sm_86", "mma:sm_120", "triton", "triton:sm_86"]
# The CUDA kernels through g++, and the Triton kernels through its interpreter. A chip's name gives its configuration.
ON_CPU = ["pytorch", "emulated"]
SLOW_ON_CPU = ["emulated:sm_86", "emulated:sm_100", "interpreted:gfx950"]
# Slow CPU cases that only --thorough runs. Each test keeps other cases that cover the same code.
LEFT_TO_THOROUGH = (
    r"test_shapes\[interpreted.*-(1056-nvfp4|2880-mxfp4)",
    r"test_a_layer\[interpreted.*\.(bfloat16-nvfp4|float16-mxfp4)",
    r"test_padding_reaches_no_real_row.*\[interpreted.*-(inf-mxfp4|nan-nvfp4)",
    r"test_nvfp4_loses_no_more.*\[interpreted.*-False",
    r"test_every_way_to_cut_the_work\[emulated.*-3\]",
    r"test_a_layer_with_biases\[emulated-(int4_(g64|g128_fp16|g32_zeros|row-)|mxfp4-float16|nvfp4-bfloat16)",
    r"test_a_layer_with_biases\[emulated-(int4_row_zeros-torch|mxfp4-torch.float16)",
    r"test_activations_with_biases\[emulated-False.*gelu",
    r"test_every_gemm_against_float64.*\[interpreted.*-False-mxfp4",
    r"test_every_way_to_cut_the_work\[emulated-41-.*-132",
)
_BACKEND = dispatch.backend.__wrapped__
_loaded = functools.cache(lambda name: functools.cache(_BACKEND))


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slow CPU cases: see docs/development.md")


@pytest.fixture
def thorough(request):
    return request.config.getoption("thorough")


def pytest_generate_tests(metafunc):
    """device: every backend. real_device: those that are not emulated. gpu: those on a GPU.
    kernel: the name of each way to run the CUDA kernels. kind: (device, scheme, activation type) on every backend.
    """
    marked = metafunc.definition.get_closest_marker("thorough")
    on_cpu = ON_CPU + SLOW_ON_CPU * bool(marked or metafunc.config.getoption("thorough"))
    every = on_cpu + ON_GPU
    for fixture, names in {
        "device": every,
        "real_device": ["pytorch", *ON_GPU],
        "gpu": ON_GPU,
        "kernel": [name for name in every if name.startswith(("emulated", "wgmma", "mma"))],
    }.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [_case(name, name) for name in names], indirect=True)
    if "kind" in metafunc.fixturenames:
        cases = [
            _case(name, (name, scheme, dtype), f"{name}-{scheme}-{str(dtype)[6:]}")
            for name in every
            for scheme, dtype in (samples.KINDS if name in ("pytorch", *ON_GPU) else samples.COVERING)
        ]
        metafunc.parametrize("kind", cases, indirect=True)


def _case(name, value, label=None):
    return pytest.param(value, marks=[pytest.mark.gpu] * (name in ON_GPU), id=label or name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if not item.config.getoption("thorough") and any(re.match(case, item.name) for case in LEFT_TO_THOROUGH):
        pytest.skip("slow: pass --thorough")


@pytest.fixture(scope="session")
def emulators(tmp_path_factory, pytestconfig):
    check_all = pytestconfig.getoption("thorough")
    if platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("the kernel emulator needs Linux and g++")
    return functools.cache(lambda design: Emulator(tmp_path_factory.mktemp("emulator"), design, check_all))


@pytest.fixture
def use_backend(request, monkeypatch):
    """use_backend(name, sms) sends all calls to that backend, and returns the device for their tensors."""

    def use(name, sms=None):
        monkeypatch.setattr(repeats, "known", {})
        family, _, like = name.partition(":")
        if family == "emulated":
            backend = request.getfixturevalue("emulators")(designs.mma(like) if like else designs.WGMMA).backend(
                sms or 6
            )
            monkeypatch.setattr(
                dispatch, "backend", lambda at, format: _BACKEND(at, format) if format in FP4_FORMATS else backend
            )
        elif family == "interpreted":
            pytest.importorskip("triton")
            backend = importlib.import_module("interpreter").backend(like)
            monkeypatch.setattr(dispatch, "backend", lambda *_: backend)
        elif family != "pytorch":
            monkeypatch.setenv("TETRAD_BACKEND", name)
            monkeypatch.setattr(dispatch, "backend", _loaded(name))
            try:
                assert dispatch.choose(Target.of(default_device())).name == family
            except ValueError as error:
                pytest.skip(str(error))
            if sms and family != "triton":
                monkeypatch.setattr(dispatch.backend(default_device(), None), "_sms", sms)
            return default_device()
        return torch.device("cpu")

    return use


@pytest.fixture
def device(request, use_backend):
    return use_backend(request.param)


@pytest.fixture
def real_device(request, use_backend):
    return use_backend(request.param)


@pytest.fixture
def gpu(request, use_backend):
    """The backend's name."""
    use_backend(request.param)
    return request.param


@pytest.fixture
def kernel(request):
    return request.param


@pytest.fixture
def kind(request, use_backend):
    return use_backend(request.param[0]), *request.param[1:]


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
    if torch.cuda.is_available() and not torch.version.hip:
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
