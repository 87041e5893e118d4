"""The whole layer, on every backend."""

import copy
import gc
import math
import weakref

import pytest
import torch

import tetrad

from support import oracle, samples
from support.oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits
from support.samples import ints


def check_layer(weights, x, ids, router_weights, **options):
    y = tetrad.Experts(*weights, **options)(x, ids, router_weights)
    assert_rows(y, oracle.layer(x, weights, ids, router_weights, **options), LAYER_TOLERANCE)
    return y


def problem(device, tokens=5, experts=4, hidden=128, intermediate=64, top_k=2):
    weights, x = (
        samples.layer_weights(experts, hidden, intermediate, device),
        samples.rows(tokens, hidden, device=device),
    )
    return weights, x, *samples.routing(tokens, experts, top_k, device)


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate"),
    [(1, 256, 128), (13, 128, 96), (300, 128, 32), (3, 160, 352), (2, 2880, 192), (2, 96, 1440), (1, 64, 2048)],
)
def test_shapes(device, tokens, hidden, intermediate):
    check_layer(*problem(device, tokens, 3, hidden, intermediate))


@pytest.mark.parametrize(
    ("gated", "options"),
    [
        (True, {"activation": "silu"}),
        (True, {"activation": "silu", "limit": 2.5}),
        (True, {"activation": "gelu"}),
        (True, {"activation": "gelu_tanh"}),
        (True, {"activation": "relu2"}),
        (True, {"activation": "gpt_oss_swiglu"}),
        (True, {"activation": "gpt_oss_swiglu", "limit": 3, "alpha": 1.2, "beta": 0}),
        (True, {"activation": "situ"}),
        (True, {"activation": "situ", "alpha": 2.0, "beta": 3.0}),
        (False, {"activation": "relu2"}),
        (False, {"activation": "silu"}),
        pytest.param(False, {"activation": "gelu"}, marks=pytest.mark.slow(on="emulated")),
        pytest.param(False, {"activation": "gelu_tanh"}, marks=pytest.mark.slow(on="emulated")),
    ],
    ids=str,
)
def test_activations_with_biases(device, gated, options):
    (gate, up, down), x, ids, router_weights = problem(device, 3, 2, 2048, 160)
    biases = {"up_bias": samples.rows(2, 160, device=device), "down_bias": samples.rows(2, 2048, device=device).float()}
    if gated:
        biases["gate_bias"] = samples.rows(2, 160, device=device, seed=1)
    check_layer((gate if gated else None, up, down), x * 4, ids, router_weights, **options, **biases)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu2", "gpt_oss_swiglu", "situ"])
def test_activation_values_one_by_one(device, name):
    """With zero weights the biases are the activation's inputs, and an identity matrix shows each result."""
    gates = torch.cat([torch.linspace(-3.5, 9, 120), torch.tensor([-1e4, -200, -30, 0, 1e-3, 30, 300, 1e4])]).to(device)
    ups = torch.linspace(-40, 40, 128, device=device).roll(50)
    zero, one = samples.constant_weight(1, 128, 128, 0.0, device), samples.constant_weight(1, 128, 128, 1.0, device)
    diagonal = torch.eye(128, dtype=torch.uint8, device=device) + 8
    one.codes[0] = diagonal[:, 0::2] + 16 * diagonal[:, 1::2]
    experts = tetrad.Experts(zero, zero, one, activation=name, gate_bias=gates[None], up_bias=ups[None])
    y = experts(samples.rows(1, 128, device=device), ints([[0]], device), torch.ones(1, 1, device=device))
    torch.testing.assert_close(y[0].double(), oracle.activate(name, gates.double(), ups.double()), rtol=5e-3, atol=1e-5)


@pytest.mark.parametrize(("value", "limit", "expected"), [(20, 10, 99.995), (300, None, 90000)])
def test_clamp_and_range(device, value, limit, expected):
    first, down = (
        samples.constant_weight(1, 32, 32, value / 32, device),
        samples.constant_weight(1, 32, 32, 1 / 32, device),
    )
    x, one = torch.ones(1, 32, device=device).bfloat16(), torch.ones(1, 1, device=device)
    y = tetrad.Experts(first, first, down, limit=limit)(x, ints([[0]], device), one)
    assert y.tolist() == [[float(torch.tensor(expected).bfloat16())] * 32]


@pytest.mark.all_cpu_kernels
def test_gate_and_up_keep_their_own_scale_range(device):
    (gate, up, down), *inputs = problem(device)
    up.scales.mul_(2.0**-90)
    down.scales.mul_(2.0**90)
    check_layer((gate, up, down), *inputs)


