"""CUDA graphs, streams, threads, other work on the GPU, and the same bits on every run."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tetrad
from tetrad.backends.cuda import arguments, compiler
from tetrad.backends.cuda.device import LaunchShape
from tetrad.runtime import choice
from tetrad.specs.chips import Target, default_device

from support import oracle, samples
from support.on_gpu import GPU, assert_layer, capture, layer
from support.oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits
from support.samples import ints

pytestmark = pytest.mark.usefixtures("gpu")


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


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_graph_of_a_few_tokens_replays_any_routing(tokens):
    weights, experts, (x, ids, router_weights) = layer(tokens, experts=8, hidden=1024, intermediate=128, top_k=2)
    experts(x, ids, router_weights)
    graph, y = capture(lambda: experts(x, ids, router_weights))
    apart, shared = torch.arange(ids.numel()).view_as(ids), torch.tensor([5, 2]).expand_as(ids)
    for routing in apart, torch.full_like(ids, -1), shared, torch.full_like(ids, 3):
        ids.copy_(routing)
        graph.replay()
        assert_layer(y, weights, (x, ids, router_weights))


@pytest.mark.parametrize("tokens", [3, 30])
def test_the_very_first_call_may_be_captured(tokens):
    weights, experts, inputs = layer(tokens)
    choice.backend.cache_clear()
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
    monkeypatch.setattr(compiler, "build", None)
    monkeypatch.setattr("tetrad.backends.triton.compiler.build", None)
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
extern "C" __global__ void tetrad_hold(volatile int* flags) {
  atomicAdd((int*)flags, 1);
  for (const long long start = clock64(); !flags[1];)
    if (clock64() - start > 20000000000ll) flags[1] = flags[2] = 1;
}
"""


@pytest.mark.parametrize("sms", [1, 20])
def test_finishes_while_another_stream_holds_sms(sms):
    from tetrad.backends.cuda.driver import DriverDevice

    weights, experts, inputs = layer(200)
    flags = ints([0, 0, 0], GPU)  # blocks started, released, timed out
    driver, shape = DriverDevice(0, Target.of(default_device()).arch, overlap=False), LaunchShape(sms, 1, 200 * 1024)
    pointer = arguments.struct("Pointer", flags=ctypes.c_void_p)(flags=flags.data_ptr())
    hold = driver.prepare(compiler.Program("hold", HOLD), "hold", shape, pointer)
    dense = [tetrad.pack(samples.weight(1, n, 5120, GPU)) for n in (1024, 5120, 17408)]
    x = samples.rows(65, 5120, device=GPU)
    alone = [tetrad.linear(x, p) for p in dense]
    experts(*inputs)
    flags[1].fill_(0)  # every kernel used below is now loaded: loading one would wait for `hold`
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        driver.launch([hold])
    while flags.tolist()[0] < sms:
        pass
    y, beside = experts(*inputs), [tetrad.linear(x, p) for p in dense]
    flags[1].fill_(1)
    torch.cuda.synchronize()
    assert flags.tolist() == [sms, 1, 0]
    assert_same_bits(torch.cat(beside, 1), torch.cat(alone, 1))
    assert_layer(y, weights, inputs)
