"""Low-rank terms on a layer, against float64."""

import math

import pytest
import torch

import tetrad
from tetrad.api.experts import packed_layer_of
from tetrad.backends.operations import LayerTensors
from tetrad.runtime import unfused
from tetrad.specs.adapters import Adaptation, LowRank
from tetrad.specs.routing import TopK

from support import oracle, samples
from support.backends import gradients_use_kernels
from support.oracle import LAYER_TOLERANCE, assert_gradients, assert_rows, assert_same_bits, exact
from support.samples import ints

E, H, INTERMEDIATE = 3, 160, 96
LAYER = samples.layer_weights(E, H, INTERMEDIATE)
ROLES = "gate", "up", "down"


@pytest.fixture(params=["by_route", "sorted"])
def way(request, monkeypatch):
    monkeypatch.setattr(unfused, "_MAX_FEW_ROUTES", 1024 if request.param == "by_route" else 0)


def factors(role, rank, seed=0, hidden=H, intermediate=INTERMEDIATE):
    rows, columns = (hidden, intermediate) if role == "down" else (intermediate, hidden)
    seed = 10 * seed + 2 * ROLES.index(role)
    return samples.rows(E, rank, columns, seed=seed) / columns**0.5, samples.rows(
        E, rows, rank, seed=seed + 1
    ) / rank**0.5


def filled(experts, slots, rank, dtype=torch.bfloat16):
    adapters = tetrad.Adapters(experts, slots, rank, dtype)
    for slot in range(slots):
        sizes = experts.hidden_size, experts.intermediate_size
        adapters.load(slot, **{role: factors(role, rank, slot, *sizes) for role in ROLES[not experts.gated :]})
    return adapters


def terms_of(parameters):
    pairs = list(zip(parameters[0::2], parameters[1::2], strict=True))
    return dict(zip(ROLES[-len(pairs) :], pairs, strict=True))


def check(weights, tokens, rank, dtype=torch.bfloat16, **options):
    """Some tokens have no adapter, some routes no expert, and the last slot no token."""
    device, hidden = weights[2].device, weights[2].shape[1]
    experts = tetrad.Experts(*weights, **options)
    adapters, slots = filled(experts, 3, rank, dtype).requires_grad_(), ints([0, 1, -1, 0, 3, 1, -7], device)
    slots, (ids, router_weights) = slots.repeat(tokens)[:tokens], samples.routing(tokens, E + 1, 4, device)
    x = samples.rows(tokens, hidden, device=device, dtype=dtype)
    leaves = [x.requires_grad_(), router_weights.requires_grad_(), *adapters.parameters()]
    y, right = experts(x, ids, router_weights, adapters=adapters, adapter_ids=slots), exact(leaves)
    expected = oracle.differentiable_layer(right[0], weights, ids, right[1], terms_of(right[2:]), slots, **options)
    assert_rows(y, expected, LAYER_TOLERANCE, dtype)
    incoming = samples.rows(tokens, hidden, device=device, seed=5, dtype=dtype)
    return y, *assert_gradients(y, expected, leaves, right, incoming, gradients_use_kernels(device))


