"""tetrad.from_pretrained, against float32 models that hold the same values."""

import copy
import importlib
import inspect
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import tetrad
from tetrad.formats import slices
from tetrad.formats.rounding import Rounding
from tetrad.integrations.transformers import llama4, quantizer, stock

from support import oracle, samples, tiny_models, writers

pytestmark = [
    pytest.mark.usefixtures("unpoisoned"),
    pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*has an activation or a norm"),
]

PROMPT = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))


def assert_logits(model, expected, ids=PROMPT, tolerance=0.03):
    """A near tie in a random router may send one token elsewhere."""
    actual = model(ids.to(model.device), use_cache=False).logits.float().cpu()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < tolerance and errors.isfinite().all()
    return errors


def names_of(model, kind):
    return [name for name, module in model.named_modules() if type(module).__name__ == kind]


def saved(folder, *arguments, **options):
    """The reference's logits, for a checkpoint now in `folder`."""
    reference, *checkpoint = tiny_models.qwen3(*arguments, **options)
    writers.save(folder, *checkpoint)
    return reference(PROMPT).logits


def test_sample_checkpoints(sample_model, real_device):
    expected = load_file(sample_model / "expected.safetensors")
    model = tetrad.from_pretrained(sample_model, device=real_device)
    assert assert_logits(model, expected["logits"], expected["input_ids"]).max() < 0.015
    assert names_of(model, "PackedExperts") and not any(".experts." in name for name in model.state_dict())
    assert bool(names_of(model, "PackedLinear")) != sample_model.name.startswith(("ct_int4_kimi", "modelopt", "mxfp4"))


@pytest.mark.parametrize(
    ("scheme", "writer"),
    [
        ("int4_g32", writers.compressed_tensors),
        ("int4_g128_zeros", writers.compressed_tensors),
        ("mxfp4", writers.compressed_tensors),
        ("nvfp4", writers.compressed_tensors),
        ("nvfp4", writers.modelopt),
        ("int4_g64_zeros_fp16", writers.gptq_v2),
        ("int4_g128_zeros_fp16", writers.awq),
        ("mxfp4", writers.deepseek),
        ("int8_g128", writers.compressed_tensors),
        ("int8_g32_fp16", writers.gptq_v1),
    ],
)
def test_each_format_with_quantized_attention(scheme, writer, real_device, tmp_path):
    expected = saved(tmp_path, scheme, writer, attention=True)
    model = tetrad.from_pretrained(tmp_path, device=real_device)
    assert_logits(model, expected)
    assert len(names_of(model, "PackedExperts")) == 2 and len(names_of(model, "PackedLinear")) == 8


def test_gpt_oss(real_device, tmp_path):
    reference, *checkpoint = tiny_models.gpt_oss()
    model = tetrad.from_pretrained(writers.save(tmp_path, *checkpoint), device=real_device)
    assert_logits(model, reference(PROMPT).logits)


def test_shuffled_groups_in_a_linear_layer(tmp_path):
    reference, config, tensors = tiny_models.qwen3("int4_g32_fp16", writers.gptq_v2, attention=True)
    order, name = torch.randperm(128, generator=torch.Generator().manual_seed(0)), "model.layers.0.self_attn.o_proj"
    dense, w = reference.get_submodule(name).weight, samples.weight(1, 128, 128, scheme="int4_g32_fp16")
    dense.copy_(oracle.values(w, 0)[:, order])
    tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in writers.gptq_v2(w, 0).items()}
    tensors |= {f"{name}.qweight": writers.words(writers.nibbles(w.codes[0])[:, order]).T, f"{name}.g_idx": order // 32}
    model = tetrad.from_pretrained(writers.save(tmp_path, config, tensors), device="cpu")
    assert_logits(model, reference(PROMPT).logits)
    with pytest.warns(RuntimeWarning, match="reads the .weight of a packed linear layer"):
        assert torch.equal(model.get_submodule(name).weight, dense.bfloat16())


def test_what_cannot_stay_packed_is_expanded_with_a_warning(tmp_path):
    reference, config, tensors = tiny_models.qwen3()
    w, name = samples.weight(1, 64, 128), "model.embed_tokens"
    reference.get_submodule(name).weight.copy_(oracle.values(w, 0))
    del tensors[f"{name}.weight"]
    tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in writers.compressed_tensors(w, 0).items()}
    for name, suffix, scales in (
        ("q_proj", "weight_scale_inv", torch.tensor([[0.5, 2.0], [1.0, 0.25]])),
        ("k_proj", "weight_scale", torch.tensor(0.5)),
        ("v_proj", "scale", torch.tensor([[0.5, 2.0]]).to(torch.float8_e8m0fnu)),
    ):
        dense = reference.get_submodule(prefix := f"model.layers.1.self_attn.{name}").weight
        tensors |= {f"{prefix}.weight": dense.to(torch.float8_e4m3fn), f"{prefix}.{suffix}": scales}
        blocks = torch.kron(scales.float(), torch.ones(64, 64)) if scales.ndim else scales
        dense.copy_(tensors[f"{prefix}.weight"].float() * blocks)
    with pytest.warns(RuntimeWarning) as caught:
        model = tetrad.from_pretrained(writers.save(tmp_path, config, tensors), device="cpu")
    assert re.search("3 modules.*are FP8.*1 modules.*embed_tokens", " ".join(str(each.message) for each in caught))
    assert all(torch.equal(each, reference.get_parameter(name).bfloat16()) for name, each in model.named_parameters())


