"""The CUDA kernels for a few tokens, in every cut and with every kind of routing."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tetrad
from tetrad.backends.cuda import strips

from support import oracle, samples
from support.oracle import GEMM_TOLERANCE, LAYER_TOLERANCE, assert_rows


@pytest.fixture
def force(monkeypatch):
    """force(stages, block_strips, parts) makes that the cut of every GEMM, as far as its steps and the chip allow."""
    fitted = strips._fitted

    def force(stages, block_strips, parts):
        def forced(cut, config):
            teams = min(cut.teams, 24 // (block_strips * parts))
            return fitted(cut._replace(stages=stages, block_strips=block_strips, parts=parts, teams=teams), config)

        monkeypatch.setattr(strips, "_fitted", forced)

    return force


def biases_for(experts, hidden, intermediate, device):
    sizes = {"gate": intermediate, "up": intermediate, "down": hidden}
    return {f"{name}_bias": samples.rows(experts, n, device=device, seed=len(name)) for name, n in sizes.items()}


def test_every_format(kind):
    device, scheme, dtype = kind
    weights, biases = samples.layer_weights(5, 384, 128, device, scheme=scheme), biases_for(5, 384, 128, device)
    experts, w = tetrad.Experts(*weights, **biases), samples.weight(1, 70, 384, device, scheme=scheme)
    for tokens in 1, 2, 3:
        x, routing = samples.rows(tokens, 384, device=device, dtype=dtype), samples.routing(tokens, 5, 3, device)
        assert_rows(experts(x, *routing), oracle.layer(x, weights, *routing, **biases), LAYER_TOLERANCE, dtype)
        assert_rows(tetrad.linear(x, tetrad.pack(w)), x.double() @ oracle.values(w, 0).T, GEMM_TOLERANCE, dtype)


@pytest.mark.parametrize(
    ("stages", "block_strips", "parts"), [(2, 1, 1), (3, 1, 3), (2, 1, 10), (4, 2, 2), (3, 4, 6), (3, 8, 1)]
)
def test_every_cut(kernel, use_backend, force, stages, block_strips, parts):
    """K ends within a k-tile and goes round a ring, and N ends within a strip."""
    device, hidden = use_backend(kernel), 1184
    force(stages, block_strips, parts)
    weights, biases = samples.layer_weights(4, hidden, 160, device), biases_for(4, hidden, 160, device)
    x, routing = samples.rows(2, hidden, device=device), samples.routing(2, 4, 3, device)
    y = tetrad.Experts(*weights, **biases)(x, *routing)
    assert_rows(y, oracle.layer(x, weights, *routing, **biases), LAYER_TOLERANCE)
    w, x, bias = (
        samples.weight(1, 139, hidden, device),
        samples.rows(2, hidden, device=device),
        biases["down_bias"][0, :139],
    )
    assert_rows(tetrad.linear(x, tetrad.pack(w), bias), x.double() @ oracle.values(w, 0).T + bias, GEMM_TOLERANCE)


@given(st.integers(1, 8), st.sampled_from([1, 2, 5, 8, 32]), st.integers(1, 40), st.booleans(), st.integers(0, 99))
def test_shared_repeated_and_skipped_ids(kernel, use_backend, tokens, top_k, spread, mapped, seed):
    device, experts = use_backend(kernel), 6
    tokens = min(tokens, 64 // top_k)
    weights, x = samples.layer_weights(experts, 64, 544, device), samples.rows(tokens, 64, device=device, seed=seed)
    ids = torch.randint(-(spread > 5), min(spread, 9), (tokens, top_k), **samples.rng(seed, device))
    expert_map = samples.ints([5, -1, 0, 0, 3, 77, 1, 2], device) if mapped else None
    local = ids if expert_map is None else torch.where((ids >= 0) & (ids < 8), expert_map[ids.clamp(0, 7)], -1)
    live = (local >= 0) & (local < experts)
    router_weights = torch.rand(tokens, top_k, **samples.rng(seed, device)) + 0.1
    right = oracle.layer(x, weights, torch.where(live, local, -1), router_weights)
    y = tetrad.Experts(*weights)(x, ids, torch.where(live, router_weights, math.nan), expert_map)
    assert_rows(y, right, LAYER_TOLERANCE)


def test_a_bad_token_reaches_no_other_of_its_bundle(kernel, use_backend):
    device = use_backend(kernel)
    experts, x = tetrad.Experts(*samples.layer_weights(2, 160, 96, device)), samples.rows(4, 160, device=device)
    routing = samples.routing(4, 2, 2, device)
    before = experts(x, *routing)
    x[1], x[2, 5] = math.nan, math.inf
    after = experts(x, *routing)
    assert torch.equal(after[[0, 3]], before[[0, 3]]) and after[1].isnan().all() and not after[2].isfinite().any()
