"""The backward pass, against float64 autograd."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tetrad
from tetrad.runtime import differentiable

from support import oracle, samples
from support.backends import gradients_use_kernels
from support.oracle import assert_gradients, assert_same_bits, exact
from support.samples import ints

E, H, INTERMEDIATE, TOP_K = 5, 160, 192, 4
LAYER = samples.layer_weights(E, H, INTERMEDIATE)


@pytest.fixture(params=["pytorch", "interpreted:gfx950"])
def on_cpu(request, use_backend):
    """The emulated kernels would add only forward GEMMs, which other tests have."""
    return use_backend(request.param)


def leaves_for(tokens, device="cpu", dtype=torch.bfloat16, hidden=H):
    """The ids, and x and the router's weights."""
    ids, weights = samples.routing(tokens, E, TOP_K, device)
    return ids, [samples.rows(tokens, hidden, device=device, dtype=dtype).requires_grad_(), weights.requires_grad_()]


def check_layer(weights, tokens=9, dtype=torch.bfloat16, **options):
    device, hidden = weights[2].device, weights[2].shape[1]
    ids, leaves = leaves_for(tokens, device, dtype, hidden)
    y, (x, router_weights) = tetrad.Experts(*weights, **options)(leaves[0], ids, leaves[1]), exact(leaves)
    options["columns"] = options.pop("input_columns", None)
    expected = oracle.differentiable_layer(x, weights, ids, router_weights, **options)
    incoming = samples.rows(tokens, hidden, device=device, seed=5, dtype=dtype)
    return assert_gradients(y, expected, leaves, [x, router_weights], incoming, gradients_use_kernels(device))


@pytest.mark.all_cpu_kernels
@pytest.mark.slow(on="interpreted")
def test_every_format(kind, request):
    if "emulated" in request.node.name:
        pytest.skip("the CUDA kernels have no part in this")
    device, scheme, dtype = kind
    w, x = samples.weight(1, 200, 256, device, scheme=scheme), samples.rows(3, 256, device=device, dtype=dtype)
    y, (right,) = tetrad.linear(x.requires_grad_(), tetrad.pack(w)), exact([x])
    assert_gradients(y, right @ oracle.values(w, 0).T, [x], [right], samples.rows(3, 200, device=device, dtype=dtype))


@pytest.mark.all_cpu_kernels
def test_a_layer_with_biases_gives_the_same_bits_again(device):
    sizes = {"gate_bias": INTERMEDIATE, "up_bias": INTERMEDIATE, "down_bias": H}
    biases = {name: samples.rows(E, n, device=device, seed=len(name)) for name, n in sizes.items()}
    weights = [w.to(device) for w in LAYER]
    for first, second in zip(check_layer(weights, **biases), check_layer(weights, **biases), strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize("scheme", ["nvfp4", "affine4+int8_g16", "int4_g32_zeros_fp16"])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float16), (70, torch.bfloat16), (300, torch.bfloat16)])
def test_layers_of_other_formats_and_sizes(real_device, scheme, tokens, dtype):
    check_layer(samples.layer_weights(E, H, INTERMEDIATE, real_device, scheme=scheme), tokens, dtype)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [*((name, True) for name in ("gelu", "gelu_tanh", "relu2", "gpt_oss_swiglu", "situ")), ("relu2", False)],
)
def test_every_activation(real_device, activation, gated):
    gate, up, down = (w.to(real_device) for w in LAYER)
    constants = {"alpha": 1.5, "beta": 2.0} if activation == "situ" else {}
    check_layer([gate if gated else None, up, down], activation=activation, **constants)


@pytest.mark.parametrize("activation", ["silu", "gpt_oss_swiglu"])
def test_a_clamp_stops_the_gradient(real_device, activation):
    """Biases put each value far from the limit, on either side: near it, a last bit would decide."""
    far = samples.rows(2, E, INTERMEDIATE, device=real_device).round().clamp(-1, 1) * 16
    options = {"activation": activation, "limit": 8.0, "gate_bias": far[0], "up_bias": far[1]}
    check_layer([w.to(real_device) for w in LAYER], **options)


def test_widths_that_are_no_multiple_of_eight(on_cpu):
    check_layer(samples.layer_weights(E, 100, 134, scheme="int4_row"))


def test_shuffled_groups(real_device):
    columns = torch.rand(E, 2 * H, **samples.rng(0, real_device)).argsort() % H
    gate, up = (samples.weight(E, INTERMEDIATE, 2 * H, real_device, seed) for seed in range(2))
    with pytest.warns(RuntimeWarning, match="shuffled groups"):
        check_layer([gate, up, LAYER[2].to(real_device)], input_columns=columns)


