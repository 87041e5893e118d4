"""Loading one expert layer, or one rank's share of it, from a checkpoint."""

import os
import warnings
from typing import Any

import torch

from tetrad.api.experts import Experts
from tetrad.checkpoints import architectures, formula, names, shares
from tetrad.checkpoints.readers import methods, projections
from tetrad.checkpoints.readers.module import DAMAGED, Module
from tetrad.checkpoints.storage import Checkpoint, open_checkpoint
from tetrad.formats.rounding import Rounding
from tetrad.specs import activations, checks
from tetrad.specs.chips import default_device
from tetrad.specs.dtypes import check_dtype

# For each option that the loader may find, what asks for none of it.
_NONE_OF_IT = {
    "limit": "limit=math.inf",
    **{name: f"the {name} that you want" for name in ("alpha", "beta", "input_columns")},
    **{name: f"zeros as {name}" for name in ("gate_bias", "up_bias", "down_bias")},
    "expert_map": "expert_map=torch.arange(local_experts, dtype=torch.int32), for local ids",
    "gate": "the weights to Experts yourself",
}


def load_experts(
    source: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    ep: tuple[int, int] = (0, 1),
    tp: tuple[int, int] = (0, 1),
    quantize: str | None = None,
    group_size: int | None = None,
    search: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> Experts:
    """The routed experts of one layer of a checkpoint, with exactly the values that its format means.

    Args:
        source: a folder, a safetensors or GGUF file, or a Hugging Face Hub id, to which a GGUF file's name may be
            added. Only the tensors that this layer and rank need are read.
        layer: the layer's number in the model.
        device: by default the current GPU, or else the CPU.
        dtype: the one type of activations to accept. By default, both torch.bfloat16 and torch.float16.
        ep: (rank, size). The module holds this rank's run of experts, and takes global ids.
        tp: (rank, size). The module holds this rank's groups of the intermediate features.
        quantize, group_size, search: for experts that are not quantized, the arguments of `tetrad.quantize`.
        revision, token: for a hub id, the branch, tag or commit, and the access token. False sends none.
        options: passed to `Experts`. The activation, biases and expert_map default to the model's and the rank's own.
            None erases one of those, with a warning.

    With `ep` or `tp`, the ranks' outputs sum to the whole layer's.
    """
    check_dtype(dtype)
    device = default_device() if device is None else torch.device(device)
    rounding = Rounding.asked_for(quantize, group_size, search)
    checkpoint = checked_checkpoint(source, revision, token)
    arguments = read_layer(checkpoint, layer, ep, tp, rounding, options.pop("activation", None))
    warn_of_erased(arguments, options)
    return Experts(**{**arguments, **options}, device=device, dtype=dtype)


def checked_checkpoint(source: str | os.PathLike[str], revision: str | None, token: str | bool | None) -> Checkpoint:
    checks.instance("revision", revision, str | None)
    checks.instance("token", token, str | bool | None)
    return open_checkpoint(source, revision=revision, token=token)


def read_layer(
    checkpoint: Checkpoint,
    layer: int,
    ep: tuple[int, int] = (0, 1),
    tp: tuple[int, int] = (0, 1),
    rounding: Rounding | None = None,
    activation: str | None = None,
) -> dict[str, Any]:
    """The arguments of `Experts`, on the CPU."""
    checks.integer("layer", layer, 0, 1 << 30)
    shares.check_split("ep", ep)
    shares.check_split("tp", tp)
    found = names.of_layer(checkpoint, layer)
    architecture = architectures.identify(checkpoint.contents, (each.name for each in found.tensors))
    methods.check(checkpoint)
    for name in found.others:
        raise ValueError(f"{name} is a step within each expert that `Experts` does not have; use from_pretrained")
    arguments = formula.activation_options(checkpoint, architecture, layer, activation)
    modules = names.find_projections(checkpoint, layer, found.tensors, architecture)
    mine = shares.share("ep", ep, len(modules["up"]), "experts")
    if ep[1] > 1:
        arguments["expert_map"] = torch.full((len(modules["up"]),), -1, dtype=torch.int32)
        arguments["expert_map"][mine.start : mine.stop] = torch.arange(len(mine))
    for module in (each[e] for each in modules.values() for e in mine if architecture.biased):
        if not module.has("bias"):
            module.refuse("bias", f"is missing, though this model's experts have a bias on each projection; {DAMAGED}")
    own = {role: each[mine.start : mine.stop] for role, each in modules.items()}
    if rounding is not None and not has_plain_experts(checkpoint, own):
        first = projections.read(next(iter(own.values()))[0])
        problem = f"is already {first.weight.format}, and is never requantized"
        first.module.refuse(first.suffix, f"{problem}; leave quantize= out")
    return arguments | shares.assemble(projections.read_layer(own, rounding), tp)


def has_plain_experts(checkpoint: Checkpoint, own: dict[str, list[Module]]) -> bool:
    """Here, or by their names in another layer or rank, so that one set of arguments loads them all."""
    is_here = any(projections.is_plain(module) for modules in own.values() for module in modules)
    return is_here or names.has_experts_with_and_without_scales(checkpoint.contents)


def warn_of_erased(found: dict[str, Any], options: dict[str, Any]) -> None:
    """None is the default of these in `Experts`, so a wrapper may pass it without meaning to."""
    defaults = activations.FORMULAS.get(activations.ALIASES.get(str(found["activation"]), str(found["activation"])))
    for name, none_of_it in _NONE_OF_IT.items():
        value = found.get(name)
        is_the_default = isinstance(value, int | float) and value == getattr(defaults, name, None)
        if name in options and options[name] is None and value is not None and not is_the_default:
            warnings.warn(
                f"{name}=None erases the {name} that load_experts found for this layer. To keep it, leave {name} out. "
                f"To do without it, pass {none_of_it}.",
                RuntimeWarning,
                stacklevel=3,
            )
