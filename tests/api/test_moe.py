"""`MoE`: a router, the routed experts and a shared one."""

import pytest
import torch

import tetrad
from tetrad.backends.cuda.backend import CudaBackend

from support import oracle, routers, samples
from support.backends import case
from support.on_gpu import capture
from support.oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits

EXPERTS, HIDDEN, TOP_K = 8, 128, 2


class Block:
    def __init__(self, device, shared=True):
        self.weights = samples.layer_weights(EXPERTS, HIDDEN, 64, device)
        self.gate = samples.rows(EXPERTS, HIDDEN, device=device, seed=1) / 8
        self.shared = torch.nn.Linear(HIDDEN, HIDDEN, False, device, torch.bfloat16).requires_grad_(False)
        self.shared.weight.copy_(samples.rows(HIDDEN, HIDDEN, device=device, seed=2) / 64 * shared)
        router = tetrad.Router(self.gate, TOP_K, score="sigmoid", scale=2.5)
        self.moe = tetrad.MoE(router, tetrad.Experts(*self.weights), self.shared if shared else None)

    def expected(self, x, logits=None):
        logits = x.double() @ self.gate.double().T if logits is None else logits
        routed = oracle.layer(x, self.weights, *routers.choice(logits, TOP_K, score="sigmoid", scale=2.5))
        return routed + x.double() @ self.shared.weight.double().T


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_from_x_and_from_logits(real_device, shared, tokens):
    block, x = Block(real_device, shared), samples.rows(tokens, HIDDEN, device=real_device)
    logits = samples.rows(tokens, EXPERTS, device=real_device, seed=3)
    assert_rows(y := block.moe(x), block.expected(x), LAYER_TOLERANCE)
    assert_rows(block.moe(x, logits), block.expected(x, logits), LAYER_TOLERANCE)
    assert block.moe(x[:0]).shape == (0, HIDDEN) and block.moe(x, out=x) is x
    assert_same_bits(x, y)


@pytest.mark.parametrize(
    ("experts", "top_k", "options"),
    [
        (8, 2, {}),
        (40, 32, {"renormalize": False}),
        (384, 8, {"score": "sigmoid", "selection_bias": True, "scale": 2.5}),
        (512, 3, {"selection_bias": True, "groups": (8, 2), "expert_scale": True}),
    ],
)
@pytest.mark.parametrize("backend", [case("emulated"), case("wgmma")])
def test_one_token_is_routed_inside_gate_up(use_backend, monkeypatch, backend, experts, top_k, options):
    device = use_backend(backend, sms=132)
    vector = samples.rows(experts, device=device, dtype=torch.float32).abs()
    options = {name: vector if value is True else value for name, value in options.items()}
    weights, slots = samples.layer_weights(EXPERTS, HIDDEN, 64, device), torch.arange(experts, device=device) % 9
    expert_map = torch.where(slots < EXPERTS, slots, -1).int()
    moe = tetrad.MoE(tetrad.Router(None, top_k, **options), tetrad.Experts(*weights, expert_map=expert_map))
    for seed, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16)):
        x = samples.rows(1, HIDDEN, device=device, seed=seed)
        logits = samples.rows(1, experts, device=device, seed=seed, dtype=dtype).round(decimals=1)  # with ties
        ids, router_weights = routers.choice(logits, top_k, **options)
        apart = moe.experts(x, *moe.router.select(logits))
        with monkeypatch.context() as patch:
            patch.delattr(CudaBackend, "select")
            y = moe(x, logits)
        assert_rows(y, oracle.layer(x, weights, expert_map[ids], router_weights), LAYER_TOLERANCE)
        assert_same_bits(y, apart)


def test_one_token_with_awkward_arguments(device):
    block, x = Block(device, shared=False), samples.rows(1, HIDDEN, 2, device=device)[..., 0]
    logits = samples.rows(1, EXPERTS, 2, device=device, seed=3)[..., 0]
    expected = block.expected(x, logits)
    assert_rows(block.moe(x, logits.contiguous()), expected, LAYER_TOLERANCE)
    assert_rows(block.moe(x.contiguous(), logits), expected, LAYER_TOLERANCE)


