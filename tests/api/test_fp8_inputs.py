"""FP8 inputs: the rounding of both sides, and every operation with input_format="fp8"."""

import math

import pytest
import torch

import tetrad
from tetrad.backends.cuda import tiling
from tetrad.formats.catalog import SCHEMES
from tetrad.formats.inputs import FP8_INPUT
from tetrad.packing.weight import layout_of
from tetrad.runtime import call_cache, choice
from tetrad.specs.chips import Target

from support import oracle, samples
from support.backends import case, current_gpu
from support.oracle import assert_rows, assert_same_bits
from support.samples import ints

FP8 = {"input_format": "fp8"}
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# Besides a scheme and a type, whether the weights are packed for FP8. The emulator runs the first six.
FEW = [("int4_g32", BF16, True), ("mxfp4", BF16, True), ("mxfp4", torch.half, False)]
FEW += [("int4_g64_zeros_fp16", torch.half, False), ("int4_row_zeros", BF16, False), ("nvfp4", BF16, False)]
EVERY = [(scheme, dtype, False) for scheme, dtype in samples.KINDS if FP8_INPUT.meets(SCHEMES[scheme].format)]
EVERY += [
    (scheme, dtype, True)
    for scheme, dtype in samples.KINDS
    if FP8_INPUT.fastest_order(SCHEMES[scheme]) != SCHEMES[scheme]
]
KINDS = pytest.mark.parametrize(
    ("where", "scheme", "dtype", "for_fp8"),
    [
        *(("emulated", *each) for each in FEW),
        *(case("emulated:sm_89", *each, marks=[pytest.mark.slow]) for each in FEW),
        *(("pytorch", *each) for each in EVERY),
        *(case("wgmma", *each) for each in EVERY),
        *(case("mma:sm_89", *each) for each in FEW),
        *(case("mma:sm_120", *each) for each in FEW),
    ],
    indirect=["where"],
    ids=str,
)
BOTH = pytest.mark.parametrize("scheme", ["int4_g32", "mxfp4"])
# On Hopper, ptxas gives mma.sync's FP8 products by converting both sides.
ON_GPU = [case(name) for name in ("wgmma", "mma:sm_89", "mma:sm_120")]
KERNELS = pytest.mark.parametrize("backend", ["emulated", case("emulated:sm_89", marks=[pytest.mark.slow]), *ON_GPU])


@pytest.fixture(params=["pytorch", "emulated", *ON_GPU])
def where(request, use_backend):
    return use_backend(request.param)


def nearest(values):
    """The nearest E4M3 value, with ties to the even code."""
    every = oracle.small_float(torch.arange(127, device=values.device), 4, 3)
    middles, sizes = (every[1:] + every[:-1]) / 2, values.abs().contiguous()
    below, above = (torch.bucketize(sizes, middles, right=right) for right in (False, True))
    return every[torch.where(below % 2 == 0, below, above)] * values.sign()


def binade(sizes):
    return oracle.power_of_two(torch.frexp(sizes.double().abs().amax(-1, keepdim=True)).exponent.long() - 1)


def operands(x):
    scales = binade(x.nan_to_num(0, 0, 0)).clamp(min=2.0**-100) / 128
    return torch.where(x.isfinite().all(-1, keepdim=True), nearest(x.double() / scales) * scales, math.nan)


def weight_values(w, expert):
    exact = oracle.values(w, expert)
    if w.format == "nvfp4":
        largest = w.scales[expert].double().abs().max()
        unit = 8 * w.global_scale[expert].double() / binade((448 / largest).view(1))
        return nearest(exact / unit) * unit
    if w.format != "int4" or w.group_size not in (32, 64, 128):
        return exact
    row_scales = binade(w.scales[expert]) / 8
    return nearest((exact / row_scales).half().double()) * row_scales


