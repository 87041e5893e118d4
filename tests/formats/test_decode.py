"""Every weight format with both activation types: exact decodes, ragged shapes, and the edges of their ranges."""

import math
from dataclasses import replace

import pytest
import torch

import tetrad
from tetrad.formats.catalog import SCHEMES

from support import oracle, samples
from support.oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits
from support.samples import ints

BOTH_TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def multiply(x, w):
    """By expert 0, through the layer's main loop and epilogue."""
    return tetrad.grouped_contiguous(x, tetrad.pack(w), ints([0] * len(x), x.device))


def fp4_weight(format, scale_bytes, device, global_scale=1.0, code=7):
    """One expert, whose codes are all the same; 7 is the value 6."""
    scales = torch.as_tensor(scale_bytes, dtype=torch.uint8, device=device)[None]
    codes = scales.new_full((*scales.shape[:2], scales.shape[2] * SCHEMES[format].group // 2), code * 0x11)
    if format == "mxfp4":
        return tetrad.QuantizedWeight(codes, scales, format)
    multiplier = torch.tensor([global_scale], device=device)
    return tetrad.QuantizedWeight(codes, scales.view(torch.float8_e4m3fn), format, global_scale=multiplier)


@pytest.mark.parametrize("tokens", [8, 128])
def test_each_weight_is_its_value_rounded_once(kind, tokens):
    device, scheme, dtype = kind
    w = samples.weight(1, 132, 256, device, scheme=scheme)
    x, expected = (torch.eye(256, device=device) * 256).to(dtype), oracle.values(w, 0).T * 256  # above subnormals
    batches = range(0, 256, tokens if device.type == "cuda" or tokens > 8 else 56)
    for first in batches:
        assert torch.equal(multiply(x[first : first + tokens], w), expected[first : first + tokens].to(dtype))


def test_a_gemm_of_every_width_and_split(kind):
    device, scheme, dtype = kind
    every = range(1, 17) if device.type == "cuda" else (1, 2, 9)
    for counts, n, k in ([8 * i - i % 3 for i in every], 384, 256), ([3, 20], 65, 2048):
        w = samples.weight(len(counts), n, k, device, scheme=scheme)
        x = samples.rows(sum(counts), k, device=device, dtype=dtype)
        m_indices = torch.arange(len(counts), device=device).repeat_interleave(ints(counts, device)).int()
        assert_rows(tetrad.grouped_contiguous(x, tetrad.pack(w), m_indices), oracle.gemm(x, w, m_indices), dtype=dtype)


@pytest.mark.slow(on="emulated")
def test_a_layer_with_biases(kind):
    device, scheme, dtype = kind
    group = SCHEMES[scheme].group
    hidden, intermediate = (group * (200 // group + 1), group * (150 // group + 1)) if group else (208, 136)
    weights = samples.layer_weights(3, hidden, intermediate, device, scheme=scheme)
    sizes = {"gate_bias": intermediate, "up_bias": intermediate, "down_bias": hidden}
    biases = {name: samples.rows(3, n, device=device, seed=len(name)) for name, n in sizes.items()}
    experts = tetrad.Experts(*weights, **biases)
    for tokens in 2, 40:
        x, routing = samples.rows(tokens, hidden, device=device, dtype=dtype), samples.routing(tokens, 3, 2, device)
        assert_rows(experts(x, *routing), oracle.layer(x, weights, *routing, **biases), LAYER_TOLERANCE, dtype)


@pytest.mark.parametrize(
    ("scheme", "n", "k"),
    [
        *(("nvfp4", 65, k) for k in (16, 176, 1440)),
        *(("mxfp4", 176, k) for k in (96, 352, 2880)),
        *(("int4_row", n, k) for n, k in ((65, 2), (96, 100), (1, 1442), (130, 176))),
        ("int4_g128_zeros", 65, 384),
    ],
)
def test_shapes_that_are_not_whole_tiles(device, scheme, n, k):
    w, wide = samples.weight(1, n, k, device, scheme=scheme), samples.rows(5, k + 8, device=device)
    wide[:, k:] = math.nan
    assert_rows(multiply(wide[:, :k], w), wide[:, :k].double() @ oracle.values(w, 0).T)


@pytest.mark.parametrize(("hidden", "intermediate"), [(100, 64), (96, 50), (66, 126)])
def test_a_layer_whose_widths_are_no_multiple_of_eight(device, hidden, intermediate):
    weights = samples.layer_weights(2, hidden, intermediate, device, scheme="int4_row")
    bias = {"up_bias": samples.rows(2, intermediate, device=device)}
    experts, x, counts = tetrad.Experts(*weights, **bias), samples.rows(6, hidden, device=device), ints([3, 1], device)
    routing, rows = samples.routing(6, 2, 2, device), samples.masked_experts(counts, 3).view(6, 1)
    for _ in range(2):  # a repeated call takes a shorter path
        assert_rows(experts(x, *routing), oracle.layer(x, weights, *routing, **bias), LAYER_TOLERANCE)
        y = experts.masked(x.view(2, 3, -1), counts).view(6, 1, -1)
        assert_rows(y, oracle.routes(x, weights, rows, **bias), LAYER_TOLERANCE)


@pytest.mark.parametrize(
    "schemes",
    [("int4_g128", "int4_g32", "int4_g64"), ("int4_g128_zeros", "int4_row", "int4_g128"), ("int4_row",) * 3],
    ids="-".join,
)
def test_projections_may_differ_in_groups_and_zero_points(device, schemes):
    shapes = (128, 256), (128, 256), (256, 128)
    weights = [samples.weight(2, *shapes[i], device, i, scheme) for i, scheme in enumerate(schemes)]
    x, routing = samples.rows(4, 256, device=device), samples.routing(4, 2, 2, device)
    assert_rows(tetrad.Experts(*weights)(x, *routing), oracle.layer(x, weights, *routing), LAYER_TOLERANCE)


def test_groups_that_share_no_size_are_refused():
    up, down = samples.weight(2, 48, 64), samples.weight(2, 64, 48, scheme="int4_row")
    with pytest.raises(ValueError, match=r"group sizes \(up 32, down 48\)"):
        tetrad.Experts(None, up, down)


@BOTH_TYPES
def test_every_nvfp4_scale_byte_beside_the_largest(device, dtype):
    every = [byte for byte in range(256) if byte % 128 != 127]
    w = fp4_weight("nvfp4", [[byte, 0x7E] for byte in every for _ in range(2)], device)
    nibbles = torch.arange(16, dtype=torch.uint8, device=device)
    w.codes[:] = nibbles[0::2].repeat(2) + 16 * nibbles[1::2].repeat(2)
    assert torch.equal(multiply(torch.eye(32, device=device).to(dtype), w).double(), oracle.values(w, 0).T)


@BOTH_TYPES
def test_the_smallest_nvfp4_scale_in_a_row_of_its_own(device, dtype):
    w = fp4_weight("nvfp4", [[0x01] * 8, [0x7E] * 8], device, 1.0)
    assert multiply(torch.ones(1, 128, device=device).to(dtype), w)[0, 0] == 1.5


def test_a_global_scale_is_applied_in_fp32(device):
    w = fp4_weight("nvfp4", [[0x7E] * 256], device, 2.0**-14)
    assert multiply(torch.ones(1, 4096, device=device).half(), w).item() == 672


def test_gate_and_up_keep_their_own_global_scales(device):
    gate, up, down = samples.layer_weights(2, 64, 64, device, scheme="nvfp4")
    gate.global_scale.mul_(torch.tensor([1, 0.1], device=device))
    up.global_scale.mul_(torch.tensor([0.1, 1], device=device))
    x, routing = samples.rows(6, 64, device=device), samples.routing(6, 2, 1, device)
    assert_rows(tetrad.Experts(gate, up, down)(x, *routing), oracle.layer(x, (gate, up, down), *routing), 1.2e-2)


def test_every_mxfp4_scale_byte(device):
    """Byte 0 is 2^-127, not zero. At 254, 6 times the scale is beyond BF16, but a small x brings the result back."""
    w = fp4_weight("mxfp4", [[byte] for byte in range(255)], device)
    x = (torch.eye(2, 32) * torch.tensor([[1], [2.0**-10]])).bfloat16().to(device)
    y, expected = multiply(x, w), (x.double() @ oracle.values(w, 0).T).bfloat16()
    assert torch.equal(y[0, :250], expected[0, :250]) and torch.equal(y[1, 10:], expected[1, 10:]) and y[0, 0] > 0


@pytest.mark.parametrize(("dtype", "span"), [(torch.bfloat16, 133), (torch.float16, 24)])
def test_the_widest_mxfp4_row_is_exact_and_a_wider_one_is_refused(device, dtype, span):
    x = torch.eye(64, device=device)[[0, 32]].to(dtype)
    w = fp4_weight("mxfp4", [[140, 140 - span]], device, code=1)
    assert multiply(x, w).double().flatten().tolist() == [2.0**12, 2.0 ** (12 - span)]
    with pytest.raises(ValueError, match=rf"w\.scales of expert 0 span too wide .*{dtype}"):
        multiply(x, fp4_weight("mxfp4", [[140, 139 - span]], device, code=1))


@BOTH_TYPES
def test_an_all_zero_mxfp4_block_has_byte_zero(device, dtype):
    w = fp4_weight("mxfp4", [[135, 0, 0]], device)
    w.codes[..., 16:32], w.codes[..., 32:] = 0, 0x88
    assert multiply(torch.ones(1, 96, device=device).to(dtype), w).item() == 6 * 256 * 32


@pytest.mark.parametrize(("scheme", "dtype"), [("int4_g32_zeros_fp16", torch.bfloat16), ("int4_g128_fp16", torch.half)])
def test_every_fp16_scale(device, scheme, dtype):
    """Subnormals and both signs; each beside a scale 256 times its size, where FP16 has one."""
    bits = torch.arange(0, 0x7C00, 1 if device.type == "cuda" else 251, device=device).short()
    scales = torch.cat([bits.view(torch.half), -bits.view(torch.half)])
    scales = torch.stack([scales, (scales * 256).nan_to_num()], 1)[None]
    w = replace(samples.weight(1, scales.shape[1], 2 * SCHEMES[scheme].group, device, scheme=scheme), scales=scales)
    x = torch.eye(16, w.shape[2], device=device).to(dtype)
    assert torch.equal(multiply(x, w), oracle.values(w, 0).T[:16].to(dtype))


@pytest.mark.parametrize("size", [2.0**-20, 2.0**20])
def test_bf16_scales_beyond_fp16_are_rescaled(device, size):
    w = samples.weight(1, 64, 128, device, scheme="int4_g64_zeros")
    w.scales.mul_(size)
    x = (samples.rows(3, 128, device=device) * (2**12 if size < 1 else 2**-10)).half()
    assert_rows(multiply(x, w), x.double() @ oracle.values(w, 0).T, dtype=torch.half)


def test_a_range_that_only_bf16_holds():
    good, down = samples.weight(2, 32, 64), samples.weight(2, 64, 32)
    wide = samples.weight(2, 32, 64)
    wide.scales[1, 5] = torch.tensor([1, 2.0**-40])
    x, routing, p = samples.rows(2, 64), samples.routing(2, 2, 2), tetrad.pack(good)
    either, only_fp16 = tetrad.Experts(None, good, down), tetrad.Experts(None, good, down, dtype=torch.half)
    before = [layer(x.half(), *routing) for layer in (either, only_fp16)]
    tetrad.grouped_contiguous(x.half(), p, ints([0, 1]))
    either.reload(None, wide, down), tetrad.pack(wide, out=p)
    assert_rows(either(x, *routing), oracle.layer(x, (None, wide, down), *routing), LAYER_TOLERANCE)
    for refused in (
        lambda: either(x.half(), *routing),
        lambda: tetrad.grouped_contiguous(x.half(), p, ints([0, 1])),
        lambda: only_fp16.reload(None, wide, down),
        lambda: tetrad.Experts(None, wide, down, dtype=torch.half),
    ):
        with pytest.raises(ValueError, match=r"(w|up)\.scales of expert 1 .* use torch.bfloat16"):
            refused()
    either.reload(None, good, down)
    for layer, y in zip((either, only_fp16), before, strict=True):
        assert_same_bits(layer(x.half(), *routing), y)


def test_an_fp16_intermediate_overflows_loudly(device):
    """gate = up = 300 makes 90,000. The documented limit: the row is not finite, rather than clipped."""
    up, down = samples.constant_weight(1, 32, 32, 300 / 32, device), samples.constant_weight(1, 32, 32, 2**-10, device)
    x, routing = torch.ones(1, 32, device=device), (ints([[0]], device), torch.ones(1, 1, device=device))
    experts = tetrad.Experts(up, up, down)
    assert not experts(x.half(), *routing).isfinite().any() and experts(x.bfloat16(), *routing).isfinite().all()


@pytest.mark.parametrize(
    ("scheme", "tensor", "value"),
    [
        ("mxfp4", "scales", 255),
        ("nvfp4", "scales", math.nan),
        ("nvfp4", "global_scale", math.nan),
        ("nvfp4", "global_scale", -math.inf),
        ("int4_row_fp16", "scales", math.inf),
        ("int4_g64_zeros", "zeros", 16),
    ],
)
def test_values_that_mean_nothing_are_refused(real_device, scheme, tensor, value):
    w = samples.weight(3, 8, 128, real_device, scheme=scheme)
    getattr(w, tensor).view(3, -1)[2, -1] = value
    with pytest.raises(ValueError, match=rf"w\.{tensor} of expert 2"):
        tetrad.pack(w)
