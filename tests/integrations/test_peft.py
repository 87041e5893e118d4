"""PEFT on a model from tetrad.from_pretrained, against the 16-bit model that holds the same values."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tetrad

from support import samples, tiny_models, writers

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.usefixtures("unpoisoned"), pytest.mark.filterwarnings("error::RuntimeWarning")]

PROMPT = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
FUSED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": []}


@pytest.fixture
def models(tmp_path):
    """Tetrad's, with packed attention too, and the float32 one."""
    reference, *checkpoint = tiny_models.qwen3(attention=True)
    (folder := tmp_path / "model").mkdir()
    return tetrad.from_pretrained(writers.save(folder, *checkpoint), device="cpu"), reference


def adapted(model, name="default", **options):
    """With random factors that change the logits by much more than rounding does."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    for seed, (key, parameter) in enumerate(model.named_parameters()):
        if "lora_" in key and f".{name}." in key:
            parameter.data.copy_(samples.rows(*parameter.shape, seed=seed + len(name)) / 10)
    return model


def logits(model):
    with torch.no_grad():
        return model(PROMPT.to(model.device), use_cache=False).logits.float().cpu()


def distance(actual, expected):
    """A near tie in a random router may send one token elsewhere."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def assert_same_effect(ours, theirs, plain):
    assert distance(logits(ours), logits(theirs)) < 0.03 < 0.1 < distance(plain, logits(theirs))


@pytest.mark.parametrize(
    "targets",
    [
        FUSED,
        {"target_parameters": ["experts.down_proj"], "target_modules": ["q_proj", "o_proj"]},
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
        {"target_modules": "all-linear"},
    ],
    ids=["fused", "down and attention", "single experts' names", "all-linear"],
)
def test_adapters_move_both_ways(models, real_device, tmp_path, targets):
    (model, reference), plain = models, logits(models[1])
    theirs = adapted(copy.deepcopy(reference), **copy.deepcopy(targets))
    theirs.save_pretrained(tmp_path / "theirs")
    loaded = peft.PeftModel.from_pretrained(model.to(real_device), tmp_path / "theirs")
    assert_same_effect(loaded, theirs, plain)
    with loaded.disable_adapter():
        assert distance(logits(loaded), plain) < 0.03

    ours = adapted(loaded.unload(), **copy.deepcopy(targets))
    ours.save_pretrained(tmp_path / "ours")
    shapes = [
        {name: each.shape for name, each in load_file(tmp_path / folder / "adapter_model.safetensors").items()}
        for folder in ("ours", "theirs")
    ]
    assert shapes[0] == shapes[1]
    assert_same_effect(ours, peft.PeftModel.from_pretrained(reference, tmp_path / "ours"), plain)


def test_an_adapter_with_tensors_for_each_expert(models, tmp_path):
    (model, reference), tensors, plain = models, {}, logits(models[1])
    for index, layer in enumerate(reference.model.layers):
        gate, up = layer.mlp.experts.gate_up_proj.chunk(2, 1)
        for name, stack in {"gate_proj": gate, "up_proj": up, "down_proj": layer.mlp.experts.down_proj}.items():
            for expert, matrix in enumerate(stack):
                shapes = (4, matrix.shape[1]), (matrix.shape[0], 4)
                a, b = (samples.rows(*shape, seed=len(tensors) + i).float() / 10 for i, shape in enumerate(shapes))
                prefix = f"base_model.model.model.layers.{index}.mlp.experts.{expert}.{name}"
                tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
                matrix += 2 * b @ a
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_same_effect(peft.PeftModel.from_pretrained(model, tmp_path), reference, plain)


def test_transposed_and_alternating_rows(tmp_path):
    reference, *checkpoint = tiny_models.gpt_oss()
    model, plain = tetrad.from_pretrained(writers.save(tmp_path, *checkpoint), device="cpu"), logits(reference)
    assert_same_effect(adapted(model, **FUSED), adapted_like(model, reference), plain)


def adapted_like(model, reference):
    """`model` has adapters, and PEFT has changed it in place."""
    theirs = peft.get_peft_model(reference, copy.deepcopy(model.peft_config["default"]))
    own = {name: each for name, each in model.state_dict().items() if "lora_" in name}
    assert not reference.load_state_dict(own, strict=False).unexpected_keys
    return theirs


