"""Bad arguments are named, before anything is launched or overwritten."""

import math

import pytest
import torch

import tetrad
from tetrad.runtime import call_cache
from tetrad.specs import limits

from support import samples
from support.samples import ints

GATE, UP, DOWN = samples.layer_weights(4, 64, 32)
P, X, (IDS, WEIGHTS) = tetrad.pack(UP), samples.rows(8, 64), samples.routing(8, 4, 2)
LAYER, (SORTED, BLOCKS, PADDED) = tetrad.Experts(GATE, UP, DOWN), tetrad.align(IDS, 4, 8)
GROUPED, COUNTS = X.view(4, 2, 64), ints([1, 2, 0, 2])
INDEXED = {"sorted_ids": SORTED, "expert_ids": BLOCKS, "num_tokens_padded": PADDED, "top_k": 2, "block_m": 8}
FP4 = samples.weight(4, 32, 64, scheme="nvfp4")

GOOD = {
    tetrad.quantize: {"weight": X, "format": "int4"},
    tetrad.QuantizedWeight: {"codes": UP.codes, "scales": UP.scales, "format": "int4"},
    tetrad.pack: {"w": UP},
    tetrad.align: {"topk_ids": IDS, "num_experts": 4, "block_m": 8},
    tetrad.indexed: {"x": X, "p": P, **INDEXED},
    tetrad.grouped_contiguous: {"x": X, "p": P, "m_indices": IDS[:, 0]},
    tetrad.grouped_masked: {"x": GROUPED, "p": P, "counts": COUNTS},
    tetrad.linear: {"x": X, "p": tetrad.pack(samples.weight(1, 32, 64))},
    tetrad.Experts: {"gate": GATE, "up": UP, "down": DOWN},
    LAYER.forward: {"x": X, "topk_ids": IDS, "topk_weights": WEIGHTS},
    LAYER.masked: {"x": GROUPED, "counts": COUNTS},
    LAYER.reload: {"gate": GATE, "up": UP, "down": DOWN},
}

BAD = {
    tetrad.quantize: {
        "weight": [X.int(), X[0], X[:0], X[:, :40], X * math.inf, X.tolist()],
        "format": ["int8", "fp4", None],
        "group_size": [16, 0, 32.0],
    },
    tetrad.QuantizedWeight: {
        "codes": [UP.codes.int(), UP.codes.flatten(), None],
        "scales": [
            UP.scales.float(),
            UP.scales[:3],
            UP.scales.repeat(1, 1, 2),
            UP.scales[..., :0],
            UP.scales.to("meta"),
        ],
        "format": ["int6"],
        "zeros": [UP.scales.int(), UP.scales[:1].byte()],
        "global_scale": [torch.ones(4)],
    },
    tetrad.pack: {
        "w": [UP.codes, P, samples.weight(4097, 1, 32)],
        "out": [tetrad.pack(DOWN), P.data, tetrad.pack(FP4)],
    },
    tetrad.align: {
        "topk_ids": [IDS.float(), IDS[0], IDS[:1].expand(2**30, 2)],
        "num_experts": [0, 4097, 4.0],
        "block_m": [0, 2048, True],
        "expert_map": [ints([0, 1]), torch.arange(4)],
    },
    tetrad.indexed: {
        "x": [X.float(), X[:, :32], X[0], X.to("meta"), X[:1].expand(2**30, 64)],
        "p": [UP],
        "sorted_ids": [SORTED.long(), SORTED[None], SORTED.to("meta")],
        "expert_ids": [BLOCKS.long(), BLOCKS[:2]],
        "num_tokens_padded": [24, ints([1, 2]), PADDED.long()],
        "top_k": [0, None],
        "block_m": [0, 4],
        "out": [torch.zeros(16, 32), X, torch.zeros(32, 16).bfloat16().T, torch.zeros(16, 33).bfloat16()[:, 1:]],
    },
    tetrad.grouped_contiguous: {
        "m_indices": [IDS[:4, 0], IDS[:, 0].long()],
        "out": [X[:, 32:], X[:1, :32].expand(8, 32)],
    },
    tetrad.grouped_masked: {
        "x": [X, GROUPED[:3]],
        "p": [None],
        "counts": [COUNTS[:3], COUNTS.long(), [1, 2, 0, 2]],
        "expected_m": [-1, 1.5],
        "out": [torch.zeros(2, 4, 32).bfloat16().transpose(0, 1)],
    },
    tetrad.linear: {
        "x": [X.float(), X[:, :32], X[0, 0], X.to("meta")],
        "p": [P, UP],
        "bias": [X[0], X[0, :32].half(), X[:1, :32], 1.0],
        "out": [X, X[:, :32]],
    },
    tetrad.Experts: {
        "gate": [DOWN, P, FP4],
        "up": [None, tetrad.quantize(X, "int4")],
        "down": [UP, DOWN.to("meta")],
        "dtype": [torch.float32, "half"],
        "input_columns": [torch.arange(64), torch.arange(1, 65).expand(4, 64), torch.zeros(4, 64)],
        "activation": ["relu", None],
        "input_format": ["fp6"],
        "limit": [0, math.nan, "7"],
        "alpha": [1.0],
        "gate_bias": [torch.ones(4, 64), torch.ones(4, 32).int()],
        "down_bias": [torch.ones(64)],
        "expert_map": [torch.arange(4)],
    },
    LAYER.forward: {
        "x": [X.float(), X[:, :32], GROUPED, X.to("meta"), None],
        "topk_ids": [IDS[:4], IDS.short(), IDS.to("meta"), IDS[:, :0], IDS[:, :1].expand(8, 33), IDS.tolist()],
        "topk_weights": [WEIGHTS[:, :1], IDS, None],
        "expert_map": [torch.arange(4), ints([]), [0, 1, 2, 3]],
        "out": [X[:4], X.half(), torch.zeros(64, 8).bfloat16().T, torch.zeros(513).bfloat16()[1:].view(8, 64)],
    },
    LAYER.masked: {"x": [X], "counts": [COUNTS[:3]], "out": [GROUPED]},
    LAYER.reload: {
        "gate": [None],
        "up": [samples.weight(3, 32, 64), samples.weight(4, 32, 64, scheme="int4_g32_zeros")],
        "down_bias": [torch.ones(4, 64)],
    },
}


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        pytest.param(function, name, value, id=f"{function.__name__}-{name}-{i}")
        for function, arguments in BAD.items()
        for name, values in arguments.items()
        for i, value in enumerate(values)
    ],
)
def test_a_bad_argument_is_named(function, name, value):
    function(**GOOD[function])  # a layer remembers good calls, and must not take the next for one
    before = value.clone() if name == "out" and isinstance(value, torch.Tensor) else None
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        function(**{**GOOD[function], name: value})
    assert before is None or torch.equal(value, before)


