"""A layer's scratch stops growing, because a call of very many tokens runs in slices."""

import pytest
import torch

import tetrad
from tetrad.api.layer import LayerRunner
from tetrad.api.layer_weights import LayerWeights, pack_layer
from tetrad.backends.operations import Layer, LayerTensors
from tetrad.formats import inputs
from tetrad.formats.catalog import SCHEMES
from tetrad.packing.layout import Layout
from tetrad.runtime import slices
from tetrad.specs import activations
from tetrad.specs.routing import TopK

from support import oracle, samples
from support.backends import takes_fp8
from support.oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits

SILU = activations.resolve("silu", True)


@pytest.mark.all_cpu_kernels
@pytest.mark.parametrize(("experts", "intermediate"), [(48, 2048), (384, 256)], ids=["EP8", "TP8"])
def test_kimis_workspace(device, experts, intermediate):
    first, second = Layout(SCHEMES["int4_g32"], 2 * intermediate, 7168), Layout(SCHEMES["int4_g32"], 7168, intermediate)
    for kind in inputs.UNQUANTIZED, *[inputs.FP8_INPUT] * takes_fp8(device):
        runner = LayerRunner(Layer(experts, first, second, SILU, kind, False), (torch.bfloat16,))
        assert all(runner.workspace_bytes(device, tokens, 8) <= 1.25 * 2**30 for tokens in (8192, 16384, 1 << 22))
        assert kind.quantizes or len(slices.of_tokens(runner.layer, 8192, 8)) == 1


@pytest.mark.parametrize("into", ["a new tensor", "x", "rows that overlap x"])
def test_slices_give_the_same_rows(device, monkeypatch, into):
    weights, routing = samples.layer_weights(3, 64, 96, device), samples.routing(23, 3, 2, device)
    buffer = samples.rows(30, 64, device=device)
    x, (runner, *packed) = buffer[:23], pack_layer(LayerWeights(*weights), SILU, batch_invariant=True)
    expected = oracle.layer(x, weights, *routing)
    whole = tetrad.Experts(*weights, batch_invariant=True, dtype=x.dtype)(x, *routing)

    monkeypatch.setattr(slices, "most_tokens", lambda *_: 10)
    workspace = buffer.new_empty(runner.workspace_bytes(device, 23, 2), dtype=torch.uint8)
    assert len(workspace) == runner.workspace_bytes(device, 10, 2)
    out = {"a new tensor": None, "x": x, "rows that overlap x": buffer[7:]}[into]
    y = runner.run(LayerTensors(x, *packed, workspace=workspace), TopK(*routing), out)
    assert_rows(y, expected, LAYER_TOLERANCE)
    assert_same_bits(y, whole)
