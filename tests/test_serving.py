"""What only a real GPU can show: graphs, streams, repeatability, huge sizes and memory."""

import random
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tetrad
from tetrad import dispatch
from tetrad.backends.cuda import compiler
from tetrad.formats import SCHEMES
from tetrad.target import Target, default_device

import oracle
import samples
from oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits
from samples import ints

pytestmark = pytest.mark.usefixtures("gpu")
GPU = "cuda"


def layer(tokens, experts=16, hidden=1024, intermediate=512, top_k=4, seed=0):
    weights = samples.layer_weights(experts, hidden, intermediate, GPU, seed)
    inputs = samples.rows(tokens, hidden, device=GPU, seed=seed), *samples.routing(tokens, experts, top_k, GPU, seed)
    return weights, tetrad.Experts(*weights), inputs


def assert_layer(y, weights, inputs):
    assert_rows(y, oracle.layer(inputs[0], weights, *inputs[1:]), LAYER_TOLERANCE)


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_one_graph_replays_full_empty_and_full_routings():
    """Capture also proves that nothing waits for the GPU. Scratch is refilled with 0xFF in each replay."""
    weights, experts, (x, ids, router_weights) = layer(64, experts=4, hidden=7168, intermediate=128, top_k=2)
    p, counts, m_indices, grouped = tetrad.pack(weights[0]), ints([0] * 4, GPU), ints([0] * 64, GPU), x.view(4, 16, -1)

    def everything():
        return (
            experts(x, ids, router_weights),
            tetrad.indexed(x, p, *tetrad.align(ids, 4, 16), top_k=2, block_m=16),
            tetrad.grouped_contiguous(x, p, m_indices),
            tetrad.grouped_masked(grouped, p, counts).flatten(0, 1),
            experts.masked(grouped, counts).view(64, 1, -1),
        )

    everything()
    graph, results = capture(everything)
    for seed, full in enumerate([True, False, True]):
        ids.copy_(samples.routing(64, 4, 2, GPU, seed)[0] if full else torch.full_like(ids, -1))
        counts.copy_(ints([16, seed, 9, 1], GPU) * full)
        m_indices.copy_(samples.masked_experts(counts, 16).flatten())
        graph.replay()
        assert_layer(results[0], weights, (x, ids, router_weights))
        assert_rows(results[1], oracle.gemm(x, weights[0], ids, 2))
        assert_rows(results[2], oracle.gemm(x, weights[0], m_indices))
        assert_rows(results[3], oracle.gemm(x, weights[0], m_indices))
        assert_rows(results[4], oracle.routes(x, weights, m_indices[:, None]), LAYER_TOLERANCE)


def test_the_very_first_call_may_be_captured():
    weights, experts, inputs = layer(3)
    dispatch.backend.cache_clear()
    graph, y = capture(lambda: experts(*inputs))
    graph.replay()
    assert_layer(y, weights, inputs)


def test_a_graph_survives_a_larger_call_and_sees_reloaded_weights():
    first, experts, inputs = layer(8)
    second, _, large = layer(4096, seed=1)
    experts(*inputs)
    graph, y = capture(lambda: experts(*inputs))
    assert_layer(experts(*large), first, large)
    for weights in first, second, first:
        experts.reload(*weights)
        graph.replay()
        assert_layer(y, weights, inputs)


def test_no_token_count_compiles_after_the_first_call(monkeypatch):
    weights, experts, inputs = layer(16384, hidden=256, intermediate=128)
    experts(*(tensor[:1] for tensor in inputs))
    monkeypatch.setattr(dispatch.backend(inputs[0].device, None)._device, "load", None)
    expected = oracle.layer(inputs[0], weights, *inputs[1:])
    for tokens in (*range(1, 70), 127, 129, 1000, 4097, 16384):
        assert_rows(experts(*(tensor[:tokens] for tensor in inputs)), expected[:tokens], LAYER_TOLERANCE)


