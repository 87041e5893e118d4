"""Sizes past 2^32, and the memory that packing and calls take."""

import pytest
import torch

import tetrad

from support import oracle, samples
from support.on_gpu import GPU, assert_layer, layer
from support.oracle import assert_rows
from support.samples import ints

pytestmark = pytest.mark.usefixtures("gpu")


def test_a_dense_output_of_more_than_2_to_the_32_elements():
    w, x = samples.weight(1, 57_344, 64, GPU), samples.rows(74_999, 64, device=GPU)
    picked = torch.cat([torch.arange(0, len(x), 997), torch.arange(len(x) - 20, len(x))])
    assert_rows(tetrad.linear(x, tetrad.pack(w))[picked], x[picked].double() @ oracle.values(w, 0).T)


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
