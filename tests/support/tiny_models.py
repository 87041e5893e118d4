"""Whole random models as checkpoints, each with a float32 copy that holds the same values."""

import dataclasses
import re

import pytest
import torch
import transformers

from support import oracle, samples, writers

SIZES = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 2, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.08}


def _model(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(False).copy_(
            (torch.randn_like(parameter) / 4 if "bias" in name else parameter).bfloat16()
        )
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items() if ".experts." not in name}
    settings = config.to_diff_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    return model, settings, tensors


def qwen3(scheme="int4_g32", writer=writers.compressed_tensors, attention=False, first_seed=0, **sizes):
    """The float32 model, the config and the tensors."""
    own = {"num_experts": 4, "moe_intermediate_size": 256, "intermediate_size": 128, "norm_topk_prob": True}
    model, config, tensors = _model(transformers.Qwen3MoeConfig(**SIZES | own | sizes))
    for index, layer in enumerate(model.model.layers):
        prefix, experts = f"model.layers.{index}", layer.mlp.experts
        weights = samples.layer_weights(*experts.down_proj.shape, seed=first_seed + index, scheme=scheme)
        gate, up, down = (oracle.values(w, slice(None)) for w in weights)
        experts.gate_up_proj.copy_(torch.cat([gate, up], 1)), experts.down_proj.copy_(down)
        settings, written = writers.checkpoint(weights, writer, f"{prefix}.mlp")
        tensors |= {name: tensor for name, tensor in written.items() if ".mlp.experts." in name}
        for seed, name in enumerate(["q_proj", "k_proj", "v_proj", "o_proj"] * attention):
            dense = getattr(layer.self_attn, name).weight
            w = samples.weight(1, *dense.shape, seed=100 + 4 * index + seed, scheme=scheme)
            dense.copy_(oracle.values(w, 0))
            del tensors[f"{prefix}.self_attn.{name}.weight"]
            tensors |= {f"{prefix}.self_attn.{name}.{suffix}": tensor for suffix, tensor in writer(w, 0).items()}
    quantization = config["quantization_config"] = settings["quantization_config"]
    if writer is writers.compressed_tensors:
        quantization |= {
            "format": "pack-quantized",
            "ignore": ["lm_head", "re:.*gate$", *["re:.*attn"] * (not attention)],
        }
        quantization["config_groups"]["group_0"]["targets"] = ["Linear"]
    return model, config, tensors


def gpt_oss():
    own = {"num_local_experts": 4, "intermediate_size": 96, "sliding_window": 8}
    model, config, tensors = _model(transformers.GptOssConfig(**SIZES | own))
    for index, layer in enumerate(model.model.layers):
        for seed, name in enumerate(("gate_up_proj", "down_proj")):
            dense, prefix = getattr(layer.mlp.experts, name).mT, f"model.layers.{index}.mlp.experts.{name}"
            w = samples.weight(*dense.shape, seed=2 * index + seed, scheme="mxfp4")
            w = dataclasses.replace(w, scales=w.scales - seed)
            dense.copy_(oracle.values(w, slice(None)))
            tensors |= {f"{prefix}_blocks": w.codes.unflatten(-1, (-1, 16)), f"{prefix}_scales": w.scales}
            tensors[f"{prefix}_bias"] = getattr(layer.mlp.experts, f"{name}_bias").bfloat16()
    return model, config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors


_SMALL = {
    "vocab_size": 128,
    "^(hidden_size|.*intermediate_size.*|.*ffn_hidden_size|moe_hidden_size|moe_latent_size|.*lora_rank)$": 64,
    "^(n_routed_experts|num_local_experts|num_experts|moe_num_experts|num_hidden_layers|num_layers|depth)$": 4,
    "^(num_experts_per_tok|moe_topk|moe_k|top_k_experts|index_topk|num_attention_heads|num_key_value_heads)$": 2,
    "^(num_heads|index_n_heads)$": 2,
    "^(n_group|topk_group|first_k_dense_replace|num_dense_layers|(pad|bos|eos)_token_id)$": 1,
}


def shrunk(config, **changes):
    """Most architectures' default configs work at these sizes."""

    def shrink(level):
        small, layers = {}, level.get("num_hidden_layers")
        for key, value in level.items():
            size = next((size for pattern, size in _SMALL.items() if re.search(pattern, str(key))), None)
            if key in changes:
                value = changes[key]
            elif isinstance(value, dict):
                value = shrink(value)
            elif isinstance(value, list) and len(value) == layers:
                value = value[:2] + value[-2:]
            elif size and (type(value) is int or (value is None and "expert" in key)):
                value = size
            small[key] = value
        return small

    return type(config).from_dict(shrink(config.to_dict()))


_GEMMA = {"enable_moe_block": True, "num_experts": 4, "moe_intermediate_size": 64, "per_layer_config": {}}
# Each stores or names its experts in another way.
ARCHITECTURES = {
    "mixtral": {},
    "granitemoe": {},
    "gpt_oss": {},
    "nemotron_h": {"mamba_num_heads": 8, "ssm_state_size": 8, "chunk_size": 16},
    "aria_text": {},
    "qwen3_vl_moe": {"deepstack_visual_indexes": []},
    "minimax_m3_vl": {},
    "inkling_text": {},
    "gemma4_text": _GEMMA,
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [64, 32],
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "hidden_size": 128,
    },
    "ergo": {},
    "llama4_text": {"moe_layers": [0, 1, 2, 3]},
}


def save_unquantized(name, folder, **options):
    """One of ARCHITECTURES in BF16, as transformers saves it. Returns the class that loads it."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    config = shrunk(transformers.CONFIG_MAPPING[name](), **ARCHITECTURES.get(name, {}))
    text_only = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if text_only else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    reference = auto.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    if not (
        modules := list(
            filter(
                lambda each: hasattr(each, "_apply_gate") or type(each).__name__ == "Llama4TextExperts",
                reference.modules(),
            )
        )
    ):
        pytest.skip("in this release of transformers, it does not use the experts interface")
    for module in modules:
        for parameter in module.parameters(recurse=False):
            parameter.normal_(0, 0.15)
    reference.save_pretrained(folder, **options)
    return auto
