"""From a model's architecture and config to the activation and constants of one of its layers."""

import re
import warnings
from typing import Any

from tetrad.checkpoints import architectures
from tetrad.checkpoints.architectures import Architecture, model_name, of_layer
from tetrad.checkpoints.storage.checkpoint import Checkpoint, setting, text_levels
from tetrad.specs.activations import ALIASES, FORMULAS

# The config's keys for each formula's own constants
_CONSTANTS: dict[str, dict[str, tuple[str, ...]]] = {
    "gpt_oss_swiglu": {"alpha": ("swiglu_alpha",), "beta": ("swiglu_beta",)},
    "situ": {
        "alpha": ("activation_situ_beta", "mlp_gate_softcap"),
        "beta": ("activation_situ_linear_beta", "mlp_up_softcap"),
    },
}
_GGUF_CLAMP = "swiglu_clamp_exp"
_CLAMPS_AFTER_SILU = "swiglu_limits", "expert_swiglu_limit_list", _GGUF_CLAMP
# Keys whose numbers, and then whose flags, say that something is capped or normalized within an expert
_FORMULA_NUMBER = re.compile(
    r"swiglu|geglu|(^|_)(mlp|moe|ffn|experts?|act|activation|gate|up)_(\w+_)?(soft_?cap|clamp|clip)"
    r"|(^|_)(act|activation|glu)_(limit|sparsity)"
)
_FORMULA_FLAG = re.compile(r"post_expert_norm$|expert_(output|post)_norm$|clamp\w*_swiglu|swiglu_clamp")
_ABOUT_OTHER_PARTS = re.compile(r"shared?_|_shared|shexp|dense|router|logit|attn|attention|vision|audio|mamba|kda")
_WITHOUT_EFFECT = {"swiglu_alpha": 1}  # in a plain SwiGLU, besides 0
_TO_CHOOSE = "To choose the formula yourself, pass activation="


def activation_options(
    checkpoint: Checkpoint, architecture: Architecture, layer: int, chosen: str | None
) -> dict[str, Any]:
    """Arguments of `Experts`: the model's own activation or the `chosen` one, with the model's constants for it."""
    config, model = checkpoint.contents.config, model_name(checkpoint)
    if architecture.lacks:
        raise ValueError(f"the experts of {model} {architecture.lacks}, which `Experts` cannot; use from_pretrained")
    if architecture.caveat:
        _warn(f"{model} {architecture.caveat}.")
    stated = architectures.stated_activation(checkpoint.contents, architecture)
    own = stated or architecture.activation
    name = own if chosen is None else ALIASES.get(str(chosen), str(chosen))

    keys = {"limit": ("swiglu_limit", *[_GGUF_CLAMP] * architecture.clamps_before_silu), **_CONSTANTS.get(name, {})}
    defaults = architecture.defaults if name == own else {}
    constants = {}
    for option, spellings in keys.items():
        value = setting(config, *spellings)
        constants[option] = defaults.get(option) if value is None else of_layer(value, layer)
    constants["limit"] = constants["limit"] or None
    if chosen is None:
        if name not in FORMULAS:
            raise ValueError(f"the experts of {model} use the activation {name!r}, which Tetrad lacks. {_TO_CHOOSE}")
        _refuse_unapplied(checkpoint, layer, {key for spellings in keys.values() for key in spellings})
        _warn_of_guesses(model, architecture, stated, name, constants)
    return {"activation": name if chosen is None else chosen, **constants}


def _refuse_unapplied(checkpoint: Checkpoint, layer: int, applied: set[str]) -> None:
    for level in text_levels(checkpoint.contents.config):
        for key in level.keys() - applied:
            value = of_layer(level[key], layer)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            pattern = _FORMULA_NUMBER if is_number else _FORMULA_FLAG
            if not value or value == _WITHOUT_EFFECT.get(key) or not pattern.search(key):
                continue
            if key in _CLAMPS_AFTER_SILU:
                raise ValueError(
                    f"layer {layer} of {checkpoint.source} clamps after its SiLU ({key}), which Tetrad does not. "
                    f"To clamp before it, which differs slightly, pass activation='silu', limit={value}"
                )
            if not _ABOUT_OTHER_PARTS.search(key):
                raise ValueError(
                    f"{model_name(checkpoint)} sets {key} to {value!r} for layer {layer}, which changes what its "
                    f"experts compute in a way that Tetrad does not know. {_TO_CHOOSE}"
                )


def _warn_of_guesses(
    model: str, architecture: Architecture, stated: str | None, name: str, constants: dict[str, Any]
) -> None:
    limit = constants["limit"]
    if not architecture.known and (stated is None or (name == "silu" and limit)):
        clamp = f", after a clamp at {limit}" if limit else ""
        _warn(f"Tetrad does not know {model}, and assumes the activation {name!r}{clamp}. {_TO_CHOOSE}.")
    if name == "situ" and None in (constants["alpha"], constants["beta"]):
        usual, keys = FORMULAS[name], " and ".join(spellings[0] for spellings in _CONSTANTS[name].values())
        _warn(
            f"{model} does not state both constants of 'situ'. Tetrad assumes {usual.alpha} for a missing alpha and "
            f"{usual.beta} for a missing beta. To settle them, add {keys} to its config."
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
