"""`Router`, against one token at a time in Python's floats."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tetrad

from support import samples
from support.routers import assert_choice

pytestmark = pytest.mark.all_cpu_kernels
NAN, INF = math.nan, math.inf

MODELS = {
    "Qwen3": (128, 8, {}),
    "Qwen2": (60, 4, {"renormalize": False}),
    "Kimi K2": (384, 8, {"score": "sigmoid", "selection_bias": True, "scale": 2.827}),
    "Kimi K3": (896, 16, {"score": "sigmoid", "selection_bias": True}),
    "DeepSeek-V2": (160, 6, {"groups": (8, 3), "renormalize": False, "scale": 16}),
    "DeepSeek-V3": (256, 8, {"score": "sigmoid", "selection_bias": True, "groups": (8, 4), "scale": 2.5}),
    "DeepSeek-V4": (256, 6, {"score": "sqrt_softplus", "selection_bias": True, "scale": 1.5}),
    "ERNIE": (64, 6, {"selection_bias": True}),
    "Gemma-4": (128, 8, {"expert_scale": True}),
    "every limit": (4096, 32, {"score": "sigmoid", "selection_bias": True, "groups": (32, 31)}),
    "one expert": (1, 1, {}),
}


def normal(*shape, device, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def with_vectors(options, experts, device):
    vectors = {
        "selection_bias": normal(experts, device=device, seed=1) / 20,
        "expert_scale": normal(experts, device=device),
    }
    return options | {name: vector for name, vector in vectors.items() if options.get(name)}


@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_router(device, model):
    experts, top_k, options = MODELS[model]
    options = with_vectors(options, experts, device)
    router = tetrad.Router(None, top_k, **options)
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        logits = (normal(3, experts, device=device, seed=2) * 2).to(dtype)
        assert_choice(router.select(logits), logits, top_k, **options)


@given(st.data(), st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"]), st.booleans(), st.booleans())
def test_ties_and_nan_in_any_groups(device, data, score, biased, renormalize):
    count, size = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([2, 3, 37]))
    kept = data.draw(st.integers(1, count))
    top_k, experts = data.draw(st.integers(1, min(kept * size, 32))), count * size
    values = torch.tensor([0.0, -0.0, 1.0, 3.5, -2.25, -INF, NAN], device=device)
    logits = values[torch.randint(7, (4, experts), **samples.rng(data.draw(st.integers(0, 99)), device))]
    logits[:, -1] = 0.5
    options = {"score": score, "groups": (count, kept), "renormalize": renormalize}
    options["selection_bias"] = torch.zeros(experts, device=device) if biased else None
    assert_choice(tetrad.Router(None, top_k, **options).select(logits), logits, top_k, **options)


def test_the_order_of_ties_and_of_values_that_are_no_numbers(device):
    logits = torch.tensor([[NAN, -INF, -0.0, 0.0, 2, 2], [NAN] * 6, [20, 40, 30, INF, -200, -150]], device=device)
    ids, weights = tetrad.Router(None, 6, score="sigmoid", renormalize=False).select(logits)
    assert ids.tolist() == [[4, 5, 2, 3, 1, 0], [0, 1, 2, 3, 4, 5], [3, 1, 2, 0, 5, 4]]
    assert weights[0, 2:5].tolist() == [0.5, 0.5, 0] and weights[0, 5].isnan() and weights[1].isnan().all()


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_logits_far_from_zero(device, score):
    logits = torch.tensor([[500, 499, -500, 21], [-30, -17, -6, -5], [-1e4, -2e4, -3e4, -4e4]], device=device)
    assert_choice(tetrad.Router(None, 4, score=score).select(logits), logits, 4, score=score)


@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float16, torch.float32])
def test_logits_come_from_x_in_fp32(real_device, weight_type):
    weight, bias = (normal(40, 200, device=real_device) / 8).to(weight_type), normal(40, device=real_device)
    x, router = samples.rows(300, 256, device=real_device)[:, :200], tetrad.Router(weight, 4, bias=bias)
    logits = x.double() @ weight.double().T + bias
    with torch.autocast(real_device.type, torch.bfloat16):
        assert_choice(router(x), logits, 4)
    assert_choice(router.select(logits.float().T.contiguous().T), logits, 4)
    assert [tuple(each.shape) for each in router(x[:0])] == [(0, 4)] * 2


def test_it_keeps_copies_that_no_cast_changes():
    weight, selection_bias = torch.nn.Parameter(normal(8, 16, device="cpu")), torch.arange(8.0) / 3
    router, x = tetrad.Router(weight, 2, selection_bias=selection_bias), samples.rows(5, 16)
    before = router(x)
    weight.data.zero_(), selection_bias.zero_()
    assert all(map(torch.equal, router.half()(x), before)) and not before[1].requires_grad
    assert (router.num_experts, router.hidden_size, router.top_k) == (8, 16, 2) and "score=softmax" in repr(router)


def test_the_weights_have_the_gradient_of_the_chosen_logits():
    logits = normal(5, 8, device="cpu").float().requires_grad_()
    ids, weights = tetrad.Router(None, 2).select(logits)
    expected = logits.double().gather(1, ids.long()).softmax(1)
    found, right = (torch.autograd.grad(each[:, 0].sum(), logits)[0] for each in (weights, expected))
    torch.testing.assert_close(found, right)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 0}, "top_k must be between"),
        ({"top_k": 9}, "between top_k = 9 and 4096 experts, got 8"),
        ({"weight": torch.zeros(4097, 2)}, "4096 experts, got 4097"),
        ({"weight": torch.zeros(8)}, "weight must have shape"),
        ({"weight": None, "bias": torch.zeros(8)}, "bias needs a weight"),
        ({"selection_bias": torch.zeros(7)}, r"selection_bias must have shape \[8\]"),
        ({"expert_scale": torch.zeros(8, device="meta")}, "expert_scale is on device meta"),
        ({"score": "tanh"}, "score must be one of"),
        ({"groups": 2}, "groups must be a pair"),
        ({"groups": (3, 1)}, "does not divide"),
        ({"groups": (2, 3)}, "kept in groups"),
        ({"groups": (8, 1)}, "fewer than top_k"),
        ({"groups": (8, 4), "selection_bias": torch.zeros(8)}, "one expert in each"),
        ({"renormalize": None}, "renormalize must be a bool"),
        ({"scale": NAN}, "scale must be a finite"),
        ({"scale": torch.ones(1)}, "scale must be a number"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tetrad.Router(**{"weight": torch.zeros(8, 16), "top_k": 2} | changes)


def test_bad_calls():
    router, bare = tetrad.Router(torch.zeros(8, 16), 2), tetrad.Router(None, 2, groups=(2, 1))
    for call, argument, message in (
        (router, torch.zeros(3, 15), r"x must have shape \[tokens, 16\]"),
        (router.select, torch.zeros(3, 9), r"logits must have shape \[tokens, 8\]"),
        (router.select, torch.zeros(3, 8).double(), "logits must have dtype"),
        (bare, torch.zeros(3, 16), "no weight"),
        (bare.select, torch.zeros(3, 7), "does not divide the 7 experts of logits"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call(argument)
