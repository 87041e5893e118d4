"""Models whose files have names of their own, as transformers saves them."""

from dataclasses import replace

import pytest
import torch

import tetrad
from tetrad import cli

from support import oracle, samples, writers
from support.loading import INPUTS, WEIGHTS
from support.oracle import LAYER_TOLERANCE, assert_rows

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("unpoisoned")

COMMON = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
GATE, UP, DOWN = (oracle.values(w, slice(None)).float() for w in WEIGHTS)
GATE_UP = torch.cat([GATE, UP], 1)


def aria(folder):
    config = transformers.AriaTextConfig(**COMMON, **HEADS, intermediate_size=160, moe_num_experts=5)
    model = transformers.AriaTextForCausalLM(config)
    first, second = model.model.layers[1].mlp.experts.parameters()
    first.data, second.data = GATE_UP.mT.contiguous(), DOWN.mT.contiguous()
    model.save_pretrained(folder)


def jetmoe(folder):
    sizes = {"num_key_value_heads": 2, "kv_channels": 32, "intermediate_size": 160, "num_local_experts": 5}
    model = transformers.JetMoeForCausalLM(transformers.JetMoeConfig(**COMMON, **sizes))
    block = model.model.layers[1].mlp
    block.input_linear.weight.data, block.output_linear.weight.data = GATE_UP, DOWN
    model.save_pretrained(folder)


def dbrx(folder, activation="silu"):
    experts = {"ffn_hidden_size": 160, "moe_num_experts": 5, "ffn_act_fn": {"name": activation}}
    sizes = {
        "d_model": 64,
        "n_heads": 2,
        "n_layers": 2,
        "vocab_size": 32,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4},
    }
    model = transformers.DbrxForCausalLM(transformers.DbrxConfig(**sizes, ffn_config=experts))
    own = model.transformer.blocks[1].ffn.experts.mlp
    own.w1.data, own.v1.data, own.w2.data = (each.flatten(0, 1) for each in (GATE, UP, DOWN.mT))
    model.save_pretrained(folder)


def split_dbrx(folder):
    """As the tools that quantize it want it."""
    stacks, prefix = {"w1": GATE, "v1": UP, "w2": DOWN}, "transformer.blocks.1.ffn.experts.mlp_experts"
    tensors = {f"{prefix}.{e}.{name}.weight": stack[e] for name, stack in stacks.items() for e in range(5)}
    writers.save(folder, {"model_type": "dbrx"}, tensors)


def inkling(folder):
    """Its whole model needs SciPy, so this undoes transformers' conversion of the one tensor."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    stack = "mlp.experts.w13_weight"
    (conversion,) = (e for e in get_checkpoint_conversion_mapping("inkling_mm_model") if stack in e.source_patterns)
    (operation,) = conversion.operations
    tensors = operation.reverse_op.convert({"gate_up": GATE_UP}, [], [stack]) | {"mlp.experts.w2_weight": DOWN}
    config = {"model_type": "inkling_mm_model", "text_config": {"model_type": "inkling_text", "hidden_act": "silu"}}
    writers.save(folder, config, {f"model.llm.layers.1.{name}": tensor for name, tensor in tensors.items()})


@pytest.mark.filterwarnings("ignore:.*adds a bias to the sum")
@pytest.mark.parametrize(
    ("save", "name"),
    [
        (aria, b"experts.fc1"),
        (jetmoe, b"mlp.input_linear"),
        (inkling, b".w13_"),
        (dbrx, b"mlp.v1"),
        (split_dbrx, b"0.v1"),
    ],
)
def test_a_layer_is_found(tmp_path, save, name):
    (source := tmp_path / "source").mkdir()
    save(source)
    assert name in (source / "model.safetensors").read_bytes()
    rounded = [tetrad.quantize(each, "int4") for each in (GATE, UP, DOWN)]
    expected = oracle.layer(INPUTS[0], rounded, *INPUTS[1:])
    assert_rows(tetrad.load_experts(source, 1, device="cpu", quantize="int4")(*INPUTS), expected, LAYER_TOLERANCE)

    pytest.importorskip("compressed_tensors")
    assert cli.main(["quantize", str(source), str(tmp_path / "out"), "--no-search"]) == 0
    assert_rows(tetrad.load_experts(tmp_path / "out", 1, device="cpu")(*INPUTS), expected, LAYER_TOLERANCE)


def test_dbrx_states_its_activation_in_its_own_way(tmp_path):
    dbrx(tmp_path, "gelu")
    assert "gelu" in repr(tetrad.load_experts(tmp_path, 1, device="cpu", quantize="int4"))


def test_jetmoes_bias_gets_a_warning(tmp_path):
    jetmoe(tmp_path)
    with pytest.warns(RuntimeWarning, match="add `mlp.bias`"):
        tetrad.load_experts(tmp_path, 1, device="cpu", quantize="int4")


@pytest.mark.parametrize(
    ("model_type", "name", "cause"),
    [
        ("ergo", "layers.1.feed_forward.up_proj", "normalizes"),
        ("nllb-moe", "model.decoder.layers.1.ffn.experts.expert_0.fc1.weight", "encoder"),
        ("switch_transformers", "decoder.block.1.layer.2.mlp.experts.expert_0.wi.weight", "encoder"),
    ],
)
def test_the_others_are_refused_for_their_cause(tmp_path, model_type, name, cause):
    writers.save(tmp_path, {"model_type": model_type}, {name: samples.rows(32, 32)})
    with pytest.raises(ValueError, match=f"{model_type}.*{cause}"):
        tetrad.load_experts(tmp_path, 1, quantize="int4")


@pytest.mark.filterwarnings("ignore:.*adds a bias to the sum")
def test_inkling_in_nvfp4(tmp_path):
    """By the names that vLLM's loader takes."""
    stacks = {"w13": samples.weight(5, 320, 64, scheme="nvfp4"), "w2": samples.weight(5, 64, 160, scheme="nvfp4")}
    tensors = {}
    for name, w in stacks.items():
        own = {"": w.codes, ".scale": w.scales, ".scale2": w.global_scale, ".input_amax": torch.ones(1)}
        tensors |= {f"model.llm.layers.1.mlp.experts.{name}_weight{suffix}": each for suffix, each in own.items()}
    config = {"model_type": "inkling_mm_model", "text_config": {"model_type": "inkling_text", "hidden_act": "silu"}}
    both = stacks["w13"]
    gate, up = (replace(both, codes=both.codes[:, i::2], scales=both.scales[:, i::2]) for i in (0, 1))
    expected = oracle.layer(INPUTS[0], (gate, up, stacks["w2"]), *INPUTS[1:])
    experts = tetrad.load_experts(writers.save(tmp_path, config, tensors), 1, device="cpu")
    assert_rows(experts(*INPUTS), expected, LAYER_TOLERANCE)
