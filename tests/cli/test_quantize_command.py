"""`tetrad quantize`, and what Tetrad and stock transformers make of its result."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tetrad
from tetrad import cli

from support import oracle, tiny_models, writers
from support.hub import REPOSITORY
from support.stored import assert_logits, decoded, tensors_in

quantizing = pytest.importorskip("tetrad.checkpoints.writer.quantizing")

pytestmark = pytest.mark.usefixtures("unpoisoned")

PROMPT = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
UP = "model.layers.1.mlp.experts.2.up_proj"


@pytest.fixture
def source(tmp_path):
    """In shards so small that gate and up lie in different ones."""
    tiny_models.qwen3()[0].bfloat16().save_pretrained(folder := tmp_path / "source", max_shard_size="100KB")
    return folder


def quantize(source, out, *options):
    return cli.main(["quantize", str(source), str(out), *options])


def with_values_of(folder, source):
    """The source's model in float32, with the experts' values that the tests decode from `folder`."""
    tensors = tensors_in(source) | {f"{name}.weight": values.float() for name, values in decoded(folder).items()}
    config = transformers.AutoConfig.from_pretrained(source)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


@pytest.mark.parametrize(
    "options",
    ["--format int4", "--format mxfp4", "--format nvfp4", "--group-size 128 --no-search", "--group-size -1"],
)
def test_the_result_holds_what_it_says(source, tmp_path, capsys, options):
    out = tmp_path / "out"
    assert quantize(source, out, *options.split()) == 0
    printed, values, given, written = capsys.readouterr(), decoded(out), tensors_in(source), tensors_in(out)
    assert (
        len(values) == 24
        and "24/24" in printed.err
        and re.search(r"Wrote .*out: 0.\d\d MB, from 1.\d\d MB", printed.out)
    )
    assert all(torch.equal(written[name], tensor) for name, tensor in given.items() if ".experts." not in name)
    for layer in 0, 1:
        own = [name for name in values if f"layers.{layer}." in name]
        before = torch.cat([given[f"{name}.weight"].flatten() for name in own]).double()
        error = (torch.cat([values[name].flatten() for name in own]) - before).norm() / before.norm()
        assert f"{layer:5}  {error:.2%}" in printed.out and error < 0.15
    assert (out / "generation_config.json").read_bytes() == (source / "generation_config.json").read_bytes()

    expected = with_values_of(out, source)(PROMPT).logits
    assert_logits(tetrad.from_pretrained(out, device="cpu")(PROMPT).logits, expected)
    if "nvfp4" in options:
        assert written[f"{UP}.weight_global_scale"] == written[f"{UP.replace('up_', 'gate_')}.weight_global_scale"]
        assert "transformers loads NVFP4 experts without complaint" in printed.err
    elif "-1" not in options:
        assert_logits(transformers.AutoModelForCausalLM.from_pretrained(out)(PROMPT).logits, expected)
    assert ("Tetrad loads the result, but" in printed.err) == ("fp4" in options)


@pytest.mark.parametrize(("flag", "search"), [([], True), (["--no-search"], False)])
def test_it_searches_unless_told_not_to(source, tmp_path, flag, search):
    assert quantize(source, tmp_path / "out", *flag, "--device", "cpu") == 0
    expected = tetrad.quantize(tensors_in(source)[f"{UP}.weight"][None], "int4", search=search)
    assert torch.equal(decoded(tmp_path / "out")[UP], oracle.values(expected, 0))


@pytest.mark.parametrize(
    ("name", "caveat"),
    [
        ("mixtral", None),
        ("nemotron_h", None),
        ("granitemoe", "leaves them random"),
        ("gemma4_text", "leaves them random"),
        ("qwen3_vl_moe", "leaves them random"),
        ("gpt_oss", "only in MXFP4"),
    ],
)
def test_architectures(tmp_path, capsys, name, caveat):
    auto = tiny_models.save_unquantized(name, source := tmp_path / "source")
    out = tmp_path / "out"
    assert quantize(source, out) == 0
    rounded = tetrad.from_pretrained(source, device="cpu", quantize="int4", search=True)(PROMPT, use_cache=False).logits
    assert torch.equal(tetrad.from_pretrained(out, device="cpu")(PROMPT, use_cache=False).logits, rounded)
    said = re.findall("Tetrad loads the result, but (.*)", capsys.readouterr().err)
    stock, report = auto.from_pretrained(out, output_loading_info=True)
    if caveat:
        assert len(said) == 1 and caveat in said[0] and report["missing_keys"]
    else:
        assert not said
        assert_logits(stock(PROMPT, use_cache=False).logits, rounded)


def test_gpt_oss_keeps_its_own_layout_in_mxfp4(tmp_path, capsys):
    """Its values are MXFP4's already, so they come back as they were."""
    reference, _, tensors = tiny_models.gpt_oss()
    reference.bfloat16().save_pretrained(tmp_path / "source")
    out = tmp_path / "out"
    assert quantize(tmp_path / "source", out, "--format", "mxfp4") == 0
    assert "but" not in capsys.readouterr().err
    assert {name: each.shape for name, each in tensors_in(out).items()} == {n: e.shape for n, e in tensors.items()}
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        out, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert all(torch.equal(each.cpu(), reference.get_parameter(name)) for name, each in stock.named_parameters())