def test_skipped_slots_give_exact_zeros(device):
    weights, x, _, _ = problem(device, tokens=2)
    x[1] = math.nan
    router_weights = torch.tensor([[0.5, math.nan], [math.nan, math.nan]], device=device)
    y = check_layer(
        weights, x, ints([[0, -1], [-1, -1]], device), router_weights, down_bias=samples.rows(4, 128, device=device)
    )
    assert not y[1].any()


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.all_cpu_kernels
def test_ids_out_of_range_are_skipped(device, mapped):
    weights, x, _, _ = problem(device, tokens=2)
    ids = torch.tensor([[4, -2, 2**31 - 1, 2**32 + 1], [2**32 + 2, 3, -(2**63), 0]], device=device)
    router_weights = torch.ones(2, 4, device=device)
    y = tetrad.Experts(*weights)(x, ids, router_weights, ints([0, 1, 2, 3], device) if mapped else None)
    assert_rows(y, oracle.layer(x, weights, ids, router_weights), LAYER_TOLERANCE)


def test_repeated_ids(device):
    weights, x, _, _ = problem(device, tokens=64)
    experts, both = tetrad.Experts(*weights), torch.tensor([[0.25, 0.75]], device=device)
    assert_same_bits(
        experts(x[:1], ints([[3, 3]], device), both), experts(x[:1], ints([[3]], device), both.sum(1, True))
    )
    check_layer(weights, x, ints([[0] * 8] * 64, device), samples.routing(64, 8, 8, device)[1])


@pytest.mark.parametrize("shuffled", [False, True])
def test_expert_parallel_ranks_sum_to_the_whole(device, shuffled):
    weights, x, ids, router_weights = problem(device, 6, 64, 64, 32, 8)
    order = torch.randperm(64, **samples.rng(0, device)) if shuffled else torch.arange(64, device=device)
    total = 0
    for mine in order.split(32):
        expert_map = ints([-1] * 64, device).index_copy(0, mine, ints(range(32), device))
        own = [tetrad.QuantizedWeight(w.codes[mine], w.scales[mine], "int4") for w in weights]
        total += tetrad.Experts(*own)(x, ids, router_weights, expert_map=expert_map).float()
    assert_rows(total.bfloat16(), oracle.layer(x, weights, ids, router_weights), LAYER_TOLERANCE)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.all_cpu_kernels
def test_bad_rows_reach_no_other_row(device, poison):
    weights, x, ids, router_weights = problem(device, tokens=8)
    experts = tetrad.Experts(*weights, limit=7)
    x[5:] = 0
    clean = experts(x, ids, router_weights)
    assert not clean[5:].any()
    x[5:] = poison
    y = experts(x, ids, router_weights)
    assert_same_bits(y[:5], clean[:5])
    assert y[5:].isnan().all(), "the clamp must not hide a NaN"


def test_no_work(device):
    weights, x, ids, router_weights = problem(device, tokens=4)
    experts = tetrad.Experts(*weights)
    assert experts(x[:0], ids[:0], router_weights[:0]).shape == (0, 128)
    assert experts(x, ids, router_weights, ints([-1] * 4, device)).tolist() == [[0] * 128] * 4
    assert experts.masked(x.view(4, 1, 128), ints([0] * 4, device)).isnan().all()


@pytest.mark.parametrize(("capacity", "counts"), [(8, [8, 0, 1, 8]), (4, [1, 0, 3, 9]), (140, [140, 0, 0, 20])])
def test_masked(device, capacity, counts):
    weights, counts = samples.layer_weights(4, 128, 96, device), ints(counts, device)
    x, ids = samples.rows(4, capacity, 128, device=device), samples.masked_experts(counts, capacity)
    x[ids < 0] = math.nan
    expected = oracle.routes(x.flatten(0, 1), weights, ids.view(-1, 1)).view(x.shape)
    assert_rows(tetrad.Experts(*weights).masked(x, counts), expected, LAYER_TOLERANCE)


def test_out_may_be_x_and_arguments_may_be_views(device):
    weights, x, ids, router_weights = problem(device)
    experts, router_weights = tetrad.Experts(*weights), router_weights.bfloat16()
    expected = experts(x, ids, router_weights.float())
    view = torch.cat([x, x * math.nan], 1)[:, :128]
    assert experts(view, ids.long().repeat(1, 4)[:, :2], router_weights.T.contiguous().T, out=view) is view
    assert_same_bits(view, expected)


