"""A call with out= or input_format has no gradient, and none goes missing in silence."""

import gc
import weakref

import pytest
import torch

import tetrad

from support import samples

E, H = 3, 64
LAYER = samples.layer_weights(E, H, H)
IDS, WEIGHTS = samples.routing(6, E, 2)


def calls(device):
    """By name, functions from x [6, H] and `out` to a result of the same shape."""
    experts, ids = tetrad.Experts(*LAYER, device=device), IDS.to(device)
    p, one = tetrad.pack(LAYER[0].to(device)), tetrad.pack(samples.weight(1, H, H, device))
    counts, weights, routing = samples.ints([2] * E, device), WEIGHTS.to(device), tetrad.align(ids[:, :1], E, 8)

    def by_expert(function):
        return lambda x, out: function(x.view(E, 2, H), None if out is None else out.view(E, 2, H)).view(6, H)

    return {
        "layer": lambda x, out: experts(x, ids, weights, out=out),
        "masked layer": by_expert(lambda x, out: experts.masked(x, counts, out)),
        "linear": lambda x, out: tetrad.linear(x, one, out=out),
        "indexed": lambda x, out: tetrad.indexed(x, p, *routing, top_k=1, block_m=8, out=out),
        "contiguous": lambda x, out: tetrad.grouped_contiguous(x, p, ids[:, 0], out=out),
        "masked": by_expert(lambda x, out: tetrad.grouped_masked(x, p, counts, out=out)),
    }


NAMES = "layer", "masked layer", "linear", "indexed", "contiguous", "masked"


def assert_refused(loss, *leaves):
    with pytest.raises(RuntimeError, match="for inference, and have no gradient"):
        torch.autograd.grad(loss, leaves) if leaves else loss.backward()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("into", ["out", "rows of a buffer"])
def test_forward_works_and_backward_raises(real_device, name, into):
    call, x = calls(real_device)[name], samples.rows(6, H, device=real_device)
    right = call(x, None)
    assert not right.requires_grad
    for leaves in (), (x.requires_grad_(),):  # the second time, the call is a known one
        buffer = x.new_zeros(12, H)
        out = {"out": x.new_zeros(6, H), "rows of a buffer": buffer[6:]}[into]
        y = call(x, out)
        assert torch.equal(y, right)
        used = {"out": out, "rows of a buffer": buffer}[into]
        assert_refused(x.sum() + used.sum(), *leaves)
    with torch.no_grad():
        assert not call(x, None).requires_grad
    (x + call(x, None).detach()).sum().backward()
    assert (x.grad == 1).all()


def test_router_weights_and_biases_count_too():
    x, weights, bias = samples.rows(6, H), WEIGHTS.clone().requires_grad_(), torch.nn.Parameter(torch.ones(H))
    layer, p = tetrad.Experts(*LAYER, input_format="fp8"), tetrad.pack(samples.weight(1, H, H))
    assert_refused(weights.sum() + layer(x, IDS, weights).sum(), weights)
    assert_refused(bias.sum() + tetrad.linear(x, p, bias, input_format="fp8").sum(), bias)
    assert_refused(layer(x, IDS, WEIGHTS, adapters=tetrad.Adapters(layer, 1, 4).requires_grad_()).sum())


@pytest.mark.parametrize("out", ["the leaf x", "a computed x", "a chunk", "a computed tensor"])
def test_outs_that_autograd_is_strict_about(out):
    leaf, call = samples.rows(6, H).requires_grad_(), calls("cpu")["layer"]
    right = call(leaf.detach(), None)
    x = {"a computed x": leaf * 1, "a computed tensor": leaf.detach()}.get(out, leaf)
    y = call(x, {"a chunk": torch.zeros(12, H).bfloat16().chunk(2)[0], "a computed tensor": leaf * 2}.get(out, x))
    assert torch.equal(y, right)
    assert_refused(leaf.sum() + y.sum(), leaf)


def test_a_reused_out_keeps_only_the_last_graph():
    call, out = calls("cpu")["linear"], torch.zeros(6, H).bfloat16()
    first = samples.rows(6, H).requires_grad_()
    call(first, out)
    alive = weakref.ref(first)
    del first
    call(samples.rows(6, H).requires_grad_(), out)
    gc.collect()
    assert alive() is None
    assert not call(samples.rows(6, H), out).requires_grad


@pytest.mark.parametrize("name", ["layer", "linear", "masked"])
def test_under_torch_compile(unpoisoned, name):
    call, x = calls("cpu")[name], samples.rows(6, H).requires_grad_()

    def residual(x):
        call(x, out := torch.zeros_like(x))
        return x + out

    torch._dynamo.reset()
    y = torch.compile(residual, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, residual(x.detach()))
    assert_refused(y.sum())
