"""Calls that feed each other, with nothing between them.

Each launch may start while the one before it drains, and reuses its scratch. A kernel that reads or writes too early
shows only here: the memsets that poison memory in other tests would keep the launches apart.
"""

import pytest
import torch

import tetrad
from tetrad.api.layer_weights import LayerWeights, pack_layer
from tetrad.backends.operations import LayerTensors
from tetrad.specs import activations
from tetrad.specs.routing import Masked, TopK

from support import samples
from support.on_gpu import GPU, capture
from support.oracle import assert_same_bits

pytestmark = [pytest.mark.usefixtures("gpu", "unpoisoned"), pytest.mark.filterwarnings("ignore:.*(emulate|by hand)")]
EXPERTS, HIDDEN, TOP_K = 8, 2048, 4


@pytest.fixture(params=[None, "fp8", "mxfp4"])
def input_format(request, gpu):
    if request.param is not None and gpu != "wgmma":
        pytest.skip("FP8 needs wgmma, and FP4 runs on Triton whichever backend is named")
    return request.param


def assert_overlap_changes_nothing(start, *calls, rounds=3):
    """Each call takes what the last gave. The bits must be those of a run that waits for the GPU after each."""

    def chain(between=lambda: None):
        y = start
        for call in calls * rounds:
            y = call(y)
            between()
        return y

    expected = chain(torch.cuda.synchronize).clone()
    assert expected.isfinite().all() and expected.float().std() > 1e-3
    graph, replayed = capture(chain)
    torch.cuda._sleep(30_000_000)  # lets the host get ahead
    results = [chain().clone() for _ in range(10)]
    for _ in range(10):
        graph.replay()
        results.append(replayed.clone())
    for y in results:
        assert_same_bits(y, expected)


def scheme_for(input_format):
    return "mxfp4" if input_format == "mxfp4" else "int4_g32"


def layer_arguments(input_format=None, intermediate=512):
    """The clamp keeps a chain's values from growing, and the bias keeps them from dying out."""
    weights = samples.layer_weights(EXPERTS, HIDDEN, intermediate, GPU, scheme=scheme_for(input_format))
    return LayerWeights(*weights, down_bias=samples.rows(EXPERTS, HIDDEN, device=GPU))


def experts_for(input_format=None, intermediate=512):
    return tetrad.Experts(**layer_arguments(input_format, intermediate)._asdict(), limit=2, input_format=input_format)


def square(experts, size=HIDDEN, input_format=None, scheme=None):
    w = samples.weight(experts, size, size, GPU, scheme=scheme or scheme_for(input_format))
    return tetrad.pack(w, input_format=input_format)


@pytest.mark.parametrize("tokens", [1, 24, 700])
def test_layers(input_format, tokens):
    experts, routing = experts_for(input_format), samples.routing(tokens, EXPERTS, TOP_K, GPU)
    assert_overlap_changes_nothing(samples.rows(tokens, HIDDEN, device=GPU), lambda x: experts(x, *routing))


@pytest.mark.parametrize("tokens", [1, 3, 24, 700])
def test_layers_that_overwrite_their_input(input_format, tokens):
    """Two layers of different sizes take turns, so each finds the other's data in its scratch."""
    wide, thin = experts_for(input_format), experts_for(input_format, intermediate=128)
    routings = [samples.routing(tokens, EXPERTS, TOP_K, GPU, seed) for seed in range(3)]
    assert_overlap_changes_nothing(
        samples.rows(tokens, HIDDEN, device=GPU),
        lambda x: wide(x, *routings[0]),
        lambda x: thin(x, *routings[1], out=x),
        lambda x: wide(x, *routings[2], out=x),
    )


def test_few_tokens_and_many_in_turns():
    """The two kinds of kernel use the same scratch in different ways."""
    experts = experts_for()
    few, many = samples.routing(2, EXPERTS, TOP_K, GPU), samples.routing(24, EXPERTS, TOP_K, GPU)

    def rewrite_two_rows(x):
        experts(x[:2], *few, out=x[2:4])
        return x

    assert_overlap_changes_nothing(samples.rows(24, HIDDEN, device=GPU), lambda x: experts(x, *many), rewrite_two_rows)