def product(x, w, experts, top_k=1):
    experts, rows = experts.flatten(), operands(x)
    y = torch.full((len(experts), w.shape[1]), math.nan, dtype=torch.float64, device=x.device)
    for expert in set(experts.unique().tolist()) & set(range(len(w.codes))):
        routes = (experts == expert).nonzero().flatten()
        y[routes] = rows[routes // top_k] @ weight_values(w, expert).T
    return y


def routes_of(x, weights, ids, activation="silu", up_bias=0, down_bias=0):
    gate, up = (w and product(x, w, ids, ids.shape[1]) for w in weights[:2])
    hidden = oracle.activate(activation, *((up + up_bias, None) if gate is None else (gate, up + up_bias)))
    return (product(hidden.to(x.dtype), weights[2], ids) + down_bias).unflatten(0, ids.shape)


def assert_requantized(y, expected, dtype=BF16):
    """The accumulator's last bits move a few values of the intermediate to the next code, which is 6% to 12% away."""
    assert_rows(y, expected, 0.08, dtype)
    live = ~expected.isnan().any(-1)
    assert (y - expected)[live].norm() <= (0.02 if y.is_cuda else 0.006) * expected[live].norm()


def assert_layer(y, routes, router_weights, dtype=BF16):
    assert_requantized(y, (routes.nan_to_num() * router_weights[..., None]).sum(1), dtype)


@KINDS
def test_each_weight_is_its_value_in_fp8(where, scheme, dtype, for_fp8):
    w = samples.weight(1, 136, 256, where, scheme=scheme)
    p = tetrad.pack(w, **FP8 if for_fp8 else {})
    assert torch.equal(p.unpack().dequantize(), w.dequantize())
    x, experts = torch.eye(256, dtype=dtype, device=where) * 64, torch.zeros(256, dtype=torch.int32, device=where)
    assert torch.equal(tetrad.grouped_contiguous(x, p, experts, **FP8), (weight_values(w, 0).T * 64).float().to(dtype))


@KINDS
@pytest.mark.slow(on="emulated")
def test_a_layer_with_biases(where, scheme, dtype, for_fp8):
    hidden, intermediate = (384, 128) if SCHEMES[scheme].group else (386, 70)
    weights = samples.layer_weights(3, hidden, intermediate, where, scheme=scheme)
    x, (ids, router_weights) = samples.rows(30, hidden, device=where, dtype=dtype), samples.routing(30, 4, 2, where)
    biases = {
        "up_bias": samples.rows(3, intermediate, device=where),
        "down_bias": samples.rows(3, hidden, device=where),
    }
    y = tetrad.Experts(*weights, **biases, **FP8)(x, ids, router_weights)
    per_route = {name: bias[ids.flatten() % 3] for name, bias in biases.items()}
    assert_layer(y, routes_of(x, weights, ids, **per_route), router_weights, dtype)


@KINDS
@pytest.mark.slow(on="emulated")
def test_a_few_tokens(where, scheme, dtype, for_fp8):
    """Their rows have unlike scales, and some of their routes are skipped or share an expert."""
    weights = samples.layer_weights(3, 640, 384, where, scheme=scheme)
    experts = tetrad.Experts(*weights, **FP8)
    for tokens in 1, 3:
        x = samples.rows(tokens, 640, device=where, dtype=dtype) * 2.0 ** -torch.arange(tokens, device=where)[:, None]
        x, (ids, router_weights) = x.to(dtype), samples.routing(tokens, 4, 3, where)
        assert_layer(experts(x, ids, router_weights), routes_of(x, weights, ids), router_weights, dtype)


@pytest.mark.parametrize("below", [0, 1, 7, 13])
def test_nvfp4_is_as_accurate_however_far_its_scales_lie_below_the_top(where, below):
    w = samples.weight(2, 64, 64, where, scheme="nvfp4")
    scales = torch.randint(9, 15, w.scales.shape, **samples.rng(0, where)) * 32.0
    scales[1] *= 2.0**-below
    w = tetrad.QuantizedWeight(w.codes, scales.to(E4M3), "nvfp4", global_scale=torch.ones(2, device=where))
    p, x = tetrad.pack(w), torch.eye(64, dtype=BF16, device=where)
    first, second = (tetrad.grouped_contiguous(x, p, ints([e] * 64, where), **FP8).T.double() for e in range(2))
    for got, exact in (first, oracle.values(w, 0)), (second, oracle.values(w, 1)):
        assert ((got - exact).abs() <= exact.abs() / 16).all()
    unpacked = p.unpack()
    assert torch.equal(unpacked.scales.float(), w.scales.float()) and torch.equal(unpacked.global_scale, w.global_scale)


@pytest.mark.parametrize("for_fp8", [False, True])
def test_every_int4_code_under_scales_of_any_sign_and_size(where, for_fp8):
    """Each row has the scale 1, and then every BF16 mantissa in a few binades down to where E4M3 ends, or zero."""
    below = torch.tensor([0, 9, 10, 13, 16, 40, math.inf])
    scales = torch.arange(128, 256)[:, None] / 128 * 2**-below
    scales = torch.cat([torch.ones(256, 1), torch.cat([scales, -scales])], 1).bfloat16()
    codes = (torch.arange(128) % 8 * 0x22 + 0x10).byte().repeat(256, 1)
    w = tetrad.QuantizedWeight(codes[None], scales[None], "int4").to(where)
    p, x = tetrad.pack(w, **FP8 if for_fp8 else {}), torch.eye(256, dtype=BF16, device=where).view(8, 2, 16, -1)[:, 0]
    y = tetrad.grouped_contiguous(x.flatten(0, 1), p, ints([0] * 128, where), **FP8)
    assert torch.equal(y, weight_values(w, 0).T.view(8, 2, 16, -1)[:, 0].flatten(0, 1).to(BF16))
    assert torch.equal(p.unpack().dequantize(), w.dequantize())


@pytest.mark.parametrize("for_fp8", [False, True])
def test_mxfp4_scales_far_below_their_rows_largest(where, for_fp8):
    w = samples.weight(1, 64, 64, where, scheme="mxfp4")
    w.scales[0, :, 0], w.scales[0, :, 1] = 140, 140 - torch.arange(64)
    x, experts = torch.eye(64, dtype=BF16, device=where), torch.zeros(64, dtype=torch.int32, device=where)
    y = tetrad.grouped_contiguous(x, tetrad.pack(w, **FP8 if for_fp8 else {}), experts, **FP8)
    errors = (y.T - oracle.values(w, 0)).abs()
    assert not errors[:15].any() and errors.max() <= 2.0 ** (13 - 16)


@pytest.mark.parametrize(("scheme", "dtype"), [("int4_g32", BF16), ("mxfp4", torch.half)], ids=str)
@pytest.mark.parametrize("k", [96, 8224])
def test_every_backend_quantizes_to_the_same_values(where, scheme, dtype, k):
    source = samples.rng(0)
    x = torch.randn(8, k, **source) * 2 ** (torch.randn(8, k, **source) * 3).clamp(max=8)
    x[0, 0], x[1, -1], x[2], x[3, :4], x[4] = 5000, -7000, 0, torch.tensor([2048, 17, 19, 2**-6]), x[4] * 1e-33
    x, shown = x.to(where, dtype), torch.cat([torch.arange(48), torch.arange(k - 48, k)])
    w = tetrad.quantize(torch.eye(k)[shown].to(where) * 6, "mxfp4")
    if scheme == "int4_g32":
        w = tetrad.QuantizedWeight(w.codes & 0x11 | 0x88, torch.full_like(w.scales, 6, dtype=BF16), "int4")
    y = tetrad.grouped_contiguous(x, tetrad.pack(w), ints([0] * 8, where), **FP8)
    assert torch.equal(y, (operands(x)[:, shown] * 6).to(dtype)) and not y[2].any()


@BOTH
def test_every_gemm_from_the_copy_that_16_bit_calls_use(where, scheme):
    w, x = samples.weight(3, 200, 608, where, scheme=scheme), samples.rows(24, 608, device=where)
    p, ids, counts = tetrad.pack(w), samples.routing(24, 4, 2, where)[0], ints([8, 0, 3], where)
    y = tetrad.indexed(x, p, *tetrad.align(ids, 3, 16), top_k=2, block_m=16, **FP8)
    assert_rows(y, product(x, w, ids, 2))
    assert_rows(tetrad.grouped_contiguous(x, p, ids[:, 0], **FP8), product(x, w, ids[:, 0]))
    y = tetrad.grouped_masked(x.view(3, 8, -1), p, counts, **FP8).flatten(0, 1)
    assert_rows(y, product(x, w, samples.masked_experts(counts, 8)))
    assert_rows(tetrad.grouped_contiguous(x, p, ids[:, 0]), oracle.gemm(x, w, ids[:, 0]))


@KERNELS
@pytest.mark.parametrize("order", [None, "fp8"])
@pytest.mark.parametrize(
    ("sms", "n", "k", "counts"),
    [
        (3, 136, 160, range(5, 196, 8)),
        (3, 1100, 96, [9, 64]),
        (132, 65, 2080, [1, 17, 48]),
        (16, 256, 1056, [96, 49]),
    ],
)
def test_every_width_and_split(use_backend, backend, order, sms, n, k, counts):
    device = use_backend(backend, sms)
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).int().to(device)
    w, x = samples.weight(len(counts), n, k, device), samples.rows(len(experts), k, device=device)
    x *= 2.0 ** (torch.arange(len(x), device=device) % 13)[:, None]
    assert_rows(
        tetrad.grouped_contiguous(x, tetrad.pack(w, input_format=order), experts, **FP8), product(x, w, experts)
    )


