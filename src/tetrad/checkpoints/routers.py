"""How each model routes, and from that and its config, the options of its `Router`.

The facts are those of transformers' MoE blocks, against which a test checks them, and of llama.cpp's graphs.
"""

from typing import Any, NamedTuple, NoReturn

from tetrad.checkpoints import architectures
from tetrad.checkpoints.storage.checkpoint import Checkpoint, setting

WAY_OUT = "load_experts still gives its routed experts, and from_pretrained the whole model"

_TOP_K = "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "moe_top_k", "experts_per_token"
_RENORMALIZE = "norm_topk_prob", "moe_renormalize", "expert_weights_norm"
_SCALE = (
    "routed_scaling_factor",
    "moe_routed_scaling_factor",
    "router_scaling_factor",
    "moe_router_scaling_factor",
    "route_scale",
    "expert_weights_scale",
)
_GROUPS = "n_group", "num_expert_group", "expert_group_count"
_KEPT_GROUPS = "topk_group", "expert_group_used_count"
_SCORE = "scoring_func", "score_func", "score_function", "expert_selection_fn", "expert_gating_func"
_SCORE_NAMES = {"sqrtsoftplus": "sqrt_softplus", "1": "softmax", "2": "sigmoid"}  # the numbers are GGUF's


class Style(NamedTuple):
    """None stands for whatever the config says."""

    score: str | None = "softmax"
    renormalize: bool | None = True
    scaled: bool = False  # by a number in the config
    grouped: bool = False  # if the config has groups
    group_leaders: int = 2  # the experts whose scores rank a group
    bias: bool = False
    selection_bias: bool = False
    weighted_shared: bool = False  # by the sigmoid of a logit of its own
    clamped_shared: bool = True  # like the routed experts
    lacking: tuple[str, ...] = ()  # keys that, if they are set, ask for a step that `MoE` does not have
    misfit: str | None = None  # such a step that the model always has


_QWEN = Style(renormalize=None)
_BIASED = Style("sigmoid", selection_bias=True)
_SCALED = _BIASED._replace(scaled=True)
_DEEPSEEK = _SCALED._replace(renormalize=None, grouped=True)

# By transformers' model_type
_MODELS = {
    """aria granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe minimax mixtral
    qwen3_vl_moe""": Style(),
    "gpt_oss openai_privacy_filter": Style(bias=True),
    "jamba": Style(renormalize=False),
    "flex_olmo lara_mini mellum olmoe qwen3_moe qwen3_omni_moe": _QWEN,
    "qwen2_moe qwen3_next qwen3_omni_moe_talker qwen4_exp qwen4_moe": _QWEN._replace(weighted_shared=True),
    "qwen3_5_moe": Style(weighted_shared=True),
    "cohere2_moe": Style(score=None, renormalize=None),
    "flint": Style("sigmoid", renormalize=None),
    "ernie4_5_moe": Style(selection_bias=True),
    "deepseek_v2 deepseek_ocr2 unlimited_ocr": Style(
        renormalize=False, scaled=True, grouped=True, group_leaders=1, lacking=("norm_topk_prob",)
    ),
    "mistral4": Style(renormalize=None, scaled=True, grouped=True),
    "mistral_large4": Style(scaled=True, grouped=True),
    """axk2 beam deepseek_v3 deepseek_v32 dots1 dots3_note exaone_moe glm4_moe glm4_moe_lite glm4v_moe glm5_next
    glm_moe_dsa kimi_k2 kimi_k25 kimi_linear mimo_v2_flash minicpm5_moe solar_open""": _DEEPSEEK,
    "hy_v4 hy_v4_vl": _DEEPSEEK._replace(clamped_shared=False),
    "bailing_hybrid": _DEEPSEEK._replace(lacking=("share_expert_swiglu_limit_list",)),
    "nemotron_h": _DEEPSEEK._replace(lacking=("moe_latent_size",)),
    "lfm2_moe": _DEEPSEEK._replace(grouped=False),
    "minimax_m2": _BIASED,
    "afmoe hy_v3 minimax_m3 minimax_m3_vl": _SCALED,
    "laguna": _SCALED._replace(lacking=("moe_router_logit_softcapping",)),
    "step3p5 step3p7": _SCALED._replace(lacking=("swiglu_limits_shared",)),
    "deepseek_v4 inkling2 inkling2_loop": _SCALED._replace(score=None),
    "axk1": Style(misfit="normalizes the block's result"),
    "ergo": Style(misfit="normalizes each expert's result"),
    "ernie4_5_vl_moe": Style(misfit="has one set of experts for text and another for images"),
    "gemma4 diffusion_gemma": Style(misfit="gives its router another input than its experts"),
    "inkling": Style(misfit="lets its shared experts join the renormalizing"),
    "kimi_k3 kimi_k31 muse_spark": Style(misfit="gives its experts a projection of the router's input"),
    "kolibri1 kolibri1_1": Style(misfit="adds its selection bias to the logits, not to the scores"),
    "llama4": Style(misfit="multiplies an expert's input by its router weight, not its output"),
    "longcat_flash": Style(misfit="also routes to experts that return their input"),
    "phimoe": Style(misfit="routes with SparseMixer"),
    "zaya": Style(misfit="routes with a network that carries a state from layer to layer"),
}
# By GGUF's general.architecture, which settles what its header leaves out
_GGUF_MODELS = {
    "granitemoe llama qwen3moe qwen3vlmoe": Style(),
    "gpt-oss": Style(bias=True),
    "olmoe": Style(renormalize=False),
    "qwen2moe": Style(renormalize=False, weighted_shared=True),
    "qwen35moe qwen3next": Style(weighted_shared=True),
    "deepseek2 glm4moe": _DEEPSEEK._replace(score=None),
}
_BY_KEY, _GGUF_BY_KEY = architectures.by_key(_MODELS), architectures.by_key(_GGUF_MODELS)


