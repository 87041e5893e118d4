"""save_pretrained and num_parameters of a model from `from_pretrained`, and the files that earlier releases saved."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tetrad

from support import oracle, samples, tiny_models, writers
from support.stored import assert_logits, decoded, tensors_in

pytestmark = [pytest.mark.usefixtures("unpoisoned"), pytest.mark.filterwarnings("ignore:.*has an activation or a norm")]

PROMPT = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
SAVED = Path(__file__).parents[1] / "data" / "saved"


def logits(model):
    return model(PROMPT.to(model.device), use_cache=False).logits


def assert_saves(model, folder, load=None, **options):
    """The copy gives the same bits. Returns what saving warned of."""
    before, config = logits(model), model.config.to_dict()["quantization_config"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(folder, **options)
    assert torch.equal(logits(model), before) and model.config.to_dict()["quantization_config"] == config
    assert torch.equal(logits(tetrad.from_pretrained(folder, device=model.device, **load or {})), before)
    return " ".join(str(each.message) for each in caught if "Tetrad loads" in str(each.message))


@pytest.mark.parametrize("folder", sorted(SAVED.glob("*/")), ids=lambda folder: folder.name)
def test_what_a_release_saved_still_loads(folder, real_device):
    """These folders are never changed or removed."""
    expected = load_file(folder / "expected.safetensors")
    model = tetrad.from_pretrained(folder, device=real_device)
    assert_logits(model(expected["input_ids"].to(real_device)).logits, expected["logits"], 0.015)
    experts = tetrad.load_experts(folder, 0, device=real_device)
    y = experts(*(expected[name].to(real_device) for name in ("x", "topk_ids", "topk_weights")))
    oracle.assert_rows(y, expected["y"], oracle.LAYER_TOLERANCE)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_model_that_was_rounded_as_it_loaded(format, real_device, tmp_path):
    reference = tiny_models.qwen3(tie_word_embeddings=True)[0]
    reference.bfloat16().save_pretrained(tmp_path / "source")
    model = tetrad.from_pretrained(tmp_path / "source", device=real_device, quantize=format, search=True)
    said = assert_saves(copy.deepcopy(model), tmp_path / "out", max_shard_size="100KB")
    assert bool(said) == (format != "int4") and ("vLLM uses the gate's for both" in said) == (format == "nvfp4")
    assert "last bit" not in said and "lm_head.weight" not in tensors_in(tmp_path / "out")
    assert model.num_parameters() == reference.num_parameters() and model.num_parameters(only_trainable=True) == 0
    assert model.num_parameters(exclude_embeddings=True) == reference.num_parameters(exclude_embeddings=True)


@pytest.mark.parametrize(
    ("scheme", "writer"),
    [
        ("int4_g32", writers.compressed_tensors),
        ("int4_row", writers.compressed_tensors),
        ("nvfp4", writers.compressed_tensors),
        ("int4_g64_zeros_fp16", writers.gptq_v1),
        ("int4_g128_zeros_fp16", writers.awq),
        ("mxfp4", writers.deepseek),
    ],
)
def test_any_writers_model_with_quantized_attention(scheme, writer, tmp_path):
    reference, *checkpoint = tiny_models.qwen3(scheme, writer, attention=True)
    model = tetrad.from_pretrained(writers.save(tmp_path, *checkpoint), device="cpu")
    assert_saves(model, out := tmp_path / "out")
    values = decoded(out)
    assert len(values) == 32 and model.num_parameters() == reference.num_parameters()
    name = "model.layers.1.self_attn.k_proj"
    torch.testing.assert_close(values[name].float(), reference.get_submodule(name).weight, rtol=1e-6, atol=0)
    if scheme in ("int4_g32", "mxfp4"):
        pytest.importorskip("compressed_tensors")
        assert_logits(logits(transformers.AutoModelForCausalLM.from_pretrained(out)), logits(reference))


@pytest.mark.parametrize(("scheme", "input_format"), [("int4_g32", "fp8"), ("mxfp4", "fp8"), ("nvfp4", "nvfp4")])
def test_weights_in_another_packed_order(scheme, input_format, tmp_path):
    writers.save(tmp_path, *tiny_models.qwen3(scheme, attention=True)[1:])
    options = {"input_format": input_format}
    assert_saves(tetrad.from_pretrained(tmp_path, device="cpu", **options), tmp_path / "out", options)
    before, after = decoded(tmp_path), decoded(tmp_path / "out")
    assert all(torch.allclose(after[name], values, rtol=2e-7, atol=0) for name, values in before.items())


def test_a_global_scale_that_no_reciprocal_holds_is_reported(tmp_path):
    _, config, tensors = tiny_models.qwen3("nvfp4", writers.modelopt)
    awkward = next(each for each in torch.linspace(1.9, 2, 50) / 2048 if 1 / (1 / each) != each)
    tensors["model.layers.0.mlp.experts.0.down_proj.weight_scale_2"] = awkward
    model = tetrad.from_pretrained(writers.save(tmp_path, config, tensors), device="cpu")
    with pytest.warns(RuntimeWarning) as caught:
        model.save_pretrained(tmp_path / "out")
    assert any("another last bit" in str(each.message) for each in caught)
    assert_logits(logits(tetrad.from_pretrained(tmp_path / "out", device="cpu")), logits(model), 1e-3)


@pytest.mark.parametrize("name", tiny_models.ARCHITECTURES)
def test_architectures(name, tmp_path):
    auto = tiny_models.save_unquantized(name, tmp_path / "source")
    model = tetrad.from_pretrained(tmp_path / "source", device="cpu", quantize="int4")
    assert_saves(model, tmp_path / "out")
    assert model.num_parameters() == auto.from_pretrained(tmp_path / "source").num_parameters()


def test_sample_checkpoints(sample_model, tmp_path):
    model = tetrad.from_pretrained(sample_model, device="cpu")
    if "modelopt" in sample_model.name or any("order" in name for name, _ in model.named_buffers()):
        pytest.skip("the form cannot hold it exactly")
    assert_saves(model, tmp_path)


def test_gpt_oss_is_saved_as_it_came(tmp_path):
    _, config, tensors = tiny_models.gpt_oss()
    assert not assert_saves(
        tetrad.from_pretrained(writers.save(tmp_path, config, tensors), device="cpu"), tmp_path / "out"
    )
    saved = tensors_in(tmp_path / "out")
    assert saved.keys() == tensors.keys() and all(torch.equal(saved[name], each) for name, each in tensors.items())
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"


def test_each_kind_of_matrix_has_its_group_and_the_rest_is_ignored(tmp_path):
    match = pytest.importorskip("compressed_tensors.utils.match")
    reference, config, tensors = tiny_models.qwen3("mxfp4")
    tensors = {name: tensor for name, tensor in tensors.items() if "layers.0.mlp.experts" not in name}
    tensors |= {name: tensor for name, tensor in reference.state_dict().items() if "layers.0.mlp.experts" in name}
    del (
        tensors[f"{(packed := 'model.layers.1.self_attn.o_proj')}.weight"],
        config["quantization_config"]["config_groups"],
    )
    written = writers.compressed_tensors(samples.weight(1, 128, 128, scheme="int4_g64_zeros"), 0)
    writers.save(tmp_path, config, tensors | {f"{packed}.{suffix}": tensor for suffix, tensor in written.items()})
    with pytest.warns(RuntimeWarning, match="are not quantized"):
        assert_saves(tetrad.from_pretrained(tmp_path, device="cpu"), tmp_path / "out")

    stated = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    pytest.importorskip("compressed_tensors.quantization").QuantizationConfig.model_validate(stated)

    def format_of(name):
        if any(match.match_name(name, pattern) for pattern in stated["ignore"]):
            return None
        groups = stated["config_groups"].values()
        (group,) = (each for each in groups if any(match.match_name(name, target) for target in each["targets"]))
        return group["format"]

    assert stated["format"] == "mixed-precision" and format_of(packed) == "pack-quantized"
    assert format_of("model.layers.1.mlp.experts.0.up_proj") == "mxfp4-pack-quantized"
    for name in "layers.0.mlp.experts.0.up_proj", "layers.0.self_attn.o_proj", "layers.1.self_attn.q_proj":
        assert format_of(f"model.{name}") is None


def test_an_expert_that_calibration_left_out_is_rounded_and_saved(tmp_path):
    reference, config, tensors = tiny_models.qwen3("int4_g128_fp16", writers.gptq_v2)
    name = "model.layers.1.mlp.experts.2.down_proj"
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(name)}
    writers.save(
        tmp_path, config, tensors | {f"{name}.weight": reference.model.layers[1].mlp.experts.down_proj[2].half()}
    )
    with pytest.raises(ValueError, match=f"^{name}.weight is not quantized; pass quantize="):
        tetrad.from_pretrained(tmp_path, device="cpu")
    assert_logits(
        logits(model := tetrad.from_pretrained(tmp_path, device="cpu", quantize="int4")), logits(reference), 0.1
    )
    assert_saves(model, tmp_path / "out")


def test_refusals_come_before_any_file(tmp_path):
    _, config, tensors = tiny_models.qwen3("int4_g32_fp16", writers.gptq_v2, attention=True)
    model = tetrad.from_pretrained(writers.save(tmp_path, config, tensors), device="cpu")
    with pytest.raises(NotADirectoryError, match="save_directory"):
        model.save_pretrained(tmp_path / "config.json")
    with pytest.raises(ValueError, match="save_original_format=False"):
        model.save_pretrained(tmp_path / "out", save_original_format=False)
    with pytest.raises(ValueError, match="not serializable"):
        type(model).save_pretrained(model, tmp_path / "out")
    del model.model.layers[0]
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn.* has been replaced or removed"):
        model.save_pretrained(tmp_path / "out")

    tensors["model.layers.0.self_attn.o_proj.g_idx"] = torch.arange(128) % 4
    (shuffled := tmp_path / "shuffled").mkdir()
    with pytest.raises(ValueError, match="o_proj has shuffled groups"):
        tetrad.from_pretrained(writers.save(shuffled, config, tensors), device="cpu").save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_saving_over_the_source(tmp_path):
    """Its files are still mapped."""
    tiny_models.qwen3()[0].bfloat16().save_pretrained(tmp_path)
    assert_saves(tetrad.from_pretrained(tmp_path, device="cpu", quantize="int4"), tmp_path)
