"""Experts of 8 bits in safetensors, alone and beside those of 4."""

import pytest
import torch

import tetrad
from tetrad.checkpoints.layers import read_layer
from tetrad.checkpoints.storage import open_checkpoint

from support import oracle, samples, writers
from support.loading import WEIGHTS, assert_loads

EXPERTS = "model.layers.1.mlp.experts"
INT8 = samples.layer_weights(5, 64, 160, scheme="int8_g32")


def assert_exact(folder, weights):
    found = read_layer(open_checkpoint(folder), 1)
    for role, w in zip(("gate", "up", "down"), weights, strict=True):
        assert torch.equal(oracle.values(found[role], slice(None)), oracle.values(w, slice(None)))


def with_widths(config, *widths):
    groups = config["quantization_config"]["config_groups"]
    for bits in widths:
        groups[f"group_{bits}"] = {"weights": groups["group_0"]["weights"] | {"num_bits": bits}}
    return config


@pytest.mark.parametrize(
    ("writer", "scheme", "hidden", "intermediate"),
    [
        (writers.compressed_tensors, "int8_g128", 256, 128),
        (writers.compressed_tensors, "int8_g16_zeros_fp16", 48, 80),
        (writers.compressed_tensors, "int8_row_zeros", 101, 70),
        (writers.gptq_v1, "int8_g128_fp16", 256, 128),
        (writers.gptq_v1, "int8_g32_zeros_fp16", 64, 96),
        (writers.gptq_v2, "int8_row_zeros_fp16", 64, 96),
    ],
)
def test_exact_values_whole_and_in_ranks(tmp_path, writer, scheme, hidden, intermediate):
    weights = samples.layer_weights(3, hidden, intermediate, scheme=scheme)
    config, tensors = writers.checkpoint(weights, writer)
    config["quantization_config"]["sym"] = "zeros" not in scheme
    assert_exact(writers.save(tmp_path, config, tensors), weights)
    x, routing = samples.rows(5, hidden), samples.routing(5, 3, 2)
    y = sum(tetrad.load_experts(tmp_path, 1, device="cpu", tp=(rank, 2))(x, *routing).float() for rank in range(2))
    oracle.assert_rows(y.bfloat16(), oracle.layer(x, weights, *routing), oracle.LAYER_TOLERANCE)


@pytest.mark.parametrize("symmetric", [True, False])
def test_what_compressed_tensors_itself_packs(tmp_path, symmetric):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    weights = samples.layer_weights(2, 64, 32, scheme="int8_g32" if symmetric else "int8_g32_zeros")
    config, tensors = writers.checkpoint(weights)
    for name, w in zip(writers.NAMES, weights, strict=True):
        for expert in range(2):
            prefix = f"{EXPERTS}.{expert}.{name}"
            tensors[f"{prefix}.weight_packed"] = helpers.pack_to_int32((w.codes[expert] ^ 128).view(torch.int8), 8)
            if not symmetric:
                signed = (w.zeros[expert] ^ 128).view(torch.int8)
                tensors[f"{prefix}.weight_zero_point"] = helpers.pack_to_int32(signed, 8, packed_dim=0)
    assert_exact(writers.save(tmp_path, config, tensors), weights)


@pytest.mark.parametrize("weights", [INT8, WEIGHTS], ids=["int8", "int4"])
def test_a_signed_code_in_each_byte(tmp_path, weights):
    config, tensors = writers.checkpoint(weights)
    for name, w in zip(writers.NAMES, weights, strict=True):
        for expert in range(5):
            prefix, middle = f"{EXPERTS}.{expert}.{name}", 2 ** (writers.bits_of(w) - 1)
            tensors[f"{prefix}.weight"] = (writers.codes_of(w, expert).int() - middle).to(torch.int8)
            del tensors[f"{prefix}.weight_packed"], tensors[f"{prefix}.weight_shape"]
    assert_exact(writers.save(tmp_path, config, tensors), weights)
    assert tetrad.load_experts(tmp_path, 1, device="cpu").format == weights[0].format


@pytest.mark.parametrize(
    ("wide", "printed"), [("down", "int4_g32+int8_g32"), ("up", "int8_g32+int4_g32"), ("gate up", "int8_g32+int4_g32")]
)
def test_projections_of_both_widths(tmp_path, wide, printed):
    weights = [INT8[i] if role in wide else WEIGHTS[i] for i, role in enumerate(("gate", "up", "down"))]
    config, tensors = writers.checkpoint(weights)
    assert_exact(writers.save(tmp_path, with_widths(config, 4, 8), tensors), weights)
    assert f"format={printed}," in repr(tetrad.load_experts(tmp_path, 1, device="cpu"))


def test_one_expert_of_another_width(tmp_path):
    (config, tensors), (_, wide) = writers.checkpoint(WEIGHTS), writers.checkpoint(INT8)
    tensors |= {name: tensor for name, tensor in wide.items() if ".experts.3." in name}
    found = read_layer(open_checkpoint(writers.save(tmp_path, with_widths(config, 8), tensors)), 1)
    for expert in range(5):
        assert torch.equal(
            oracle.values(found["up"], expert), oracle.values((INT8 if expert == 3 else WEIGHTS)[1], expert)
        )


def test_without_weight_shape_the_config_must_settle_the_width(tmp_path):
    config, tensors = writers.checkpoint(INT8)
    tensors = {name: tensor for name, tensor in tensors.items() if "weight_shape" not in name}
    assert_loads(writers.save(tmp_path, config, tensors), INT8)
    assert_loads(writers.save(tmp_path, with_widths(config, 4), tensors), INT8)
    config["quantization_config"]["config_groups"]["group_4"]["weights"]["group_size"] = 64
    with pytest.raises(ValueError, match="weight_shape is missing, so weight_packed could have 4 or 8 bits"):
        assert_loads(writers.save(tmp_path, config, tensors), INT8)


def test_fp8_experts_are_refused_as_such(tmp_path):
    config, tensors = writers.checkpoint(samples.layer_weights(2, 64, 32, scheme="nvfp4"), writers.modelopt)
    tensors[f"{EXPERTS}.0.gate_proj.weight"] = torch.zeros(32, 64).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"0\.gate_proj\.weight is FP8"):
        tetrad.load_experts(writers.save(tmp_path, config, tensors), 1)