@pytest.mark.parametrize(("tokens", "hidden"), [(2048, 1024), (40, 7168), (1, 7168)])
def test_the_same_bits_on_every_run(tokens, hidden):
    weights, experts, inputs = layer(tokens, hidden=hidden)
    results = [experts(*inputs) for _ in range(100)]
    assert_layer(results[0], weights, inputs)
    for y in results:
        assert_same_bits(y, results[0])


def test_the_order_of_tokens_does_not_matter():
    _, experts, inputs = layer(90, hidden=4096, intermediate=1024)
    order = torch.randperm(90, **samples.rng(0, GPU))
    assert_same_bits(experts(*(tensor[order] for tensor in inputs)), experts(*inputs)[order])


def test_layers_back_to_back(unpoisoned):
    """With nothing between them, each call starts while the last one drains, and reuses its scratch."""
    _, experts, (x, ids, router_weights) = layer(24, hidden=2048)

    def chain(between):
        y = x
        for _ in range(3):
            y = experts(y, ids, router_weights)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all() and expected.any()
    graph, replayed = capture(lambda: chain(lambda: None))
    torch.cuda._sleep(20_000_000)  # lets the host get ahead
    results = [chain(lambda: None) for _ in range(20)]
    graph.replay()
    for y in *results, replayed:
        assert_same_bits(y, expected)


@pytest.mark.parametrize(("tokens", "size"), [(5, 1024), (5, 5120), (65, 5120), (26, 8960), (300, 2048)])
def test_dense_layers_back_to_back(unpoisoned, tokens, size):
    """Each reads what the last wrote. The sizes give whole tiles, clusters, and shares that a second kernel adds."""
    w, x = samples.weight(1, size, size, GPU, scheme="nvfp4"), samples.rows(tokens, size, device=GPU)
    p = tetrad.pack(w)

    def chain(between):
        y = x
        for _ in range(4):
            y = tetrad.linear(y, p, y[0])
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all() and expected.any()
    assert_rows(tetrad.linear(x, p), x.double() @ oracle.values(w, 0).T)
    graph, replayed = capture(lambda: chain(lambda: None))
    torch.cuda._sleep(20_000_000)  # lets the host get ahead
    results = [chain(lambda: None) for _ in range(25)]
    graph.replay()
    for y in *results, replayed:
        assert_same_bits(y, expected)


def test_a_dense_output_of_more_than_2_to_the_32_elements():
    w, x = samples.weight(1, 57_344, 64, GPU), samples.rows(74_999, 64, device=GPU)
    picked = torch.cat([torch.arange(0, len(x), 997), torch.arange(len(x) - 20, len(x))])
    assert_rows(tetrad.linear(x, tetrad.pack(w))[picked], x[picked].double() @ oracle.values(w, 0).T)