def rounded(reference, format):
    """Rounds a stock model's experts in place, by way of their own forward's layout."""
    llama4.describe_experts(reference)
    for module in filter(stock.is_experts, reference.modules()):
        for name in stock.matrices(module):
            for values in stock.split(module, name, getattr(module, name)).values():
                values.copy_(tetrad.quantize(values, format).dequantize(values.dtype))
    return reference


@pytest.mark.parametrize("name", tiny_models.ARCHITECTURES)
def test_architectures_quantized_as_they_load_and_before(name, tmp_path):
    auto = tiny_models.save_unquantized(name, tmp_path)
    reference = rounded(auto.from_pretrained(tmp_path).requires_grad_(False), "int4")
    expected = reference(PROMPT, use_cache=False).logits.float()
    model = tetrad.from_pretrained(tmp_path, device="cpu", quantize="int4")
    assert_logits(model, expected)
    assert bool(names_of(model, "UnfusedExperts")) == (name == "ergo")

    tensors = load_file(tmp_path / "model.safetensors")
    for key in (separate := [key for key in tensors if re.search(r"experts\.\d+\.\w+\.weight$", key)]):
        written = writers.compressed_tensors(tetrad.quantize(tensors.pop(key)[None], "int4"), 0)
        tensors |= {key.removesuffix("weight") + suffix: tensor for suffix, tensor in written.items()}
    if separate:
        (folder := tmp_path / "packed").mkdir()
        writers.save(folder, json.loads((tmp_path / "config.json").read_text()), tensors)
        packed = tetrad.from_pretrained(folder, device="cpu")
        pairs = zip(model.buffers(), packed.buffers(), strict=True)
        assert all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("scheme", ["int4_g32_fp16", "nvfp4"])
def test_an_activation_that_the_fused_layer_lacks(scheme, real_device, tmp_path):
    expected = saved(tmp_path, scheme, writers.gptq_v1 if "int4" in scheme else writers.modelopt, hidden_act="mish")
    with pytest.warns(RuntimeWarning, match="Qwen3MoeExperts has an activation .* In 2 layers"):
        assert_logits(tetrad.from_pretrained(tmp_path, device=real_device), expected)


class AnyConfig:
    """Serves the experts class of any architecture."""

    _experts_implementation, swiglu_limits, moe_latent_size, limit_after_act = "eager", [1.5], None, True

    def __getattr__(self, name):
        values = {"act": "silu", "eps": 1e-6, "limit|cap": 2.0, "alpha|beta": 1.5, "size|dim": 64, "expert": 4}
        return next((value for pattern, value in values.items() if re.search(pattern, name)), None)


def experts_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        pattern = r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)"
        for name in re.findall(pattern, path.read_text(encoding="utf-8"), re.MULTILINE):
            yield getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)


def test_every_experts_class_of_transformers(real_device):
    x, (ids, weights) = samples.rows(9, 64), samples.routing(9, 4, 2)
    kinds = {}
    for experts_class in experts_classes():
        own = inspect.signature(experts_class.__init__).parameters
        extra = {name: value for name, value in {"layer_idx": 0, "intermediate_size": 64}.items() if name in own}
        model = torch.nn.ModuleDict({"experts": experts_class(AnyConfig(), **extra).requires_grad_(False)})
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.normal_(0, 0.15)
        job = quantizer.Job(
            SimpleNamespace(experts={}, linears={}, to_quantize=["experts"]),
            real_device,
            x.dtype,
            {"input_format": None},
        )
        expected = rounded(copy.deepcopy(model, {id(model.experts.config): AnyConfig()}), "nvfp4").experts
        for name in stock.matrices(model.experts):
            job.round(model, f"experts.{name}", getattr(model.experts, name).data, Rounding("nvfp4"))
        job.install(model.to(real_device))
        actual = model.experts(*(each.to(real_device) for each in (x, ids.long(), weights)))
        oracle.assert_rows(actual, expected(x.float(), ids.long(), weights), 0.02)
        kinds[experts_class.__name__] = type(model.experts).__name__
    assert len(kinds) > 45 and kinds["GptOssExperts"] == kinds["DeepseekV4Experts"] == "PackedExperts"
    assert kinds.get("Step3p7Experts", "UnfusedExperts") == "UnfusedExperts"  # it clamps after its SiLU


def test_only_some_layers_are_quantized(tmp_path):
    reference, config, tensors = tiny_models.qwen3()
    tensors = {name: tensor for name, tensor in tensors.items() if "layers.0.mlp.experts" not in name}
    tensors |= {name: tensor for name, tensor in reference.state_dict().items() if "layers.0.mlp.experts" in name}
    writers.save(tmp_path, config, tensors)
    with pytest.warns(RuntimeWarning, match="model.layers.0.mlp.experts, are not quantized"):
        assert_logits(tetrad.from_pretrained(tmp_path, device="cpu"), reference(PROMPT).logits)
    assert len(names_of(tetrad.from_pretrained(tmp_path, device="cpu", quantize="mxfp4"), "PackedExperts")) == 2


