"""Loading one expert layer, or one rank's share of it, from a checkpoint."""

import os
from typing import Any

import torch
from torch import Tensor

from tetrad import checks
from tetrad.checkpoints import compressed_tensors, model
from tetrad.checkpoints.files import Checkpoint
from tetrad.experts import Experts
from tetrad.formats import GROUP_SIZE
from tetrad.target import default_device
from tetrad.weights import QuantizedWeight


def load_experts(
    source: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    ep: tuple[int, int] = (0, 1),
    tp: tuple[int, int] = (0, 1),
    **options: Any,
) -> Experts:
    """The routed experts of one layer of a compressed-tensors INT4 checkpoint.

    Args:
        source: a folder or a Hugging Face Hub id. Only the shards that this layer and rank need are read.
        layer: the layer's number in the model.
        device: by default the current GPU, or else the CPU.
        dtype: of the activations; None or torch.bfloat16.
        ep: (rank, size). The module holds this rank's run of experts, and takes global ids.
        tp: (rank, size). The module holds this rank's groups of the intermediate features.
        options: passed to `Experts`. The activation and biases default to the model's own.

    With `ep` or `tp`, the ranks' outputs sum to the whole layer's.
    """
    if dtype not in (None, torch.bfloat16):
        raise ValueError(f"dtype {dtype} is not supported: activations are torch.bfloat16")
    device = default_device() if device is None else torch.device(device)
    return Experts(**{**read_layer(Checkpoint(source), layer, ep, tp), **options}, device=device)


def first_layer(checkpoint: Checkpoint) -> int:
    _check_scheme(checkpoint)
    return model.expert_layers(checkpoint)[0]


def _check_scheme(checkpoint: Checkpoint) -> None:
    compressed_tensors.check_config(checkpoint.source, model.setting(checkpoint, "quantization_config"))


def read_layer(checkpoint: Checkpoint, layer: int, ep: tuple[int, int], tp: tuple[int, int]) -> dict[str, Any]:
    """The arguments of `Experts`, on the CPU."""
    checks.integer("layer", layer, 0, 1 << 30)
    _check_scheme(checkpoint)
    found = model.find_layer(checkpoint, layer)
    mine = _share("ep", ep, found.num_experts, "experts")
    first_codes, _ = compressed_tensors.read(checkpoint, found.modules["up"][mine.start])
    intermediate, hidden = first_codes.shape[0], first_codes.shape[1] * 2
    groups = _share("tp", tp, intermediate // GROUP_SIZE, f"groups of {GROUP_SIZE} intermediate features")

    arguments = model.activation_options(checkpoint)
    for name, modules in found.modules.items():
        shape, axis = ((hidden, intermediate), 1) if name == "down" else ((intermediate, hidden), 0)
        codes, scales, biases = [], [], []
        for module in modules[mine]:
            own_codes, own_scales = compressed_tensors.read(checkpoint, module)
            if (actual := (own_codes.shape[0], own_codes.shape[1] * 2)) != shape:
                raise ValueError(f"{module} has shape {list(actual)}, but the layer needs {list(shape)}")
            codes.append(_cut(own_codes, axis, groups, intermediate))
            scales.append(_cut(own_scales, axis, groups, intermediate))
            if f"{modules[0]}.bias" in checkpoint.shard_of:
                biases.append(checkpoint.tensor(f"{module}.bias"))
        arguments[name] = QuantizedWeight(torch.stack(codes), torch.stack(scales), "int4")
        if biases and name != "down":
            arguments[f"{name}_bias"] = _cut(torch.stack(biases), 1, groups, intermediate)
        elif biases and groups.start == 0:  # the ranks' outputs are summed, so only one adds it
            arguments["down_bias"] = torch.stack(biases)
    if ep[1] > 1:
        arguments["expert_map"] = torch.full((found.num_experts,), -1, dtype=torch.int32)
        arguments["expert_map"][mine] = torch.arange(mine.stop - mine.start)
    return arguments


def _share(name: str, split: tuple[int, int], count: int, what: str) -> slice:
    """A rank's run of `count` things. As in vLLM, the first ranks take the remainder."""
    if not isinstance(split, tuple | list) or len(split) != 2:
        raise TypeError(f"{name} must be a pair (rank, size), got {split!r}")
    rank, size = split
    checks.integer(f"the size in {name}, for {count} {what},", size, 1, count)
    checks.integer(f"the rank in {name}", rank, 0, size - 1)
    each, extra = divmod(count, size)
    return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def _cut(tensor: Tensor, axis: int, groups: slice, intermediate: int) -> Tensor:
    """The part of an axis that belongs to these groups of the intermediate features."""
    per_group = tensor.shape[axis] * GROUP_SIZE // intermediate
    return tensor.narrow(axis, groups.start * per_group, (groups.stop - groups.start) * per_group)
