"""A call is checked and prepared once for its signature, whatever its arguments need on the way."""

import pickle

import pytest
import torch

import tetrad
from tetrad.backends.reference.backend import ReferenceBackend
from tetrad.runtime import call_cache

from support import oracle, samples
from support.oracle import LAYER_TOLERANCE, assert_rows


@pytest.fixture
def prepared(monkeypatch):
    """The names of the operations that the backend has been asked to prepare."""
    names = []

    def count(name, prepare):
        monkeypatch.setattr(ReferenceBackend, name, lambda *given: (names.append(name), prepare(*given))[1])

    count("gemm", ReferenceBackend.gemm), count("layer", ReferenceBackend.layer)
    call_cache.forget_all()
    yield names
    call_cache.forget_all()


def transposed(tensor):
    return tensor.T.contiguous().T


@pytest.mark.parametrize(
    "change",
    [
        lambda x, ids, weights: (x, ids, weights),
        lambda x, ids, weights: (x, ids, weights.bfloat16()),
        lambda x, ids, weights: (x, transposed(ids.long()), transposed(weights.half())),
        lambda x, ids, weights: (transposed(x), ids, weights),
    ],
    ids=["plain", "bf16 router weights", "strided routing", "strided x"],
)
def test_all_layers_of_a_model_share_one_preparation(prepared, change):
    for seed in range(3):
        weights = samples.layer_weights(4, 64, 32, seed=seed)
        x, *routing = change(samples.rows(5, 64, seed=seed), *samples.routing(5, 4, 2, seed=seed))
        assert_rows(tetrad.Experts(*weights)(x, *routing), oracle.layer(x, weights, *routing), LAYER_TOLERANCE)
    assert prepared == ["layer"]


def test_gemms_too_but_each_routing_form_has_its_own(prepared):
    """Here the counts of the masked form look just like the indices of the contiguous one."""
    for seed in range(3):
        w, x, ones = samples.weight(4, 32, 64, seed=seed), samples.rows(4, 64, seed=seed), samples.ints([1] * 8)[::2]
        assert_rows(tetrad.grouped_contiguous(x, tetrad.pack(w), ones), oracle.gemm(x, w, ones))
        assert_rows(tetrad.grouped_masked(x[:, None], tetrad.pack(w), ones)[:, 0], oracle.gemm(x, w, torch.arange(4)))
    assert prepared == ["gemm", "gemm"]


def test_a_pickled_layer_is_the_same_layer(prepared):
    experts = tetrad.Experts(*samples.layer_weights(4, 64, 32, scheme="mxfp4"), input_format="fp8")
    given = samples.rows(5, 64), *samples.routing(5, 4, 2)
    copied = pickle.loads(pickle.dumps(experts))
    oracle.assert_same_bits(copied(*given), experts(*given))
    assert prepared == ["layer"] and repr(copied) == repr(experts)


def test_the_cache_is_bounded(prepared, monkeypatch):
    monkeypatch.setattr(call_cache, "_MAX_CALLS", 3)
    p = tetrad.pack(samples.weight(1, 32, 64))
    for rows in 1, 2, 3, 1, 4, 1:
        tetrad.linear(samples.rows(rows, 64), p)
    assert len(prepared) == 5
