"""tetrad.from_pretrained on GGUF files, against llama.cpp's logits."""

import gguf
import numpy
import pytest
import torch
from safetensors.torch import load_file

import tetrad

from support import gguf_models, samples

pytestmark = [
    pytest.mark.usefixtures("unpoisoned"),
    pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*embed_tokens, are not plain linear layers"),
]

DATA = samples.CHECKPOINTS.with_name("k_quants")


def errors(model, ids, expected):
    actual = model(ids.to(model.device), use_cache=False).logits.float().cpu()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_like_llama_cpp(model, architecture, tolerance=0.015):
    """A near tie in a random router may send one token elsewhere."""
    expected = load_file(DATA / "llama_cpp_logits.safetensors")[architecture]
    assert errors(model, torch.tensor([gguf_models.PROMPT]), expected).quantile(0.8) < tolerance


def count(model, kind):
    return sum(type(module).__name__ == kind for module in model.modules())


@pytest.mark.parametrize("architecture", gguf_models.SETTINGS)
def test_each_architecture(tmp_path, architecture):
    path = gguf_models.save(tmp_path / "model.gguf", architecture)
    model = tetrad.from_pretrained(path, device="cpu", dtype=torch.float16)
    assert_like_llama_cpp(model, architecture)
    assert count(model, "PackedExperts") == 2 - (architecture == "glm4moe") and count(model, "PackedLinear") >= 8
    assert model.generation_config.eos_token_id == [5]


def test_a_file_from_llama_quantize(real_device, tmp_path):
    saved = load_file(DATA / "expected.safetensors")
    model = tetrad.from_pretrained(DATA, gguf_file="q4_k_m.gguf", device=real_device)
    assert errors(model, saved["input_ids"], saved["logits"]).max() < 0.015
    assert "format=affine4+int8_g16" in repr(model)
    assert model.generate(saved["input_ids"].to(real_device), max_new_tokens=2, do_sample=False).shape == (1, 14)
    with pytest.raises(ValueError, match="is affine4, which compressed-tensors cannot hold"):
        model.save_pretrained(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_experts_in_floats_need_quantize(tmp_path):
    tensors = gguf_models.tensors("qwen3moe")
    with pytest.raises(ValueError, match="already quantized"):
        tetrad.from_pretrained(gguf_models.save(tmp_path / "a.gguf", "qwen3moe"), quantize="int4")
    tensors |= {name: (gguf.quants.dequantize(*each), None) for name, each in tensors.items() if "_exps" in name}
    path = gguf_models.save(tmp_path / "b.gguf", "qwen3moe", tensors)
    with pytest.raises(ValueError, match="is not quantized; pass quantize="):
        tetrad.from_pretrained(path)
    assert_like_llama_cpp(tetrad.from_pretrained(path, device="cpu", quantize="int4"), "qwen3moe", tolerance=0.2)


def test_a_prediction_head_is_left_out(tmp_path):
    tensors = gguf_models.tensors("glm4moe") | {"blk.2.nextn.enorm.weight": (numpy.ones(256, numpy.float32), None)}
    path = gguf_models.save(tmp_path / "model.gguf", "glm4moe", tensors, block_count=3, nextn_predict_layers=1)
    assert_like_llama_cpp(tetrad.from_pretrained(path, device="cpu", dtype=torch.float16), "glm4moe")


@pytest.mark.parametrize(
    ("architecture", "tensor", "changes", "message"),
    [
        ("deepseek2", None, {}, "the architecture 'deepseek2', but from_pretrained builds only qwen2moe"),
        ("llama", "rope_freqs.weight", {}, r"the tensor rope_freqs\.weight, for which mixtral has no place"),
        ("qwen3moe", "blk.0.attn_q.bias", {}, r"q_proj: only one of the model and the checkpoint has a bias"),
        ("qwen3moe", "blk.0.ffn_gate_inp.bias", {}, r"mlp\.gate\.bias, for which Qwen3MoeForCausalLM has no place"),
        ("qwen3moe", None, {"rope.scaling.type": "longrope"}, "the rope scaling 'longrope'"),
        ("qwen3moe", None, {"rope.dimension_count": 32}, "rope_dimension_count = 32, but .* has only 64"),
        ("qwen3moe", None, {"context_length": None}, "lacks the setting context_length"),
    ],
)
def test_refusals(tmp_path, architecture, tensor, changes, message):
    tensors = gguf_models.tensors(architecture) | ({tensor: (numpy.ones(256, numpy.float32), None)} if tensor else {})
    with pytest.raises(ValueError, match=message):
        tetrad.from_pretrained(gguf_models.save(tmp_path / "model.gguf", architecture, tensors, **changes))


def test_a_setting_that_is_not_applied(tmp_path):
    path = gguf_models.save(tmp_path / "model.gguf", "qwen3moe", attn_logit_softcapping=30.0)
    with pytest.warns(RuntimeWarning, match="ignores these settings of .*: attn_logit_softcapping"):
        tetrad.from_pretrained(path, device="cpu")
