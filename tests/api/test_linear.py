"""Dense layers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tetrad
from tetrad.backends.cuda import tiling
from tetrad.packing.weight import layout_of
from tetrad.runtime import call_cache

from support import oracle, samples
from support.backends import current_gpu
from support.oracle import assert_rows, assert_same_bits


def expected(x, w, bias=0):
    return x.double() @ oracle.values(w, 0).T + bias


@pytest.mark.slow(on="emulated")
def test_every_format(kind):
    device, scheme, dtype = kind
    for m, n, k in (3, 132, 4096), (70, 65, 256):
        w, x = samples.weight(1, n, k, device, scheme=scheme), samples.rows(m, k, device=device, dtype=dtype)
        bias = samples.rows(n, device=device, seed=1, dtype=dtype)
        assert_rows(tetrad.linear(x, tetrad.pack(w), bias), expected(x, w, bias), dtype=dtype)


@pytest.mark.parametrize("sms", [pytest.param(3, marks=pytest.mark.slow(on="emulated")), 7, 132])
@pytest.mark.parametrize(("m", "n", "k"), [(5, 385, 1184), (41, 260, 640), (90, 128, 512), (131, 130, 384)])
def test_every_way_to_cut_the_work(kernel, use_backend, monkeypatch, sms, m, n, k):
    device = use_backend(kernel, sms)
    w, x = samples.weight(1, n, k, device), samples.rows(m, k, device=device)
    p, bias = tetrad.pack(w), torch.randn(n, **samples.rng(0, device))
    for way in list(tiling.candidates(current_gpu(device).config, layout_of(p), m, sms)):
        monkeypatch.setattr(tiling, "choose", lambda *_, way=way: way)
        call_cache.forget_all()
        assert_rows(tetrad.linear(x, p, bias), expected(x, w, bias))


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0, 3), (1, 2, 2)])
def test_any_leading_axes(device, shape):
    w, x = samples.weight(1, 40, 64, device), samples.rows(*shape, 64, device=device)
    p = tetrad.pack(tetrad.QuantizedWeight(w.codes[0], w.scales[0], "int4"))
    for _ in range(2):
        assert_rows(tetrad.linear(x, p)[None], expected(x, w)[None])


def test_views_and_parameters(device):
    w, wide = samples.weight(1, 64, 2048, device), samples.rows(4, 2064, device=device)
    bias = torch.nn.Parameter(samples.rows(128, device=device))
    for x, own_bias in (wide[:, :2048], bias[1:65]), (wide[:, 3:2051].requires_grad_(), bias[::2]):
        out = torch.full((4, 80), math.nan, dtype=torch.bfloat16, device=device)
        tetrad.linear(x, tetrad.pack(w), own_bias, out=out[:, 8:72])
        assert_rows(out[:, 8:72], expected(x, w, own_bias))
        assert out[:, :8].isnan().all() and out[:, 72:].isnan().all()


def test_a_bad_row_reaches_no_other(device):
    w, x = samples.weight(1, 128, 4096, device), samples.rows(3, 4096, device=device)
    x[1] = math.nan
    assert_rows(tetrad.linear(x, tetrad.pack(w)), expected(x, w))


def test_batch_invariant_rows(device):
    p, x = tetrad.pack(samples.weight(1, 128, 2048, device)), samples.rows(140, 2048, device=device)
    alone = tetrad.linear(x[137], p, batch_invariant=True)
    assert_same_bits(alone, tetrad.linear(x, p, batch_invariant=True)[137])


@given(m=st.integers(1, 150), n=st.integers(48, 400), groups=st.integers(1, 40), seed=st.integers(0, 99))
def test_random_shapes(device, m, n, groups, seed):
    w, x = samples.weight(1, n, groups * 32, device, seed), samples.rows(m, groups * 32, device=device)
    assert_rows(tetrad.linear(x, tetrad.pack(w)), expected(x, w))
