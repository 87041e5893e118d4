"""FP4 inputs: the rounding rule, and every operation with input_format."""

import math
from dataclasses import replace

import pytest
import torch

import tetrad
from tetrad.formats import inputs
from tetrad.runtime import choice

from support import oracle, samples, writers
from support.oracle import assert_rows, assert_same_bits
from support.samples import ints

pytestmark = pytest.mark.filterwarnings("ignore:.*(emulate|by hand)")
FORMATS = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
BOTH_TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
SLOW_INTERPRETED = pytest.mark.slow(on="interpreted")
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


@pytest.fixture(
    params=[
        "pytorch",
        "interpreted:gfx950",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("wgmma", "mma")),
        # These call tl.dot_scaled where this Triton can. The last orders its programs for several dies.
        *(pytest.param(f"triton:{like}", marks=pytest.mark.gpu) for like in ("sm_100", "sm_120", "gfx950")),
    ]
)
def where(request, use_backend):
    return use_backend(request.param)


def operands(x, format, fixed_scale=0.0):
    """The quantized rows in float64, decoded by the oracle. test_the_rounding_rule checks their codes."""
    rows, token_scales = inputs.BY_NAME[format].quantize(x, torch.tensor(fixed_scale, device=x.device))
    one = torch.ones(1, device=x.device) if format == "nvfp4" else None
    as_weight = tetrad.QuantizedWeight(rows.codes[None], rows.scales[None], format, None, one)
    return oracle.values(as_weight, 0) * token_scales[:, None]


