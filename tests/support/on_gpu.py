"""Helpers of the tests that only a real GPU can run."""

import torch

import tetrad

from support import oracle, samples
from support.oracle import LAYER_TOLERANCE, assert_rows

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