def test_llama_4(tmp_path):
    auto = tiny_models.save_unquantized("llama4_text", tmp_path)
    model, reference = tetrad.from_pretrained(tmp_path, device="cpu", quantize="int4"), auto.from_pretrained(tmp_path)
    for ours, theirs in zip(model.model.layers, reference.model.layers, strict=True):
        gate, up, down = (w.dequantize().mT for w, _ in ours.feed_forward.experts.unpack().values())
        theirs.feed_forward.experts.load_state_dict({"gate_up_proj": torch.cat([gate, up], 2), "down_proj": down})
    plain = logits(reference)
    assert_same_effect(adapted(model, **FUSED), adapted_like(model, reference), plain)


def test_two_adapters_one_after_the_other_and_together(models):
    plain, targets = logits(models[1]), FUSED | {"target_modules": ["v_proj"]}
    ours, theirs = (adapted(adapted(each, "one", **targets), "other", r=6, **targets) for each in models)
    theirs.load_state_dict({name: each for name, each in ours.state_dict().items() if "lora_" in name}, strict=False)
    for active in "other", ["one", "other"]:
        ours.base_model.set_adapter(active), theirs.base_model.set_adapter(active)
        assert_same_effect(ours, theirs, plain)


def test_transformers_own_load_adapter(models, tmp_path):
    (model, reference), plain = models, logits(models[1])
    (theirs := adapted(reference, **FUSED | {"target_modules": ["q_proj"]})).save_pretrained(tmp_path / "adapter")
    model.load_adapter(str(tmp_path / "adapter"))
    assert_same_effect(model, theirs, plain)


def test_gradients(real_device, tmp_path):
    """Every token visits every expert, so that no near tie sends it elsewhere."""
    reference, *checkpoint = tiny_models.qwen3(attention=True, num_experts_per_tok=4)
    model = tetrad.from_pretrained(writers.save(tmp_path, *checkpoint), device=real_device)
    ours, theirs = adapted(model, **FUSED | {"target_modules": ["q_proj"]}), adapted_like(model, reference)
    for each in ours, theirs:
        each(PROMPT.to(each.device), labels=PROMPT.to(each.device)).loss.backward()
    trained = {name: each.grad.cpu() for name, each in ours.named_parameters() if each.requires_grad}
    assert len(trained) == 12 and all("lora_" in name for name in trained)
    for name, gradient in trained.items():
        assert (gradient - theirs.get_parameter(name).grad).norm() < 0.05 * gradient.norm(), name


def test_the_trainer_with_gradient_checkpointing(models, tmp_path):
    model = peft.get_peft_model(models[0], peft.LoraConfig(r=4, **FUSED))
    settings = {"max_steps": 6, "learning_rate": 1e-2, "logging_steps": 1, "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, gradient_checkpointing=True, save_steps=6, **settings)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in PROMPT]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0] and (tmp_path / "checkpoint-6/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(use_dora=True, target_modules=["q_proj"]), "q_proj: Tetrad supports plain LoRA, not use_dora"),
        (peft.LoraConfig(use_dora=True, **FUSED), "gate_up_proj: Tetrad supports plain LoRA, not use_dora"),
        (peft.LoraConfig(init_lora_weights="pissa", target_modules=["q_proj"]), "'pissa' needs the layer's weights"),
        (peft.LoraConfig(target_parameters=["q_proj.weight"], target_modules=[]), "name it in target_modules"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "supports LoRA, not LOHA"),
        (peft.LoraConfig(target_modules=["lm_head"], modules_to_save=["mlp"]), "modules_to_save names .*mlp"),
    ],
)
def test_what_is_refused_leaves_the_model_whole(models, config, message):
    model, before = models[0], logits(models[0])
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, config)
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("targets", [FUSED, {"target_modules": ["q_proj"]}])
def test_merging_is_refused(models, targets):
    model = adapted(models[0], **targets)
    for merge in model.merge_adapter, model.merge_and_unload:
        with pytest.raises(NotImplementedError, match="cannot be merged into packed weights"):
            merge()
