"""Each file format gives exactly the values that it means, whole and in shares."""

import math
from dataclasses import replace

import gguf
import numpy
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import tetrad
from tetrad.checkpoints.layers import read_layer
from tetrad.checkpoints.storage import open_checkpoint

from support import oracle, samples, writers
from support.oracle import LAYER_TOLERANCE, assert_rows, assert_same_bits

ALL = slice(None)
EXPERTS = "model.layers.1.mlp.experts"


def read(source, layer=1, **options):
    return read_layer(open_checkpoint(source), layer, **options)


def assert_values(source, weights):
    found = read(source)
    for name, w in zip(("gate", "up", "down"), weights, strict=True):
        torch.testing.assert_close(oracle.values(found[name], ALL), oracle.values(w, ALL), rtol=2e-7, atol=0)


def assert_ranks(source, weights, device="cpu", ep=2, tp=3, load=(), **options):
    """One rank, and the sum of many, against the oracle."""
    inputs = samples.rows(9, weights[2].shape[1]), *samples.routing(9, len(weights[2].codes), 2)
    expected, inputs = oracle.layer(inputs[0], weights, *inputs[1:], **options), [each.to(device) for each in inputs]
    for ranks in [{}], [{"ep": (e, ep), "tp": (t, tp)} for e in range(ep) for t in range(tp)]:
        y = sum(tetrad.load_experts(source, 1, device=device, **rank, **dict(load))(*inputs).float() for rank in ranks)
        assert_rows(y.bfloat16(), expected, LAYER_TOLERANCE)


