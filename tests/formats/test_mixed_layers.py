"""Layers whose projections differ in format, and the edges of the formats with offsets, tables and 8 bits."""

import math
from dataclasses import replace

import pytest
import torch

import tetrad
from tetrad.formats.widening import in_one_format

from support import oracle, samples
from support.oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits
from support.samples import ints

ALL = slice(None)


def multiply(x, w):
    return tetrad.grouped_contiguous(x, tetrad.pack(w), ints([0] * len(x), x.device))


@pytest.mark.all_cpu_kernels
@pytest.mark.parametrize(
    "scheme", ["affine4+int8_g16", pytest.param("affine8_g16+nvfp4", marks=pytest.mark.slow(on="emulated"))]
)
def test_down_has_a_format_of_its_own(device, scheme):
    """The second has the largest stages, of which a small ring holds only one."""
    weights = samples.layer_weights(3, 544, 288, device, scheme=scheme)
    bias = {"down_bias": samples.rows(3, 544, device=device)}
    experts = tetrad.Experts(*weights, **bias)
    assert f"format={scheme}," in repr(experts) and experts.format == weights[0].format
    for tokens in 1, 5, 40:
        x, routing = samples.rows(tokens, 544, device=device), samples.routing(tokens, 3, 2, device)
        assert_rows(experts(x, *routing), oracle.layer(x, weights, *routing, **bias), LAYER_TOLERANCE)


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ("int4_g32", "affine4", "affine4"),
        ("int4_g128", "affine4", "affine4"),
        ("int4_g64_zeros", "affine4", "affine8"),
        ("int4_row_zeros_fp16", "int8_g128_zeros_fp16", "int8"),
        ("iq4", "int4_g32", "int8"),
        ("mxfp4", "int4_g32", "int8"),
        ("int8_g16", "affine4", "affine8"),
        ("int8_row", "affine8_g32", "affine8"),
    ],
)
def test_gate_and_up_are_widened_exactly(first, second, common):
    gate, up = samples.weight(2, 128, 256, scheme=first), samples.weight(2, 128, 256, seed=1, scheme=second)
    for given, widened in zip((gate, up), in_one_format([gate, up]), strict=True):
        assert widened.format == common and torch.equal(oracle.values(widened, ALL), oracle.values(given, ALL))
    down, x, routing = samples.weight(2, 256, 128), samples.rows(4, 256), samples.routing(4, 2, 2)
    experts = tetrad.Experts(gate, up, down)
    assert_rows(y := experts(x, *routing), oracle.layer(x, (gate, up, down), *routing), LAYER_TOLERANCE)
    experts.reload(gate, up, down)
    assert_same_bits(experts(x, *routing), y)


@pytest.mark.parametrize("pair", ["int4_g32 int4_g32_fp16", "nvfp4 int8_g16", "int8_g32_zeros affine4"])
def test_gate_and_up_that_no_format_holds(pair):
    gate, up = (samples.weight(2, 32, 64, scheme=scheme) for scheme in pair.split())
    gate = replace(gate, scales=gate.scales * 2.0**-20) if pair.startswith("int4") else gate
    with pytest.raises(ValueError, match=r"gate is .* and up is .* no one format holds both exactly"):
        tetrad.Experts(gate, up, samples.weight(2, 64, 32))


def test_reload_names_both_formats():
    experts = tetrad.Experts(*samples.layer_weights(2, 64, 32, scheme="affine4+int8_g16"))
    with pytest.raises(ValueError, match=r"are affine4, but this layer holds affine4\+int8_g16"):
        experts.reload(*samples.layer_weights(2, 64, 32, scheme="affine4"))


def test_input_format_refuses_them():
    with pytest.raises(ValueError, match="'fp8' needs int4 or mxfp4 or nvfp4 weights, but down is int8"):
        tetrad.Experts(*samples.layer_weights(2, 64, 32, scheme="int4_g32+int8_g32"), input_format="fp8")
    with pytest.raises(ValueError, match=r"down is mxfp4 .* with input_format, a layer has one format"):
        tetrad.Experts(*samples.layer_weights(2, 64, 32, scheme="int4_g32+mxfp4"), input_format="fp8")
    with pytest.raises(ValueError, match="format 'iq4' is not supported: Tetrad rounds to 'int4', 'mxfp4', 'nvfp4'"):
        tetrad.quantize(torch.ones(2, 32), "iq4")


@pytest.mark.parametrize(("scheme", "dtype"), [("affine4", torch.half), ("affine8_g16", torch.bfloat16)])
@pytest.mark.parametrize("ratio", [0, 2.0**-9, 2.0**7])
def test_offsets_far_from_their_scales(device, scheme, dtype, ratio):
    """With a ratio of 0, a row has only offsets. The largest codes meet the largest constants."""
    w = samples.weight(1, 8, 64, device, scheme=scheme)
    largest = 2 - 2.0**-7
    w.codes[:, :4], w.offsets[:, :4], w.scales[:, :4] = 0, -largest * (8 if scheme == "affine4" else 128), largest
    w.scales[:, 2:].mul_(ratio)
    y = multiply(torch.eye(64, device=device).to(dtype), w)
    assert torch.equal(y, oracle.values(w, 0).T.to(dtype))


@pytest.mark.parametrize(("value", "message"), [(math.nan, "hold a NaN"), (2.0**120, r"reach 2\^120")])
def test_offsets_that_cannot_be_decoded(value, message):
    w = samples.weight(3, 8, 64, scheme="affine4")
    w.offsets[2, 1, 1] = value
    with pytest.raises(ValueError, match=rf"w\.offsets of expert 2 {message}"):
        tetrad.pack(w)


def test_offsets_belong_to_their_formats():
    w = samples.weight(1, 8, 64, scheme="affine4")
    for changes, message in (
        ({"offsets": None}, "offsets must be given for format 'affine4'"),
        ({"format": "int4"}, "offsets must be None for format 'int4'"),
        ({"offsets": w.offsets[:, :4]}, "offsets must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            replace(w, **changes)