@KERNELS
def test_the_widest_tiles_in_the_other_routing_forms(use_backend, backend):
    device = use_backend(backend, 3)
    w, x = samples.weight(2, 72, 96, device), samples.rows(368, 96, device=device)
    p, ids, counts = tetrad.pack(w, **FP8), samples.routing(368, 2, 1, device)[0], ints([184, 130], device)
    assert_rows(tetrad.indexed(x, p, *tetrad.align(ids, 2, 16), top_k=1, block_m=16, **FP8), product(x, w, ids))
    y = tetrad.grouped_masked(x.view(2, 184, -1), p, counts, **FP8).flatten(0, 1)
    assert_rows(y, product(x, w, samples.masked_experts(counts, 184)))


@KERNELS
def test_every_way_to_cut_a_dense_layer(use_backend, backend, monkeypatch):
    device = use_backend(backend, 7)
    w, x = samples.weight(1, 132, 640, device), samples.rows(19, 640, device=device)
    x, bias = x * 2.0 ** (torch.arange(19, device=device) % 5)[:, None].bfloat16(), samples.rows(132, device=device)
    for way in tiling.candidates(current_gpu(device, FP8_INPUT).config, layout_of(tetrad.pack(w)), 19, 7):
        monkeypatch.setattr(tiling, "choose", lambda *_, way=way: way), call_cache.forget_all()
        for order in ["fp8", None][: 1 + x.is_cuda]:
            y = tetrad.linear(x, tetrad.pack(w, input_format=order), bias, **FP8)
            assert_rows(y, operands(x) @ weight_values(w, 0).T + bias)


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate"), [(1, 2080, 32), (9, 64, 2208), (40, 96, 64), (340, 64, 160)]
)
def test_layer_shapes(where, tokens, hidden, intermediate):
    weights, x = samples.layer_weights(3, hidden, intermediate, where), samples.rows(tokens, hidden, device=where)
    (ids, router_weights), experts = samples.routing(tokens, 3, 3, where), tetrad.Experts(*weights, **FP8)
    ids[2:, 1:] = torch.where(ids[2:, 1:] == 2, -1, ids[2:, 1:])
    assert_layer(experts(x, ids, router_weights), routes_of(x, weights, ids), router_weights)
    assert experts.input_format == "fp8"