@pytest.mark.parametrize("split", [None, "ep", "tp"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_files_from_the_formats_own_tools(real_device, sample_checkpoint, split, dtype):
    folder = sample_checkpoint
    saved = load_file(folder / "expected.safetensors", device=str(real_device))
    layer = int(safe_open(folder / "expected.safetensors", "pt").metadata()["layer"])
    ranks = [{split: (rank, 2)} for rank in range(2)] if split else [{}]
    modules = [tetrad.load_experts(folder, layer, device=real_device, dtype=dtype, **rank) for rank in ranks]
    y = sum(experts(saved["x"].to(dtype), saved["topk_ids"], saved["topk_weights"]).float() for experts in modules)
    assert_rows(y.to(dtype), saved["y_exact"], LAYER_TOLERANCE, dtype)


def test_their_values_are_those_of_the_tools_own_decoders(sample_checkpoint):
    with safe_open(sample_checkpoint / "expected.safetensors", "pt") as saved:
        found = read(sample_checkpoint, int(saved.metadata()["layer"]))
        for projection in "gate", "up", "down":
            theirs = saved.get_tensor(f"{projection}_proj.0")
            assert torch.equal(tetrad.pack(found[projection]).unpack().dequantize(theirs.dtype)[0], theirs)


@pytest.mark.parametrize(
    ("writer", "scheme", "hidden", "intermediate"),
    [
        (writers.compressed_tensors, "int4_g32", 96, 352),
        (writers.compressed_tensors, "int4_g64_zeros_fp16", 128, 320),
        (writers.compressed_tensors, "int4_row_zeros", 100, 176),
        (writers.compressed_tensors, "mxfp4", 96, 160),
        (writers.compressed_tensors, "nvfp4", 48, 176),
        (writers.gptq_v1, "int4_g128_zeros_fp16", 256, 128),
        (writers.gptq_v1, "int4_row_fp16", 72, 96),
        (writers.gptq_v2, "int4_g32_zeros", 64, 160),
        (writers.awq, "int4_g64_zeros_fp16", 128, 320),
        (writers.modelopt, "nvfp4", 80, 112),
        (writers.deepseek, "mxfp4", 64, 160),
    ],
)
def test_other_sizes_over_uneven_ranks(real_device, tmp_path, writer, scheme, hidden, intermediate):
    """GPTQ's zero points include 0, which borrows in version 1. Gate and up have their own global scales."""
    weights = samples.layer_weights(3, hidden, intermediate, scheme=scheme)
    assert_values(writers.save(tmp_path, *writers.checkpoint(weights, writer)), weights)
    assert_ranks(tmp_path, weights, real_device)


@pytest.mark.parametrize("ranks", [4, 8])
def test_2880_features_are_shared_out_in_whole_groups(tmp_path, ranks):
    weights = samples.layer_weights(2, 64, 2880, scheme="mxfp4")
    assert_ranks(writers.save(tmp_path, *writers.checkpoint(weights)), weights, ep=1, tp=ranks)
    widths = [tetrad.load_experts(tmp_path, 1, tp=(rank, ranks)).intermediate_size for rank in range(ranks)]
    assert widths == {4: [736] * 2 + [704] * 2, 8: [384] * 2 + [352] * 6}[ranks]


def test_autoround_may_pack_as_awq(tmp_path):
    weights = samples.layer_weights(2, 64, 64, scheme="int4_g32_zeros_fp16")
    config, tensors = writers.checkpoint(weights, writers.awq)
    config["quantization_config"] = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
    assert_values(writers.save(tmp_path, config, tensors), weights)


@pytest.mark.parametrize(("stored", "hidden"), [(128, 320), (128, 192), (256, 512)])
@pytest.mark.parametrize("stated", [True, False])
def test_groups_that_are_large_or_end_short(tmp_path, stored, hidden, stated):
    weights = samples.layer_weights(2, hidden, hidden, scheme="int4_g64_zeros")
    first = torch.arange(hidden // 64) // (stored // 64) * (stored // 64)
    weights = [replace(w, scales=w.scales[..., first], zeros=w.zeros[..., first]) for w in weights]
    config, tensors = writers.checkpoint(weights, writers.gptq_v2)
    tensors |= {name: value[:: stored // 64] for name, value in tensors.items() if name.endswith(("scales", "qzeros"))}
    del config["quantization_config"]["group_size"]
    config["quantization_config"] |= {"group_size": stored} if stated else {}
    assert_values(writers.save(tmp_path, config, tensors), weights)


def test_experts_may_differ_in_groups_and_zero_points(tmp_path):
    fine, coarse = (samples.layer_weights(2, 128, 128, scheme=scheme) for scheme in ("int4_g32", "int4_g128_zeros"))
    config, tensors = writers.checkpoint(fine, writers.gptq_v2)
    tensors |= {name: value for name, value in writers.checkpoint(coarse, writers.gptq_v2)[1].items() if "s.0." in name}
    config["quantization_config"]["dynamic"] = {"+:.*experts.0.*": {"group_size": 128}}
    found = oracle.values(read(writers.save(tmp_path, config, tensors))["down"], ALL)
    assert torch.equal(found, torch.stack([oracle.values(coarse[2], 0), oracle.values(fine[2], 1)]))


@pytest.mark.parametrize(
    ("writer", "suffix"), [(writers.gptq_v1, "g_idx"), (writers.compressed_tensors, "weight_g_idx")]
)
@pytest.mark.parametrize("seeds", [(1, 1, 2), (1, 2, 3), (0, 1, 0), (0, 0, 1)], ids=str)
def test_shuffled_groups(device, tmp_path, recwarn, writer, suffix, seeds):
    """Each expert has its own order. Seed 0 leaves a projection's groups in place."""
    weights = samples.layer_weights(2, 96, 96, scheme="int4_g32")
    config, tensors = writers.checkpoint(weights, writer)
    matrices = []
    for name, w, seed in zip(writers.NAMES, weights, seeds, strict=True):
        for e in range(2):
            g_idx = (torch.randperm(96, **samples.rng(seed * 2 + e)) if seed else torch.arange(96)) // 32
            tensors[f"{EXPERTS}.{e}.{name}.{suffix}"] = g_idx.int()
            matrices.append((writers.nibbles(w.codes[e]) - 8) * w.scales[e].double()[:, g_idx])
    gate, up, down = torch.stack(matrices).view(3, 2, 96, 96)
    x, (ids, router_weights) = samples.rows(6, 96), samples.routing(6, 2, 2)
    each = oracle.activate("silu", x.double() @ gate.mT, x.double() @ up.mT) @ down.mT  # [expert, token, H]
    expected = (each[ids, torch.arange(6)[:, None]] * router_weights[..., None]).sum(1)

    writers.save(tmp_path, config, tensors)
    inputs = [tensor.to(device) for tensor in (x, ids, router_weights)]
    ranks = [tetrad.load_experts(tmp_path, 1, device=device, ep=(i % 2, 2), tp=(i // 2, 2)) for i in range(4)]
    assert_rows(sum(rank(*inputs).float() for rank in ranks).bfloat16(), expected, LAYER_TOLERANCE)
    whole = tetrad.load_experts(tmp_path, 1, device=device)
    for _ in range(2):
        assert_rows(whole(*inputs), expected, LAYER_TOLERANCE)
        assert_rows(whole.masked(inputs[0].expand(2, 6, 96), samples.ints([6, 6], device)), each, LAYER_TOLERANCE)
    assert any("shuffled groups" in str(warning.message) for warning in recwarn) == any(seeds[:2])


def test_deepseek_v4(tmp_path):
    weights = samples.layer_weights(3, 64, 96, scheme="mxfp4")
    config, tensors = writers.checkpoint(weights, writers.deepseek, "layers.1.ffn", ("w1", "w3", "w2"))
    tensors |= {f"mtp.0.{name}": value for name, value in tensors.items()}
    writers.save(tmp_path, config | {"expert_dtype": "fp4", "swiglu_limit": 0.5}, tensors)
    assert_ranks(tmp_path, weights, limit=0.5)


@pytest.mark.parametrize("constants", [{}, {"activation_situ_beta": 0.5, "activation_situ_linear_beta": 1.0}])
def test_kimi_k3(tmp_path, constants):
    weights, prefix = samples.layer_weights(3, 64, 96, scheme="mxfp4"), "language_model.model.layers.1.block_sparse_moe"
    config, tensors = writers.checkpoint(weights, prefix=prefix, names=("w1", "w3", "w2"))
    tensors[f"{prefix}.routed_expert_up_proj.weight"] = torch.ones(128, 64)
    config |= {"hidden_act": "situ", "hidden_size": 128, "routed_expert_hidden_size": 64, **constants}
    writers.save(tmp_path, {"model_type": "kimi_k3", "text_config": config}, tensors)
    assert_ranks(tmp_path, weights, activation="situ", **dict(zip(("alpha", "beta"), constants.values(), strict=False)))
    assert_ranks(tmp_path, weights, load={"activation": "gelu"}, activation="gelu")


def test_experts_without_a_gate(tmp_path):
    weights = None, *samples.layer_weights(3, 64, 96, scheme="nvfp4")[1:]
    config, tensors = writers.checkpoint(weights, writers.modelopt, "backbone.layers.1.mixer")
    assert_ranks(writers.save(tmp_path, config | {"mlp_hidden_act": "relu2"}, tensors), weights, activation="relu2")
    with pytest.raises(ValueError, match="no gate projection for expert 0"):
        tetrad.load_experts(writers.save(tmp_path, config, tensors), 1)


def test_gpt_oss_adds_its_down_bias_once(tmp_path):
    gate, up, down = weights = samples.layer_weights(3, 96, 160, scheme="mxfp4")
    biases = {
        f"{name}_bias": samples.rows(3, n, seed=len(name)) for name, n in (("gate", 160), ("up", 160), ("down", 96))
    }
    halves = (gate.codes, up.codes), (gate.scales, up.scales), (biases["gate_bias"], biases["up_bias"])
    both, tensors = [torch.stack(pair, 2).flatten(1, 2) for pair in halves], {}
    for name, (codes, scales, bias) in ("gate_up", both), ("down", (down.codes, down.scales, biases["down_bias"])):
        own = {"blocks": codes.unflatten(2, (-1, 16)), "scales": scales, "bias": bias}
        tensors |= {f"{EXPERTS}.{name}_proj_{suffix}": value for suffix, value in own.items()}
    writers.save(tmp_path, {"model_type": "gpt_oss", "hidden_act": "silu", "swiglu_limit": 2}, tensors)
    assert_ranks(tmp_path, weights, activation="gpt_oss_swiglu", limit=2, **biases)


def test_modelopt_with_stacked_and_transposed_experts(tmp_path):
    weights = [
        replace(w, global_scale=torch.full((3,), 1e-3)) for w in samples.layer_weights(3, 64, 32, scheme="nvfp4")
    ]
    tensors = {}
    for name, parts in ("gate_up_proj", weights[:2]), ("down_proj", weights[2:]):
        tensors[f"{EXPERTS}.{name}"] = torch.cat([w.codes for w in parts], 1).mT
        tensors[f"{EXPERTS}.{name}_weight_scale"] = torch.cat([w.scales for w in parts], 1).mT
        tensors[f"{EXPERTS}.{name}_weight_scale_2"] = torch.tensor(1e-3)
    assert_values(writers.save(tmp_path, {}, tensors), weights)


@pytest.mark.parametrize(("format", "group_size"), [("int4", None), ("int4", -1), ("mxfp4", None), ("nvfp4", None)])
@pytest.mark.parametrize("layout", ["each", "fused", "transposed", "granite", "gguf"])
def test_quantizing_while_loading(tmp_path, format, group_size, layout):
    gate, up, down = matrices = [
        samples.rows(3, *shape, seed=i) / 8 for i, shape in enumerate([(96, 192)] * 2 + [(192, 96)])
    ]
    both, granite = torch.cat([gate, up], 1), "model.layers.1.block_sparse_moe"
    named = dict(zip(writers.NAMES, matrices, strict=True))
    if layout == "gguf":
        tensors = {"blk.1.ffn_gate_up_exps.weight": (both.view(torch.uint8).numpy(), gguf.GGMLQuantizationType.BF16)}
        writers.save_gguf(tmp_path / "m.gguf", tensors | {"blk.1.ffn_down_exps.weight": (down.float().numpy(), None)})
    else:
        tensors = {
            "each": {f"{EXPERTS}.{e}.{name}.weight": w[e] for name, w in named.items() for e in range(3)},
            "fused": {f"{EXPERTS}.gate_up_proj": both, f"{EXPERTS}.down_proj": down},
            "transposed": {f"{EXPERTS}.gate_up_proj": both.mT, f"{EXPERTS}.down_proj": down.mT},
            "granite": {f"{granite}.input_linear.weight": both, f"{granite}.output_linear.weight": down},
        }
        writers.save(tmp_path, {"hidden_act": "silu"}, tensors[layout])
    weights = [tetrad.quantize(w, format, group_size) for w in matrices]
    assert_ranks(tmp_path, weights, load={"quantize": format, "group_size": group_size})
    with pytest.raises(ValueError, match="is not quantized; pass quantize="):
        tetrad.load_experts(tmp_path, 1)


def gguf_weights(scheme, hidden=128, intermediate=192):
    weights = samples.layer_weights(3, hidden, intermediate, scheme=scheme)
    return [replace(w, scales=w.scales.float().abs().to(w.scales.dtype)) if scheme == "nvfp4" else w for w in weights]


@pytest.mark.parametrize("scheme", ["int4_g32_fp16", "mxfp4", "nvfp4"])
def test_gguf(tmp_path, scheme):
    weights = gguf_weights(scheme)
    tensors = writers.gguf_tensors(weights)
    theirs = torch.tensor(gguf.quants.dequantize(*tensors["blk.1.ffn_up_exps.weight"])).double()
    multiplier = weights[1].global_scale[:, None, None] if scheme == "nvfp4" else 1
    assert torch.equal(theirs * multiplier, oracle.values(weights[1], ALL))  # checks the writer
    assert_values(writers.save_gguf(tmp_path / "model.gguf", tensors), weights)
    assert_ranks(tmp_path, weights)


def test_gguf_in_parts_and_among_other_files(tmp_path):
    weights = gguf_weights("mxfp4")
    writers.save_gguf(tmp_path / "a.gguf", writers.gguf_tensors(weights), "minimax-m3", split_max_tensors=2)
    (tmp_path / "mmproj-F16.gguf").write_text("junk"), (tmp_path / "config.json").write_text("{}")
    for source in tmp_path, tmp_path / "a-00002-of-00002.gguf":
        assert_ranks(source, weights, activation="gpt_oss_swiglu")
    writers.save_gguf(tmp_path / "b.gguf", {})
    with pytest.raises(ValueError, match=r"several GGUF models.*b\.gguf"):
        tetrad.load_experts(tmp_path, 1)
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"a-00002-of-00002\.gguf is missing"):
        tetrad.load_experts(tmp_path / "a-00001-of-00002.gguf", 1)


@pytest.mark.parametrize(
    ("scheme", "name", "change", "message"),
    [
        ("mxfp4", "up_exps.weight", 0xFF, "NaN"),
        ("int4_g32_fp16", "up_exps.weight", 0xFF, "NaN"),
        ("nvfp4", "up_exps.weight", 0x7F, "NaN"),
        ("nvfp4", "up_exps.scale", math.inf, "infinity"),
        ("nvfp4", "up_exps.scale", (numpy.ones(2, "f"), None), "holds 2 experts"),
    ],
)
def test_bad_gguf_tensors_are_named(tmp_path, scheme, name, change, message):
    tensors = writers.gguf_tensors(gguf_weights(scheme, 128, 256))
    if isinstance(change, tuple):
        tensors[f"blk.1.ffn_{name}"] = change
    else:
        tensors[f"blk.1.ffn_{name}"][0][2] = change
    with pytest.raises(ValueError, match=rf"(?=.*blk\.1\.ffn_{name}).*{message}"):
        tetrad.load_experts(writers.save_gguf(tmp_path / "model.gguf", tensors), 1)


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_truncated_gguf_is_named(tmp_path, kept):
    path = writers.save_gguf(tmp_path / "model.gguf", writers.gguf_tensors(gguf_weights("mxfp4")))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=r"model\.gguf is truncated"):
        tetrad.load_experts(path, 1)


CT_INT4, CT_NVFP4 = (writers.compressed_tensors, "int4_g32_zeros"), (writers.compressed_tensors, "nvfp4")
GPTQ, MODELOPT, DEEPSEEK = (writers.gptq_v1, "int4_g32_fp16"), (writers.modelopt, "nvfp4"), (writers.deepseek, "mxfp4")


@pytest.mark.parametrize(
    ("written", "suffix", "tensor"),
    [
        *((CT_INT4, suffix, None) for suffix in ("weight_scale", "weight_packed", "weight_zero_point")),
        (CT_INT4, "weight_scale", torch.full((96, 2), math.nan).bfloat16()),
        (CT_INT4, "weight_scale", torch.full((96, 2), -math.inf).bfloat16()),
        (CT_INT4, "weight_scale", torch.full((96, 2), 1 + 2**-10).half()),  # beside BF16 scales below FP16's range
        (CT_INT4, "weight_scale", torch.ones(96, 2)),
        (CT_INT4, "weight_scale", torch.ones(96, 1).bfloat16()),
        (GPTQ, "scales", torch.ones(1, 96).half()),
        (CT_INT4, "weight_scale", torch.ones(95, 2).bfloat16()),
        (CT_INT4, "weight_packed", torch.ones(96, 32, dtype=torch.uint8)),
        (CT_INT4, "weight_packed", torch.ones(96, 16).int()),  # 8 bits
        (CT_INT4, "weight_shape", torch.tensor([96, 32])),
        (CT_INT4, "weight_zero_point", torch.ones(11, 2).int()),
        (CT_INT4, "weight_g_idx", torch.full((64,), 2).int()),
        (CT_INT4, "weight_g_idx", (torch.arange(64) < 9).int()),
        (CT_INT4, "bias", torch.ones(95)),
        (CT_INT4, "bias", torch.full((96,), math.nan)),
        *((CT_NVFP4, "weight_global_scale", value) for value in (None, torch.zeros(1), torch.tensor([math.inf]))),
        (CT_NVFP4, "weight_scale", torch.full((96, 4), math.nan).to(torch.float8_e4m3fn)),
        (CT_NVFP4, "weight_scale", torch.ones(96, 2).to(torch.float8_e4m3fn)),
        *((GPTQ, suffix, None) for suffix in ("qweight", "qzeros", "scales")),
        (GPTQ, "scales", torch.full((2, 96), math.inf).half()),
        (GPTQ, "qweight", torch.ones(8, 95).int()),
        (GPTQ, "qweight", torch.ones(16, 96).int()),  # 8 bits
        (GPTQ, "qzeros", torch.ones(2, 36).int()),
        *((MODELOPT, "weight_scale_2", value) for value in (None, torch.tensor(math.nan), torch.ones(2))),
        (MODELOPT, "weight", torch.ones(96, 64).to(torch.float8_e4m3fn)),
        (MODELOPT, "weight", None),
        (MODELOPT, "pre_quant_scale", torch.ones(64)),
        (DEEPSEEK, "scale", torch.full((96, 2), 255, dtype=torch.uint8)),
        (DEEPSEEK, "scale", None),
    ],
)
def test_bad_tensors_are_named(tmp_path, written, suffix, tensor):
    config, tensors = writers.checkpoint(samples.layer_weights(3, 64, 96, scheme=written[1]), written[0])
    tensors[f"{EXPERTS}.2.up_proj.{suffix}"] = tensor
    if written is CT_INT4:
        tensors[f"{EXPERTS}.0.up_proj.weight_scale"][0, 0] = 2.0**-26
    writers.save(tmp_path, config, {name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(ValueError, match=rf"{EXPERTS}\.2\.up_proj\.\w") as refusal:
        tetrad.load_experts(tmp_path, 1)
    assert suffix in str(refusal.value) or "shape" in str(refusal.value)  # which of two misfits is wrong is a guess
    inputs = samples.rows(2, 64), *samples.routing(2, 3, 2)
    assert tetrad.load_experts(tmp_path, 1, device="cpu", ep=(0, 2))(*inputs).isfinite().all()  # never read there


@pytest.mark.parametrize("bits", [2, 3, 16])
def test_one_matrix_with_another_bit_width(tmp_path, bits):
    config, tensors = writers.checkpoint(samples.layer_weights(3, 64, 96, scheme="int4_g32_fp16"), writers.gptq_v1)
    module = f"{EXPERTS}.1.down_proj"
    config["quantization_config"] |= {"quant_method": "auto-round", "extra_config": {module: {"bits": bits}}}
    tensors |= {f"{module}.qweight": torch.ones(3 * bits, 64).int(), f"{module}.qzeros": torch.ones(3, 2 * bits).int()}
    if bits == 16:
        tensors = {name: value for name, value in tensors.items() if module not in name}
        tensors[f"{module}.weight"] = torch.ones(64, 96).half()
    with pytest.raises(
        ValueError, match=rf"{module}\.(qweight has {bits} bits|weight is not quantized).*(use .* copy|pass quantize=)"
    ):
        tetrad.load_experts(writers.save(tmp_path, config, tensors), 1)


def test_a_multiplier_and_a_divisor_load_to_the_same_weights(tmp_path):
    weights = [
        replace(w, global_scale=2.0 ** -torch.arange(9, 12)) for w in samples.layer_weights(3, 32, 32, scheme="nvfp4")
    ]
    inputs, results = (samples.rows(4, 32), *samples.routing(4, 3, 2)), []
    for writer in writers.compressed_tensors, writers.modelopt:
        writers.save(tmp_path, *writers.checkpoint(weights, writer))
        results.append(tetrad.load_experts(tmp_path, 1, device="cpu")(*inputs))
    assert_same_bits(*results)
