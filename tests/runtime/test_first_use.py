"""On a chip that no one has run, a kernel is tried before it is used. A planted fault proves that."""

import contextlib
import dataclasses
import functools

import pytest
import torch

import tetrad
from tetrad.backends import binaries
from tetrad.backends.cuda import programs
from tetrad.backends.cuda.launchers import steps
from tetrad.backends.reference.backend import ReferenceBackend
from tetrad.backends.reference.unfused import ReferenceUnfused
from tetrad.backends.unfused import UnfusedBackend
from tetrad.formats import inputs
from tetrad.formats.catalog import SCHEMES
from tetrad.runtime import call_cache, choice, first_use, trials
from tetrad.runtime.first_use import TriedBackend, WrongKernelError
from tetrad.specs.chips import Target

from support import oracle, samples
from support.backends import case
from support.oracle import LAYER_TOLERANCE, assert_rows
from support.routers import assert_choice

E, H = 2, 128
TARGET = Target("A New Chip", "sm_86", 6)
RIGHT, WRONG = "a * sigmoid(a)", "a * sigmoid(1.3f * a)"


class Planted(ReferenceBackend):
    """Its layers and GEMMs spoil their results, in the calls that `spoil` chooses."""

    def __init__(self, spoil=None, binary="first"):
        self.spoil, self.binary, self.calls = spoil, binary, 0

    def _launcher(self, inner):
        binaries.note(self.binary)

        def launch(tensors, routing, out):
            self.calls += 1
            inner(tensors, routing, out)
            self.spoil and self.spoil(out.view(-1, out.shape[-1]))

        return launch

    def gemm(self, *call):
        return self._launcher(super().gemm(*call))

    def layer(self, *call):
        return self._launcher(super().layer(*call))


@pytest.fixture
def start(monkeypatch, tmp_path):
    """start(backend) is a new process on the new chip, with the same cache."""

    def start(backend):
        tried = TriedBackend(backend, torch.device("cpu"), TARGET, "mma", "triton")
        monkeypatch.setattr(choice, "backend", lambda *_: tried)
        call_cache.forget_all()
        return backend

    monkeypatch.setenv("TETRAD_CACHE_DIR", str(tmp_path))
    yield start
    call_cache.forget_all()


def every_call(device="cpu", scheme="int4_g32", dtype=torch.bfloat16, **options):
    weights = samples.layer_weights(E, H, H, device, scheme=scheme)
    experts, p = tetrad.Experts(*weights, **options), tetrad.pack(weights[0], **options)
    ragged = tetrad.pack(samples.weight(1, H - 3, H, device, scheme=scheme), **options)
    x, (ids, router_weights) = samples.rows(4, H, device=device, dtype=dtype), samples.routing(4, E, 2, device)
    counts, by_expert = samples.ints([2, 1], device), x.view(E, 2, H)
    return {
        "layer": lambda: experts(x, ids, router_weights),
        "masked layer": lambda: experts.masked(by_expert, counts),
        "linear": lambda: tetrad.linear(x, ragged, **options),
        "indexed": lambda: tetrad.indexed(x, p, *tetrad.align(ids, E, 8), top_k=2, block_m=8, **options),
        "contiguous": lambda: tetrad.grouped_contiguous(x, p, ids[:, 0], **options),
        "masked": lambda: tetrad.grouped_masked(by_expert, p, counts, **options),
    }


SPOILERS = {
    "scaled": lambda out: out.mul_(1.05),
    "a NaN": lambda out: out[0, :1].fill_(torch.nan),
    "one row of a large call": lambda out: len(out) > 150 and out[140].neg_().add_(1),
}


@pytest.mark.parametrize("name", ["layer", "masked layer", "linear", "indexed", "contiguous", "masked"])
@pytest.mark.parametrize("spoil", SPOILERS)
def test_a_wrong_kernel_raises_each_time_and_in_each_process(start, name, spoil):
    call = every_call()[name]
    for process in range(2):
        backend = start(Planted(SPOILERS[spoil]))
        for _ in range(2):
            with pytest.raises(WrongKernelError, match=r"mma backend is wrong on A New Chip.*TETRAD_BACKEND=triton"):
                call()
        assert (backend.calls > 0) == (process == 0)