def test_a_prediction_heads_experts_stay_and_are_ignored(source, tmp_path):
    from compressed_tensors.utils.match import match_name

    config, head = json.loads((source / "config.json").read_text()), "mtp.layers.0.mlp.experts.0.up_proj"
    (single := tmp_path / "single").mkdir()
    writers.save(single, config, tensors_in(source) | {f"{head}.weight": torch.ones(32, 32)})
    out = tmp_path / "out"
    assert quantize(single, out) == 0 and f"{head}.weight" in tensors_in(out)
    ignore = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    for name in head, "lm_head", "model.layers.0.mlp.gate", "model.layers.0.self_attn.qkv_proj", UP, f"renamed.{UP}":
        assert any(match_name(name, pattern) for pattern in ignore) != name.endswith(UP)


def test_only_the_files_that_count_are_converted(source, tmp_path, capsys):
    """A fresh model.safetensors beats a stale index, as in the loaders."""
    tensors = tensors_in(source)
    save_file(tensors | {f"{UP}.weight": torch.ones_like(tensors[f"{UP}.weight"])}, source / "model.safetensors")
    next(source.glob("model-00001-*")).unlink()
    for name in "pytorch_model.bin", "templates/tools 100%.jinja", ".git/config":
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("text")
    out = source / "int4"
    assert quantize(source, out) == 0 and "pytorch_model.bin" in capsys.readouterr().out
    assert (decoded(out)[UP] == 1).all() and not any(path.is_symlink() for path in out.rglob("*"))
    assert {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "templates/tools 100%.jinja",
    }


def test_from_the_hub(hub, source, tmp_path):
    (source / "tokenizer.json").write_text("{}")
    (source / "pytorch_model.bin").write_text("large")
    hub.publish(source, "other")
    out = tmp_path / "out"
    assert quantize(REPOSITORY, out, "--revision", "other") == 0
    assert (out / "tokenizer.json").exists() and len(decoded(out)) == 24 and "pytorch_model.bin" not in hub.downloaded()


def test_nothing_is_overwritten(source, tmp_path, capsys):
    before = {path: path.read_bytes() for path in source.iterdir()}
    (killed := tmp_path / "killed" / "unfinished").mkdir(parents=True)
    for out, message in (
        (source, "ever overwritten"),
        (source / "config.json", "ever"),
        (killed.parent, "killed, or"),
    ):
        assert quantize(source, out) == 1 and re.search(message, capsys.readouterr().err)
    assert before == {path: path.read_bytes() for path in source.iterdir()} and killed.exists()
    (empty := tmp_path / "empty").mkdir()
    assert quantize(source, empty) == 0


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt(), 130), (OSError("No space left on device"), 1)])
def test_an_interrupted_run_leaves_nothing(source, tmp_path, monkeypatch, fault, status):
    process, out, seen = quantizing.ExpertRounder.process, tmp_path / "out", []

    def failing(self, tensors):
        seen.append(sorted(path.name for path in out.iterdir()))  # what a kill would leave
        if len(seen) == 5:
            raise fault
        return process(self, tensors)

    monkeypatch.setattr(quantizing.ExpertRounder, "process", failing)
    assert quantize(source, out) == status and seen == [["unfinished"]] * 5 and not out.exists()


def _spoil(source, name, change):
    shard = source / json.loads((source / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: each.clone() for key, each in load_file(shard).items()}
    save_file(tensors | {name: change(tensors[name]).contiguous()}, shard)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda w: w / 0, "", r"2\.up_proj\.weight holds a NaN"),
        (lambda w: w[:, :96], "", r"2\.up_proj\.weight has shape \[256, 96\]"),
        (lambda w: w.to(torch.float8_e4m3fn), "", r"2\.up_proj is already quantized"),
        (
            lambda w: w,
            "--format nvfp4 --group-size 32",
            "--group-size 32 is not supported: nvfp4 has a group size of 16",
        ),
    ],
)
def test_refusals(source, tmp_path, capsys, change, options, message):
    _spoil(source, f"{UP}.weight", change)
    assert quantize(source, tmp_path / "out", *options.split()) == 1
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "out").exists()


def test_refusals_of_whole_sources(tmp_path, capsys):
    writers.save(tmp_path, *tiny_models.qwen3()[1:])
    assert quantize(tmp_path, tmp_path / "out") == 1 and "already quantized" in capsys.readouterr().err
    tiny_models.qwen3(moe_intermediate_size=96)[0].save_pretrained(tmp_path / "narrow")
    assert quantize(tmp_path / "narrow", tmp_path / "out", "--group-size", "64") == 1
    assert re.search("down_proj.weight cannot be quantized: .*K = 96", capsys.readouterr().err)
    with pytest.raises(SystemExit):
        quantize(tmp_path, tmp_path / "out", "--device", "cuda:99")
    assert "'cuda:99' cannot be used" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_on_a_gpu(source, tmp_path, format):
    out = tmp_path / "out"
    assert quantize(source, out, "--format", format, "--device", "cuda") == 0
    expected = with_values_of(out, source)(PROMPT).logits
    assert_logits(tetrad.from_pretrained(out)(PROMPT.cuda()).logits, expected)
