"""GGUF's block types in any mix, against the gguf package's decoders."""

import gguf
import numpy
import pytest
import torch
from safetensors.torch import load_file

import tetrad
from tetrad.checkpoints.layers import read_layer
from tetrad.checkpoints.readers.gguf_types import TYPES
from tetrad.checkpoints.storage import open_checkpoint

from support import oracle, samples, writers
from support.oracle import LAYER_TOLERANCE, assert_rows

ROLES = "gate", "up", "down"
EXACT = "Q4_0", "Q5_0", "Q8_0", "MXFP4", "NVFP4"
EXPERTS, HIDDEN, INTERMEDIATE = 3, 256, 512


def write(folder, kinds, multipliers=None, spoil=None):
    """The file, and each projection's values."""
    tensors, values = {}, {}
    for seed, (role, kind) in enumerate(zip(ROLES, kinds, strict=True)):
        shape = (HIDDEN, INTERMEDIATE) if role == "down" else (INTERMEDIATE, HIDDEN)
        tensors[f"blk.1.ffn_{role}_exps.weight"] = blocks = writers.random_blocks(kind, EXPERTS, *shape, seed=seed)
        if spoil:
            spoil(blocks[0])
        values[role] = torch.from_numpy(gguf.quants.dequantize(*blocks)).double()
        if multipliers:
            tensors[f"blk.1.ffn_{role}_exps.scale"] = numpy.array(multipliers, numpy.float32), None
            values[role] *= torch.tensor(multipliers)[:, None, None]
    return writers.save_gguf(folder / "model.gguf", tensors), values


def assert_values(path, values, tolerance=3e-3):
    found = read_layer(open_checkpoint(path), 1)
    for role in ROLES:
        errors = oracle.values(tetrad.pack(found[role]).unpack(), slice(None)) - values[role]
        assert (errors.norm(dim=(1, 2)) <= tolerance * values[role].norm(dim=(1, 2))).all(), role


def assert_layer(path, values, ranks=({},)):
    x, (ids, weights) = samples.rows(7, HIDDEN), samples.routing(7, EXPERTS, 2)
    gate, up = (torch.einsum("th,tkih->tki", x.double(), values[role][ids]) for role in ROLES[:2])
    expected = torch.einsum("tki,tkhi,tk->th", oracle.activate("silu", gate, up), values["down"][ids], weights.double())
    y = sum(tetrad.load_experts(path, 1, device="cpu", **rank)(x, ids, weights).float() for rank in ranks)
    assert_rows(y.bfloat16(), expected, LAYER_TOLERANCE)


@pytest.mark.parametrize("type_name", TYPES)
def test_each_type_whole_and_in_ranks_that_cut_its_blocks(tmp_path, type_name):
    path, values = write(tmp_path, [type_name] * 3)
    assert_values(path, values, 0 if type_name in EXACT else 3e-3)
    assert_layer(path, values, [{"ep": (e, 2), "tp": (t, 3)} for e in range(2) for t in range(3)])


@pytest.mark.parametrize("type_name", TYPES)
def test_a_scale_tensor_on_each_type(tmp_path, type_name):
    assert_values(*write(tmp_path, [type_name] * 3, multipliers=[1.0, -3e-6, 700.0]))


def test_a_scale_on_mxfp4_keeps_four_bits_unless_its_scales_span_too_much(tmp_path):
    def widen_one_expert(data):
        data[2, 0, 0] -= 40

    for spoil, format in (None, "nvfp4"), (widen_one_expert, "int8"):
        path, values = write(tmp_path, ["MXFP4"] * 3, [1.0, 0.3, 5.0], spoil)
        assert_values(path, values)
        assert tetrad.load_experts(path, 1, device="cpu").format == format


@pytest.mark.parametrize(
    ("kinds", "printed"),
    [
        ("Q4_K Q4_K Q6_K", "affine4+int8_g16"),
        ("Q4_K Q4_K Q5_0", "affine4+int8_g32_fp16"),
        ("IQ4_XS IQ4_XS Q5_K", "iq4+affine8_g32"),
        ("Q4_0 Q4_0 Q4_1", "int4_g32_fp16+affine4"),
        ("Q4_0 Q4_1 Q4_K", "affine4"),
        ("Q4_K Q5_K Q8_0", "affine8_g32+int8_g32_fp16"),
        ("Q6_K Q4_K IQ4_NL", "affine8_g16+iq4"),
        ("IQ4_XS Q4_K MXFP4", "affine8_g32+mxfp4"),
        ("IQ4_NL Q6_K NVFP4", "int8_g16+nvfp4"),
        ("Q8_0 Q4_0 Q5_1", "int8_g32_fp16+affine8_g32"),
        ("MXFP4 NVFP4 Q6_K", "int8_g16"),
    ],
)
def test_mixes(tmp_path, kinds, printed):
    path, values = write(tmp_path, kinds.split())
    assert_values(path, values)
    assert_layer(path, values, [{"tp": (rank, 2)} for rank in range(2)])
    experts = tetrad.load_experts(path, 1, device="cpu")
    assert f"format={printed}," in repr(experts) and printed.startswith(experts.format)


@pytest.mark.parametrize("type_name", ["Q2_K", "Q3_K", "IQ2_XXS", "IQ3_S", "IQ1_M", "TQ2_0", "Q8_K"])
def test_other_types_are_refused_by_name(tmp_path, type_name):
    ggml_type = gguf.GGMLQuantizationType[type_name]
    blocks = numpy.zeros((2, 256, gguf.GGML_QUANT_SIZES[ggml_type][1]), numpy.uint8), ggml_type
    path = writers.save_gguf(tmp_path / "model.gguf", {f"blk.1.ffn_{role}_exps.weight": blocks for role in ROLES})
    why = "which Tetrad does not read" if type_name == "Q8_K" else "which has fewer than 4 bits"
    with pytest.raises(ValueError, match=rf"ffn_gate_exps\.weight \(expert 0\) is {type_name}, {why}"):
        tetrad.load_experts(path, 1)


def test_a_scale_that_is_not_a_number(tmp_path):
    def spoil(data):
        data[1, 3, 2:4] = 0xFF

    with pytest.raises(ValueError, match=r"ffn_gate_exps\.weight \(expert 1\) holds a NaN"):
        tetrad.load_experts(write(tmp_path, ["Q4_K"] * 3, spoil=spoil)[0], 1)


@pytest.mark.parametrize("dtype", samples.BOTH_TYPES, ids=str)
def test_a_file_from_llama_cpp(real_device, dtype):
    folder = samples.CHECKPOINTS.with_name("k_quants")
    saved = load_file(folder / "expected.safetensors", device=str(real_device))
    experts = tetrad.load_experts(folder / "q4_k_m.gguf", 0, device=real_device)
    y = experts(saved["x"].to(dtype), saved["topk_ids"], saved["topk_weights"])
    assert_rows(y, saved["y_exact"], LAYER_TOLERANCE, dtype)