def test_a_wrong_sort_raises(start):
    backend = start(Planted())
    backend.align = lambda ids, *rest: ReferenceBackend().align(ids.flip(0), *rest)
    with pytest.raises(WrongKernelError, match="sorted routes"):
        tetrad.align(samples.ints([[0], [1]]), 2, 8)


def test_a_wrong_router_raises(start):
    backend, router = start(Planted()), tetrad.Router(None, 2)
    backend.select = lambda selection, *rest: ReferenceBackend().select(selection._replace(scale=1.01), *rest)
    with pytest.raises(WrongKernelError, match="chosen experts"):
        router.select(samples.rows(3, 8))


@pytest.mark.parametrize("unmeasured", [case(name) for name in ("emulated", "mma:sm_80", "triton")], indirect=True)
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_right_routers_pass(unmeasured, score):
    logits = samples.rows(3, 256, device=unmeasured[0])
    options = {"score": score, "groups": (8, 4)}
    assert_choice(tetrad.Router(None, 8, **options).select(logits), logits, 8, **options)


def test_a_pass_is_remembered_for_that_binary_alone(start):
    call, state = every_call()["layer"], torch.get_rng_state()
    for binary, calls in ("first", 5), ("first", 1), ("second", 5):
        backend = start(Planted(binary=binary))
        call()
        assert backend.calls == calls
    assert torch.equal(state, torch.get_rng_state())


def test_a_capture_puts_the_trial_off_to_the_next_eager_call(start, monkeypatch):
    calls, backend = every_call(), start(Planted())
    calls["linear"]()
    backend.spoil, backend.calls = SPOILERS["scaled"], 0
    with monkeypatch.context() as capture:
        capture.setattr(first_use, "_is_capturing", lambda _: True)
        calls["layer"]()
    assert backend.calls == 1
    for name in "linear", "layer":
        with pytest.raises(WrongKernelError):
            calls[name]()
    calls["linear"]()


@pytest.mark.parametrize("spoiled", [None, *(name for name in vars(UnfusedBackend) if not name.startswith("_"))])
def test_the_steps_of_gradients_and_adapters_are_tried(monkeypatch, spoiled):
    right = getattr(steps := ReferenceUnfused(), spoiled or "combine")

    def spoil(*arguments):
        result = right(*arguments)
        (arguments[-1] if result is None else result[0]).mul_(1.1 if spoiled else 1)
        return result

    setattr(steps, spoiled or "combine", spoil)
    tried = first_use.TriedUnfused(steps, torch.device("cpu"), TARGET, "triton", "pytorch")
    monkeypatch.setattr(choice, "unfused_backend", lambda _: tried)
    monkeypatch.setattr("tetrad.runtime.unfused._compiled", set())
    experts = tetrad.Experts(*samples.layer_weights(E, H, H))
    adapters = tetrad.Adapters(experts, 1, 4).requires_grad_()
    with pytest.raises(WrongKernelError, match="TETRAD_BACKEND=pytorch") if spoiled else contextlib.nullcontext():
        experts(samples.rows(4, H), *samples.routing(4, E, 2), adapters=adapters).sum().backward()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_has_a_trial(start, scheme):
    start(Planted(SPOILERS["scaled"]))
    quantized = [{"input_format": scheme}] if "fp4" in scheme else [{"input_format": "fp8"}] if "int4" in scheme else []
    for options in {}, *quantized:
        with torch.inference_mode(), pytest.raises(WrongKernelError):
            every_call(scheme=scheme, dtype=torch.float16, **options)["layer"]()


@pytest.mark.parametrize(
    ("arch", "input_format", "alternative"),
    [("sm_90", None, None), ("sm_120", None, "triton"), ("sm_120", "nvfp4", "pytorch"), ("gfx950", None, "pytorch")],
)
def test_which_chips_are_tried(monkeypatch, arch, input_format, alternative):
    pytest.importorskip("triton")
    monkeypatch.delenv("TETRAD_BACKEND", raising=False)
    monkeypatch.setattr(Target, "of", lambda _: Target(arch, arch, 1))
    monkeypatch.setattr("tetrad.runtime.options._load_cuda", lambda *_: ReferenceBackend())
    backend = choice.backend.__wrapped__(torch.device("cuda", 0), inputs.kind_named(input_format))
    assert getattr(backend, "_alternative", None) == alternative