@BOTH
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_padding_reaches_no_real_row_and_zeros_give_zeros(where, scheme, poison):
    weights, x = samples.layer_weights(2, 64, 64, where, scheme=scheme), samples.rows(8, 64, device=where)
    experts, (ids, router_weights) = tetrad.Experts(*weights, **FP8), samples.routing(8, 2, 2, where)
    x[5:], counts = 0, ints([4, 1], where)
    clean, clean_masked = experts(x, ids, router_weights), experts.masked(x.view(2, 4, -1), counts).flatten(0, 1)
    assert not clean[5:].any() and clean[:5].any(1).all()
    assert_requantized(clean_masked, routes_of(x, weights, samples.masked_experts(counts, 4).view(8, 1))[:, 0])
    x[5:, 3], ids[7] = poison, -1
    y, masked = experts(x, ids, router_weights), experts.masked(x.view(2, 4, -1), counts).flatten(0, 1)
    assert_same_bits(torch.cat([y[:5], masked[:5]]), torch.cat([clean[:5], clean_masked[:5]]))
    assert y[5:7].isnan().all() and not y[7].any() and masked[5:].isnan().all()


@pytest.mark.parametrize("column_major", [False, True])
def test_an_x_that_is_already_fp8(where, column_major):
    weights, source = samples.layer_weights(2, 288, 64, where), samples.rng(0, where)
    x, scales = (torch.randn(2, 6, 288, **source) * 50).to(E4M3), torch.rand(2, 6, 3, **source) / 30
    scales = scales.mT.contiguous().mT if column_major else scales
    same = (x.float() * scales.repeat_interleave(128, 2)[..., :288]).bfloat16()
    experts, p, counts = tetrad.Experts(*weights, **FP8), tetrad.pack(weights[0]), ints([6, 2], where)
    ids, router_weights = samples.routing(6, 2, 2, where)
    for call, part in 2 * (  # the second time, each call is remembered
        (lambda x, **scale: experts.masked(x, counts, **scale), ...),
        (lambda x, **scale: experts(x, ids, router_weights, **scale), 1),
        (lambda x, **scale: tetrad.grouped_masked(x, p, counts, **FP8, **scale), ...),
        (lambda x, **scale: tetrad.grouped_contiguous(x, p, ids[:, 0].contiguous(), **FP8, **scale), 1),
        (lambda x, **scale: tetrad.indexed(x, p, *tetrad.align(ids, 2, 8), top_k=2, block_m=8, **FP8, **scale), 0),
    ):
        y = call(x[part], x_scale=scales[part])
        assert y.dtype == BF16 and y.flatten()[0].isfinite()
        assert_same_bits(y, call(same[part]))


