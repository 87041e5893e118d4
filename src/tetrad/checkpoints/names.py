"""Where a checkpoint keeps a layer's routed experts. It goes by the names of the tensors present."""

import functools
import re
from collections import defaultdict
from typing import NamedTuple

from tetrad.checkpoints import architectures
from tetrad.checkpoints.readers.module import Module
from tetrad.checkpoints.storage.checkpoint import REMEMBERED_CHECKPOINTS, Checkpoint, Contents, setting
from tetrad.specs.limits import MAX_LAYERS, MAX_MODEL_EXPERTS, MAX_NAME_LENGTH

PROJECTIONS = {
    **dict.fromkeys(["gate_up_proj", "input_linear", "ffn_gate_up_exps"], "gate_up"),
    **dict.fromkeys(["gate_proj", "w1", "ffn_gate_exps"], "gate"),
    **dict.fromkeys(["up_proj", "w3", "v1", "ffn_up_exps"], "up"),
    **dict.fromkeys(["down_proj", "w2", "output_linear", "ffn_down_exps"], "down"),
}
_IN_LAYER = r"(?:.+\.)?(?:layers|blocks|blk)\.(?P<layer>\d+)\."
# Without an expert's number, a tensor stacks all experts.
_EXPERT_TENSOR = re.compile(
    rf"(?P<prefix>{_IN_LAYER}"
    r"(?:(?:.+\.)?experts\.(?:(?:mlp_experts\.)?(?P<expert>\d+)\.)?"
    r"|block_sparse_moe\.(?=\w+_linear)|moe\.(?=\w+_proj)|(?=ffn_\w+_exps))"
    rf"(?P<projection>{'|'.join(PROJECTIONS)}))(?:[._].+)?"
)
# Stacks whose names mean that only in one model
_OWN_STACKS = architectures.by_key(
    {
        "aria": {"mlp.experts.fc1": "gate_up", "mlp.experts.fc2": "down"},
        "dbrx": {"ffn.experts.mlp.w1": "gate", "ffn.experts.mlp.v1": "up", "ffn.experts.mlp.w2": "down"},
        "inkling inkling2 inkling2_loop": {"mlp.experts.w13": "gate_up"},
        "jetmoe": {"mlp.input_linear": "gate_up", "mlp.output_linear": "down"},
    }
)
_ALTERNATING_STACK = ".w13"
_IN_ROW_BLOCKS = re.compile(r".*\.ffn\.experts\.mlp\.\w+")  # DBRX's stacks, of which down's is transposed
_WHY_NOT_READ = architectures.by_key(
    {
        "ergo": "normalizes each expert's result, which `Experts` cannot; use from_pretrained",
        "nllb_moe switch_transformers": "is an encoder-decoder whose experts use a plain ReLU, which Tetrad lacks",
    }
)
_NORM_OR_LEARNED_ACTIVATION = re.compile(rf"{_IN_LAYER}(?:.+\.)?experts\.(?:\d+\.)?(?:\w*norm|act_fn|activation).*")
_EXPERT_COUNTS = "n_routed_experts", "num_experts", "num_local_experts"


class Found(NamedTuple):
    projection: str
    expert: int | None
    prefix: str
    name: str


class LayerNames(NamedTuple):
    tensors: list[Found]  # of the projections
    others: list[str]  # that take part in an expert's formula
    rest: list[str]


_Prefixes = dict[str, dict[int | None, str]]  # by projection and expert


@functools.lru_cache(REMEMBERED_CHECKPOINTS)
def by_layer(contents: Contents) -> dict[int, LayerNames]:
    layers: defaultdict[int, LayerNames] = defaultdict(lambda: LayerNames([], [], []))
    own_stacks = next(iter(architectures.entries_for(contents, _OWN_STACKS)), {})
    for name in contents.names:
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(f"the name of the tensor {name[:80]}... is over the limit of {MAX_NAME_LENGTH} characters")
        if "mtp" in name.split("."):  # a multi-token prediction head numbers its own layers
            continue
        if (match := _EXPERT_TENSOR.fullmatch(name)) and ".self_attention." not in name:  # JetMoE's has experts too
            expert = int(match["expert"]) if match["expert"] else None
            found = Found(PROJECTIONS[match["projection"]], expert, match["prefix"], name)
            layers[int(match["layer"])].tensors.append(found)
        elif match := _NORM_OR_LEARNED_ACTIVATION.fullmatch(name):
            layers[int(match["layer"])].others.append(name)
        elif match := re.match(_IN_LAYER, name):
            in_layer, own = layers[int(match["layer"])], name[match.end() :]
            if stack := next((each for each in own_stacks if f"{own}.".startswith((f"{each}.", f"{each}_"))), None):
                in_layer.tensors.append(Found(own_stacks[stack], None, match[0] + stack, name))
            else:
                in_layer.rest.append(name)
    return {layer: names for layer, names in sorted(layers.items()) if names.tensors}


@functools.lru_cache(REMEMBERED_CHECKPOINTS)
def has_experts_with_and_without_scales(contents: Contents) -> bool:
    every = [found for layer in by_layer(contents).values() for found in layer.tensors]
    scaled = {found.prefix for found in every if "scale" in found.name.removeprefix(found.prefix)}
    return bool(scaled) and any(found.prefix not in scaled for found in every)