@pytest.fixture
def unmeasured(request, use_backend, monkeypatch):
    """A real backend on a chip that counts as new, and the digests of the kernels that its trials have used."""
    device, used = use_backend(request.param), set()
    for trial in trials.GemmTrial, trials.LayerTrial:

        def fault(*arguments, fault=trial.fault):
            with binaries.noting() as digests:
                found = fault(*arguments)
            used.update(digests)
            return found

        monkeypatch.setattr(trial, "fault", fault)
    load = choice.backend
    tried = functools.cache(lambda at, kind: TriedBackend(load(at, kind), at, TARGET, "own", "other"))
    monkeypatch.setattr(choice, "backend", tried)
    monkeypatch.setattr(first_use, "kernel_cache", Forgetful)
    return device, used


class Forgetful:
    read = write = folder = staticmethod(lambda *_: None)


@pytest.mark.parametrize(
    ("unmeasured", "scheme", "input_format"),
    [
        case("emulated:sm_86", "int4_g32", None, marks=[pytest.mark.slow]),
        *(case(name, "int4_g32", None) for name in ("mma", "mma:sm_80", "mma:sm_86", "triton")),
        *(case("mma:sm_120", scheme, None) for scheme in ("int4_g128_zeros_fp16", "int4_row", "mxfp4", "nvfp4")),
        *(case("triton", format, format) for format in ("mxfp4", "nvfp4")),
    ],
    indirect=["unmeasured"],
)
def test_right_kernels_pass_and_each_is_tried(unmeasured, scheme, input_format):
    device, used = unmeasured
    for name, call in every_call(device, scheme, input_format=input_format).items():
        with binaries.noting() as needed:
            call()
        assert needed <= used or (name == "indexed" and len(needed - used) <= 2)  # its `align` has a trial of its own
    assert used


@pytest.mark.parametrize("backend", [case("emulated:sm_86", marks=[pytest.mark.slow]), case("mma:sm_86")])
@pytest.mark.parametrize("program", ["layer", "few_token_layer"])
def test_a_fault_planted_in_the_cuda_source(monkeypatch, use_backend, backend, program):
    """Through the choice of backend, and under a real capture if there is a GPU."""
    layer = getattr(programs, program)

    def planted(*arguments):
        right = layer(*arguments)
        headers = tuple((file, text.replace(RIGHT, WRONG)) for file, text in right.headers)
        assert headers != right.headers
        renamed = right.source.replace(right.name, f"planted_{right.name}")
        return dataclasses.replace(right, name=f"planted_{right.name}", source=renamed, headers=headers)

    device = use_backend(backend)
    if device.type == "cuda":
        monkeypatch.setattr(choice, "MEASURED_ARCH", None)
        monkeypatch.setattr(choice, "backend", functools.cache(choice.backend.__wrapped__))
    else:
        tried = TriedBackend(choice.backend(device, inputs.UNQUANTIZED), device, TARGET, "mma", "triton")
        monkeypatch.setattr(choice, "backend", lambda *_: tried)
    monkeypatch.setattr(first_use, "kernel_cache", Forgetful)
    monkeypatch.setattr(programs, program, planted)
    monkeypatch.setattr(steps, "layer_programs", steps.layer_programs.__wrapped__)  # its cache is all tests'
    weights, x = samples.layer_weights(E, H, H, device), samples.rows(4, H, device=device)
    experts, routing = tetrad.Experts(*weights), samples.routing(4, E, 2, device)
    if device.type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            experts(x, *routing)
    with pytest.raises(WrongKernelError, match="TETRAD_BACKEND=triton"):
        experts(x, *routing)
    use_backend("triton" if device.type == "cuda" else "interpreted:gfx950")
    assert_rows(experts(x, *routing), oracle.layer(x, weights, *routing), LAYER_TOLERANCE)
