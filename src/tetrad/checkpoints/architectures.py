"""Where a model keeps its routed experts, and what its config says about them. It goes by the tensors present."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tetrad.checkpoints.readers.module import Module, Settings
from tetrad.checkpoints.storage.checkpoint import Checkpoint, setting
from tetrad.specs.activations import ALIASES

_PROJECTIONS = {
    **dict.fromkeys(["gate_up_proj", "input_linear", "ffn_gate_up_exps"], "gate_up"),
    **dict.fromkeys(["gate_proj", "w1", "ffn_gate_exps"], "gate"),
    **dict.fromkeys(["up_proj", "w3", "ffn_up_exps"], "up"),
    **dict.fromkeys(["down_proj", "w2", "output_linear", "ffn_down_exps"], "down"),
}
# Without an expert's number, a tensor stacks all experts.
_EXPERT_TENSOR = re.compile(
    r"(?P<prefix>(?:.+\.)?(?:layers|blocks|blk)\.(?P<layer>\d+)\."
    r"(?:(?:.+\.)?experts\.(?:(?P<expert>\d+)\.)?|block_sparse_moe\.(?=\w+_linear)|(?=ffn_\w+_exps))"
    rf"(?P<projection>{'|'.join(_PROJECTIONS)}))(?:[._].+)?"
)
_ACTIVATION_NAMES = {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_CONSTANTS = {
    "gpt_oss_swiglu": {"alpha": "swiglu_alpha", "beta": "swiglu_beta"},
    "situ": {"alpha": "activation_situ_beta", "beta": "activation_situ_linear_beta"},
}


class Found(NamedTuple):
    layer: int
    projection: str
    expert: int | None
    prefix: str
    name: str


def _is(checkpoint: Checkpoint, model_type: str) -> bool:
    return model_type in (checkpoint.config.get("model_type"), setting(checkpoint.config, "model_type"))


def _activation(checkpoint: Checkpoint) -> Any:
    if _is(checkpoint, "gpt_oss"):  # its config says "silu"
        return "gpt_oss_swiglu"
    name = setting(checkpoint.config, "mlp_hidden_act", "hidden_act", "hidden_activation")
    return _ACTIVATION_NAMES.get(str(name), name) or ("situ" if _is(checkpoint, "kimi_k3") else "silu")


def activation_options(checkpoint: Checkpoint, layer: int, chosen: str | None) -> dict[str, Any]:
    """The model's own, or the `chosen` one with those of the model's constants that it takes."""

    def constant(key: str) -> Any:
        value = setting(checkpoint.config, key)
        return (value[layer] if layer < len(value) else None) if isinstance(value, list) else value

    if chosen is None and constant("swiglu_limits"):
        raise ValueError(
            f"layer {layer} of {checkpoint.source} clamps after its SiLU (swiglu_limits), which Tetrad does not. "
            f"To clamp before it, which differs slightly, pass activation='silu', limit={constant('swiglu_limits')}"
        )
    name = _activation(checkpoint) if chosen is None else chosen
    constants = {option: constant(key) for option, key in _CONSTANTS.get(ALIASES.get(str(name), str(name)), {}).items()}
    return {"activation": name, "limit": constant("swiglu_limit") or None, **constants}


def search(checkpoint: Checkpoint) -> Iterator[Found]:
    for match in map(_EXPERT_TENSOR.fullmatch, checkpoint.names):
        if match and "mtp" not in match["prefix"].split("."):  # a multi-token prediction head numbers its own layers
            expert = int(match["expert"]) if match["expert"] else None
            yield Found(int(match["layer"]), _PROJECTIONS[match["projection"]], expert, match["prefix"], match[0])


def expert_layers(checkpoint: Checkpoint) -> list[int]:
    if layers := sorted({found.layer for found in search(checkpoint)}):
        return layers
    raise ValueError(
        f"{checkpoint.source} has no routed experts: no tensor is named like layers.L.mlp.experts.E.up_proj"
    )


def find_layer(checkpoint: Checkpoint, layer: int) -> dict[str, list[Module]]:
    """Each expert's "gate", if it has one, "up" and "down"."""
    prefixes: dict[str, dict[int | None, str]] = {}
    counts = [setting(checkpoint.config, "n_routed_experts", "num_experts", "num_local_experts")]
    for found in search(checkpoint):
        if found.layer == layer:
            other = prefixes.setdefault(found.projection, {}).setdefault(found.expert, found.prefix)
            if other != found.prefix:
                raise ValueError(f"layer {layer} is ambiguous: there is both {other} and {found.prefix}")
            counts += checkpoint.shape(found.name)[:1] if found.expert is None else [found.expert + 1]
    if not prefixes:
        layers = expert_layers(checkpoint)
        dense = any(re.search(rf"(^|\.)(layers|blocks|blk)\.{layer}\.", name) for name in checkpoint.names)
        listed = f"{layers[0]} to {layers[-1]}" if len(layers) == layers[-1] - layers[0] + 1 > 2 else str(layers)
        raise ValueError(f"layer {layer} {'is a dense layer' if dense else 'does not exist'}; expert layers: {listed}")
    count = max(1, *(count for count in counts if isinstance(count, int)))
    settings, transposed = Settings(checkpoint), _is_transposed(checkpoint, prefixes)

    def module(projection: str, expert: int) -> Module:
        for stored, half in (projection, None), ("gate_up", {"gate": 0, "up": 1}.get(projection)):
            for key, index in (expert, None), (None, expert):
                if (prefix := prefixes.get(stored, {}).get(key)) and (stored == projection or half is not None):
                    interleaved = _is(checkpoint, "gpt_oss") or f"{prefix}_blocks" in checkpoint.names
                    return Module(checkpoint, settings, prefix, index, half, interleaved, transposed)
        known = next(iter(prefixes.get(projection, next(iter(prefixes.values()))).values()))
        like = re.sub(r"experts\.\d+\.", f"experts.{expert}.", known)
        raise ValueError(
            f"layer {layer} of {checkpoint.source} has no {projection} projection for expert {expert} of {count}, "
            f"in tensors like {like}; a shard may be missing, so fetch the checkpoint again"
        )

    gated = "gate" in prefixes or "gate_up" in prefixes or _activation(checkpoint) != "relu2"
    names = ("gate", "up", "down") if gated else ("up", "down")
    return {name: [module(name, expert) for expert in range(count)] for name in names}


def _is_transposed(checkpoint: Checkpoint, prefixes: dict[str, dict[int | None, str]]) -> bool:
    """Some models stack gate_up as [E, H, 2 * I] and down as [E, I, H]. ModelOpt halves the H and the I."""
    names = [prefixes.get(projection, {}).get(None) for projection in ("gate_up", "down")]
    first, second = (checkpoint.shape(name)[1:] if name and name in checkpoint.names else [] for name in names)
    return len(second) == 2 and any(first == [second[1] / packed, 2 * packed * second[0]] for packed in (1, 2))
