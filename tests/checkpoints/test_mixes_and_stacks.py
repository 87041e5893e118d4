"""Quark, stacks of quantized experts, experts that calibration left out, and rotations that are in the weights."""

import pytest
import torch

import tetrad

from support import oracle, samples, writers
from support.loading import INPUTS, WEIGHTS, assert_loads
from support.oracle import LAYER_TOLERANCE, assert_rows

EXPERTS = "model.layers.1.mlp.experts"
MXFP4 = samples.layer_weights(5, 64, 160, scheme="mxfp4")


def quark(weights=MXFP4, **settings):
    config, tensors = writers.checkpoint(weights)
    weight = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    config["quantization_config"] = {"quant_method": "quark", "global_quant_config": {"weight": weight}} | settings
    return config, {name.removesuffix("_packed"): tensor for name, tensor in tensors.items()}


def test_quark(tmp_path):
    fused = {"name": "rotation", "r1": True, "r4": False, "online_r1_rotation": False}
    assert_loads(writers.save(tmp_path, *quark(algo_config=[{"name": "awq"}, fused])), MXFP4)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "quarot"}, "'quarot' in its algo_config"),
        ({"name": "rotation", "r4": True}, "'r4' in its algo_config"),
    ],
)
def test_quarks_rotations_at_run_time_are_refused(tmp_path, algorithm, message):
    for stated in algorithm, [algorithm]:
        with pytest.raises(ValueError, match=message):
            assert_loads(writers.save(tmp_path, *quark(algo_config=stated)))


def test_what_else_of_quarks_is_refused(tmp_path):
    config, tensors = quark()
    tensors[f"{EXPERTS}.2.down_proj.input_rotation"] = torch.ones(32, 32, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"2\.down_proj\.input_rotation rotates this matrix's input"):
        assert_loads(writers.save(tmp_path, config, tensors))
    with pytest.raises(ValueError, match="weight_scale is not MXFP4"):
        assert_loads(writers.save(tmp_path, *quark(samples.layer_weights(5, 64, 160, scheme="nvfp4"))))


@pytest.mark.parametrize("location", ["weight_input", "input", "output", "k_cache", "q_attn"])
def test_a_transform_config(tmp_path, location):
    config, tensors = writers.checkpoint(WEIGHTS)
    places = [{"targets": ["Linear"], "location": each} for each in ("weight_output", location)]
    config["quantization_config"]["transform_config"] = {"config_groups": {"R1": {"type": "hadamard", "apply": places}}}
    writers.save(tmp_path, config, tensors)
    if location == "weight_input":
        assert_loads(tmp_path)
    else:
        with pytest.raises(ValueError, match=f"transform_config with the location '{location}'"):
            assert_loads(tmp_path)


def stacks(weights, writer, name):
    """`name` makes a stack's from its projection and suffix."""
    config, _ = writers.checkpoint(weights, writer)
    tensors = {}
    for projection, w in zip(writers.NAMES, weights, strict=True):
        each = [writer(w, expert) for expert in range(len(w.codes))]
        tensors |= {name(projection, suffix): torch.stack([own[suffix] for own in each]) for suffix in each[0]}
    return config, tensors


@pytest.mark.parametrize(
    ("scheme", "writer"),
    [
        *((each, writers.compressed_tensors) for each in ("int4_g32", "int4_g32_zeros", "mxfp4", "nvfp4")),
        ("nvfp4", writers.modelopt),
        ("int4_g32_zeros_fp16", writers.gptq_v1),
        ("int4_g32_zeros_fp16", writers.awq),
    ],
)
def test_steps_stacks_in_any_format(tmp_path, scheme, writer):
    weights = samples.layer_weights(5, 64, 160, scheme=scheme)
    assert_loads(writers.save(tmp_path, *stacks(weights, writer, "model.layers.1.moe.{}.{}".format)), weights)


@pytest.mark.parametrize("scheme", ["int4_g32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("with_shape", [False, True])
def test_parameters_that_compressed_tensors_packed_whole(tmp_path, scheme, with_shape):
    weights = samples.layer_weights(5, 64, 160, scheme=scheme)
    config, tensors = stacks(
        weights, writers.compressed_tensors, lambda name, suffix: f"{EXPERTS}.{name}_{suffix.removeprefix('weight_')}"
    )
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("_shape")}
    for name, w in zip(writers.NAMES, weights, strict=True) if with_shape and "int4" in scheme else ():
        tensors[f"{EXPERTS}.{name}_shape"] = torch.tensor(w.shape)
    assert_loads(writers.save(tmp_path, config, tensors), weights)


@pytest.mark.parametrize(
    ("scheme", "writer"),
    [("int4_g128_zeros_fp16", writers.gptq_v1), ("int4_row", writers.compressed_tensors), ("nvfp4", writers.modelopt)],
)
def test_an_expert_that_calibration_left_in_16_bits(tmp_path, scheme, writer):
    weights = samples.layer_weights(5, 256, 384, scheme=scheme)
    config, tensors = writers.checkpoint(weights, writer)
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts.2." not in name}
    tensors |= {
        f"{EXPERTS}.2.{n}.weight": oracle.values(w, 2).half() for n, w in zip(writers.NAMES, weights, strict=True)
    }
    whole_layer = writers.checkpoint(weights, writer, "model.layers.2.mlp")[1]
    writers.save(tmp_path, config, tensors | {name: each for name, each in whole_layer.items() if ".experts." in name})
    format = weights[0].format

    with pytest.raises(ValueError, match=r"experts\.2\.gate_proj\.weight is not quantized; pass quantize="):
        tetrad.load_experts(tmp_path, 1, device="cpu")
    with pytest.raises(ValueError, match=f"have one format; pass quantize='{format}'"):
        tetrad.load_experts(tmp_path, 1, device="cpu", quantize="mxfp4")
    x, ids, ones = samples.rows(10, 256), torch.arange(10)[:, None] % 5, torch.ones(10, 1)
    expected, rounded = oracle.layer(x, weights, ids, ones), ids[:, 0] == 2
    for layer in 1, 2:
        experts = tetrad.load_experts(tmp_path, layer, device="cpu", quantize=format, search=True)
        y = experts(x, ids, ones)
        assert f"format={scheme}," in repr(experts)
        assert_rows(y[~rounded], expected[~rounded], LAYER_TOLERANCE)
        assert_rows(y[rounded], expected[rounded], 0.35 if layer == 1 else LAYER_TOLERANCE)
    assert tetrad.load_experts(tmp_path, 1, device="cpu", quantize=format, ep=(0, 5)).num_experts == 1


@pytest.mark.parametrize("load", [tetrad.load_experts, lambda *a, **k: tetrad.load_moe(*a, **k).experts])
def test_the_loaders_search(tmp_path, load):
    config, tensors = writers.block(WEIGHTS)
    del config["quantization_config"]
    plain = [samples.rows(*w.shape, seed=seed) / 8 for seed, w in enumerate(WEIGHTS)]
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    tensors |= {f"{EXPERTS}.{e}.{n}.weight": w[e] for n, w in zip(writers.NAMES, plain, strict=True) for e in range(5)}
    writers.save(tmp_path, config, tensors)
    expected = tetrad.Experts(*(tetrad.quantize(w, "int4", search=True) for w in plain))(*INPUTS)
    oracle.assert_same_bits(load(tmp_path, 1, device="cpu", quantize="int4", search=True)(*INPUTS), expected)
    with pytest.raises(ValueError, match="search needs quantize="):
        load(tmp_path, 1, search=True)
