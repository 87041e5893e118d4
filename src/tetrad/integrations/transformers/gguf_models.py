"""For each GGUF architecture that `from_pretrained` builds: transformers' config, and its names for the tensors.

What a header leaves out is fixed by llama.cpp's graph for that architecture. Tests compare with llama.cpp's logits.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tetrad.checkpoints.storage import Checkpoint

_REQUIRED = object()
_SIGMOID = 2  # as expert_gating_func


class Header:
    """A file's settings, which remembers those that have not been read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.source, self.names, self.shape = checkpoint.source, checkpoint.contents.names, checkpoint.shape
        self._settings = checkpoint.contents.config
        self.unread = set(self._settings)

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if (value := self._settings.get(key, default)) is _REQUIRED:
            raise ValueError(f"{self.source} lacks the setting {key}; convert the model again")
        return value

    def require(self, key: str, value: Any) -> None:
        if (found := self(key, value)) != value:
            raise ValueError(f"{self.source} has {key} = {found}, but transformers' model has only {value}")

    def columns(self, name: str) -> int:
        """Of a tensor, which says a size more reliably than the settings of old files do."""
        found = next((each for each in self.names if each.endswith(name)), None)
        if found is None:
            raise ValueError(f"{self.source} has no tensor named like {name}")
        return self.shape(found)[-1]

    @property
    def head_size(self) -> int:
        size: int = self("attention_key_length", self("embedding_length") // self("attention_head_count"))
        self.require("attention_value_length", size)
        return size


class GgufModel(NamedTuple):
    model_type: str
    own_settings: Callable[[Header], dict[str, Any]]
    in_layer: Mapping[str, str] = {}  # the names that differ from IN_LAYER's
    rotates_pairs: bool = False  # llama.cpp rotates adjacent rows of q and k, and transformers the two halves of a head
    has_linear_attention: bool = False


OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
IN_LAYER = {
    "attn_norm": "input_layernorm",
    **dict.fromkeys(["ffn_norm", "post_attention_norm"], "post_attention_layernorm"),
    **{f"attn_{role}": f"self_attn.{role}_proj" for role in "qkv"},
    **{f"attn_{role}_norm": f"self_attn.{role}_norm" for role in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{role}_exps": f"mlp.experts.{role}_proj" for role in ("gate", "up", "down", "gate_up")},
    **{f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
}


def settings(model: GgufModel, header: Header) -> dict[str, Any]:
    """Those of transformers' config."""
    for key in "vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length":
        header(key, None)  # the tensors show these
    if "token_embd.weight" not in header.names:
        raise ValueError(f"{header.source} is not a whole model: it lacks token_embd.weight")
    ends = [
        token for key in ("eos_token_id", "eot_token_id", "eom_token_id") if (token := header(key, None)) is not None
    ]
    common = {
        "model_type": model.model_type,
        "vocab_size": header.shape("token_embd.weight")[0],
        "hidden_size": header("embedding_length"),
        "num_hidden_layers": header("block_count") - header("nextn_predict_layers", 0),
        "max_position_embeddings": header("context_length"),
        "num_attention_heads": header("attention_head_count"),
        "num_key_value_heads": header("attention_head_count_kv", header("attention_head_count")),
        "head_dim": header.head_size,
        "rms_norm_eps": header("attention_layer_norm_rms_epsilon"),
        "num_experts_per_tok": header("num_experts_per_tok"),
        "tie_word_embeddings": "output.weight" not in header.names,
        "bos_token_id": header("bos_token_id", None),
        "eos_token_id": list(dict.fromkeys(ends)) or None,
        "pad_token_id": None,
    }
    own = model.own_settings(header)
    return common | own | {"rope_parameters": _rope(header) | own.get("rope_parameters", {})}


def _rope(header: Header) -> dict[str, Any]:
    kind, factor = header("rope_scaling_type", "linear"), header("rope_scaling_factor", 1.0)
    rope = {"rope_type": "default", "rope_theta": header("rope_freq_base", 10000.0)}
    if kind == "none" or factor in (0, 1):
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"{header.source} has the rope scaling {kind!r}, which from_pretrained does not read")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = header("rope_scaling_original_context_length")
        rope["beta_fast"] = header("rope_scaling_yarn_beta_fast", 32.0)
        rope["beta_slow"] = header("rope_scaling_yarn_beta_slow", 1.0)
    return rope


def _whole_heads_rotate(header: Header) -> None:
    header.require("rope_dimension_count", header.head_size)


def _rotated_share(header: Header) -> dict[str, Any]:
    return {"partial_rotary_factor": header("rope_dimension_count") / header.head_size}


def _qwen_experts(header: Header) -> dict[str, Any]:
    return {"num_experts": header("num_experts"), "moe_intermediate_size": header.columns("ffn_down_exps.weight")}


def _local_experts(header: Header) -> dict[str, Any]:
    _whole_heads_rotate(header)
    return {"num_local_experts": header("num_experts"), "intermediate_size": header.columns("ffn_down_exps.weight")}


def _qwen3(header: Header) -> dict[str, Any]:
    _whole_heads_rotate(header)
    return _qwen_experts(header) | {"norm_topk_prob": True}


def _qwen2(header: Header) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": header.columns("ffn_down_shexp.weight")}
    return _qwen3(header) | shared | {"norm_topk_prob": False}


def _qwen35(header: Header) -> dict[str, Any]:
    sections = [size for size in header("rope_dimension_sections") if size]
    return _qwen_experts(header) | {
        "shared_expert_intermediate_size": header.columns("ffn_down_shexp.weight"),
        "full_attention_interval": header("full_attention_interval", 4),
        "linear_conv_kernel_dim": header("ssm_conv_kernel"),
        "linear_num_key_heads": header("ssm_group_count"),
        "linear_key_head_dim": header("ssm_state_size"),
        "linear_num_value_heads": header("ssm_time_step_rank"),
        "linear_value_head_dim": header("ssm_inner_size") // header("ssm_time_step_rank"),
        "rope_parameters": _rotated_share(header) | {"mrope_section": sections, "mrope_interleaved": True},
    }


def _granite(header: Header) -> dict[str, Any]:
    header.require("rope_scaling_finetuned", True)  # False would turn its rotations off
    return _local_experts(header) | {
        "embedding_multiplier": header("embedding_scale", 1.0),
        "residual_multiplier": header("residual_scale", 1.0),
        "attention_multiplier": header("attention_scale", header.head_size**-0.5),
        "logits_scaling": header("logit_scale"),
    }


def _gpt_oss(header: Header) -> dict[str, Any]:
    """The model was trained with YaRN's ramp between unrounded dimensions, which no header can say."""
    unrounded = {"truncate": False} if header("rope_scaling_type", None) == "yarn" else {}
    return _local_experts(header) | {"sliding_window": header("attention_sliding_window"), "rope_parameters": unrounded}


def _glm4(header: Header) -> dict[str, Any]:
    header.require("expert_gating_func", _SIGMOID)
    dense_layers = header("leading_dense_block_count", 0)
    return {
        "n_routed_experts": header("num_experts"),
        "moe_intermediate_size": header.columns("ffn_down_exps.weight"),
        "intermediate_size": header.columns("ffn_down.weight") if dense_layers else 0,
        "first_k_dense_replace": dense_layers,
        "n_shared_experts": header("expert_shared_count"),
        "n_group": header("expert_group_count", 1),
        "topk_group": header("expert_group_used_count", 1),
        "routed_scaling_factor": header("expert_weights_scale", 1.0),
        "norm_topk_prob": header("expert_weights_norm", False),
        "attention_bias": "blk.0.attn_q.bias" in header.names,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in header.names,
        "rope_parameters": _rotated_share(header),
    }


_GLM4_NAMES = {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{role}_shexp": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up", "down")},
}
_LINEAR_ATTENTION_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}

MODELS = {
    "qwen2moe": GgufModel("qwen2_moe", _qwen2),
    "qwen3moe": GgufModel("qwen3_moe", _qwen3),
    "qwen35moe": GgufModel("qwen3_5_moe_text", _qwen35, _LINEAR_ATTENTION_NAMES, has_linear_attention=True),
    "gpt-oss": GgufModel("gpt_oss", _gpt_oss, {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}),
    "glm4moe": GgufModel("glm4_moe", _glm4, _GLM4_NAMES),
    "llama": GgufModel("mixtral", _local_experts, {"ffn_gate_inp": "block_sparse_moe.gate"}, rotates_pairs=True),
    "granitemoe": GgufModel(
        "granitemoe", _granite, {"ffn_gate_inp": "block_sparse_moe.router.layer"}, rotates_pairs=True
    ),
}