def test_calls_that_differ_only_in_layout(device):
    """A layer remembers how it launched earlier calls."""
    weights, x, ids, router_weights = problem(device)
    other = samples.layer_weights(4, 128, 64, device, seed=1)
    wide, swap = torch.cat([x, x, x], 1), ints([1, 0, 3, 2, -1], device)
    for own in weights, other:
        experts, expected = tetrad.Experts(*own), oracle.layer(x, own, ids, router_weights)
        for arguments in 2 * [
            (x, ids, router_weights),
            (wide[:, :128], ids, router_weights),
            (torch.cat([x[0, :1], x.flatten()])[1:].view(5, 128), ids, router_weights),
            (x, ids.long(), router_weights),
            (x, ids.T.contiguous().T, router_weights.double()),
            (x, ids ^ 1, router_weights, swap),
            (x, ids ^ 1, router_weights, swap[:4]),
            (x, ids, router_weights, None, wide[:, 128:256].fill_(math.nan)),
        ]:
            assert_rows(experts(*arguments), expected, LAYER_TOLERANCE)


def test_router_weights_are_applied_in_fp32(device):
    """These two cancel in BF16."""
    weights, x, _, _ = problem(device, tokens=1)
    check_layer(weights, x, ints([[2, 2]], device), torch.tensor([[1 + 2**-10, -1]], device=device))


@pytest.mark.parametrize("experts", [1, 257, 384, 1025, 4096])
def test_a_route_to_the_last_expert(device, experts):
    weights, x, ids, router_weights = problem(device, 3, experts, 64, 32, min(experts, 2))
    ids[0, 0] = experts - 1
    check_layer(weights, x, ids, router_weights)


def test_top_k_32(device):
    check_layer(*problem(device, 2, 33, 64, 32, 32))


def test_batch_invariance(real_device):
    weights, x, ids, router_weights = problem(real_device, 257, 4, 2048, 1024, 3)
    experts = tetrad.Experts(*weights, batch_invariant=True)
    alone = experts(x[:1], ids[:1], router_weights[:1])[0]
    for tokens, position in (4, 3), (64, 17), (257, 0), (257, 200):
        y = experts(*(tensor[:tokens].roll(position, 0) for tensor in (x, ids, router_weights)))
        assert_same_bits(y[position], alone)


def test_reload_in_place(device):
    first, x, ids, router_weights = problem(device)
    second, bias = samples.layer_weights(4, 128, 64, device, seed=1), samples.rows(4, 64, device=device)
    experts = tetrad.Experts(*first, gate_bias=bias)
    before, addresses = experts(x, ids, router_weights), [buffer.data_ptr() for buffer in experts.buffers()]
    experts.reload(*second, up_bias=bias)
    expected = oracle.layer(x, second, ids, router_weights, up_bias=bias)
    assert_rows(experts(x, ids, router_weights), expected, LAYER_TOLERANCE)
    experts.reload(*first, gate_bias=bias)
    second[2].scales[3, 0, 0] = math.nan
    with pytest.raises(ValueError, match=r"down\.scales of expert 3"):
        experts.reload(*second, gate_bias=bias)
    assert_same_bits(experts(x, ids, router_weights), before)
    assert [buffer.data_ptr() for buffer in experts.buffers()] == addresses


def test_behaves_as_a_module(real_device):
    weights, *inputs = problem("cpu")
    experts, source = tetrad.Experts(*weights), weakref.ref(weights[0].codes)
    expected = oracle.layer(inputs[0], weights, *inputs[1:])
    del weights
    gc.collect()
    assert source() is None and not experts.state_dict()
    x, ids, router_weights = (tensor.to(real_device) for tensor in inputs)
    moved = copy.deepcopy(experts).to(real_device).half()
    assert_rows(moved(x.requires_grad_(), ids, router_weights.requires_grad_()), expected, LAYER_TOLERANCE)
    with torch.inference_mode(), torch.autocast(real_device.type):
        assert_rows(moved(x, ids, router_weights), expected, LAYER_TOLERANCE)


def test_one_int64_id_may_have_any_strides(device):
    weights, x = samples.layer_weights(3, 64, 32, device), samples.rows(1, 64, device=device)
    routing = torch.tensor([[2, 0]], device=device)[:, ::2], torch.ones(1, 1, device=device)
    assert_rows(tetrad.Experts(*weights)(x, *routing), oracle.layer(x, weights, *routing), LAYER_TOLERANCE)
