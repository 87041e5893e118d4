import json
import math

import huggingface_hub
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import tetrad

import oracle
import samples
from oracle import LAYER_TOLERANCE, assert_rows

WEIGHTS = samples.layer_weights(5, 64, 160)
INPUTS = samples.rows(9, 64), *samples.routing(9, 5, 2)
MODULE = "model.layers.1.mlp.experts.3.up_proj"
KIMI = ["ct_int4_kimi_k2", "ct_int4_kimi_k25"]


def by_expert(name):
    return "late.safetensors" if ".experts.3." in name or ".experts.4." in name else "early.safetensors"


def assert_loads(source, **options):
    y = tetrad.load_experts(source, 1, device="cpu")(*INPUTS)
    assert_rows(y, oracle.layer(INPUTS[0], WEIGHTS, *INPUTS[1:], **options), LAYER_TOLERANCE)


@samples.needs_shared
@pytest.mark.parametrize("name", KIMI)
@pytest.mark.parametrize("split", [None, "ep", "tp"])
def test_kimi_checkpoints(device, name, split):
    folder = samples.SHARED / name
    saved = load_file(folder / "expected.safetensors", device=str(device))
    layer = int(safe_open(folder / "expected.safetensors", "pt").metadata()["layer"])
    ranks = [{split: (rank, 2)} for rank in range(2)] if split else [{}]
    modules = [tetrad.load_experts(folder, layer, device=device, **rank) for rank in ranks]
    y = sum(experts(saved["x"], saved["topk_ids"], saved["topk_weights"]).float() for experts in modules)
    assert_rows(y.bfloat16(), saved["y_exact"], LAYER_TOLERANCE)


@samples.needs_shared
def test_other_formats_are_refused_by_name():
    others = [path for path in samples.SHARED.iterdir() if path.is_dir() and path.name not in KIMI]
    assert others
    for folder in others:
        with pytest.raises(ValueError, match=r"unsupported (quant_method|quantization scheme)|not a safetensors"):
            tetrad.load_experts(next(folder.glob("*.gguf"), folder), 0)


@pytest.mark.parametrize("prefix", ["model.", "language_model.model.", ""])
@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
def test_naming(tmp_path, prefix, names):
    config, tensors = samples.checkpoint(WEIGHTS, prefix, names)
    assert_loads(
        samples.save(tmp_path, {"text_config": config} if "language" in prefix else config, tensors, by_expert)
    )


def test_files_as_people_keep_them(tmp_path, monkeypatch):
    """A config from Windows, the hub cache's symlinks, stray files, and ~."""
    config, tensors = samples.checkpoint(WEIGHTS)
    blobs, folder = samples.save(tmp_path, config, tensors), tmp_path / "snapshot"
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(blobs / "model.safetensors")
    (folder / "config.json").write_bytes(json.dumps(config, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "stray.safetensors").write_text("junk")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_loads("~/snapshot")


def test_a_hub_id_fetches_only_what_a_rank_needs(tmp_path, monkeypatch):
    samples.save(tmp_path, *samples.checkpoint(WEIGHTS), by_expert)
    fetched = set()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: fetched.add(name) or tmp_path / name)
    assert tetrad.load_experts("someone/model", 1, ep=(1, 2)).num_experts == 2
    assert fetched == {"config.json", "model.safetensors.index.json", "late.safetensors"}