def expert_layers(checkpoint: Checkpoint) -> list[int]:
    if layers := list(by_layer(checkpoint.contents)):
        return layers
    for cause in architectures.entries_for(checkpoint.contents, _WHY_NOT_READ):
        raise ValueError(f"{architectures.model_name(checkpoint)} {cause}")
    raise ValueError(
        f"{checkpoint.source} has no routed experts: no tensor is named like layers.L.mlp.experts.E.up_proj"
    )


def of_layer(checkpoint: Checkpoint, layer: int) -> LayerNames:
    if (found := by_layer(checkpoint.contents).get(layer)) is not None:
        return found
    layers = expert_layers(checkpoint)
    dense = any(re.search(rf"(^|\.)(layers|blocks|blk)\.{layer}\.", name) for name in checkpoint.contents.names)
    listed = f"{layers[0]} to {layers[-1]}" if len(layers) == layers[-1] - layers[0] + 1 > 2 else str(layers)
    raise ValueError(f"layer {layer} {'is a dense layer' if dense else 'does not exist'}; expert layers: {listed}")


def check_claims(checkpoint: Checkpoint) -> None:
    """Before anything is built for each expert or layer that the config claims."""
    limits = dict.fromkeys(_EXPERT_COUNTS, MAX_MODEL_EXPERTS) | {"num_hidden_layers": MAX_LAYERS}
    for key, limit in limits.items():
        if isinstance(claim := setting(checkpoint.contents.config, key), int) and claim > limit:
            raise ValueError(f"{checkpoint.source} claims that {key} is {claim}; the limit is {limit}")


def find_projections(
    checkpoint: Checkpoint,
    layer: int,
    tensors: list[Found],
    architecture: architectures.Architecture,
    needs_gate: bool | None = None,
) -> dict[str, list[Module]]:
    """Each expert's "gate", if it has one, "up" and "down". By default the architecture says if it must have one."""
    prefixes: _Prefixes = {}
    for found in tensors:
        other = prefixes.setdefault(found.projection, {}).setdefault(found.expert, found.prefix)
        if other != found.prefix:
            raise ValueError(f"layer {layer} is ambiguous: there is both {other} and {found.prefix}")
    count, transposed = _count_experts(checkpoint, tensors), _is_transposed(checkpoint, prefixes)

    def module(projection: str, expert: int) -> Module:
        for stored, half in (projection, None), ("gate_up", {"gate": 0, "up": 1}.get(projection)):
            for key, index in (expert, None), (None, expert):
                if (prefix := prefixes.get(stored, {}).get(key)) and (stored == projection or half is not None):
                    if _IN_ROW_BLOCKS.fullmatch(prefix):
                        return Module(checkpoint, prefix, index, transposed=projection == "down", row_blocks=count)
                    alternate = architecture.interleaved or prefix.endswith(_ALTERNATING_STACK)
                    alternate |= f"{prefix}_blocks" in checkpoint.contents.names
                    return Module(checkpoint, prefix, index, half, alternate, transposed)
        known = next(iter(prefixes.get(projection, next(iter(prefixes.values()))).values()))
        like = re.sub(r"experts\.\d+\.", f"experts.{expert}.", known)
        raise ValueError(
            f"layer {layer} of {checkpoint.source} has no {projection} projection for expert {expert} of {count}, "
            f"in tensors like {like}; a shard may be missing, so fetch the checkpoint again"
        )

    if needs_gate is None:
        needs_gate = architectures.needs_gate(checkpoint.contents, architecture)
    gated = "gate" in prefixes or "gate_up" in prefixes or needs_gate
    roles = ("gate", "up", "down") if gated else ("up", "down")
    return {role: [module(role, expert) for expert in range(count)] for role in roles}


def _count_experts(checkpoint: Checkpoint, tensors: list[Found]) -> int:
    """The most that the config or any tensor shows."""
    check_claims(checkpoint)
    stated = setting(checkpoint.contents.config, *_EXPERT_COUNTS)
    count = max(stated, 1) if isinstance(stated, int) else 1
    for found in tensors:
        if _IN_ROW_BLOCKS.fullmatch(found.prefix):
            shown = [_dbrx_experts(checkpoint)]
        else:
            shown = checkpoint.shape(found.name)[:1] if found.expert is None else [found.expert + 1]
        if (count := max([count, *shown])) > MAX_MODEL_EXPERTS:
            raise ValueError(f"{found.name} makes its layer {count} experts; the limit is {MAX_MODEL_EXPERTS}")
    return count


def _dbrx_experts(checkpoint: Checkpoint) -> int:
    stated = architectures.ffn_config(checkpoint.contents).get("moe_num_experts")
    if not isinstance(stated, int) or stated < 1:
        raise ValueError(f"the config of {checkpoint.source} must state ffn_config.moe_num_experts, got {stated!r}")
    return stated


def _is_transposed(checkpoint: Checkpoint, prefixes: _Prefixes) -> bool:
    """Some models stack gate_up as [E, H, 2 * I] and down as [E, I, H]. ModelOpt halves the H and the I."""
    stacks = [prefixes.get(projection, {}).get(None) for projection in ("gate_up", "down")]
    stacks = [name and Module(checkpoint, name).name("weight") for name in stacks]
    first, second = (
        checkpoint.shape(name)[1:] if name and name in checkpoint.contents.names else [] for name in stacks
    )
    return len(second) == 2 and any(first == [second[1] / packed, 2 * packed * second[0]] for packed in (1, 2))