@pytest.mark.all_cpu_kernels
def test_results_and_gradients_and_the_same_bits_again(device, monkeypatch):
    monkeypatch.setattr(unfused, "_MAX_FEW_ROUTES", 0)  # as in a batch that is large enough to train on
    weights, bias = [w.to(device) for w in LAYER], {"down_bias": samples.rows(E, H, device=device)}
    for first, second in zip(check(weights, 60, 16, **bias), check(weights, 60, 16, **bias), strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize("backend", ["pytorch", "interpreted:gfx950", pytest.param("wgmma", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rank", "hidden", "intermediate", "gated"), [(13, 100, 70, True), (40, 288, 96, False)])
def test_any_rank_and_width(use_backend, backend, rank, hidden, intermediate, gated, way):
    gate, up, down = samples.layer_weights(E, hidden, intermediate, use_backend(backend), scheme="int4_row")
    check([gate if gated else None, up, down], 35, rank, torch.float16)


@pytest.mark.parametrize(
    "backend", ["pytorch", "emulated", "interpreted:gfx950", pytest.param("wgmma", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("ranks", [{"gate": 8, "up": 24, "down": 16}, {"up": 8}, {"down": 8}], ids="+".join)
def test_an_engines_own_factors(use_backend, backend, ranks, way):
    """They are strided or shared by all experts. The ids are global, top-k is over 8, and the result replaces x."""
    device, tokens, formula = use_backend(backend), 3, {"activation": "gpt_oss_swiglu"}
    weights, expert_map = [w.to(device) for w in LAYER], ints([2, -1, 0, 7, 1, 0], device)
    terms = {}
    for role, rank in ranks.items():
        a, b = (
            torch.stack(each).to(device) for each in zip(*(factors(role, rank, slot) for slot in range(2)), strict=True)
        )
        terms[role] = LowRank(a[:, :1].expand_as(a), b.repeat_interleave(2, dim=2)[:, :, ::2])
    x, slots = samples.rows(tokens, H, device=device), torch.tensor([1, 9, 1 << 32, 9, 0, 9], device=device)[::2]
    ids = torch.randint(-1, 7, (tokens, 11), **samples.rng(0, device))
    local = torch.where((ids >= 0) & (ids < 6), expert_map[ids.clamp(0, 5)], -1)
    router_weights = torch.where((local >= 0) & (local < E), torch.rand(ids.shape, **samples.rng(1, device)), math.nan)
    exact_terms = {role: [factor.double() for factor in term] for role, term in terms.items()}
    right = oracle.differentiable_layer(x.double(), weights, local, router_weights, exact_terms, slots, **formula)
    runner, *packed = packed_layer_of(tetrad.Experts(*weights, **formula))
    runner.run_adapted(LayerTensors(x, *packed), TopK(ids, router_weights, expert_map), Adaptation(terms, slots), x)
    assert_rows(x, right, LAYER_TOLERANCE)


@pytest.mark.parametrize("backend", ["emulated", pytest.param("wgmma", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scheme", ["int4_g32", "nvfp4"])
def test_a_few_tokens_need_no_sort(use_backend, backend, scheme, monkeypatch):
    device = use_backend(backend)
    weights = samples.layer_weights(E, H, INTERMEDIATE, device, scheme=scheme)
    biases = {
        f"{role}_bias": samples.rows(E, w.shape[1], device=device) for role, w in zip(ROLES, weights, strict=True)
    }
    experts = tetrad.Experts(*weights, **biases)
    adapters = filled(experts, 1, 16)
    terms = terms_of([each.double() for each in adapters.parameters()])
    for tokens in 1, 3, 8:
        x, routing = samples.rows(tokens, H, device=device), samples.routing(tokens, E + 1, 3, device)
        y = experts(x, *routing, adapters=adapters)
        assert_rows(y, oracle.differentiable_layer(x.double(), weights, *routing, terms, **biases), LAYER_TOLERANCE)
        assert_same_bits(experts(x, *routing, adapters=adapters), y)
        monkeypatch.setattr(unfused, "_sorted", None)


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [(1, 30, 700), (30, 700, 1)])
def test_no_later_token_count_compiles(counts, monkeypatch):
    experts, rank = tetrad.Experts(*LAYER, device="cuda", activation="gelu"), 64 if counts[0] == 1 else 128
    adapters = filled(experts, 1, rank)
    for tokens in counts:
        x, routing = samples.rows(tokens, H, device="cuda"), samples.routing(tokens, E, 2, "cuda")
        terms = terms_of([each.double() for each in adapters.parameters()])
        right = oracle.differentiable_layer(
            x.double(), [w.to("cuda") for w in LAYER], *routing, terms, activation="gelu"
        )
        assert_rows(experts(x, *routing, adapters=adapters), right, LAYER_TOLERANCE)
        monkeypatch.setattr("tetrad.backends.triton.compiler.build", None)


def test_a_contiguous_out_need_not_be_aligned(real_device, way, monkeypatch):
    experts = tetrad.Experts(*LAYER, device=real_device)
    inputs = samples.rows(5, H, device=real_device), *samples.routing(5, E, 2, real_device)
    adapters, forward = filled(experts, 1, 16), unfused.forward

    def with_aligned_stores(*arguments):
        assert arguments[-1].data_ptr() % 16 == 0
        forward(*arguments)

    monkeypatch.setattr(unfused, "forward", with_aligned_stores)
    out = inputs[0].new_empty(5 * H + 1)[1:].view(5, H)
    assert experts(*inputs, out=out, adapters=adapters) is out
    assert_same_bits(out, experts(*inputs, adapters=adapters))


@pytest.mark.all_cpu_kernels
@pytest.mark.parametrize("slots", [[E - 1], [0, E, 1, -1, E + 1, 0]], ids=["shorter than the layer", "beyond it"])
def test_any_expert_map(device, slots, way):
    weights, expert_map = [w.to(device) for w in LAYER], ints(slots, device)
    experts = tetrad.Experts(*weights)
    adapters, x = filled(experts, 1, 16), samples.rows(9, H, device=device).requires_grad_()
    ids, router_weights = samples.routing(9, len(slots) + 1, 2, device)
    local, exact = ints([*slots, -1], device)[ids.long()], oracle.exact([x])
    terms = terms_of([each.double() for each in adapters.parameters()])
    right = oracle.differentiable_layer(*exact, weights, local, router_weights, terms)
    y = experts(x, ids, router_weights, expert_map, adapters=adapters)
    assert_rows(y.detach(), right.detach(), LAYER_TOLERANCE)
    oracle.assert_gradients(y, right, [x], exact, samples.rows(9, H, device=device, seed=1))


def test_batch_invariance(real_device, monkeypatch):
    monkeypatch.setattr(unfused, "_MAX_FEW_ROUTES", 8)
    experts = tetrad.Experts(*LAYER, device=real_device, batch_invariant=True)
    inputs, adapters = (
        (samples.rows(9, H, device=real_device), *samples.routing(9, E, 2, real_device)),
        filled(experts, 1, 16),
    )
    assert_same_bits(
        experts(*(each[:1] for each in inputs), adapters=adapters), experts(*inputs, adapters=adapters)[:1]
    )


def test_adapters_load_and_unload_in_place(real_device):
    experts, x = tetrad.Experts(*LAYER, device=real_device), samples.rows(4, H, device=real_device)
    adapters, routing, slots = filled(experts, 2, 16), samples.routing(4, E, 2, real_device), ints([1] * 4, real_device)
    addresses, out = [each.data_ptr() for each in adapters.parameters()], torch.zeros_like(x)

    def call():
        experts(x, *routing, out=out, adapters=adapters, adapter_ids=slots)

    call()
    if real_device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        call = graph.replay
    (a, b), weights = factors("up", 5, seed=9), [w.to(real_device) for w in LAYER]
    adapters.load(1, up=(a, b), scale=0.5)
    for terms in {"up": [each[None].to(real_device).double() for each in (a, b / 2)]}, {}:
        call()
        assert_rows(out, oracle.differentiable_layer(x.double(), weights, *routing, terms), LAYER_TOLERANCE)
        adapters.unload(1)
    assert addresses == [each.data_ptr() for each in adapters.parameters()] and adapters.up_a[0].any()


def test_with_quantized_activations_an_empty_slot_changes_little():
    experts, inputs = tetrad.Experts(*LAYER, input_format="fp8"), (samples.rows(4, H), *samples.routing(4, E, 2))
    assert_rows(experts(*inputs, adapters=tetrad.Adapters(experts, 1, 8)), experts(*inputs), 0.05)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"slot": 2}, "slot must be between 0 and 1"),
        ({"down": factors("up", 4)}, r"A of down must have shape \[3, r, 96\]"),
        ({"down": factors("down", 9)}, "the rank of down must be between 1 and 8"),
        ({"down": (factors("down", 4)[0], factors("down", 3)[1])}, "B of down must have shape"),
        ({"down": factors("down", 4)[0]}, r"down must be a pair \(A, B\)"),
        ({"scale": math.inf}, "up, with this scale, holds a NaN or an infinity"),
    ],
)
def test_a_bad_adapter_is_named_and_changes_nothing(given, message):
    adapters = filled(tetrad.Experts(*LAYER), 2, 8)
    before = [each.clone() for each in adapters.parameters()]
    with pytest.raises((ValueError, TypeError), match=message):
        adapters.load(**{"slot": 0, "up": factors("up", 4)} | given)
    assert all(map(torch.equal, before, adapters.parameters()))


def test_bad_calls_are_named():
    experts, inputs = tetrad.Experts(*LAYER), (samples.rows(4, H), *samples.routing(4, E, 2))
    adapters, slots, ungated = tetrad.Adapters(experts, 2, 8), ints([0] * 4), tetrad.Experts(None, *LAYER[1:])
    other = tetrad.Adapters(tetrad.Experts(*samples.layer_weights(E, H, 64)), 1, 8)
    for call, message in (
        (lambda: experts(*inputs, adapters=adapters), "adapters has 2 slots, so adapter_ids must"),
        (lambda: experts(*inputs, adapter_ids=slots), "adapter_ids needs adapters"),
        (lambda: experts(*inputs, adapters=adapters, adapter_ids=slots[:3]), r"adapter_ids must have shape \[4\]"),
        (lambda: experts(*inputs, adapters=other), "gate_b of adapters must have shape"),
        (lambda: ungated(*inputs, adapters=adapters, adapter_ids=slots), "the layer has no gate"),
        (lambda: tetrad.Adapters(experts, 2000, 8), "slots, for 3 experts, must be between 1 and 1365"),
        (lambda: tetrad.Adapters(experts, 1, 513), "rank must be between 1 and 512"),
        (lambda: tetrad.Adapters(LAYER, 1, 8), "experts must be an Experts"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