@pytest.mark.parametrize("global_scale", [None, 1.0, torch.ones(3), torch.ones(4).half(), torch.tensor(1.0)])
def test_nvfp4_needs_a_global_scale_for_each_expert(global_scale):
    with pytest.raises((ValueError, TypeError), match="global_scale"):
        tetrad.QuantizedWeight(FP4.codes, FP4.scales, "nvfp4", global_scale=global_scale)


def test_a_layer_with_a_dtype_takes_no_other():
    LAYER(X, IDS, WEIGHTS)
    with pytest.raises(TypeError, match=r"x must have dtype torch\.float16"):
        tetrad.Experts(GATE, UP, DOWN, dtype=torch.float16)(X, IDS, WEIGHTS)


def test_inputs_past_the_size_limit(monkeypatch):
    call_cache.forget_all()
    monkeypatch.setattr(limits, "MAX_INPUT_BYTES", 1000)
    with pytest.raises(ValueError, match=r"^x spans 1024 bytes"):
        tetrad.grouped_contiguous(X, P, IDS[:, 0])
    with pytest.raises(ValueError, match="intermediate that x makes spans 1280 bytes"):
        LAYER(X[:5], IDS[:5].repeat(1, 2), WEIGHTS[:5].repeat(1, 2))


def test_overlap_is_refused_after_a_like_call_without_it():
    memory, p = samples.rows(24, 64), tetrad.pack(samples.weight(4, 64, 64))
    calls = lambda x, out: tetrad.grouped_masked(x, p, COUNTS, out=out), lambda x, out: LAYER.masked(x, COUNTS, out)
    for call in calls:
        x, *outs = (memory[first : first + 8].view(4, 2, 64) for first in (8, 0, 16, 1, 15))
        call(x, outs[0]), call(x, outs[1])
        for out in outs[2:]:
            with pytest.raises(ValueError, match="out overlaps x"):
                call(x, out)


def test_a_gated_formula_needs_a_gate():
    with pytest.raises(ValueError, match="'situ' needs a gate"):
        tetrad.Experts(None, UP, DOWN, activation="situ")