def test_the_model_behaves_like_any_other(real_device, tmp_path, capfd):
    expected = saved(tmp_path, attention=True)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 3}')
    model = tetrad.from_pretrained(str(tmp_path), device="cpu", dtype="float16", attn_implementation="eager")
    assert "Packing" in capfd.readouterr().err and model.name_or_path == str(tmp_path)
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert_logits(copy.deepcopy(model).to(real_device), expected)
    assert model.generate(PROMPT).shape == (2, 15)
    assert_logits(torch.compile(model.to(real_device), backend="aot_eager", fullgraph=True), expected)
    assert len(tetrad.from_pretrained(tmp_path, device="cpu", num_hidden_layers=1).model.layers) == 1


def test_device_map(real_device, tmp_path):
    pytest.importorskip("accelerate")
    expected = saved(tmp_path, attention=True)
    for device_map in {"": real_device}, "auto":
        assert_logits(model := tetrad.from_pretrained(tmp_path, device_map=device_map), expected)
        assert {each.device for each in model.buffers()} == {model.device}
    with pytest.raises(ValueError, match="offloads"):
        tetrad.from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})


def test_released_kimi_k2_names_its_own_model_type(tmp_path):
    config = tiny_models.shrunk(transformers.DeepseekV3Config())
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    model = tetrad.from_pretrained(tmp_path, device="cpu", quantize="int4")
    assert type(model).__name__ == "DeepseekV3ForCausalLM" and model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "drop", "message"),
    [
        ({"quantize": "int4"}, None, "already quantized"),
        ({"quantize": "int8"}, None, "quantize 'int8' is not supported"),
        ({"group_size": 64}, None, "group_size needs quantize="),
        ({"dtype": torch.float32}, None, "dtype torch.float32 is not supported"),
        ({"device_map": "cpu"}, None, "device or device_map"),
        ({"experts_implementation": "eager"}, None, "experts_implementation is not supported"),
        ({"num_local_experts": 6}, None, "the model has 6 experts in layers.0, but the checkpoint has 4"),
        ({"moe_intermediate_size": 128}, None, r"cannot pack model.layers.0.mlp.experts: .*\[4, 128, 256\]"),
        ({}, "model.norm.weight", "lacks 1 of the tensors .* model.norm.weight"),
        ({}, "model.layers.1.mlp.experts.2.up_proj.weight_scale", "2.up_proj.weight_scale is missing"),
    ],
)
def test_refusals(options, drop, message, tmp_path):
    _, config, tensors = tiny_models.qwen3()
    writers.save(tmp_path, config, {name: tensor for name, tensor in tensors.items() if name != drop})
    with pytest.raises(ValueError, match=message):
        tetrad.from_pretrained(tmp_path, device="cpu", **options)


def test_refusals_of_unquantized_models(tmp_path):
    reference = tiny_models.qwen3(moe_intermediate_size=96)[0]
    reference.model.layers[1].mlp.experts.down_proj[2, 3, 4] = torch.nan
    reference.save_pretrained(tmp_path)
    for options, message in (
        ({}, "pass quantize="),
        ({"quantize": "int4", "group_size": 64}, "layers.0.mlp.experts cannot be quantized: .*K = 96"),
        ({"quantize": "int4"}, "layers.1.mlp.experts.down_proj cannot be quantized: .*NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            tetrad.from_pretrained(tmp_path, device="cpu", **options)
    transformers.LlamaForCausalLM(tiny_models.shrunk(transformers.LlamaConfig())).save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="LlamaForCausalLM has no routed experts"):
        tetrad.from_pretrained(tmp_path / "dense", device="cpu", quantize="int4")


class Allocations(TorchDispatchMode):
    """The most bytes that tensors made by operators held at once. Mapped files do not count."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and not function._schema.returns[0].alias_info:
            storage = result.untyped_storage()
            self.live[storage._cdata] = StorageWeakRef(storage), storage.nbytes()
            self.live = {key: each for key, each in self.live.items() if not each[0].expired()}
            self.peak = max(self.peak, sum(size for _, size in self.live.values()))
        return result


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_peak_memory_stays_near_the_packed_size(quantize, tmp_path, monkeypatch):
    reference, *checkpoint = tiny_models.qwen3(num_hidden_layers=16, num_experts=8)
    reference.bfloat16().save_pretrained(tmp_path) if quantize else writers.save(tmp_path, *checkpoint)
    monkeypatch.setattr(slices, "_PART_VALUES", 1 << 15)  # as small beside this model as beside a real one
    with Allocations() as allocations:
        model = tetrad.from_pretrained(tmp_path, device="cpu", quantize=quantize)
    packed = sum(each.nbytes for each in model.buffers())
    assert packed < allocations.peak < 1.4 * packed  # dense experts would be 3.5 times as much
