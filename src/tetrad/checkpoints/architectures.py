"""What each model's experts compute. A config's `hidden_act` is often not all of it, and a GGUF header has none.

The facts are those of transformers' experts classes, against which a test checks them, and of llama.cpp's graphs.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tetrad.checkpoints.storage.checkpoint import Checkpoint, Contents, setting, text_levels
from tetrad.specs.activations import ALIASES

_ACTIVATION_KEYS = "mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function"
_ACTIVATION_NAMES = {**ALIASES, "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}

_Entry = TypeVar("_Entry")


class Architecture(NamedTuple):
    activation: str = "silu"  # unless the config has one of activation_keys
    activation_keys: tuple[str, ...] = _ACTIVATION_KEYS
    defaults: Mapping[str, float] = {}  # of limit, alpha and beta, for a config that leaves them out
    clamps_before_silu: bool = False  # what GGUF's swiglu_clamp_exp means
    biased: bool = False  # every projection has a bias
    interleaved: bool = False  # in a fused matrix, the rows of gate and up alternate
    lacks: str | None = None  # a step of its experts that Tetrad does not have
    caveat: str | None = None  # how its model's use of the experts differs from `Experts`
    known: bool = True


_CLAMPED = Architecture(activation_keys=(), defaults={"limit": 10.0}, clamps_before_silu=True)
_CLAMPED_SWIGLU = Architecture("gpt_oss_swiglu", activation_keys=())  # their configs say "silu"
GPT_OSS = _CLAMPED_SWIGLU._replace(biased=True, interleaved=True)
UNKNOWN = Architecture(known=False)

# By transformers' model_type and GGUF's general.architecture. `_key` makes most of their spellings agree.
_TABLE = {
    "gpt_oss": GPT_OSS,
    "openai_privacy_filter": _CLAMPED_SWIGLU._replace(biased=True),
    "minimax_m3 minimax_m3_vl": _CLAMPED_SWIGLU,
    "deepseek_v4 deepseek_v41": _CLAMPED._replace(activation_keys=_ACTIVATION_KEYS),
    "glm5_next hy_v4 hy_v4_vl": _CLAMPED,
    "deepseek deepseek2 deepseek32 deepseek4 deepseek41 maple": Architecture(clamps_before_silu=True),
    "kimi_k3 kimi_k31": Architecture("situ"),
    "inkling2 inkling2_loop": Architecture("situ", activation_keys=(), defaults={"alpha": 4.0, "beta": 25.0}),
    "gemma4 diffusion_gemma": Architecture("gelu_tanh", activation_keys=("hidden_activation",)),
    "grok": Architecture("gelu_tanh"),
    "nemotron_h nemotron_h_moe": Architecture("relu2"),
    "smallthinker": Architecture("relu"),
    "aria lfm2_moe step3p5 step3p7": Architecture(activation_keys=()),
    "ergo muse_spark": Architecture(lacks="normalize each expert's result"),
    "llama4": Architecture(
        caveat="multiplies an expert's input by its router weight, not its output. Scale x, and pass weights of 1"
    ),
    "jetmoe": Architecture(caveat="adds a bias to the sum of its experts. The layer does not, so add `mlp.bias`"),
    "longcat_flash": Architecture(
        caveat="also routes to experts that return their input. The layer skips those ids, so add their share"
    ),
    # Plain gated experts, by their names in transformers
    """afmoe axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1
    dots3_note ernie4_5_moe ernie4_5_vl_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 inkling jamba kimi_k2 kimi_k25
    kimi_linear kolibri1 kolibri1_1 laguna lara_mini mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 mistral4
    mistral_large4 mixtral olmoe phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_omni_moe_talker
    qwen3_vl_moe qwen4_exp qwen4_moe solar_open unlimited_ocr zaya""": Architecture(),
    # and those that only llama.cpp has, or spells in its own way
    """arctic bailingmoe bailingmoe2 bailingmoe3 clover_moe deepseek2-ocr glm-dsa granite granite_swa granitehybrid
    grovemoe hunyuan-moe k2-horizon llada-moe llama maion-coder metis16 mimo2 minicpm minimax-01 mistral3 refact rnd1
    step35 xing4_0 zaya1 zonos3""": Architecture(),
}


def _key(name: object) -> str:
    """gptoss for gpt_oss, gpt-oss and GptOssForCausalLM; gemma4 for gemma4_text."""
    return re.sub(r"[-_.]", "", re.sub(r"_text$|For[A-Z]\w*$", "", str(name))).lower()


def by_key(table: dict[str, _Entry]) -> dict[str, _Entry]:
    """Of a table whose keys each list several models."""
    return {_key(name): entry for names, entry in table.items() for name in names.split()}


_BY_KEY = by_key(_TABLE)


def model_types(contents: Contents) -> list[str]:
    """Innermost first."""
    return [str(level.get("model_type")) for level in text_levels(contents.config)]


def by_name(model_type: str) -> Architecture:
    return _BY_KEY.get(_key(model_type), UNKNOWN)


def entries_for(contents: Contents, entries: dict[str, _Entry]) -> list[_Entry]:
    """Those that `by_key` has for the model's names, innermost first."""
    classes = contents.config.get("architectures")
    names = model_types(contents) + (classes if isinstance(classes, list) else [])
    return [entries[key] for key in map(_key, names) if key in entries]


def model_name(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.source} (model_type or architecture {setting(checkpoint.contents.config, 'model_type')!r})"


def of_layer(value: Any, layer: int) -> Any:
    """A config may give a setting as a list, with an entry for each layer."""
    return (value[layer] if layer < len(value) else None) if isinstance(value, list) else value


def identify(contents: Contents, layer_tensors: Iterable[str]) -> Architecture:
    """An unknown model with gpt-oss's tensors is taken for a descendant of it."""
    if known := entries_for(contents, _BY_KEY):
        return next((each for each in known if each != Architecture()), known[0])  # Kimi K3 wraps a plain model

    suffixes = {re.split(r"[._]", name)[-1] for name in layer_tensors}
    clamped_with_biases = "bias" in suffixes and setting(contents.config, "swiglu_limit")
    if ("blocks" in suffixes or clamped_with_biases) and stated_activation(contents, UNKNOWN) in (None, "silu"):
        return GPT_OSS._replace(known=False, biased="bias" in suffixes)
    return UNKNOWN


def ffn_config(contents: Contents) -> dict[str, Any]:
    """Where DBRX describes its experts."""
    stated = contents.config.get("ffn_config")
    return stated if isinstance(stated, dict) else {}


def stated_activation(contents: Contents, architecture: Architecture) -> str | None:
    """Under Tetrad's name, if the config has one that the model follows."""
    stated = setting(contents.config, *architecture.activation_keys)
    if isinstance(of_dbrx := ffn_config(contents).get("ffn_act_fn"), dict):
        stated = of_dbrx.get("name")
    return _ACTIVATION_NAMES.get(str(stated), str(stated)) if stated else None


def needs_gate(contents: Contents, architecture: Architecture) -> bool:
    return (stated_activation(contents, architecture) or architecture.activation) != "relu2"