def test_fp8_input_with_an_fp16_result_or_shuffled_columns(where):
    weights = samples.layer_weights(2, 128, 64, where, scheme="mxfp4")
    x, scales = samples.rows(5, 128, device=where).to(E4M3), torch.full((5, 1), 0.25, device=where)
    given, columns = samples.routing(5, 2, 2, where), torch.arange(128, device=where).flip(0).repeat(2, 1)
    with pytest.warns(RuntimeWarning, match="shuffled"):
        shuffled = tetrad.Experts(*weights, dtype=torch.half, input_columns=columns, **FP8)
    y = tetrad.Experts(*weights, **FP8)(x, *given, out=torch.empty_like(x, dtype=torch.half), x_scale=scales)
    assert_layer(y, routes_of(x.half() / 4, weights, given[0]), given[1], torch.half)
    assert_same_bits(y, shuffled(x.half().flip(1).to(E4M3), *given, x_scale=scales))


def test_batch_invariance_and_reloading(where):
    weights, x = samples.layer_weights(2, 1056, 64, where, scheme="mxfp4"), samples.rows(40, 1056, device=where)
    experts = tetrad.Experts(*samples.layer_weights(2, 1056, 64, where, 1, "mxfp4"), batch_invariant=True, **FP8)
    experts.reload(*weights)
    y = experts(*(given := (x, *samples.routing(40, 2, 2, where))))
    assert_layer(y, routes_of(x, weights, given[1]), given[2])
    assert_same_bits(experts(*(each[7:9] for each in given)), y[7:9])