def test_skipped_and_repeated_routes(real_device):
    weights, expert_map = [w.to(real_device) for w in LAYER], ints([4, -1, 0, 2, 99, 1], real_device)
    ids = ints([[0, 0, 2, 5], [1, 4, -1, 6], [3, 1, 5, 2], [2, 3, 5, 0]], real_device)
    local = ints([[4, 4, 0, 1], [-1, -1, -1, -1], [2, -1, 1, 0], [0, 2, 1, 4]], real_device)
    _, (x, router_weights) = leaves_for(4, real_device)
    x.data[1], router_weights.data[local < 0] = math.nan, math.nan
    y, right = tetrad.Experts(*weights)(x, ids, router_weights, expert_map), exact([x, router_weights])
    expected = oracle.differentiable_layer(right[0], weights, local, right[1])
    incoming = samples.rows(4, H, device=real_device, seed=5)
    assert_gradients(y, expected, [x, router_weights], right, incoming, gradients_use_kernels(real_device))


def test_the_masked_layer(real_device):
    weights, counts = [w.to(real_device) for w in LAYER], ints([3, 0, 1, 2, 3], real_device)
    ids = samples.masked_experts(counts, 3).view(-1, 1)
    x, incoming = (samples.rows(E, 3, H, device=real_device, seed=seed) for seed in range(2))
    x.view(-1, H)[ids[:, 0] < 0] = incoming.view(-1, H)[ids[:, 0] < 0] = math.nan
    y, (right,) = tetrad.Experts(*weights).masked(x.requires_grad_(), counts), exact([x])
    expected = oracle.differentiable_layer(right.view(-1, H), weights, ids, torch.ones_like(ids)).view_as(x)
    oracle.assert_rows(y, expected, oracle.LAYER_TOLERANCE)
    assert_gradients(y, expected, [x], [right], incoming)


