"""The fixtures that run a test once for each backend. Each gives the device for the test's tensors, unless it says so.

device        every backend
real_device   those that are not emulated or interpreted
gpu           those on a GPU. It gives the backend's name.
kernel        each way to run the CUDA kernels. It gives the name, for `use_backend`.
kind          every backend, scheme and type of x. It gives (device, scheme, type).
"""

import functools
import importlib
import platform
import shutil

import pytest
import torch

from tetrad.backends.cuda.config import WGMMA_CONFIG, mma_config
from tetrad.formats.inputs import FP4, FP8_INPUT, UNQUANTIZED
from tetrad.runtime import call_cache, choice
from tetrad.specs.chips import Target, default_device

from support import samples
from support.emulator import Emulator

# Values of TETRAD_BACKEND. On Hopper, mma has sm_100's configuration.
ON_GPU = ["wgmma", "mma", "mma:sm_80", "mma:sm_86", "mma:sm_120", "triton", "triton:sm_86"]
# The CUDA kernels through g++, and the Triton kernels through its interpreter. A chip's name gives its configuration.
ON_CPU = ["pytorch", "emulated"]
OTHERS_ON_CPU = ["emulated:sm_86", "emulated:sm_100", "interpreted:gfx950"]

_NAMING_A_BACKEND = "device", "real_device", "gpu", "kernel", "where", "backend", "unmeasured"  # parameters
_load_backend = choice.backend.__wrapped__
_real_backends = functools.cache(lambda name: functools.cache(_load_backend))
_load_unfused = choice.unfused_backend.__wrapped__
_real_unfused_backends = functools.cache(lambda name: functools.cache(_load_unfused))


def case(name, *others, marks=(), **options):
    """A parameter that starts with a backend's name."""
    return pytest.param(name, *others, marks=[*marks, *_marks(name)], **options)


def _marks(name):
    return [] if name.startswith(("pytorch", "emulated", "interpreted")) else [pytest.mark.gpu]


def pytest_generate_tests(metafunc):
    all_cpu_kernels = metafunc.definition.get_closest_marker("all_cpu_kernels") or metafunc.config.option.thorough
    every = ON_CPU + (OTHERS_ON_CPU if all_cpu_kernels else []) + ON_GPU
    for fixture, names in {
        "device": every,
        "real_device": ["pytorch", *ON_GPU],
        "gpu": ON_GPU,
        "kernel": [name for name in every if name.startswith(("emulated", "wgmma", "mma"))],
    }.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [case(name) for name in names], indirect=True)
    if "kind" in metafunc.fixturenames:
        cases = [
            pytest.param((name, scheme, dtype), marks=_marks(name), id=f"{name}-{scheme}-{str(dtype)[6:]}")
            for name in every
            for scheme, dtype in (samples.KINDS if name in ("pytorch", *ON_GPU) else samples.COVERING)
        ]
        metafunc.parametrize("kind", cases, indirect=True)


def pytest_collection_modifyitems(items):
    """Notes each test's backend, for `slow(on=...)` and for --record."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        names = [parameters.get(each) for each in _NAMING_A_BACKEND]
        name = parameters["kind"][0] if "kind" in parameters else next(filter(None, names), None)
        if name is not None:
            item.user_properties.append(("backend", name))


@pytest.fixture(scope="session")
def emulators(tmp_path_factory, pytestconfig):
    if platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("the kernel emulator needs Linux and g++")
    check_all = pytestconfig.option.slow
    return functools.cache(lambda config: Emulator(tmp_path_factory.mktemp("emulator"), config, check_all))


@pytest.fixture
def use_backend(request, monkeypatch):
    """use_backend(name, sms) sends all calls to that backend, and returns the device for their tensors."""

    def use(name, sms=None):
        call_cache.forget_all()
        family, _, chip = name.partition(":")
        if family == "emulated":
            backend = request.getfixturevalue("emulators")(mma_config(chip) if chip else WGMMA_CONFIG).backend(sms or 6)
            monkeypatch.setattr(choice, "backend", lambda at, kind: _load_backend(at, kind) if kind in FP4 else backend)
        elif family == "interpreted":
            pytest.importorskip("triton")
            backend = importlib.import_module("support.interpreter").backend(chip)
            monkeypatch.setattr(choice, "backend", lambda *_: backend)
            unfused = importlib.import_module("tetrad.backends.triton.unfused").TritonUnfused(backend.gpu)
            monkeypatch.setattr(choice, "unfused_backend", lambda _: unfused)
        elif family != "pytorch":
            monkeypatch.setenv("TETRAD_BACKEND", name)
            monkeypatch.setattr(choice, "backend", _real_backends(name))
            monkeypatch.setattr(choice, "unfused_backend", _real_unfused_backends(name))
            try:
                assert choice.choose(Target.of(default_device())).name == family
            except ValueError as error:
                pytest.skip(str(error))
            if sms and family != "triton":
                for kind in (UNQUANTIZED, FP8_INPUT) if takes_fp8(default_device()) else (UNQUANTIZED,):
                    monkeypatch.setattr(current_gpu(default_device(), kind), "sms", sms)
            return default_device()
        return torch.device("cpu")

    yield use
    call_cache.forget_all()


def takes_fp8(device):
    """Whether the backend that is in use does."""
    if device.type != "cpu":
        return choice.choose(Target.of(device), FP8_INPUT).name != "pytorch"
    gpu = getattr(choice.backend(device, UNQUANTIZED), "gpu", None)
    return gpu is None or getattr(gpu.config, "wgmma", False)


def gradients_use_kernels(device):
    return type(choice.unfused_backend(device)).__name__ != "ReferenceUnfused"


def current_gpu(device, kind=UNQUANTIZED):
    """What the CUDA backend that is in use runs on."""
    backend = choice.backend(device, kind)
    return getattr(backend, "inner", backend).gpu


@pytest.fixture
def device(request, use_backend):
    return use_backend(request.param)


@pytest.fixture
def real_device(request, use_backend):
    return use_backend(request.param)


@pytest.fixture
def gpu(request, use_backend):
    use_backend(request.param)
    return request.param


@pytest.fixture
def kernel(request):
    return request.param


@pytest.fixture
def kind(request, use_backend):
    name, scheme, dtype = request.param
    return use_backend(name), scheme, dtype
