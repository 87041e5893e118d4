"""Absurd claims are refused at once, and a checkpoint's names are read once for all its layers."""

import json
import struct
import time
import tracemalloc

import pytest
import torch

import tetrad
from tetrad.checkpoints import names
from tetrad.checkpoints.storage import gguf_files, safetensors_choice, safetensors_files

from support import samples, writers
from support.loading import FOR_GGUF, WEIGHTS, assert_loads, by_expert


def assert_refused_at_once(source, message, load=lambda source: tetrad.load_experts(source, 1, device="cpu")):
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(source)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20 and time.process_time() - start < 1
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("key", ["n_routed_experts", "num_hidden_layers"])
def test_a_config_that_claims_a_billion(tmp_path, key):
    config, tensors = writers.checkpoint(WEIGHTS)
    assert_refused_at_once(writers.save(tmp_path, config | {key: 10**9}, tensors), f"{key} is 1000000000; the limit")
    pytest.importorskip("tetrad.integrations.transformers.loading")
    assert_refused_at_once(tmp_path, key, tetrad.from_pretrained)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("experts.999999999.up_proj.weight", (1,)), ("experts.gate_up_proj", (10**9, 0, 0)), ("a." * 10**5, (1,))],
    ids=["a number", "a stack", "a name"],
)
def test_a_tensor_that_claims_too_much(tmp_path, name, shape):
    config, tensors = writers.checkpoint(WEIGHTS)
    writers.save(tmp_path, config, tensors | {f"model.layers.1.mlp.{name}": torch.zeros(shape)})
    assert_refused_at_once(tmp_path, "limit")


def test_a_shard_that_claims_a_billion_siblings(tmp_path):
    writers.save(tmp_path, *writers.checkpoint(WEIGHTS))
    (tmp_path / "model.safetensors").rename(tmp_path / "model-1-of-1000000000.safetensors")
    assert_refused_at_once(tmp_path, "model-2-of-1000000000")


@pytest.mark.parametrize("depth", [65, 900, 100_000])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "late.safetensors"])
def test_deep_json(tmp_path, file, depth):
    writers.save(tmp_path, *writers.checkpoint(WEIGHTS), by_expert)
    text = b'{"quantization_config":' * depth + b"1" + b"}" * depth
    (tmp_path / file).write_bytes(text if file.endswith("json") else struct.pack("<Q", len(text)) + text)
    assert_refused_at_once(tmp_path, file)


def test_long_json(tmp_path):
    with (writers.save(tmp_path, *writers.checkpoint(WEIGHTS)) / "config.json").open("ab") as file:
        file.truncate(1 << 30)
    assert_refused_at_once(tmp_path, "the limit is 256 MiB")


def string(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("tensors", "keys", "body", "message"),
    [
        *((0, 1, string(b"k") + struct.pack("<IIQ", 9, kind, 1 << 40), "items.* of k.*limit") for kind in (0, 8, 9)),
        (0, 1, string(b"k") + struct.pack("<IIQ", 9, 9, 1), "k has values of the type 9"),
        (0, 2, string(b"k") + struct.pack("<IQ", 8, 1 << 63), "ends within its header"),
        (0, 1, struct.pack("<Q", 1 << 40), "name is longer than the limit"),
        (1 << 40, 0, b"", "tensors or keys"),
        (0, 1 << 40, b"", "tensors or keys"),
        (1, 0, string(b"t") + struct.pack("<I", 1 << 31), "axes for t"),
        (1, 0, string(b"t") + struct.pack("<I2QIQ", 2, 1 << 62, 1 << 62, 0, 0), "t, of shape .* ends after the file"),
    ],
)
def test_a_gguf_header_that_claims_too_much(tmp_path, tensors, keys, body, message):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body)
        file.truncate(1 << 30)
    assert_refused_at_once(tmp_path, message)


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda path: calls.append(path.name) or function(path))
    return calls


@pytest.mark.parametrize("shard_of", [None, by_expert])
def test_all_layers_share_one_reading_of_the_names(tmp_path, monkeypatch, shard_of):
    tensors, weights = {}, samples.layer_weights(5, 32, 32)
    for layer in range(1, 5):
        config, own = writers.checkpoint(weights, prefix=f"model.layers.{layer}.mlp")
        tensors |= own
    writers.save(tmp_path, config, tensors, shard_of)
    time.sleep(0.03)  # a file that has only just been written is not trusted to stay
    read = [calls_of(monkeypatch, safetensors_files, name) for name in ("read_header", "read_object")]
    read.append(calls_of(monkeypatch, safetensors_choice, "read_object"))
    searches = names.by_layer.cache_info().misses
    for layer in range(1, 5):
        tetrad.load_experts(tmp_path, layer, device="cpu")
    assert sorted(name for calls in read for name in calls) == sorted(path.name for path in tmp_path.iterdir())
    assert names.by_layer.cache_info().misses == searches + 1


def test_a_vocabulary_is_stepped_over_once(tmp_path, monkeypatch):
    words = [json.dumps(i) for i in range(150_000)]
    fields = {"tokenizer.ggml.tokens": words, "tokenizer.ggml.token_type": [1] * len(words)}
    path = writers.save_gguf(tmp_path / "model.gguf", writers.gguf_tensors(FOR_GGUF), fields=fields)
    time.sleep(0.03)
    read, start = calls_of(monkeypatch, gguf_files, "read_header"), time.process_time()
    gguf_files.read_header(path)
    assert time.process_time() - start < 0.5
    for _ in range(3):
        assert_loads(path, FOR_GGUF)
    assert len(read) == 2
