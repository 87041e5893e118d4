"""Finding a layer in a checkpoint: names, sources, ranks and bad arguments."""

import json
import pickle

import pytest
import torch

import tetrad

from support import oracle, samples, writers
from support.loading import INPUTS, WEIGHTS, assert_loads, by_expert
from support.oracle import LAYER_TOLERANCE, assert_rows


@pytest.mark.parametrize("prefix", ["model.", "language_model.model.", ""])
@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
def test_naming(tmp_path, prefix, names):
    config, tensors = writers.checkpoint(WEIGHTS, prefix=f"{prefix}layers.1.mlp", names=names)
    assert_loads(
        writers.save(tmp_path, {"text_config": config} if "language" in prefix else config, tensors, by_expert)
    )


def test_files_as_people_keep_them(tmp_path, monkeypatch):
    """A config from Windows, the hub cache's symlinks, stray files, and ~."""
    config, tensors = writers.checkpoint(WEIGHTS)
    blobs, folder = writers.save(tmp_path, config, tensors), tmp_path / "snapshot"
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(blobs / "model.safetensors")
    (folder / "config.json").write_bytes(json.dumps(config, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "stray.safetensors").write_text("junk")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_loads("~/snapshot")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "other.safetensors"])
def test_a_file_as_the_source(tmp_path, name):
    writers.save(tmp_path, *writers.checkpoint(WEIGHTS))
    if name.startswith("other"):
        (tmp_path / "model.safetensors").rename(tmp_path / name)
        (tmp_path / "model.safetensors").write_text("junk")
    assert_loads(tmp_path / name)


def test_numbered_shards_need_no_index(tmp_path):
    writers.save(tmp_path, *writers.checkpoint(WEIGHTS), lambda name: f"model-0000{len(name) % 2}-of-00002.safetensors")
    (tmp_path / "model.safetensors.index.json").unlink()
    for stray in "stray.safetensors", "._model-00001-of-00002.safetensors", "old.gguf":
        (tmp_path / stray).write_text("junk")
    assert_loads(tmp_path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


def test_nothing_is_unpickled_or_executed(tmp_path):
    config, tensors = writers.checkpoint(WEIGHTS)
    (tmp_path / "code.py").write_text("raise SystemExit")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    assert_loads(writers.save(tmp_path, config | {"auto_map": {"AutoConfig": "code.Config"}}, tensors))
    index = {"weight_map": dict.fromkeys(tensors, "pytorch_model.bin")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "model.safetensors").unlink()
    for source in tmp_path, tmp_path / "pytorch_model.bin":
        with pytest.raises(ValueError, match=r"pytorch_model\.bin"):
            tetrad.load_experts(source, 1)


@pytest.mark.parametrize(("ep", "tp"), [(1, 1), (2, 1), (5, 1), (1, 2), (1, 5), (3, 4)])
def test_uneven_ranks_with_the_models_own_activation_and_biases(tmp_path, ep, tp):
    config, tensors = writers.checkpoint(WEIGHTS)
    biases = {name: samples.rows(5, n, seed=len(name)) for name, n in (("gate", 160), ("up", 160), ("down", 64))}
    for name, bias in biases.items():
        tensors |= {f"model.layers.1.mlp.experts.{e}.{name}_proj.bias": bias[e].clone() for e in range(5)}
    writers.save(tmp_path, {**config, "hidden_act": "gelu_pytorch_tanh", "swiglu_limit": 1.5}, tensors)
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
        ({"dtype": torch.float32}, "dtype torch.float32"),
        ({"quantize": "int4"}, r"experts.0.gate_proj.weight_packed is already int4"),
        ({"quantize": "int8"}, "quantize 'int8'"),
        ({"group_size": 64}, "group_size needs quantize"),
        ({"ep": (2, 2)}, "rank in ep"),
        ({"ep": (0, 6)}, "size in ep, for 5 experts"),
        ({"tp": (0, 8)}, "size in tp, for 5 groups of 32"),
        ({"tp": 2}, "tp must be a pair"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"routed_scaling": 2}, "routed_scaling"),
        ({"source": "/no/such/folder"}, "neither a folder nor a hub id"),
        ({"source": None}, "source must be"),
        ({"revision": 3}, "revision must be"),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    writers.save(tmp_path, *writers.checkpoint(WEIGHTS))
    with pytest.raises((ValueError, TypeError), match=message):
        tetrad.load_experts(**{"source": tmp_path, "layer": 1, **arguments})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq'"),
        ({"transform_config": {"rotation": {}}}, "transform_config"),
        ({"num_bits": 8}, "num_bits=8"),
        ({"symmetric": False}, "weight_zero_point is missing"),
        ({"type": "float"}, "type='float'"),
        ({"num_bits": "4"}, "num_bits='4'"),
    ],
)
def test_unsupported_schemes(tmp_path, change, message):
    config, tensors = writers.checkpoint(WEIGHTS)
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= change
    config["quantization_config"] |= change
    with pytest.raises(ValueError, match=message):
        tetrad.load_experts(writers.save(tmp_path, config, tensors), 1)


def test_tensors_that_agree_outvote_the_config(tmp_path):
    config, tensors = writers.checkpoint(WEIGHTS)
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 16
    assert_loads(writers.save(tmp_path, config, tensors))


def test_a_missing_expert(tmp_path):
    config, tensors = writers.checkpoint(WEIGHTS)
    with pytest.raises(ValueError, match="expert 4 of 5"):
        kept = {name: tensor for name, tensor in tensors.items() if ".experts.4." not in name}
        tetrad.load_experts(writers.save(tmp_path, config, kept), 1)


@pytest.mark.parametrize("name", ["late.safetensors", "config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.99])
def test_truncated_files_are_named(tmp_path, name, kept):
    path = writers.save(tmp_path, *writers.checkpoint(WEIGHTS), by_expert) / name
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=name):
        tetrad.load_experts(tmp_path, 1)


@pytest.mark.parametrize("name", ["late.safetensors", "config.json"])
def test_missing_files_are_named(tmp_path, name):
    (writers.save(tmp_path, *writers.checkpoint(WEIGHTS), by_expert) / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
        tetrad.load_experts(tmp_path, 1)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "a/../../b", "..\\b", "C:\\b"])
def test_an_index_cannot_leave_its_folder(tmp_path, shard):
    writers.save(tmp_path, *writers.checkpoint(WEIGHTS), by_expert)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(ValueError, match="outside its folder"):
        tetrad.load_experts(tmp_path, 1)