@pytest.mark.parametrize(("ep", "tp"), [(1, 1), (2, 1), (5, 1), (1, 2), (1, 5), (3, 4)])
def test_uneven_ranks_with_the_models_own_activation_and_biases(tmp_path, ep, tp):
    config, tensors = samples.checkpoint(WEIGHTS)
    biases = {name: samples.rows(5, n, seed=len(name)) for name, n in (("gate", 160), ("up", 160), ("down", 64))}
    for name, bias in biases.items():
        tensors |= {f"model.layers.1.mlp.experts.{e}.{name}_proj.bias": bias[e].clone() for e in range(5)}
    samples.save(tmp_path, {**config, "hidden_act": "gelu_pytorch_tanh", "swiglu_limit": 1.5}, tensors)
    ranks = [{"ep": (e, ep), "tp": (t, tp)} for e in range(ep) for t in range(tp)]
    y = sum(tetrad.load_experts(tmp_path, 1, device="cpu", **rank)(*INPUTS).float() for rank in ranks)
    options = {"activation": "gelu_tanh", "limit": 1.5} | {f"{name}_bias": bias for name, bias in biases.items()}
    assert_rows(y.bfloat16(), oracle.layer(INPUTS[0], WEIGHTS, *INPUTS[1:], **options), LAYER_TOLERANCE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": 0}, r"layer 0 is a dense layer; expert layers: \[1\]"),
        ({"layer": 7}, "layer 7 does not exist"),
        ({"layer": -1}, "layer must be between"),
        ({"layer": "1"}, "layer must be an int"),
        ({"dtype": torch.float16}, "dtype torch.float16"),
        ({"ep": (2, 2)}, "rank in ep"),
        ({"ep": (0, 6)}, "size in ep, for 5 experts"),
        ({"tp": (0, 8)}, "size in tp, for 5 groups of 32"),
        ({"tp": 2}, "tp must be a pair"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"routed_scaling": 2}, "routed_scaling"),
        ({"source": "/no/such/folder"}, "neither a folder nor a hub id"),
        ({"source": None}, "source must be"),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    samples.save(tmp_path, *samples.checkpoint(WEIGHTS))
    with pytest.raises((ValueError, TypeError), match=message):
        tetrad.load_experts(**{"source": tmp_path, "layer": 1, **arguments})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method 'gptq'"),
        ({"transform_config": {"rotation": {}}}, "transform_config"),
        ({"config_groups": None}, "config_groups"),
        ({"num_bits": 8}, "num_bits=8"),
        ({"symmetric": False}, "symmetric=False"),
        ({"group_size": 128}, "group_size=128"),
        ({"type": "float"}, "type='float'"),
        ({"num_bits": "4"}, "num_bits='4'"),
    ],
)
def test_unsupported_schemes(tmp_path, change, message):
    config, tensors = samples.checkpoint(WEIGHTS)
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= change
    config["quantization_config"] |= change
    with pytest.raises(ValueError, match=message):
        tetrad.load_experts(samples.save(tmp_path, config, tensors), 1)


@pytest.mark.parametrize(
    ("suffix", "tensor"),
    [
        ("weight_scale", None),
        ("weight_packed", None),
        ("weight_scale", torch.full((160, 2), math.nan).bfloat16()),
        ("weight_scale", torch.full((160, 2), -math.inf).bfloat16()),
        ("weight_scale", torch.ones(160, 2).half()),
        ("weight_scale", torch.ones(160, 1).bfloat16()),
        ("weight_packed", torch.ones(160, 32, dtype=torch.uint8)),
        ("weight_shape", torch.tensor([160, 32])),
        ("weight_zero_point", torch.ones(20, 2).int()),
        ("weight_g_idx", torch.ones(64).int()),
    ],
)
def test_bad_tensors_are_named(tmp_path, suffix, tensor):
    config, tensors = samples.checkpoint(WEIGHTS)
    tensors = {name: value for name, value in {**tensors, f"{MODULE}.{suffix}": tensor}.items() if value is not None}
    with pytest.raises(ValueError, match=f"{MODULE}.{suffix}"):
        tetrad.load_experts(samples.save(tmp_path, config, tensors), 1)


def test_a_missing_expert(tmp_path):
    config, tensors = samples.checkpoint(WEIGHTS)
    with pytest.raises(ValueError, match="expert 4 of 5"):
        kept = {name: tensor for name, tensor in tensors.items() if ".experts.4." not in name}
        tetrad.load_experts(samples.save(tmp_path, config, kept), 1)


@pytest.mark.parametrize("name", ["late.safetensors", "config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.99])
def test_truncated_files_are_named(tmp_path, name, kept):
    path = samples.save(tmp_path, *samples.checkpoint(WEIGHTS), by_expert) / name
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=name):
        tetrad.load_experts(tmp_path, 1)


@pytest.mark.parametrize("name", ["late.safetensors", "config.json"])
def test_missing_files_are_named(tmp_path, name):
    (samples.save(tmp_path, *samples.checkpoint(WEIGHTS), by_expert) / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
        tetrad.load_experts(tmp_path, 1)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors"])
def test_an_index_cannot_leave_its_folder(tmp_path, shard):
    samples.save(tmp_path, *samples.checkpoint(WEIGHTS))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(ValueError, match="outside its folder"):
        tetrad.load_experts(tmp_path, 1)