def identity(format, k, device, **more):
    """Its product shows the quantized rows."""
    diagonal = torch.eye(k, dtype=torch.uint8, device=device) * 2
    scales = torch.full(
        (k, k // (16 if format == "nvfp4" else 32)), 0x38 if format == "nvfp4" else 127, device=device
    ).byte()
    if format == "nvfp4":
        scales, more["global_scale"] = scales.view(torch.float8_e4m3fn), torch.ones((), device=device)
    w = tetrad.QuantizedWeight(diagonal[:, 0::2] + 16 * diagonal[:, 1::2], scales, format, **more)
    return tetrad.pack(w, input_format=format)


def varied_rows(k, dtype, device):
    """Rows and groups of very different sizes, then ties, tiny values and zeros."""
    source = samples.rng(0)
    sizes = 2 ** (torch.randn(12, k // 16, 1, **source) * 3 + torch.randn(12, 1, 1, **source) * 2).clamp(max=12)
    rows = (torch.randn(12, k // 16, 16, **source) * sizes).flatten(1)
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(k // 8) * torch.tensor([[1], [-448], [2**-9]])
    return torch.cat([rows, ties, rows[:1] * 1e-37, rows[:1] * 0]).to(device, dtype)


@FORMATS
@pytest.mark.parametrize("fixed_scale", [0.0, 0.003])
def test_the_rounding_rule(format, fixed_scale):
    x = varied_rows(128, torch.bfloat16, "cpu")[:-2]
    rows, token_scales = inputs.BY_NAME[format].quantize(x, torch.tensor(fixed_scale))
    scales = rows.scales
    groups = x.double().view(len(x), scales.shape[1], -1)
    largest = groups.abs().amax(2)
    if format == "mxfp4":
        steps = oracle.power_of_two(scales.long() - 127)
        assert (largest <= 6 * steps).all() and (largest > 3 * steps).all() and (token_scales == 1).all()
    else:
        wanted = torch.full_like(largest[:, 0], fixed_scale) if fixed_scale else largest.amax(1) / 2688
        torch.testing.assert_close(token_scales.double(), wanted, rtol=1e-6, atol=0)
        every, exact = oracle.small_float(torch.arange(127), 4, 3), largest / 6 / wanted[:, None]
        chosen = oracle.small_float(scales.view(torch.uint8), 4, 3)
        assert ((chosen - exact).abs() <= (every - exact[..., None]).abs().amin(2) + 1e-6 * exact).all()
        steps = chosen * token_scales[:, None]
    nearest = (groups.abs()[..., None] - GRID * steps[..., None, None]).abs().amin(3)
    assert ((operands(x, format, fixed_scale).view_as(groups) - groups).abs() <= nearest + 1e-6 * groups.abs()).all()


def test_mxfp4_blocks_are_never_clipped_and_ties_go_to_even(where):
    x = torch.zeros(4, 32, device=where)
    x[:3, 0], x[3, :8] = torch.tensor([1.2, 2.7, 5.5]), torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    y = tetrad.linear(x.bfloat16(), identity("mxfp4", 32, where), input_format="mxfp4")
    assert y[:3, 0].tolist() == [1, 3, 6] and y[3, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


@BOTH_TYPES
@pytest.mark.parametrize(("format", "fixed_scale"), [("mxfp4", 0.0), ("nvfp4", 0.0), ("nvfp4", 0.003), ("nvfp4", 1.0)])
def test_every_backend_quantizes_to_the_same_values(where, format, fixed_scale, dtype):
    k, more = 288, {"input_scale": torch.tensor(fixed_scale, device=where)} if fixed_scale else {}
    x = varied_rows(k, dtype, where)
    y = tetrad.linear(x, identity(format, k, where, **more), input_format=format)
    expected = operands(x, format, fixed_scale).float().to(dtype)
    normal = expected.abs() > 1e-36  # tensor cores may flush the rest
    assert torch.equal(y * normal, expected * normal) and not y[-1].any() and (y * ~normal).abs().max() <= 1e-36


@FORMATS
@pytest.mark.parametrize("k", [2080, 4128, 8224])
def test_a_rows_largest_value_may_lie_anywhere(where, format, k):
    w, x = samples.weight(1, 128, k, where, scheme=format), samples.rows(3, k, device=where)
    x[0, 0], x[1, k // 2], x[2, -1] = 70, -90, 110
    y = tetrad.linear(x, tetrad.pack(w, input_format=format), input_format=format)
    assert_rows(y, operands(x, format) @ oracle.values(w, 0).T)


@FORMATS
@pytest.mark.parametrize("packed_for_it", [True, False])
def test_every_gemm_against_float64_on_the_same_operands(where, format, packed_for_it):
    w, x = samples.weight(3, 200, 608, where, scheme=format), samples.rows(24, 608, device=where)
    options, rows = {"input_format": format}, operands(x, format)
    p = tetrad.pack(w, **options if packed_for_it else {})
    assert torch.equal(p.unpack().dequantize(), w.dequantize())
    ids, counts = samples.routing(24, 4, 2, where)[0], ints([8, 0, 3], where)
    y = tetrad.indexed(x, p, *tetrad.align(ids, 3, 16), top_k=2, block_m=16, **options)
    assert_rows(y, oracle.gemm(rows, w, ids, 2))
    assert_rows(tetrad.grouped_contiguous(x, p, ids[:, 0], **options), oracle.gemm(rows, w, ids[:, 0]))
    y = tetrad.grouped_masked(x.view(3, 8, -1), p, counts, **options).flatten(0, 1)
    assert_rows(y, oracle.gemm(rows, w, samples.masked_experts(counts, 8)))
    bias = samples.rows(200, device=where)
    assert_rows(tetrad.linear(x, replace(p, data=p.data[:1]), bias, **options), rows @ oracle.values(w, 0).T + bias)


@FORMATS
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 65, 32),
        pytest.param(150, 128, 1056, marks=SLOW_INTERPRETED),
        pytest.param(40, 264, 2880, marks=SLOW_INTERPRETED),
    ],
)
def test_shapes(where, format, m, n, k):
    w, x = samples.weight(1, n, k, where, scheme=format), samples.rows(m, k, device=where)
    y = tetrad.linear(x, tetrad.pack(w, input_format=format), input_format=format)
    assert_rows(y, operands(x, format) @ oracle.values(w, 0).T)


def quantized_routes(x, weights, ids, format, scales=(0.0, 0.0), activation="silu", down_bias=0):
    gate, up = (oracle.gemm(operands(x, format, scales[0]), w, ids, ids.shape[1]) for w in weights[:2])
    hidden = operands(oracle.activate(activation, gate, up).to(x.dtype), format, scales[1])
    return (oracle.gemm(hidden, weights[2], ids) + down_bias).unflatten(0, ids.shape)


@FORMATS
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=SLOW_INTERPRETED)], ids=str)
def test_a_layer(where, format, dtype):
    weights = samples.layer_weights(3, 288, 160, where, scheme=format)
    x = samples.rows(12, 288, device=where, dtype=dtype)
    (ids, router_weights), bias = samples.routing(12, 3, 2, where), samples.rows(3, 288, device=where)
    experts = tetrad.Experts(*weights, input_format=format, activation="gpt_oss_swiglu", down_bias=bias)
    routes = quantized_routes(x, weights, ids, format, activation="gpt_oss_swiglu", down_bias=bias[ids.flatten()])
    assert_rows(experts(x, ids, router_weights), (routes * router_weights[..., None]).sum(1), dtype=dtype)
    assert experts.input_format == format and f"format={format}_w4a4" in repr(experts)


@FORMATS
def test_quantizing_once_per_token_gives_the_bits_of_quantizing_after_the_gather(where, format):
    weights, x = samples.layer_weights(4, 256, 64, where, scheme=format), samples.rows(10, 256, device=where)
    ids, gathered = samples.routing(10, 4, 3, where)[0], x.repeat_interleave(3, 0)
    p, routing = tetrad.pack(weights[0], input_format=format), tetrad.align(ids, 4, 16)
    once, after = (
        tetrad.indexed(rows, p, *routing, top_k=top_k, block_m=16, input_format=format)
        for rows, top_k in ((x, 3), (gathered, 1))
    )
    assert_same_bits(once, after)
    experts, ones = tetrad.Experts(*weights, input_format=format), torch.ones(30, 1, device=where)
    routes = experts(gathered, ids.view(30, 1), ones).view(10, 3, -1).float()
    assert_same_bits(experts(x, ids, ones.view(10, 3)), (routes[:, 0] + routes[:, 1] + routes[:, 2]).bfloat16())


def test_the_kernel_quantizes_each_token_once(use_backend, monkeypatch):
    use_backend("interpreted:gfx950")
    gpu, launches = choice.backend(None, inputs.MXFP4_INPUT).gpu, []
    load = gpu.load

    def counting(program):
        def launch(count, **arguments):
            launches.append((program.name, count))
            load(program)(count, **arguments)

        launch.digest = program.name
        return launch

    monkeypatch.setattr(gpu, "load", counting)
    tetrad.Experts(*samples.layer_weights(4, 64, 32, scheme="mxfp4"), input_format="mxfp4")(
        samples.rows(5, 64), *samples.routing(5, 4, 4)
    )
    assert next(count for name, count in launches if name.startswith("quantize")) == 5


@FORMATS
@pytest.mark.parametrize("poison", [math.nan, pytest.param(math.inf, marks=SLOW_INTERPRETED)])
def test_padding_reaches_no_real_row_and_zeros_give_zeros(where, format, poison):
    weights, x = samples.layer_weights(2, 64, 64, where, scheme=format), samples.rows(8, 64, device=where)
    experts, (ids, router_weights) = tetrad.Experts(*weights, input_format=format), samples.routing(8, 2, 2, where)
    x[5:], counts = 0, ints([4, 1], where)
    clean, clean_masked = experts(x, ids, router_weights), experts.masked(x.view(2, 4, -1), counts).flatten(0, 1)
    assert not clean[5:].any() and clean[:5].any(1).all()
    x[5:, 3], ids[7] = poison, -1
    y, masked = experts(x, ids, router_weights), experts.masked(x.view(2, 4, -1), counts).flatten(0, 1)
    assert_same_bits(torch.cat([y[:5], masked[:5]]), torch.cat([clean[:5], clean_masked[:5]]))
    assert y[5:7].isnan().all() and not y[7].any() and masked[5:].isnan().all()


@pytest.mark.parametrize(
    ("writer", "suffix"), [(writers.modelopt, "input_scale"), (writers.compressed_tensors, "input_global_scale")]
)
def test_a_checkpoints_input_scales_become_their_largest(where, writer, suffix, tmp_path):
    weights = samples.layer_weights(3, 64, 64, scheme="nvfp4")
    config, tensors = writers.checkpoint(weights, writer)
    given = {"gate_proj": [2**-12, 2**-9, math.nan], "up_proj": [2**-10, 0, 2**-8], "down_proj": [2**-11, 2**-13, -1]}
    for name, values in given.items():
        for e, value in enumerate(torch.tensor(values)):
            tensors[f"model.layers.1.mlp.experts.{e}.{name}.{suffix}"] = 1 / value if "global" in suffix else value
    experts = tetrad.load_experts(writers.save(tmp_path, config, tensors), 1, device=where, input_format="nvfp4")
    x, ids = samples.rows(9, 64, device=where), samples.routing(9, 3, 1, where)[0]
    weights, ones = [w.to(where) for w in weights], torch.ones(9, 1, device=where)
    assert_rows(experts(x, ids, ones), quantized_routes(x, weights, ids, "nvfp4", (2**-8, 2**-11))[:, 0])
    experts.reload(*weights)  # without input scales, each row gets its own
    assert_rows(experts(x, ids, ones), quantized_routes(x, weights, ids, "nvfp4")[:, 0])


@pytest.mark.parametrize("calibrated", [pytest.param(False, marks=SLOW_INTERPRETED), True])
def test_nvfp4_loses_no_more_than_published_kernels(where, calibrated):
    m, n, k = (64, 256, 1024) if where.type == "cpu" else (512, 4096, 7168)
    x, dense = samples.rows(m, k, device=where), samples.rows(n, k, device=where, seed=1) * 0.02
    w = replace(tetrad.quantize(dense, "nvfp4"), input_scale=x.abs().max().float() / 2688 if calibrated else None)
    y = tetrad.linear(x, tetrad.pack(w, input_format="nvfp4"), input_format="nvfp4")
    exact = x.double() @ dense.double().T
    assert 0.12 < (y - exact).norm() / exact.norm() <= 0.137


def test_under_torch_compile(unpoisoned):
    weights, x = samples.layer_weights(2, 64, 32, scheme="nvfp4"), samples.rows(4, 64)
    experts, p = tetrad.Experts(*weights, input_format="nvfp4"), tetrad.pack(weights[0])

    def run(x, ids, router_weights):
        return experts(x, ids, router_weights), tetrad.grouped_contiguous(x, p, ids[:, 0], input_format="nvfp4")

    given = x, *samples.routing(4, 2, 2)
    for got, want in zip(torch.compile(run, fullgraph=True, backend="aot_eager")(*given), run(*given), strict=True):
        assert_same_bits(got, want)


@pytest.mark.gpu
@FORMATS
def test_a_graph_replays_new_rows_and_routes(format, use_backend):
    device = use_backend("triton")
    weights = samples.layer_weights(8, 2048, 1024, device, scheme=format)
    experts, x = tetrad.Experts(*weights, input_format=format), samples.rows(700, 2048, device=device)
    ids, router_weights = samples.routing(700, 8, 2, device)
    experts(x, ids, router_weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = experts(x, ids, router_weights)
    x.copy_(x.roll(1, 0) * 3), ids.copy_(7 - ids)
    graph.replay()
    expected = (quantized_routes(x, weights, ids, format) * router_weights[..., None]).sum(1)
    errors = (y - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.95) < 6e-3 and errors.max() < 0.15  # a last bit of the intermediate may change a code


def test_refusals():
    w, x = samples.weight(1, 32, 64, scheme="nvfp4"), samples.rows(2, 64)
    for call, message in (
        (
            lambda: tetrad.linear(x, tetrad.pack(w), input_format="mxfp4"),
            "input_format 'mxfp4' needs .* but p is nvfp4",
        ),
        (lambda: tetrad.linear(x, tetrad.pack(w), input_format="int4"), "input_format 'int4' is not supported"),
        (lambda: tetrad.linear(x, tetrad.pack(w, input_format="nvfp4")), "p was packed for input_format='nvfp4'"),
        (lambda: tetrad.pack(w, out=tetrad.pack(w), input_format="nvfp4"), "out holds nvfp4, .* nvfp4_w4a4"),
        (lambda: tetrad.Experts(*samples.layer_weights(2, 64, 32), input_format="nvfp4"), "but gate is int4"),
        (lambda: replace(samples.weight(1, 32, 64), input_scale=torch.ones(1)), "input_scale must be None"),
        (lambda: replace(w, input_scale=torch.ones(2)), "input_scale must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
