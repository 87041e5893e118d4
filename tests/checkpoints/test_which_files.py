"""Which of a folder's files count, and that a load sees them as they are now."""

import json
import os
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

import tetrad
from tetrad.checkpoints.storage import open_checkpoint

from support import writers
from support.loading import FOR_GGUF, OTHER_WEIGHTS, WEIGHTS, assert_loads, by_expert

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
INDEX = "model.safetensors.index.json"
SETTLED = 0.03  # seconds, after which a file's header is remembered


def save_numbered(folder, names, weights=WEIGHTS):
    """Without an index. The last shard holds no expert."""
    config, tensors = writers.checkpoint(weights)
    places = {name: names[i % (len(names) - 1)] if ".experts." in name else names[-1] for i, name in enumerate(tensors)}
    (writers.save(folder, config, tensors, places.get) / INDEX).unlink()


def test_one_file_beats_an_index(tmp_path):
    writers.save(tmp_path, *writers.checkpoint(OTHER_WEIGHTS), by_expert)
    writers.save(tmp_path, *writers.checkpoint(WEIGHTS))
    with pytest.warns(RuntimeWarning, match="has both model.safetensors and the shards"):
        assert_loads(tmp_path)
    for chosen in INDEX, "early.safetensors":
        assert_loads(tmp_path / chosen, OTHER_WEIGHTS)
    (tmp_path / "early.safetensors").unlink()
    assert_loads(tmp_path)
    (tmp_path / INDEX).write_text("damaged")
    assert_loads(tmp_path)


def test_an_index_may_have_that_file_as_a_shard(tmp_path):
    places = {"early.safetensors": "model.safetensors", "late.safetensors": "extra.safetensors"}
    assert_loads(writers.save(tmp_path, *writers.checkpoint(WEIGHTS), lambda name: places[by_expert(name)]))


def test_the_config_may_name_the_weights(tmp_path):
    config, tensors = writers.checkpoint(WEIGHTS)
    (writers.save(tmp_path, config, tensors) / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    _, others = writers.checkpoint(OTHER_WEIGHTS)
    assert_loads(writers.save(tmp_path, config | {"transformers_weights": "tuned.safetensors"}, others))
    with pytest.raises(ValueError, match=r"transformers_weights.*outside its folder"):
        tetrad.load_experts(writers.save(tmp_path, config | {"transformers_weights": "../a.safetensors"}, others), 1)


@pytest.mark.parametrize("numbers", ["00001 00002 00003 of 00003", "00000 00001 00002 of 00003", "1 2 3 of 3"])
def test_every_numbered_shard_must_be_there(tmp_path, numbers):
    *numbers, _, total = numbers.split()
    save_numbered(tmp_path, names := [f"model-{number}-of-{total}.safetensors" for number in numbers])
    for source in tmp_path, tmp_path / names[0]:
        assert_loads(source)
    (tmp_path / names[-1]).unlink()
    for source in tmp_path, tmp_path / names[0]:
        with pytest.raises(FileNotFoundError, match=f"{names[-1]} is missing"):
            tetrad.load_experts(source, 1)


def test_one_name_in_two_files_must_have_one_value(tmp_path):
    save_numbered(tmp_path, ["model-1-of-2.safetensors", "model-2-of-2.safetensors"])
    newer = [f"model-{number}-of-3.safetensors" for number in (1, 2, 3)]
    save_numbered(tmp_path, newer)
    assert_loads(tmp_path)
    save_numbered(tmp_path, newer, OTHER_WEIGHTS)
    with pytest.raises(ValueError, match=r"experts\.0\.gate_proj.* is in both model-1-of-2"):
        tetrad.load_experts(tmp_path, 1)
    assert_loads(tmp_path / newer[0], OTHER_WEIGHTS)


def test_an_index_must_agree_with_its_shards(tmp_path):
    config, tensors = writers.checkpoint(WEIGHTS)
    shard = writers.save(tmp_path, config, tensors, by_expert) / "late.safetensors"
    held = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file(held | {"model.layers.1.mlp.experts.3.up_proj.bias": torch.ones(160)}, shard)
    with pytest.raises(ValueError, match=r"up_proj\.bias, which the index leaves out"):
        tetrad.load_experts(tmp_path, 1)
    save_file({name: tensor for name, tensor in held.items() if "scale" not in name}, shard)
    with pytest.raises(ValueError, match=r"weight_scale is not in late\.safetensors"):
        tetrad.load_experts(tmp_path, 1)


@pytest.mark.parametrize("change", ["missing", "renamed", "swapped", "of another model"])
def test_a_split_gguf_must_be_whole(tmp_path, change):
    tensors = writers.gguf_tensors(FOR_GGUF)
    writers.save_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    assert_loads(second, FOR_GGUF)
    if change == "missing":
        second.unlink()
    elif change == "renamed":
        second.unlink(), first.rename(tmp_path / "m.gguf")
    elif change == "swapped":
        first.rename(tmp_path / "spare"), second.rename(first), (tmp_path / "spare").rename(second)
    else:
        writers.save_gguf(tmp_path / "n.gguf", dict(reversed(tensors.items())), split_max_tensors=2)
        (tmp_path / "n-00001-of-00002.gguf").unlink(), (tmp_path / "n-00002-of-00002.gguf").rename(second)
    wanted = {"missing": "00002-of-00002.gguf is missing", "renamed": "split.count", "swapped": "split.no"}
    with pytest.raises(ValueError, match=wanted.get(change, "is in both")):
        tetrad.load_experts(tmp_path, 1)


@pytest.mark.parametrize("pause", [0, SETTLED])
@pytest.mark.parametrize("shard_of", [None, by_expert])
def test_a_load_sees_changed_files(tmp_path, pause, shard_of):
    """Also when their sizes and modification times stay the same."""
    for layer, weights, activation in (1, WEIGHTS, "silu"), (2, WEIGHTS, "silu"), (1, OTHER_WEIGHTS, "gelu"):
        config, tensors = writers.checkpoint(weights, prefix=f"model.layers.{layer}.mlp")
        writers.save(tmp_path, config | {"hidden_act": activation}, tensors, shard_of)
        for path in tmp_path.iterdir():
            os.utime(path, (1, 1))
        time.sleep(pause)
        if layer == 1:
            assert_loads(tmp_path, weights, activation=activation)
        else:
            with pytest.raises(ValueError, match=r"expert layers: \[2\]"):
                tetrad.load_experts(tmp_path, 1)


def test_every_type_reads_as_the_safetensors_package_reads_it(tmp_path):
    types = [getattr(torch, name) for name in ("bool", "uint8", "int8", "int16", "uint16", "int32", "int64", "float64")]
    types += [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    types += [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
    tensors = {str(each): torch.randint(2, (3, 24), dtype=torch.uint8).view(each) for each in types}
    writers.save(tmp_path, {}, tensors | {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 4)})
    data = (tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")  # older writers do not align the data
    (tmp_path / "odd.safetensors").write_bytes(
        (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    )
    for file in "model.safetensors", "odd.safetensors":
        checkpoint = open_checkpoint(tmp_path / file)
        for name, right in load_file(tmp_path / "model.safetensors").items():
            got = checkpoint.tensor(name)
            assert (got.dtype, got.shape) == (right.dtype, right.shape)
            assert got.untyped_storage().nbytes() == got.nbytes
            assert torch.equal(got.flatten().view(torch.uint8), right.flatten().view(torch.uint8))
    assert json.loads((tmp_path / "config.json").read_text()) == checkpoint.contents.config
