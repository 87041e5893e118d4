import json
import re
import shutil
from pathlib import Path

import pytest

import tetrad
from tetrad import cli
from tetrad.checkpoints import names
from tetrad.checkpoints.storage import open_checkpoint, open_headers
from tetrad.checkpoints.storage.gguf_files import Gguf
from tetrad.checkpoints.storage.safetensors_files import Safetensors
from tetrad.checkpoints.survey import survey

from support import samples, tiny_models, writers
from support.engine_formats import FORMATS
from support.hub import REPOSITORY

DATA = Path(__file__).parents[1] / "data/checkpoints"
FOLDERS = sorted(each for each in DATA.iterdir() if each.is_dir())


def info(capsys, *arguments):
    assert cli.main(["info", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def assert_as_loaded(source, monkeypatch, ep=1, tp=1):
    layer = names.expert_layers(open_checkpoint(source))[0]
    loaded = tetrad.load_experts(source, layer, ep=(0, ep), tp=(0, tp), device="cpu")
    for kind in Safetensors, Gguf:
        monkeypatch.delattr(kind, "tensor")
    (kind,) = survey(open_headers(str(source), Path()), ep, tp)
    assert kind.experts.on_the_rank == loaded._runner.layer and kind.numbers == [layer]


@pytest.mark.parametrize("ep, tp", [(1, 1), (2, 2)])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_headers_alone_give_what_loads(folder, monkeypatch, ep, tp):
    assert_as_loaded(folder, monkeypatch, ep, tp)


@pytest.mark.parametrize("scheme", ["int4_row", "int4_g128_zeros", "int8_g32", "int8_row", "mxfp4", "nvfp4"])
def test_schemes_of_compressed_tensors(tmp_path, monkeypatch, scheme):
    weights = samples.layer_weights(2, 256, 128, scheme=scheme)
    assert_as_loaded(writers.save(tmp_path, *writers.checkpoint(weights)), monkeypatch)


def test_alike_layers_are_listed_once(tmp_path, capsys):
    printed = info(capsys, writers.save(tmp_path, *tiny_models.qwen3(num_hidden_layers=3)[1:]), "--ep", 2)
    assert printed.count("Layer") == 1 and "Layers 0 to 2" in printed and "format int4_g32, activation silu" in printed
    assert "on a rank: 2 experts of width 256, 0.11 MiB a layer" in printed and "take 0.32 MiB on a rank" in printed
    assert "vLLM would hand" in printed and "SGLang would hand" in printed


@pytest.mark.parametrize(
    "name, settings, reason",
    [
        ("gguf_q4_0_qwen3", {}, "the plugin does not take GGUF"),
        ("gptq_mixtral", {"desc_act": True}, "their groups are shuffled"),
        ("gptq_mixtral", {"sym": False}, "they are asymmetric GPTQ"),
        ("mxfp4_gpt_oss", {"quant_method": "fp8"}, "Tetrad does not take the quantization fp8"),
    ],
)
def test_why_engines_keep_their_kernels(tmp_path, capsys, name, settings, reason):
    folder = shutil.copytree(DATA / name, tmp_path / name)
    if settings:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
    assert info(capsys, folder).count(f"keeps its stock kernel, because {reason}") == 2


@pytest.mark.parametrize("scheme, tp", [("int4_g128+int8_row", 1), ("int4_g32", 2)])
def test_engines_take_mixed_bits_and_narrow_shares(tmp_path, capsys, scheme, tp):
    config, tensors = writers.checkpoint(samples.layer_weights(2, 256, 384 if tp == 1 else 96, scheme=scheme))
    if "+" in scheme:
        config["quantization_config"] |= FORMATS["int8_down"][2]
    folder = writers.save(tmp_path, config, tensors)
    assert info(capsys, folder, "--tp", tp).count("would hand them to Tetrad") == 2


def test_layers_that_do_not_load(tmp_path, capsys):
    tiny_models.qwen3()[0].bfloat16().save_pretrained(tmp_path)
    assert re.fullmatch(r"Layers 0 to 1\n  load_experts refuses: .* is not quantized; .*\n", info(capsys, tmp_path))


@pytest.mark.parametrize("name", ["ct_int4_kimi_k25", "gguf_q4_0_qwen3"])
def test_the_hub_sends_only_headers(hub, capsys, monkeypatch, name):
    monkeypatch.setattr("tetrad.checkpoints.storage.hub._MAX_GGUF_HEADER_BYTES", 1 << 15)
    hub.publish(DATA / name)
    assert info(capsys, REPOSITORY) == info(capsys, DATA / name)
    assert hub.sent < sum(each.stat().st_size for each in (DATA / name).iterdir()) / 5


def test_ranks_need_a_checkpoint(capsys):
    assert cli.main(["info", "--tp", "2"]) == 1 and "need a checkpoint" in capsys.readouterr().err
