"""`MoE`: a router, the routed experts and a shared one."""

import pytest
import torch

import tetrad

from support import oracle, routers, samples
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


def test_under_torch_compile(real_device, unpoisoned):
    torch.compiler.reset()
    moe, backend = Block(real_device).moe, "aot_eager"
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend=backend)
    for tokens in 300, 3:
        x, logits = samples.rows(tokens, HIDDEN, device=real_device), samples.rows(tokens, EXPERTS, device=real_device)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 3 else "default"):
            assert_same_bits(compiled(x), moe(x))
            assert_same_bits(compiled(x, logits, torch.empty_like(x)), moe(x, logits))


@pytest.mark.parametrize("tokens", [1, 40])
def test_blocks_that_feed_each_other_in_a_graph(gpu, unpoisoned, tokens):
    block, x = Block("cuda"), samples.rows(tokens, HIDDEN, device="cuda")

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