@pytest.mark.parametrize("capacity", [4, 150])
def test_masked_layers_and_gemms_between_two_buffers(input_format, capacity):
    """Each call overwrites what the call before it is still reading."""
    experts, p = experts_for(input_format), square(EXPERTS, input_format=input_format)
    x, counts = samples.rows(EXPERTS, capacity, HIDDEN, device=GPU), samples.ints([capacity, 1, 0, 3] * 2, GPU)
    first, second = torch.zeros_like(x), torch.zeros_like(x)
    assert_overlap_changes_nothing(
        x,
        lambda x: experts.masked(x, counts, out=first),
        lambda x: tetrad.grouped_masked(x, p, counts, out=second, input_format=input_format),
    )


@pytest.mark.parametrize("rows", [8, 600])
def test_every_routed_gemm_after_every_other(input_format, rows):
    p, options = square(EXPERTS, input_format=input_format), {"input_format": input_format}
    ids, counts = samples.routing(rows, EXPERTS, 1, GPU)[0], samples.ints([rows // EXPERTS] * EXPERTS, GPU)
    m_indices = ids[:, 0].sort().values
    calls = {
        "indexed": lambda x: tetrad.indexed(x, p, *tetrad.align(ids, EXPERTS, 16), top_k=1, block_m=16, **options),
        "contiguous": lambda x: tetrad.grouped_contiguous(x, p, m_indices, **options),
        "masked": lambda x: tetrad.grouped_masked(x.view(EXPERTS, -1, HIDDEN), p, counts, **options).flatten(0, 1),
    }
    order = "indexed contiguous masked indexed masked contiguous contiguous indexed indexed masked masked"
    start = samples.rows(rows, HIDDEN, device=GPU)
    assert_overlap_changes_nothing(start, *(calls[name] for name in order.split()), rounds=1)


@pytest.mark.parametrize(
    ("tokens", "size"), [(1, 1024), (2, 5120), (5, 1024), (5, 5120), (65, 5120), (26, 8960), (300, 2048)]
)
def test_dense_layers(tokens, size):
    """The sizes give strips, whole tiles, clusters, and shares that a second kernel adds. The bias is a result too."""
    p = square(1, size, scheme="nvfp4")
    assert_overlap_changes_nothing(samples.rows(tokens, size, device=GPU), lambda x: tetrad.linear(x, p, x[0]))


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_layer_whose_routing_the_call_before_it_wrote(input_format, tokens):
    """Pairs of BF16 results serve as FP32 router weights. With a map of all 2^16 values, others serve as ids."""
    experts, dense = experts_for(input_format), square(1, input_format=input_format)
    to_weights = tetrad.pack(samples.weight(1, 2 * TOP_K, HIDDEN, GPU, seed=1))
    w = samples.weight(1, 2 * TOP_K, HIDDEN, GPU, seed=2)
    w.codes[:, 1::2], w.scales[:, 1::2] = 0x88, 1  # the high half of each id is +0
    to_ids, expert_map = tetrad.pack(w), (torch.arange(1 << 16, device=GPU) % EXPERTS).int()

    def routed_by_dense_layers(x):
        weights, ids = tetrad.linear(x, to_weights).view(torch.float32), tetrad.linear(x, to_ids).view(torch.int32)
        return experts(x, ids, weights, expert_map)

    start = samples.rows(tokens, HIDDEN, device=GPU)
    assert_overlap_changes_nothing(
        start, routed_by_dense_layers, lambda x: tetrad.linear(x, dense, input_format=input_format)
    )


def test_an_engine_with_one_workspace_for_all_calls():
    runner, gate_up, down = pack_layer(layer_arguments(), activations.resolve("silu", True, limit=2))
    routing, counts = TopK(*samples.routing(32, EXPERTS, TOP_K, GPU)), samples.ints([4] * EXPERTS, GPU)
    size = max(runner.workspace_bytes(down.device, 32, TOP_K), runner.masked_workspace_bytes(down.device, 4))
    workspace = torch.empty(size, dtype=torch.uint8, device=GPU)

    def run(x, routing):
        return runner.run(LayerTensors(x, gate_up, down, workspace=workspace), routing)

    assert_overlap_changes_nothing(
        samples.rows(32, HIDDEN, device=GPU),
        lambda x: run(x, routing),
        lambda x: run(x.view(EXPERTS, 4, HIDDEN), Masked(counts)).flatten(0, 1),
    )
