"""Whole seeded models as GGUF files, with the tensors and settings that llama.cpp loads for each architecture.

tools/record_llama_cpp.py has llama.cpp compute their logits.
"""

import zlib

import numpy

from support import writers

HIDDEN, HEADS, KV_HEADS, HEAD, EXPERTS, VOCABULARY, LAYERS = 256, 4, 2, 64, 4, 64, 2
PROMPT = [(7 * i * i + 3) % VOCABULARY for i in range(16)]
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
SETTINGS = {
    "qwen2moe": {"expert_shared_feed_forward_length": 256},
    "qwen3moe": YARN,
    "qwen35moe": {
        "expert_shared_feed_forward_length": 256,
        "rope.dimension_count": 16,
        "rope.dimension_sections": [3, 3, 2, 0],
        "full_attention_interval": 2,
        **{"ssm.conv_kernel": 4, "ssm.state_size": 64, "ssm.group_count": 2, "ssm.time_step_rank": 4},
        "ssm.inner_size": 256,
    },
    "gpt-oss": YARN | {"attention.sliding_window": 8},
    "glm4moe": {
        "rope.dimension_count": 32,
        **{"leading_dense_block_count": 1, "expert_shared_count": 1, "expert_gating_func": 2},
        **{"expert_weights_scale": 1.5, "expert_weights_norm": True},
    },
    "llama": {"rope.dimension_count": HEAD, "rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    "granitemoe": {"embedding_scale": 3.0, "residual_scale": 0.6, "attention.scale": 0.2, "logit_scale": 2.0},
}


def _layer(architecture, layer):
    """name -> (type, shape). A vector's type is its mean."""
    is_hybrid, is_gpt_oss = architecture == "qwen35moe", architecture == "gpt-oss"
    norm = "post_attention_norm" if architecture in ("qwen35moe", "gpt-oss", "glm4moe") else "ffn_norm"
    found = {f"{name}.weight": (1, HIDDEN) for name in ("attn_norm", norm)}
    if is_hybrid and layer == 0:
        found |= {"attn_qkv.weight": ("Q5_K", 512, HIDDEN), "attn_gate.weight": ("Q4_K", 256, HIDDEN)}
        found |= {f"ssm_{name}.weight": ("Q8_0", 4, HIDDEN) for name in ("alpha", "beta")}
        found |= {"ssm_conv1d.weight": ("F32", 512, 4), "ssm_out.weight": ("Q4_K", HIDDEN, 256)}
        found |= {"ssm_a": (-1, 4), "ssm_dt.bias": (0, 4), "ssm_norm.weight": (1, 64)}
    else:
        rows = {"q": HEADS * HEAD * (1 + is_hybrid), "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD, "output": HIDDEN}
        found |= {f"attn_{role}.weight": ("Q6_K" if role == "v" else "Q4_K", n, HIDDEN) for role, n in rows.items()}
        if architecture in ("qwen2moe", "gpt-oss", "glm4moe"):
            found |= {f"attn_{role}.bias": (0, n) for role, n in rows.items() if is_gpt_oss or role != "output"}
        if architecture.startswith("qwen3"):
            found |= {f"attn_{role}_norm.weight": (1, HEAD) for role in "qk"}

    roles = {"gate": "Q4_K", "up": "Q4_K", "down": "Q6_K" if layer else "IQ4_XS"}
    if architecture == "glm4moe" and layer == 0:
        return found | {f"ffn_{role}.weight": (kind, 256, 256) for role, kind in roles.items()}
    found["ffn_gate_inp.weight"] = "F32", EXPERTS, HIDDEN
    for role, kind in roles.items():
        found[f"ffn_{role}_exps.weight"] = "MXFP4" if is_gpt_oss else kind, EXPERTS, 256, 256
        if is_gpt_oss:
            found[f"ffn_{role}_exps.bias"] = 0, EXPERTS, 256
        if architecture in ("qwen2moe", "qwen35moe", "glm4moe"):
            found[f"ffn_{role}_shexp.weight"] = "Q8_0", 256, 256
    if is_gpt_oss:
        return found | {"ffn_gate_inp.bias": (0, EXPERTS), "attn_sinks.weight": (0, HEADS)}
    if architecture == "glm4moe":
        return found | {"exp_probs_b.bias": (0, EXPERTS)}
    return found | ({"ffn_gate_inp_shexp.weight": ("F32", HIDDEN)} if "ffn_up_shexp.weight" in found else {})


def tensors(architecture):
    shapes = {"token_embd.weight": ("F32", VOCABULARY, HIDDEN), "output_norm.weight": (1, HIDDEN)}
    shapes |= {} if architecture == "granitemoe" else {"output.weight": ("Q6_K", VOCABULARY, HIDDEN)}
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": each for name, each in _layer(architecture, layer).items()}
    found = {}
    for name, (kind, *shape) in shapes.items():
        seed = zlib.crc32(name.encode())
        noise = numpy.random.default_rng(seed).uniform(-1, 1, shape).astype(numpy.float32)
        if kind == "F32":
            found[name] = noise * (2 if name == "token_embd.weight" else 2 / shape[-1] ** 0.5), None
        elif isinstance(kind, str):
            found[name] = writers.random_blocks(kind, *shape, seed=seed)
        else:
            found[name] = kind + noise / 2, None
    return found


def save(path, architecture, own_tensors=None, **changes):
    settings = {"block_count": LAYERS, "context_length": 256, "embedding_length": HIDDEN, "vocab_size": VOCABULARY}
    settings |= {"feed_forward_length": 256, "expert_feed_forward_length": 256, "rope.freq_base": 500.0}
    settings |= {"expert_count": EXPERTS, "expert_used_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    settings |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}
    settings |= SETTINGS.get(architecture, {}) | changes
    fields = {f"{architecture}.{key}": value for key, value in settings.items() if value is not None}
    fields |= {"tokenizer.ggml.model": "none", "tokenizer.ggml.eos_token_id": 5}
    return writers.save_gguf(path, own_tensors or tensors(architecture), architecture, fields, dense_layer=False)