def test_one_token_keeps_its_hooks_and_its_gradient():
    moe, x, seen = Block("cpu", shared=False).moe, samples.rows(1, HIDDEN), []
    for part in moe.router, moe.experts:
        with part.register_forward_hook(lambda module, *_: seen.append(module)):
            moe(x)
    assert seen == [moe.router, moe.experts]
    x.requires_grad_()
    assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (moe(x), moe.experts(x, *moe.router(x)))))


def test_under_torch_compile(real_device, unpoisoned):
    torch.compiler.reset()
    moe, backend = Block(real_device).moe, "aot_eager"
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend=backend)
    for tokens in 300, 3:
        x, logits = samples.rows(tokens, HIDDEN, device=real_device), samples.rows(tokens, EXPERTS, device=real_device)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 3 else "default"):
            assert_same_bits(compiled(x), moe(x))
            assert_same_bits(compiled(x, logits, torch.empty_like(x)), moe(x, logits))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("tokens", [1, 40])
def test_blocks_that_feed_each_other_in_a_graph(gpu, unpoisoned, tokens, shared):
    block, x = Block("cuda", shared), samples.rows(tokens, HIDDEN, device="cuda")

    def chain(between=lambda: None):
        y = block.moe(x)
        for _ in range(3):
            between()
            y = block.moe(y.div_(y.std()), out=y)
        return y

    chain()
    graph, replayed = capture(chain)
    for seed in range(5):
        x.copy_(samples.rows(tokens, HIDDEN, device="cuda", seed=seed))
        expected = chain(torch.cuda.synchronize)
        torch.cuda._sleep(10_000_000)  # lets the host get ahead
        graph.replay()
        assert expected.isfinite().all()
        assert_same_bits(torch.stack([replayed, chain()]), expected.expand(2, -1, -1))


def test_steps_from_logits_with_nothing_between_them(gpu, unpoisoned):
    """Each has other experts, and its choice lies where the last one's did."""
    block, x = Block("cuda", shared=False), samples.rows(1, HIDDEN, device="cuda")
    logits = samples.rows(200, 1, EXPERTS, device="cuda")
    expected = torch.stack([block.moe.experts(x, *block.moe.router.select(each)) for each in logits])
    out = torch.empty_like(expected)
    block.moe(x, logits[0], out[0])
    graph, _ = capture(lambda: [block.moe(x, each, y) for each, y in zip(logits, out, strict=True)])
    graph.replay()
    assert_same_bits(out, expected)


def test_the_routed_experts_gradient_is_never_left_out():
    """Beside a shared expert, `out` only receives the sum."""
    moe, x = Block("cpu").moe, samples.rows(3, HIDDEN).requires_grad_()
    plain, through_out = (torch.autograd.grad(moe(x, out=out).sum(), x)[0] for out in (None, torch.empty_like(x)))
    assert_same_bits(through_out, plain)
    with pytest.raises(RuntimeError, match="no gradient"):
        Block("cpu", shared=False).moe(x, out=torch.empty_like(x)).sum().backward()


def test_bad_arguments():
    moe, x = Block("cpu").moe, samples.rows(3, HIDDEN)
    narrowing = torch.nn.Linear(HIDDEN, 1, dtype=x.dtype)
    for call, message in (
        (lambda: tetrad.MoE(moe.experts, moe.router), "router must be a Router"),
        (lambda: tetrad.MoE(moe.router, moe.experts, torch.relu), "shared must be"),
        (lambda: tetrad.MoE(tetrad.Router(torch.zeros(16, HIDDEN), 2), moe.experts), "router has 16 experts"),
        (lambda: tetrad.MoE(tetrad.Router(torch.zeros(8, 64), 2), moe.experts), "hidden size 64"),
        (lambda: tetrad.MoE(tetrad.Router(None, 2), moe.experts)(x), "needs logits"),
        (lambda: tetrad.MoE(tetrad.Router(None, 2), moe.experts)(x, x[:, :9]), r"logits must have shape \[3, 8\]"),
        (lambda: tetrad.MoE(moe.router, moe.experts, narrowing)(x), "the result of shared must have shape"),
        (lambda: moe(x.float()), "x must have dtype"),
        (lambda: moe(x, out=x[:2]), "out must have shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
