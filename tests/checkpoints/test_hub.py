"""Loading from the hub: only a 404 means absent, one commit serves a load, and the cache serves offline."""

import json

import huggingface_hub
import pytest
import torch

import tetrad

from support import writers
from support.hub import REPOSITORY
from support.loading import FOR_GGUF, OTHER_WEIGHTS, WEIGHTS, WITH_ZEROS, assert_loads, by_expert

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def folder_of(tmp_path, weights=WEIGHTS, name="model", shard_of=by_expert):
    (tmp_path / name).mkdir()
    return writers.save(tmp_path / name, *writers.checkpoint(weights), shard_of)


def version_2_by_side_config(folder):
    config, tensors = writers.checkpoint(WITH_ZEROS, writers.gptq_v2)
    side = {"checkpoint_format": config["quantization_config"].pop("checkpoint_format")}
    (folder / "quantize_config.json").write_text(json.dumps(side))
    return writers.save(folder, config, tensors)


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_a_rank_fetches_only_its_shards(hub, tmp_path):
    hub.publish(folder_of(tmp_path))
    assert tetrad.load_experts(REPOSITORY, 1, ep=(1, 2)).num_experts == 2
    assert hub.downloaded() == {"config.json", "model.safetensors.index.json", "late.safetensors"}


@pytest.mark.parametrize("status", [403, 429, 500, 503])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "quantize_config.json"])
def test_a_failed_request_is_no_absent_file(hub, tmp_path, status, file):
    writers.save_gguf(tmp_path / "other.gguf", writers.gguf_tensors(FOR_GGUF))
    hub.publish(version_2_by_side_config(tmp_path))
    hub.failures[file] = status
    with pytest.raises(ValueError, match=f"{status} for {file}"):
        tetrad.load_experts(REPOSITORY, 1)
    hub.failures.clear()
    assert_loads(REPOSITORY, WITH_ZEROS)


def test_a_failure_for_a_file_that_could_change_nothing_is_harmless(hub, tmp_path):
    hub.publish(writers.save(tmp_path, *writers.checkpoint(WITH_ZEROS, writers.gptq_v2)))
    hub.failures["quantize_config.json"] = 503
    assert_loads(REPOSITORY, WITH_ZEROS)


def test_revisions(hub, tmp_path):
    hub.publish(folder_of(tmp_path, OTHER_WEIGHTS, "old"), "v1")
    hub.publish(folder_of(tmp_path))
    assert_loads(REPOSITORY)
    for revision in "v1", hub.branches["v1"]:
        assert_loads(REPOSITORY, OTHER_WEIGHTS, {"revision": revision})
    with pytest.raises(ValueError, match="v2"):
        tetrad.load_experts(REPOSITORY, 1, revision="v2")
    with pytest.raises(FileNotFoundError, match="owner/other"):
        tetrad.load_experts("owner/other", 1)


def test_a_push_during_a_load_does_not_mix_two_commits(hub, tmp_path):
    hub.publish(folder_of(tmp_path))
    newer = folder_of(tmp_path, OTHER_WEIGHTS, "newer")
    hub.on_request = lambda request: request.file == "late.safetensors" and hub.publish(newer)
    assert_loads(REPOSITORY)
    assert_loads(REPOSITORY, OTHER_WEIGHTS)


@pytest.mark.parametrize(("token", "sent"), [(None, "Bearer stored"), (False, None), ("own", "Bearer own")])
@pytest.mark.parametrize("stored", ["safetensors", "gguf", "model"])
def test_tokens(hub, tmp_path, token, sent, stored):
    if stored == "gguf":
        writers.save_gguf(tmp_path / "model.gguf", writers.gguf_tensors(FOR_GGUF))
    else:
        writers.save(tmp_path, *pytest.importorskip("support.tiny_models").qwen3()[1:])
    hub.publish(tmp_path)
    if stored == "model":
        tetrad.from_pretrained(REPOSITORY, token=token)
    else:
        tetrad.load_experts(REPOSITORY, 1, token=token)
    assert {request.token for request in hub.requests} == {sent}


@pytest.mark.parametrize("fault", ["offline", "outage"])
@pytest.mark.parametrize("fetched_by", ["tetrad", "snapshot_download"])
@pytest.mark.parametrize("stored", ["shards", "side config", "gguf", "named gguf", "split gguf"])
def test_a_cached_model_needs_no_hub(hub, tmp_path, monkeypatch, stored, fetched_by, fault):
    source, weights = REPOSITORY, FOR_GGUF
    if stored == "shards":
        weights = WEIGHTS
        writers.save(tmp_path, *writers.checkpoint(weights), by_expert)
    elif stored == "side config":
        weights = WITH_ZEROS
        version_2_by_side_config(tmp_path)
    else:
        (tmp_path / "q4").mkdir()
        parts = {"split_max_tensors": 2} if stored == "split gguf" else {}
        writers.save_gguf(tmp_path / "q4" / "model.gguf", writers.gguf_tensors(weights), **parts)
        source += "/q4/model.gguf" if stored == "named gguf" else ""
    hub.publish(tmp_path)
    if fetched_by == "tetrad":
        assert_loads(source, weights)
    else:
        huggingface_hub.snapshot_download(REPOSITORY)
    hub.failures["*"] = 503
    if fault == "offline":
        go_offline(monkeypatch)
    if (fault, fetched_by) == ("outage", "snapshot_download") and stored in ("gguf", "split gguf"):
        with pytest.raises(ValueError, match=r"503 for config\.json"):  # safetensors would come first
            tetrad.load_experts(source, 1)
    else:
        assert_loads(source, weights)


def test_offline_without_the_files(hub, tmp_path, monkeypatch):
    hub.publish(version_2_by_side_config(tmp_path))
    with monkeypatch.context() as offline, pytest.raises(FileNotFoundError, match=r"not in the cache.*offline"):
        go_offline(offline)
        tetrad.load_experts(REPOSITORY, 1)
    huggingface_hub.snapshot_download(REPOSITORY, ignore_patterns="quantize_config.json")
    go_offline(monkeypatch)
    with pytest.warns(RuntimeWarning, match="assumes zero points of GPTQ version 1"):
        tetrad.load_experts(REPOSITORY, 1)


def test_a_whole_model_keeps_its_generation_config_or_fails(hub, tmp_path, monkeypatch):
    model, config, tensors = pytest.importorskip("support.tiny_models").qwen3()
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 17}')
    hub.publish(writers.save(tmp_path, config, tensors))
    hub.failures["generation_config.json"] = 503
    with pytest.raises(ValueError, match=r"503 for generation_config\.json"):
        tetrad.from_pretrained(REPOSITORY)
    hub.failures.clear()
    assert tetrad.from_pretrained(REPOSITORY).generation_config.max_new_tokens == 17
    go_offline(monkeypatch)
    loaded = tetrad.from_pretrained(REPOSITORY, generation_config=None, dtype=torch.float16, torch_dtype=None)
    assert (loaded.generation_config.max_new_tokens, loaded.dtype) == (17, torch.float16)
    assert type(loaded) is type(model)