@pytest.mark.parametrize(("format", "most"), [("int4", 0.072), ("mxfp4", 0.05), ("nvfp4", 0.072)])
@pytest.mark.parametrize("backend", ["pytorch", pytest.param("wgmma", marks=pytest.mark.gpu)])
def test_the_cost_against_16_bit_activations(use_backend, backend, format, most):
    device = use_backend(backend)
    hidden, intermediate = (7168, 2048) if device.type == "cuda" else (1024, 256)
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    weights = [
        tetrad.quantize(samples.rows(8, *shape, device=device, seed=seed) * 0.02, format)
        for seed, shape in enumerate(shapes, 1)
    ]
    given = samples.rows(128, hidden, device=device), *samples.routing(128, 8, 4, device)
    y, exact = (tetrad.Experts(*weights, **options)(*given).double() for options in (FP8, {}))
    print(f"{format}: {(error := (y - exact).norm() / exact.norm()):.4f}")
    assert 0.03 < error <= most


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int4_g32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("k", [2048, 7168, 16384])
def test_the_accumulator_over_a_long_k(use_backend, scheme, k):
    device = use_backend("wgmma")
    w, x = samples.weight(1, 1024, k, device, scheme=scheme), samples.rows(128, k, device=device)
    y, expected = tetrad.linear(x, tetrad.pack(w, **FP8), batch_invariant=True, **FP8), product(x, w, ints([0] * 128))
    print(f"{scheme}, K {k}: {(y - expected).norm() / expected.norm():.4f}")
    assert_rows(y, expected, 0.012)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_large_layers_under_a_graph(use_backend, seed):
    """The same bits on every replay: a row that was read before it was quantized would differ."""
    device, source = use_backend("wgmma", [132, 114, 7][seed % 3]), samples.rng(seed)
    count, tokens, hidden, intermediate = (int(torch.randint(1, most, (), **source)) for most in (40, 40, 100, 100))
    tokens, top_k = tokens ** (1 + seed % 2), min(count, 4)
    weights = samples.layer_weights(count, 64 * hidden, 32 + 32 * intermediate, device, seed, FEW[seed // 2 % 2][0])
    experts, x = tetrad.Experts(*weights, **FP8), samples.rows(tokens, 64 * hidden, device=device)
    ids, router_weights = samples.routing(tokens, count, top_k, device, seed)
    first = experts(x, ids, router_weights)
    assert_layer(first, routes_of(x, weights, ids), router_weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = experts(x, ids, router_weights)
    for _ in range(10):
        x.neg_(), graph.replay(), x.neg_(), graph.replay()
        assert_same_bits(y, first)


def test_an_ungated_layer_under_torch_compile(unpoisoned):
    weights, x = (None, *samples.layer_weights(2, 64, 32)[1:]), samples.rows(4, 64).to(E4M3)
    experts, p = tetrad.Experts(*weights, activation="relu2", **FP8), tetrad.pack(weights[1])

    def run(x, scales, ids, router_weights):
        y = experts(x, ids, router_weights, x_scale=scales)
        return y, tetrad.grouped_contiguous(x, p, ids[:, 0], x_scale=scales, **FP8)

    given = x, torch.ones(4, 1), *samples.routing(4, 2, 2)
    assert_layer(run(*given)[0], routes_of(x.bfloat16(), weights, given[2], "relu2"), given[3])
    for got, want in zip(torch.compile(run, fullgraph=True, backend="aot_eager")(*given), run(*given), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("arch", "setting"), [("sm_100", ""), ("sm_86", ""), ("sm_86", "mma:sm_89"), ("gfx950", ""), ("sm_90", "mma")]
)
def test_other_gpus_refuse(arch, setting, monkeypatch):
    monkeypatch.setattr(Target, "of", lambda _: Target("a GPU", arch, 100))
    monkeypatch.setenv("TETRAD_BACKEND", setting)
    with pytest.raises(
        ValueError, match=r"'fp8' has no kernel here: for wgmma, (it needs a Hopper|TETRAD_BACKEND).* for mma, "
    ):
        choice.backend.__wrapped__(torch.device("cuda", 0), FP8_INPUT)
    monkeypatch.setenv("TETRAD_BACKEND", "pytorch")
    with pytest.warns(RuntimeWarning, match="much slower"):
        choice.backend.__wrapped__(torch.device("cuda", 0), FP8_INPUT)


def test_refusals():
    w, x, experts = samples.weight(1, 32, 64, scheme="mxfp4"), samples.rows(2, 64), ints([0, 0])
    p, scale, odd = tetrad.pack(w), torch.ones(2, 1), tetrad.pack(samples.weight(1, 32, 72, scheme="int4_row"))
    for given, options, message in (
        (
            (x, tetrad.pack(samples.weight(1, 32, 64, scheme="iq4"))),
            FP8,
            "needs int4 or mxfp4 or nvfp4 weights, but p is iq4",
        ),
        ((x, tetrad.pack(w, **FP8)), {}, "p was packed for input_format='fp8'"),
        ((x, tetrad.pack(w, input_format="mxfp4")), FP8, "p was packed for input_format='mxfp4'"),
        ((x.to(E4M3), p), FP8, "x is float8_e4m3fn.*x_scale"),
        ((x.to(E4M3), p), {"x_scale": scale}, "x_scale needs input_format='fp8'"),
        ((x, p), {"x_scale": scale, **FP8}, "x, which has an x_scale, must"),
        ((x.to(E4M3), p), {"x_scale": scale[:1], **FP8}, "x_scale must have shape"),
        ((x.to(E4M3), p), {"x_scale": scale.half(), **FP8}, "x_scale must .*float32"),
        ((x.to(E4M3), p), {"x_scale": scale, "out": torch.empty(2, 32), **FP8}, "out must"),
        ((samples.rows(2, 72).to(E4M3), odd), {"x_scale": scale, **FP8}, "a multiple of 16 columns"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            tetrad.grouped_contiguous(*given, experts, **options)