def test_two_streams_and_two_graphs_at_once():
    _, experts, first = layer(300)
    batches, streams = (first, layer(7, seed=1)[2]), (torch.cuda.Stream(), torch.cuda.Stream())
    expected = [experts(*inputs) for inputs in batches]
    graphs = [capture(lambda inputs=inputs: experts(*inputs)) for inputs in batches]
    torch.cuda.synchronize()
    results = [], []
    for _ in range(30):
        for stream, inputs, (graph, y), own in zip(streams, batches, graphs, results, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                own += [y.clone(), experts(*inputs)]
    torch.cuda.synchronize()
    for own, want in zip(results, expected, strict=True):
        assert_same_bits(torch.stack(own), want.expand(60, -1, -1))


def test_new_threads(unpoisoned):
    _, experts, inputs = layer(9)
    expected = experts(*inputs)
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(lambda _: experts(*inputs), range(100)):
            assert_same_bits(y, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    weights, experts, inputs = layer(9)
    other = tetrad.Experts(*weights, device="cuda:1")
    for _ in range(2):
        assert_same_bits(other(*(tensor.to("cuda:1") for tensor in inputs)).cpu(), experts(*inputs).cpu())


def test_mixed_devices_are_refused():
    _, experts, (x, ids, router_weights) = layer(2)
    with pytest.raises(ValueError, match="topk_ids is on device cpu"):
        experts(x, ids.cpu(), router_weights)


HOLD = """
extern "C" __global__ void hold(volatile int* flags) {
  atomicAdd((int*)flags, 1);
  for (const long long start = clock64(); !flags[1];)
    if (clock64() - start > 20000000000ll) flags[1] = flags[2] = 1;
}
"""


@pytest.mark.parametrize("sms", [1, 20])
def test_finishes_while_another_stream_holds_sms(sms):
    from tetrad.backends.cuda.driver import Device

    weights, experts, inputs = layer(200)
    hold = Device(0, Target.of(default_device()).arch, False).load(compiler.Program("hold", HOLD), "hold", 200 * 1024)
    flags = ints([0, 0, 0], GPU)  # blocks started, released, timed out
    dense = [tetrad.pack(samples.weight(1, n, 5120, GPU)) for n in (1024, 5120, 17408)]
    x = samples.rows(65, 5120, device=GPU)
    alone = [tetrad.linear(x, p) for p in dense]
    experts(*inputs)
    flags[1].fill_(0)  # every kernel used below is now loaded: loading one would wait for `hold`
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold(sms, 1, struct.pack("P", flags.data_ptr()))
    while flags.tolist()[0] < sms:
        pass
    y, beside = experts(*inputs), [tetrad.linear(x, p) for p in dense]
    flags[1].fill_(1)
    torch.cuda.synchronize()
    assert flags.tolist() == [sms, 1, 0]
    assert_same_bits(torch.cat(beside, 1), torch.cat(alone, 1))
    assert_layer(y, weights, inputs)


@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(74_899, 7168, 64), (74_899, 64, 7168)])
def test_more_than_2_to_the_32_elements(tokens, hidden, intermediate):
    weights, experts, inputs = layer(tokens, 8, hidden, intermediate, 8)
    x, ids, _ = inputs
    picked = torch.cat([torch.arange(0, tokens, 997), torch.arange(37_440, 37_460), torch.arange(tokens - 20, tokens)])
    assert_layer(experts(*inputs)[picked], weights, [tensor[picked] for tensor in inputs])
    routing, rows = tetrad.align(ids, 8, 128), x
    for w, top_k in (weights[1], 8), (weights[2], 1):
        y = tetrad.indexed(rows, tetrad.pack(w), *routing, top_k=top_k, block_m=128)
        given = rows.view(tokens, 8 // top_k, -1)[picked].flatten(0, 1)
        assert_rows(y.view(tokens, 8, -1)[picked].flatten(0, 1), oracle.gemm(given, w, ids[picked], top_k))
        rows = y


@pytest.mark.parametrize(("tokens", "top_k"), [(8192, 8), (65_536, 1), (70_000, 1)])
def test_more_rows_than_a_grid_axis_holds(tokens, top_k):
    weights, experts, inputs = layer(tokens, 8, 128, 64, top_k)
    assert_layer(experts(*inputs), weights, inputs)


def test_weights_past_2_to_the_32_bytes_pack_in_little_memory():
    w, x = samples.weight(384, 4096, 7168, GPU), samples.rows(4, 7168, device=GPU)
    torch.cuda.reset_peak_memory_stats()
    p = tetrad.pack(w)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 << 20
    m_indices = ints([0, 147, 293, 383], GPU)
    assert_rows(tetrad.grouped_contiguous(x, p, m_indices), oracle.gemm(x, w, m_indices))


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int4_g32_zeros_fp16", "int4_row_zeros"])
def test_every_format_packs_in_little_memory(scheme):
    weights = samples.layer_weights(8, 7168, 2048, GPU, scheme=scheme)
    torch.cuda.reset_peak_memory_stats()
    experts = tetrad.Experts(*weights)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 << 20 and experts.num_experts == 8


def test_scratch_is_the_two_results_and_routing():
    _, experts, inputs = layer(4096)
    out, routes = experts(*inputs), 4096 * 4
    torch.cuda.reset_peak_memory_stats()
    experts(*inputs, out=out)
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"] <= routes * ((1024 + 512) * 2 + 5)


@pytest.mark.parametrize("first", range(0, 4000, 125))
def test_soak(first, gpu, use_backend):
    """Half of the cases are INT4 in groups of 32 with BF16; the others take turns at every format and type."""
    for seed in range(first, first + 125):
        choose = random.Random(seed)
        use_backend(gpu, choose.choice([132, 132, 114, 78, 7]))
        scheme, dtype = samples.KINDS[0 if seed % 2 else seed // 2 % len(samples.KINDS)]
        count, top_k = choose.randint(1, choose.choice([4, 4, 12, 40])), choose.randint(1, 8)
        unit = SCHEMES[scheme].group or choose.choice([2, 8])
        hidden, intermediate = (
            unit * (choose.randint(128, choose.choice([256, 1280, 4160])) // unit) for _ in range(2)
        )
        tokens, source = choose.randint(1, choose.choice([4, 40, 600])), samples.rng(seed, GPU)
        weights = samples.layer_weights(count, hidden, intermediate, GPU, seed, scheme)
        x, w = samples.rows(tokens, hidden, device=GPU, dtype=dtype), weights[0]
        ids = (torch.rand(tokens, top_k, **source) ** choose.choice([1, 3]) * (count + 1)).int() - choose.randint(0, 1)
        form, p = choose.choice(["layer", "layer", "indexed", "contiguous", "masked", "dense"]), tetrad.pack(w)
        if form == "layer":
            inputs = ids, torch.rand(tokens, top_k, **source) + 0.1
            y = tetrad.Experts(*weights, batch_invariant=seed % 5 == 0)(x, *inputs)
            # Random zero points give rows a common part. Where it cancels, the documented rounding of the weights alone
            # can exceed the tolerance: for H = I = 128 and one route, in one row of 200.
            rounded = SCHEMES[scheme].zeros and SCHEMES[scheme].group
            expected = oracle.layer(x, weights, *inputs, weight_dtype=dtype if rounded else torch.float64)
        elif form == "indexed":
            block_m = choose.randint(8, 128)
            y = tetrad.indexed(x, p, *tetrad.align(ids, count, block_m), top_k=top_k, block_m=block_m)
            expected = oracle.gemm(x, w, ids, top_k)
        elif form == "contiguous":
            m_indices = ids[:, 0].sort().values
            y, expected = tetrad.grouped_contiguous(x, p, m_indices), oracle.gemm(x, w, m_indices)
        elif form == "masked":
            counts, x = torch.randint(tokens + 1, (count,), **source).int(), x.expand(count, -1, -1)
            y = tetrad.grouped_masked(x, p, counts).flatten(0, 1)
            expected = oracle.gemm(x.flatten(0, 1), w, samples.masked_experts(counts, tokens))
        else:
            y, expected = tetrad.linear(x, replace(p, data=p.data[:1])), x.double() @ oracle.values(w, 0).T
        try:
            assert_rows(y, expected, LAYER_TOLERANCE if form == "layer" else oracle.GEMM_TOLERANCE, dtype)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {form}, {scheme}, {dtype}") from error


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_compute_sanitizer(tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # every tensor is an allocation of its exact size
    ours = ["--kernel-name", "regex=^(gemm|layer_|dense_|sum_partials|plan_|[a-z]+_routes|combine|quantize)"]
    script = [sys.executable, Path(__file__).with_name("small_cases.py")]
    # cuda-bindings probes the driver for functions that it may lack, which would count as errors.
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", *ours, *script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert "all cases ran" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout + done.stderr
