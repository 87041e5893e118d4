"""Packing, and its inverse."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tetrad
from tetrad.formats import slices
from tetrad.formats.catalog import SCHEMES

from support import oracle, samples


@given(experts=st.integers(1, 5), n=st.integers(1, 600), groups=st.integers(1, 9), exponent=st.integers(-125, 115))
def test_unpack_returns_the_same_codes_and_scales(real_device, monkeypatch, experts, n, groups, exponent):
    monkeypatch.setattr(slices, "_PART_VALUES", 1 << 15)
    w = samples.weight(experts, n, 32 * groups, real_device)
    w.scales.mul_(2.0**exponent)
    back = tetrad.pack(w).unpack()
    assert torch.equal(back.codes, w.codes) and torch.equal(back.scales, w.scales)


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=6)
@given(experts=st.integers(1, 3), n=st.integers(1, 300), groups=st.integers(1, 9))
def test_unpack_returns_the_same_values(real_device, monkeypatch, scheme, experts, n, groups):
    monkeypatch.setattr(slices, "_PART_VALUES", 1 << 15)
    w = samples.weight(experts, n, (SCHEMES[scheme].group or 22) * groups, real_device, scheme=scheme)
    back = tetrad.pack(w).unpack()
    assert (back.format, back.group_size, back.scales.dtype) == (w.format, w.group_size, w.scales.dtype)
    assert torch.equal(oracle.values(back, slice(None)), oracle.values(w, slice(None)))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("k", [128, 2048])
def test_packed_size_is_within_two_percent(scheme, k):
    w = samples.weight(2, 256, k, scheme=scheme)
    stored = sum(
        tensor.nbytes for tensor in (w.codes, w.scales, w.zeros, w.offsets, w.global_scale) if tensor is not None
    )
    assert tetrad.pack(w).nbytes <= 1.02 * stored


def test_a_layer_packed_in_slices(monkeypatch):
    three, inputs = samples.layer_weights(2, 288, 352), (samples.rows(3, 288), *samples.routing(3, 2, 2))
    monkeypatch.setattr(slices, "_PART_VALUES", 1)
    oracle.assert_rows(tetrad.Experts(*three)(*inputs), oracle.layer(inputs[0], three, *inputs[1:]), 1.2e-2)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_matrix_needs_no_expert_axis(format):
    w = tetrad.quantize(samples.rows(40, 64), format)
    p = tetrad.pack(w)
    assert p.shape == w.shape == (40, 64) and torch.equal(p.unpack().dequantize(), w.dequantize())


def test_four_and_a_half_bits_per_value():
    assert tetrad.pack(samples.weight(2, 512, 7168)).nbytes == 2 * 512 * (7168 * 4.5 / 8 + 1)


@pytest.mark.parametrize("scheme", ["int4_g32", "int4_row_zeros", "mxfp4", "nvfp4"])
def test_an_expert_is_one_row_of_bytes(scheme):
    w = samples.weight(3, 40, 64, scheme=scheme)
    p = tetrad.pack(w)
    p.data[0] = p.data[2]
    assert torch.equal(p.unpack().dequantize(), w.dequantize()[[2, 1, 2]])


def test_pack_into_an_earlier_result():
    p, w = tetrad.pack(samples.weight(2, 40, 64)), samples.weight(2, 40, 64, seed=1)
    assert tetrad.pack(w, out=p) is p and torch.equal(p.unpack().dequantize(), w.dequantize())


@pytest.mark.parametrize(
    ("scale", "problem"), [(math.nan, "NaN"), (-math.inf, "infinity"), (2.0**122, "too large"), (-1e-37, "too wide")]
)
def test_scales_that_cannot_be_decoded_are_refused(real_device, scale, problem):
    w = samples.constant_weight(3, 40, 64, 1000.0, real_device)
    p = tetrad.pack(w)
    before = p.data.clone()
    w.scales[:, 0], w.scales[2, 7, 1] = 2, scale
    with pytest.raises(ValueError, match=rf"w\.scales of expert 2 .*{problem}"):
        tetrad.pack(w, out=p)
    assert torch.equal(p.data, before)


def test_a_group_of_zeros_may_have_any_tiny_scale(device):
    """Quantizers give such groups the smallest normal number."""
    w = samples.constant_weight(1, 4, 64, 1000.0, device)
    w.codes[..., 16:], w.scales[..., 1] = 0x88, 1.2e-38
    x = torch.cat([torch.zeros(1, 32), torch.full((1, 32), 1e30)], 1).bfloat16().to(device)
    assert not tetrad.grouped_contiguous(x, tetrad.pack(w), samples.ints([0], device)).any()
    assert torch.equal(tetrad.pack(w).unpack().dequantize(), w.dequantize())
