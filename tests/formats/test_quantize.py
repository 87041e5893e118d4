"""Rounding to each format, and what its codes mean."""

from dataclasses import replace

import pytest
import torch

import tetrad
from tetrad.formats.catalog import SCHEMES

from support import oracle, samples


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_quantize_rounds_to_the_nearest_value(dtype):
    original = (samples.rows(2, 64, 128).float() * torch.logspace(-3, 3, 64)[:, None]).to(dtype)
    original[0, 0] = 0
    w = tetrad.quantize(original, "int4")
    assert (w.codes.shape, w.scales.shape, w.scales.dtype) == ((2, 64, 64), (2, 64, 4), torch.bfloat16)
    steps = w.scales.double().repeat_interleave(32, -1)
    assert ((oracle.values(w, slice(None)) - original).abs() <= steps * 0.500001).all()
    assert (steps <= original.abs().unflatten(-1, (4, 32)).amax(-1).double().repeat_interleave(32, -1) / 7.4).all()


def test_the_low_nibble_is_the_even_column():
    w = tetrad.QuantizedWeight(torch.full((1, 16), 0xF0, dtype=torch.uint8), torch.tensor([[-0.5]]).bfloat16(), "int4")
    assert w.dequantize(torch.float32).tolist() == [[4, -3.5] * 16]


@pytest.mark.parametrize("group_size", [64, 128, 384, -1])
def test_quantize_int4_in_larger_groups(group_size):
    original = samples.rows(2, 8, 384)
    w = tetrad.quantize(original, "int4", group_size)
    assert w.group_size == (384 if group_size == -1 else group_size)
    steps = w.scales.double().repeat_interleave(w.group_size, -1)
    assert ((oracle.values(w, slice(None)) - original).abs() <= steps * 0.500001).all()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_quantize_rounds_to_the_nearest_fp4_value(format, size):
    original = torch.randn(3, 16, 96, **samples.rng(0)) * torch.tensor([size, size / 100, 0])[:, None, None]
    original[0, 0, :32] = 0
    w = tetrad.quantize(original, format)
    errors = (oracle.values(w, slice(None)) - original).abs()
    for code in range(16):
        other = oracle.values(replace(w, codes=torch.full_like(w.codes, code * 0x11)), slice(None))
        assert (errors <= (other - original).abs() * 1.00001).all()
    assert (errors.norm(dim=(1, 2)) <= 0.13 * original.double().norm(dim=(1, 2))).all()
    assert not w.scales[0, 0, 0].view(torch.uint8) and torch.equal(tetrad.pack(w).unpack().dequantize(), w.dequantize())


def test_mxfp4_takes_the_smallest_scale_that_clips_nothing_and_ties_go_to_even():
    w = tetrad.quantize(torch.tensor([1.2, 2.7, 3, 3.1, 5.5, 6, 6.1]).repeat_interleave(32)[None], "mxfp4")
    assert (w.scales.int() - 127).tolist() == [[-2, -1, -1, 0, 0, 0, 1]]
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]]).repeat(1, 4)
    assert tetrad.quantize(-ties, "mxfp4").dequantize()[0, :8].tolist() == [0, -1, -1, -2, -2, -4, -4, -6]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_dequantize(dtype, scheme):
    w = samples.weight(3, 20, 256, scheme=scheme)
    assert torch.equal(w.dequantize(dtype), oracle.values(w, slice(None)).to(dtype))


def _group_errors(w, original):
    differences = oracle.values(w, slice(None)) - original.double()
    return differences.unflatten(-1, (-1, w.group_size)).norm(dim=-1)


@pytest.mark.parametrize(
    ("format", "group_size", "gain"),
    [("int4", 32, 0.12), ("int4", 128, 0.1), ("int4", -1, 0.1), ("nvfp4", None, 0.12), ("mxfp4", None, 0.02)],
)
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_a_search_lowers_the_error(format, group_size, gain, size):
    original = torch.randn(2, 64, 256, **samples.rng(0)) * size
    original[0, 0] = 0
    original[0, 1, :128] = size
    usual, searched = (tetrad.quantize(original, format, group_size, search) for search in (False, True))
    before, after = _group_errors(usual, original), _group_errors(searched, original)
    assert after.norm() < (1 - gain) * before.norm() and not after[0, 0].any()
    assert format == "nvfp4" or (after <= before * 1.0001).all()  # NVFP4's global scale differs too
    assert torch.equal(tetrad.pack(searched).unpack().dequantize(), searched.dequantize())


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_search_still_takes_the_nearest_codes_whatever_the_layout(format):
    original = samples.rows(2, 64, 128)
    w = tetrad.quantize(original, format, search=True)
    errors = (oracle.values(w, slice(None)) - original).abs()
    for code in range(16):
        other = oracle.values(replace(w, codes=torch.full_like(w.codes, code * 0x11)), slice(None))
        assert (errors <= (other - original).abs() * 1.0001 + 1e-7).all()
    assert torch.equal(tetrad.quantize(original.mT.contiguous().mT, format, search=True).codes, w.codes)
    with pytest.raises(TypeError, match="search must be a bool"):
        tetrad.quantize(original, format, search="yes")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_gpu_searches_as_well_as_the_cpu(format):
    original = samples.rows(2, 64, 256)
    here, there = (tetrad.quantize(original.to(place), format, search=True).to("cpu") for place in ("cpu", "cuda"))
    assert _group_errors(there, original).norm() == pytest.approx(_group_errors(here, original).norm(), rel=1e-3)
