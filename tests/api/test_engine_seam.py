"""A layer whose packed tensors and workspace belong to the caller."""

import pytest
import torch

from tetrad.api.layer import LayerRunner
from tetrad.api.layer_weights import LayerWeights, pack_layer
from tetrad.backends.operations import LayerTensors
from tetrad.formats.inputs import FP8_INPUT, UNQUANTIZED
from tetrad.specs import activations
from tetrad.specs.routing import Masked, TopK

from support import oracle, samples
from support.backends import case
from support.oracle import LAYER_TOLERANCE, assert_rows

SILU = activations.resolve("silu", gated=True)


@pytest.mark.all_cpu_kernels
def test_the_caller_may_move_the_tensors_and_lend_a_workspace(device):
    weights = samples.layer_weights(4, 128, 64, device)
    runner, *packed = pack_layer(LayerWeights(*weights), SILU)
    gate_up, down = (tensor.flip(0) for tensor in packed)
    size = max(runner.workspace_bytes(device, 8, 2), runner.masked_workspace_bytes(device, 2))
    memory = torch.full((size + 128,), 0xFF, dtype=torch.uint8, device=device)
    tensors = LayerTensors(samples.rows(8, 128, device=device), gate_up, down, workspace=memory[:size])
    (ids, router_weights), counts = samples.routing(8, 4, 2, device), samples.ints([2, 0, 1, 2], device)
    y = runner.run(tensors, TopK(3 - ids, router_weights))
    assert_rows(y, oracle.layer(tensors.x, weights, ids, router_weights), LAYER_TOLERANCE)
    y = runner.run(tensors._replace(x=tensors.x.view(4, 2, 128)), Masked(counts))
    slots = samples.masked_experts(counts, 2).view(8, 1)
    assert_rows(y.view(8, 1, 128), oracle.routes(tensors.x, weights, 3 - slots), LAYER_TOLERANCE)
    assert (memory[size:] == 0xFF).all()


@pytest.mark.parametrize("offset", [0, 16, 112])
@pytest.mark.parametrize("hidden, top_k", [(32, 2), (288, 11), (1088, 3)])
def test_a_workspace_need_not_start_on_a_cache_line(device, hidden, top_k, offset):
    weights = samples.layer_weights(12, hidden, 32, device)
    runner, gate_up, down = pack_layer(LayerWeights(*weights), SILU)
    x, (ids, router_weights) = samples.rows(9, hidden, device=device), samples.routing(9, 12, top_k, device)
    ids[::2, 1] = -1
    size = runner.workspace_bytes(device, 9, top_k)
    memory = torch.full((size + 512,), 0x7F, dtype=torch.uint8, device=device)
    start = -memory.data_ptr() % 128 + offset
    y = runner.run(LayerTensors(x, gate_up, down, workspace=memory[start : start + size]), TopK(ids, router_weights))
    assert_rows(y, oracle.layer(x, weights, ids, router_weights), LAYER_TOLERANCE)
    assert (memory[:start] == 0x7F).all() and (memory[start + size :] == 0x7F).all()


def mixed(first, second, device, kind=UNQUANTIZED):
    """gate_up of one scheme with down of another: the runner, its two tensors, and the weights."""
    weights = [samples.layer_weights(3, 1024, 256, device, scheme=scheme) for scheme in (first, second)]
    one, other = (pack_layer(LayerWeights(*each), SILU, input_kind=kind) for each in weights)
    runner = LayerRunner(one.runner.layer._replace(down=other.runner.layer.down), one.runner.dtypes)
    return runner, one.gate_up, other.down, (*weights[0][:2], weights[1][2])


@pytest.mark.all_cpu_kernels
@pytest.mark.slow(on="emulated:")
@pytest.mark.parametrize(
    "schemes",
    [("int4_g128_zeros", "nvfp4"), pytest.param(("mxfp4", "int4_row"), marks=pytest.mark.slow(on=("emul", "interp")))],
    ids="-".join,
)
def test_each_gemm_has_its_own_format(device, schemes):
    runner, gate_up, down, weights = mixed(*schemes, device)
    for tokens in 2, 40:
        x, routing = samples.rows(tokens, 1024, device=device), samples.routing(tokens, 3, 2, device)
        y = runner.run(LayerTensors(x, gate_up, down), TopK(*routing))
        assert_rows(y, oracle.layer(x, weights, *routing), LAYER_TOLERANCE)


@pytest.mark.parametrize("backend", [case("emulated", marks=[pytest.mark.slow]), case("wgmma")])
@pytest.mark.parametrize("schemes", [("mxfp4", "int4_row"), ("int4_g64_zeros", "mxfp4")], ids="-".join)
def test_with_fp8_inputs_each_gemm_has_its_own_order_too(use_backend, backend, schemes):
    def run(device):
        runner, gate_up, down, _ = mixed(*schemes, "cpu", FP8_INPUT)
        x, ids, router_weights = (each.to(device) for each in (samples.rows(20, 1024), *samples.routing(20, 3, 2)))
        return runner.run(LayerTensors(x, gate_up.to(device), down.to(device)), TopK(ids, router_weights)).cpu()

    expected = run("cpu")  # by the PyTorch backend, which test_fp8_inputs.py holds to the oracle
    assert_rows(run(use_backend(backend)), expected, 0.05)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gate_up", lambda packed: packed[:3]),
        ("down", lambda packed: packed[:, 128:]),
        ("down", lambda packed: packed.view(torch.int8)),
        ("gate_up", lambda packed: packed.repeat(1, 2)[:, : packed.shape[1]]),
        ("input_columns", lambda _: torch.zeros(4, 128, dtype=torch.int64)),
        ("workspace", lambda _: torch.zeros(64, dtype=torch.uint8)[1:]),
    ],
)
def test_tensors_that_do_not_fit_the_runner_are_named(name, change):
    runner, gate_up, down = pack_layer(LayerWeights(*samples.layer_weights(4, 128, 64)), SILU)
    tensors, routing = LayerTensors(samples.rows(2, 128), gate_up, down), TopK(*samples.routing(2, 4, 2))
    runner.run(tensors, routing)
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        runner.run(tensors._replace(**{name: change(getattr(tensors, name))}), routing)