def style_of(checkpoint: Checkpoint, layer: int, is_gguf: bool) -> Style:
    known = architectures.entries_for(checkpoint.contents, _GGUF_BY_KEY if is_gguf else _BY_KEY)
    if not known:
        refuse(checkpoint, "has a router that Tetrad does not know")
    for each in known:  # a model may wrap a plainer one
        if each.misfit:
            refuse(checkpoint, f"{each.misfit}, which `MoE` cannot do")
    style = known[0]
    for key in style.lacking:
        if value := _stated(checkpoint, layer, key):
            refuse(checkpoint, f"sets {key} to {value!r}, which `MoE` does not apply")
    if _stated(checkpoint, layer, "use_expert_bias") is False:
        return style._replace(selection_bias=False)
    return style


def options(checkpoint: Checkpoint, layer: int, style: Style) -> dict[str, Any]:
    """The arguments of `Router` that are not tensors. No default is assumed: those of the models' classes differ."""

    def required(keys: tuple[str, ...]) -> Any:
        if (value := _stated(checkpoint, layer, *keys)) is None:
            refuse(checkpoint, f"has no {keys[0]} in its config, and its router needs that")
        return value

    stated = required(_SCORE) if style.score is None else _stated(checkpoint, layer, *_SCORE) or style.score
    score = _SCORE_NAMES.get(str(stated), stated)
    if style.score not in (None, score):
        refuse(checkpoint, f"names the score {score!r} in its config, but such models use {style.score!r}")
    is_softmax_of_the_chosen = _stated(checkpoint, layer, "expert_selection_fn") == "softmax"
    renormalize = required(_RENORMALIZE) if style.renormalize is None else style.renormalize
    count = _stated(checkpoint, layer, *_GROUPS) or 1
    has_groups = style.grouped and count != 1 and _stated(checkpoint, layer, "topk_method") != "greedy"
    return {
        "top_k": required(_TOP_K),
        "score": score,
        "renormalize": bool(renormalize) or is_softmax_of_the_chosen,
        "scale": required(_SCALE) if style.scaled else 1.0,
        "groups": (count, required(_KEPT_GROUPS)) if has_groups else None,
    }


def refuse(checkpoint: Checkpoint, problem: str) -> NoReturn:
    raise ValueError(f"{architectures.model_name(checkpoint)} {problem}; {WAY_OUT}")


def _stated(checkpoint: Checkpoint, layer: int, *keys: str) -> Any:
    return architectures.of_layer(setting(checkpoint.contents.config, *keys), layer)
