"""Where a checkpoint keeps a block's router and shared expert. Each tensor of the block must have a part in it."""

import re
from typing import NamedTuple

from tetrad.checkpoints import names, routers
from tetrad.checkpoints.readers.module import DAMAGED, Module
from tetrad.checkpoints.storage.checkpoint import Checkpoint, setting
from tetrad.specs import checks

_BLOCK = re.compile(r"(?P<block>(?P<layer>.*?\b(?:layers|blocks|blk)\.\d+\.).*?)(?:experts\.|\w+$)")
_PROJECTION = "|".join(names.PROJECTIONS)
# These match a name from the block's prefix on. GGUF has no such prefix, and a few models keep the shared expert
# outside it, so those match from the layer's prefix on.
_SELECTION_BIAS = re.compile(r"(\w+\.)*(e_score_correction_bias|expert_bias|router_bias)|exp_probs_b\.bias")
_ROUTER = re.compile(r"(?P<module>(?:gate|router)(?:\.(?:layer|wg|gate))?|ffn_gate_inp)\.(?P<suffix>\w+)")
_SHARED = re.compile(
    rf"(?P<module>(?:shared_experts?|shared_mlp|share_expert)\.(?P<own>{_PROJECTION})|ffn_(?P<role>gate|up|down)_shexp)\..+"
)
_WEIGHTING = re.compile(r"(?P<module>shared_expert_gate|ffn_gate_inp_shexp)\..+")
_OF_A_GGUF_BLOCK = re.compile(r"ffn_(?!norm\.)|exp_probs")
_OF_A_MATRIX = re.compile(r"q?weight\w*|qzeros|scales?|g_idx|input_(global_)?scale")
_SHARED_COUNTS = "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "expert_shared_count"


class BlockNames(NamedTuple):
    style: routers.Style
    router: Module
    vectors: dict[str, str]  # the tensors of `Router`'s bias and selection_bias
    shared: dict[str, Module]  # the shared expert's gate, up and down, as far as there are any
    weighting: Module | None  # of the shared expert


def of_layer(checkpoint: Checkpoint, layer: int) -> BlockNames:
    checks.integer("layer", layer, 0, 1 << 30)
    in_layer = names.of_layer(checkpoint, layer)
    prefixes = _BLOCK.match(in_layer.tensors[0].prefix)
    assert prefixes is not None
    style = routers.style_of(checkpoint, layer, is_gguf=prefixes["layer"].startswith("blk."))
    parts = _parts(_block_tensors(in_layer.rest, prefixes["layer"], prefixes["block"]), style)

    if "gate_up" in parts:
        shared = {role: Module(checkpoint, parts["gate_up"], half=half) for half, role in enumerate(("gate", "up"))}
    else:
        shared = {role: Module(checkpoint, parts[role]) for role in ("gate", "up") if role in parts}
    shared |= {"down": Module(checkpoint, parts["down"])} if "down" in parts else {}
    has_shared = bool(shared or style.weighted_shared or setting(checkpoint.contents.config, *_SHARED_COUNTS))
    is_gated = any(each.projection.startswith("gate") for each in in_layer.tensors)
    needed = {"router": True, "bias": style.bias, "selection_bias": style.selection_bias}
    needed |= {
        "up": has_shared,
        "down": has_shared,
        "gate": has_shared and is_gated,
        "weighting": style.weighted_shared,
    }
    for part in (part for part, is_needed in needed.items() if is_needed and part not in parts | shared):
        whose = "the block's" if part == "router" else "the router's" if "bias" in part else "the shared expert's"
        raise ValueError(f"{checkpoint.source} lacks {whose} {part} in {prefixes['block'][:-1]}; {DAMAGED}")
    if shared and setting(checkpoint.contents.config, "shared_expert_combination_strategy") not in (None, "sum"):
        routers.refuse(checkpoint, "has a shared_expert_combination_strategy other than the sum, which `MoE` computes")

    return BlockNames(
        style,
        Module(checkpoint, parts["router"]),
        {option: parts[option] for option in ("bias", "selection_bias") if option in parts},
        shared,
        Module(checkpoint, parts["weighting"]) if "weighting" in parts else None,
    )


def _block_tensors(tensors: list[str], layer: str, block: str) -> list[tuple[str, str]]:
    """Each as a prefix and the rest of its name."""
    found = []
    for name in tensors:
        if name.startswith(block) and (block != layer or _OF_A_GGUF_BLOCK.match(name, len(block))):
            found.append((block, name.removeprefix(block)))
        elif name.startswith(layer) and _SHARED.fullmatch(name, len(layer)):
            found.append((layer, name.removeprefix(layer)))
    return found


def _parts(tensors: list[tuple[str, str]], style: routers.Style) -> dict[str, str]:
    """The name of each vector, and the prefix of each matrix."""
    parts: dict[str, str] = {}
    for prefix, rest in tensors:
        part, name = _part_of(rest, style)
        if part is None:
            raise ValueError(f"{prefix}{rest} is a part of the block that `MoE` does not have; {routers.WAY_OUT}")
        if parts.setdefault(part, prefix + name) != prefix + name:
            raise ValueError(f"the block is ambiguous: there is both {parts[part]} and {prefix}{name}")
    return parts


def _part_of(name: str, style: routers.Style) -> tuple[str | None, str]:
    router = _ROUTER.fullmatch(name)
    is_routers_bias = router is not None and router["suffix"] == "bias"
    if style.selection_bias and (is_routers_bias or _SELECTION_BIAS.fullmatch(name)):  # DeepSeek-V4 calls it gate.bias
        return "selection_bias", name
    if style.bias and is_routers_bias:
        return "bias", name
    if router and _OF_A_MATRIX.fullmatch(router["suffix"]):
        return "router", router["module"]
    if shared := _SHARED.fullmatch(name):
        return shared["role"] or names.PROJECTIONS[shared["own"]], shared["module"]
    if style.weighted_shared and (weighting := _WEIGHTING.fullmatch(name)):
        return "weighting", weighting["module"]
    return None, name