def check_gemms(device, tokens):
    w, counts = samples.weight(3, 131, 96, device), ints([tokens // 3, 0, 2], device)
    p, ids = tetrad.pack(w), samples.routing(tokens, 4, 2, device)[0]
    routing, by_expert = tetrad.align(ids, 3, 8), samples.masked_experts(counts, tokens // 3).flatten()
    for call, experts in (
        (lambda x: tetrad.indexed(x, p, *routing, top_k=2, block_m=8), ids.flatten()),
        (lambda x: tetrad.grouped_contiguous(x, p, ids[:, 0]), ids[:, 0]),
        (lambda x: tetrad.grouped_masked(x.view(3, -1, 96), p, counts).flatten(0, 1), by_expert),
    ):
        x, is_live = samples.rows(tokens, 96, device=device).requires_grad_(), (experts >= 0) & (experts < 3)
        (right,), incoming = exact([x]), samples.rows(len(experts), 131, device=device, seed=1)
        incoming[~is_live] = math.nan
        matrices = oracle.values(w, slice(None))[experts.clamp(0, 2)] * is_live[:, None, None]
        expected = torch.einsum("rnk,rk->rn", matrices, right.repeat_interleave(len(experts) // tokens, 0))
        oracle.assert_rows(y := call(x), expected)
        assert_gradients(y, expected, [x], [right], incoming)


@pytest.mark.parametrize("tokens", [9, 90, 300])
def test_the_routed_gemms(real_device, tokens):
    check_gemms(real_device, tokens)


def test_the_routed_gemms_in_tritons_source(use_backend):
    check_gemms(use_backend("interpreted:gfx950"), 90)


def test_linear_with_a_bias_and_leading_axes(real_device):
    w = samples.weight(1, 65, 96, real_device)
    leaves = [samples.rows(2, 3, 96, device=real_device), samples.rows(65, device=real_device, dtype=torch.float32)]
    x, bias = exact([leaf.requires_grad_() for leaf in leaves])
    y, incoming = tetrad.linear(leaves[0], tetrad.pack(w), leaves[1]), samples.rows(2, 3, 65, device=real_device)
    assert_gradients(y, x @ oracle.values(w, 0).T + bias, leaves, [x, bias], incoming)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_a_block_on_through_its_router(real_device, score, renormalize):
    weights, shared = [w.to(real_device) for w in LAYER], torch.nn.Tanh()
    matrix, bias, scales = (samples.rows(*shape, device=real_device, seed=2) / 8 for shape in ((E, H), (E,), (E,)))
    bias[0] = -200  # whose score is 0
    options = {"bias": bias, "score": score, "renormalize": renormalize, "scale": 2.5, "expert_scale": scales + 1}
    moe = tetrad.MoE(tetrad.Router(matrix, 3, **options), tetrad.Experts(*weights), shared)
    x = samples.rows(9, H, device=real_device).requires_grad_()
    with torch.no_grad():
        (ids, _), without_gradient = moe.router(x), moe(x)
    assert_same_bits(y := moe(x), without_gradient)

    (right,) = exact([x])
    logits = right @ matrix.double().T + bias
    every = {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid(), "sqrt_softplus": logits.exp().log1p().sqrt()}
    chosen = every[score].gather(1, ids.long())
    chosen = (chosen / chosen.sum(1, keepdim=True) if renormalize else chosen) * 2.5 * (scales + 1)[ids]
    expected = oracle.differentiable_layer(right, weights, ids, chosen) + right.tanh()
    assert_gradients(y, expected, [x], [right], samples.rows(9, H, device=real_device, seed=5))


def test_only_the_arguments_are_kept():
    (ids, (x, weights)), experts, kept = leaves_for(9), tetrad.Experts(*LAYER), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = experts(x, ids, weights)
    assert {tensor.data_ptr() for tensor in kept} == {each.data_ptr() for each in (x, ids, weights, *experts.buffers())}
    assert y.requires_grad


def test_weights_that_change_before_the_backward_pass_are_noticed():
    (ids, (x, weights)), experts = leaves_for(9), tetrad.Experts(*LAYER)
    y = experts(x, ids, weights)
    experts.reload(*LAYER)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_no_tokens():
    ids, leaves = leaves_for(0)
    adapters = tetrad.Adapters(experts := tetrad.Experts(*LAYER), 1, 4).requires_grad_()
    y = experts(leaves[0], ids, leaves[1], adapters=adapters) + tetrad.linear(
        leaves[0], tetrad.pack(samples.weight(1, H, H))
    )
    y.sum().backward()
    assert leaves[0].grad.shape == (0, H) and not adapters.up_a.grad.any()


@pytest.mark.parametrize(
    "way", ["checkpoint", "reentrant checkpoint", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_checkpointing_and_compiling_give_the_same_gradients(unpoisoned, real_device, way):
    experts, p = tetrad.Experts(*LAYER, device=real_device), tetrad.pack(samples.weight(1, H, H, real_device))
    moe = tetrad.MoE(tetrad.Router(samples.rows(E, H, device=real_device) / 8, TOP_K), experts)
    adapters = tetrad.Adapters(experts, 1, 4, torch.float32).requires_grad_()
    for seed, parameter in enumerate(adapters.parameters()):
        parameter.data.copy_(samples.rows(*parameter.shape, seed=seed) / 16)

    def model(x):
        return tetrad.linear(moe(moe(x), adapters=adapters), p)

    def gradients(function):
        x = samples.rows(6, H, device=real_device).requires_grad_()
        adapters.zero_grad()
        function(x).backward(samples.rows(6, H, device=real_device, seed=5))
        return x.grad, *(parameter.grad for parameter in adapters.parameters())

    torch._dynamo.reset()
    if "checkpoint" in way:
        found = gradients(lambda x: checkpoint(model, x, use_reentrant="reentrant" in way))
    else:
        found = gradients(torch.compile(model, fullgraph=True, backend=way))
    for got, right in zip(found, gradients(model), strict=True):
        assert (got - right).norm() <= (1e-2 if way == "inductor" else 0) * right.norm()


def test_opcheck(unpoisoned, real_device, monkeypatch):
    experts, (ids, (x, weights)) = tetrad.Experts(*LAYER, device=real_device), leaves_for(5, real_device)
    p, adapters = tetrad.pack(LAYER[0].to(real_device)), tetrad.Adapters(experts, 2, 4).requires_grad_()
    calls = []
    for name in "_gemm", "_layer":
        operator = getattr(differentiable, name)
        monkeypatch.setattr(
            differentiable, name, lambda *given, own=operator: calls.append((own, given)) or own(*given)
        )
    experts(x, ids, weights), experts(x, ids, weights, adapters=adapters, adapter_ids=ids[:, 0] - 1)
    experts.masked(x.detach().view(E, 1, H).requires_grad_(), ints([1, 0, 1, 1, 0], real_device))
    tetrad.indexed(x, p, *tetrad.align(ids, E, 8), top_k=TOP_K, block_m=8)
    tetrad.linear(
        x, tetrad.pack(samples.weight(1, 65, H, real_device)), torch.ones(65, device=real_device).requires_grad_()
    )
    assert len(calls) == 5
    for operator, arguments in calls:
        torch.library.opcheck(operator, arguments)
