"""The quantization_config that tells a loader which of a checkpoint's matrices are quantized, and how."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tetrad.checkpoints.writer.matrices import Kind

GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}

_IN_EXPERTS = re.compile(r"(.*\.experts)\.")
_AFTER_LAYER = re.compile(r"\.\d+(\..+)")


def compressed_tensors(kinds: dict[str, Kind], plain_names: Iterable[str]) -> dict[str, Any]:
    """`kinds` is by module. `plain_names` are the checkpoint's other tensors.

    Servers rename a model's first levels and an expert's projections, and raise for a linear layer that is neither
    targeted nor ignored. So one pattern ignores all that does not end as some quantized module does.
    """
    endings = "|".join(sorted({_ending(module) for module in kinds}))
    plain_modules = (name.rpartition(".")[0] if name.endswith(".weight") else name for name in plain_names)
    quantized = {_target(module) for module in kinds}
    ending = re.compile(endings)
    exceptions = {_target(each) for each in plain_modules if _IN_EXPERTS.match(each) or ending.match(each)}
    ignore = [f"re:(?!{endings}).*", *sorted(exceptions - quantized)]

    kinds_of_target: defaultdict[str, set[Kind]] = defaultdict(set)
    for module, kind in kinds.items():
        kinds_of_target[_target(module)].add(kind)
    targets: defaultdict[Kind, set[str]] = defaultdict(set)
    for module, kind in kinds.items():
        targets[kind].add(_target(module) if len(kinds_of_target[_target(module)]) == 1 else _own_projections(module))
    groups = [kind.config_group(["Linear"] if len(targets) == 1 else sorted(own)) for kind, own in targets.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
    }


def _ending(module: str) -> str:
    """A pattern for it and its like in every layer."""
    if _IN_EXPERTS.match(module):
        return r".*\.experts\.\d+\."
    in_layer = _AFTER_LAYER.search(module)
    return f".*{re.escape(in_layer[1] if in_layer else module)}$"


def _own_projections(module: str) -> str:
    """In all the experts of its layer, where down has another format than gate and up."""
    experts, _, projection = module.rsplit(".", 2)
    return rf"re:{re.escape(experts)}\.\d+\.{re.escape(projection)}$"


def _target(module: str) -> str:
    """It alone, or with it all the experts of its layer."""
    experts = _IN_EXPERTS.match(module)
    return rf"re:{re.escape(experts[1])}\..*" if experts else module
