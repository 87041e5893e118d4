"""Where a model keeps its routed experts, and what its config says about them. It goes by the tensors present."""

import re
from dataclasses import dataclass
from typing import Any

from tetrad.checkpoints.files import Checkpoint

_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
_EXPERT_TENSOR = re.compile(
    rf"(?P<module>(?:.+\.)?(?:layers|blocks)\.(?P<layer>\d+)\.(?:.+\.)?experts\.(?P<expert>\d+)"
    rf"\.(?P<projection>{'|'.join(_PROJECTIONS)}))\.\w+"
)


@dataclass(frozen=True)
class Layer:
    num_experts: int
    modules: dict[str, list[str]]  # "gate", "up" or "down" -> each expert's tensor names, less their last part


def setting(checkpoint: Checkpoint, *names: str) -> Any:
    """The first of these settings that exists. Multimodal models nest them in text_config."""
    for config in checkpoint.config.get("text_config"), checkpoint.config:
        for name in names:
            if isinstance(config, dict) and config.get(name) is not None:
                return config[name]
    return None


def activation_options(checkpoint: Checkpoint) -> dict[str, Any]:
    name = "gpt_oss_swiglu" if setting(checkpoint, "model_type") == "gpt_oss" else setting(checkpoint, "hidden_act")
    return {"activation": name or "silu", "limit": setting(checkpoint, "swiglu_limit") or None}


def _matches(checkpoint: Checkpoint) -> list[re.Match[str]]:
    found = map(_EXPERT_TENSOR.fullmatch, checkpoint.shard_of)
    # A multi-token prediction head numbers its own layers from 0.
    return [match for match in found if match and "mtp" not in match["module"].split(".")]


def expert_layers(checkpoint: Checkpoint) -> list[int]:
    if layers := sorted({int(match["layer"]) for match in _matches(checkpoint)}):
        return layers
    raise ValueError(
        f"{checkpoint.source} has no routed experts: no tensor is named like layers.L.mlp.experts.E.up_proj"
    )


def find_layer(checkpoint: Checkpoint, layer: int) -> Layer:
    found: dict[str, dict[int, str]] = {}
    for match in _matches(checkpoint):
        if int(match["layer"]) == layer:
            modules = found.setdefault(_PROJECTIONS[match["projection"]], {})
            if (other := modules.setdefault(int(match["expert"]), match["module"])) != match["module"]:
                raise ValueError(f"layer {layer} is ambiguous: there is both {other} and {match['module']}")
    if not found:
        layers = expert_layers(checkpoint)
        dense = any(re.search(rf"(^|\.)(layers|blocks)\.{layer}\.", name) for name in checkpoint.shard_of)
        listed = f"{layers[0]} to {layers[-1]}" if len(layers) == layers[-1] - layers[0] + 1 > 2 else str(layers)
        raise ValueError(f"layer {layer} {'is a dense layer' if dense else 'does not exist'}; expert layers: {listed}")

    count = 1 + max(max(modules) for modules in found.values())
    stated = setting(checkpoint, "n_routed_experts", "num_experts", "num_local_experts")
    count = max(count, stated) if isinstance(stated, int) else count
    for projection in "gate", "up", "down":
        missing = next((expert for expert in range(count) if expert not in found.get(projection, {})), None)
        if missing is not None:
            raise ValueError(
                f"layer {layer} of {checkpoint.source} has no {projection} projection for expert {missing} of "
                f"{count}; a shard may be missing"
            )
    return Layer(count, {name: [modules[expert] for expert in range(count)] for name, modules in found.items()})
