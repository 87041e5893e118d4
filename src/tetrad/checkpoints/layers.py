"""Loading one expert layer, or one rank's share of it, from a checkpoint."""

import os
from typing import Any

import torch

from tetrad.api.experts import Experts
from tetrad.checkpoints import architectures, shares
from tetrad.checkpoints.readers import projections
from tetrad.checkpoints.storage import Checkpoint, open_checkpoint
from tetrad.specs import checks
from tetrad.specs.chips import default_device
from tetrad.specs.dtypes import check_dtype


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
        quantize, group_size: for a checkpoint that is not quantized, the arguments of `tetrad.quantize`.
        options: passed to `Experts`. The activation and biases default to the model's own.

    With `ep` or `tp`, the ranks' outputs sum to the whole layer's.
    """
    check_dtype(dtype)
    device = default_device() if device is None else torch.device(device)
    arguments = read_layer(open_checkpoint(source), layer, ep, tp, quantize, group_size, options.get("activation"))
    return Experts(**{**arguments, **options}, device=device, dtype=dtype)


def read_layer(
    checkpoint: Checkpoint,
    layer: int,
    ep: tuple[int, int] = (0, 1),
    tp: tuple[int, int] = (0, 1),
    quantize: str | None = None,
    group_size: int | None = None,
    activation: str | None = None,
) -> dict[str, Any]:
    """The arguments of `Experts`, on the CPU."""
    checks.integer("layer", layer, 0, 1 << 30)
    shares.check_split("ep", ep)
    shares.check_split("tp", tp)
    projections.check_rounding(quantize, group_size)
    modules = architectures.find_layer(checkpoint, layer)
    projections.check_settings(modules["up"][0])
    arguments = architectures.activation_options(checkpoint, layer, activation)
    mine = shares.share("ep", ep, len(modules["up"]), "experts")
    if ep[1] > 1:
        arguments["expert_map"] = torch.full((len(modules["up"]),), -1, dtype=torch.int32)
        arguments["expert_map"][mine.start : mine.stop] = torch.arange(len(mine))
    read = {name: [projections.read(each[e], quantize, group_size) for e in mine] for name, each in modules.items()}
    return arguments | shares.assemble(read, tp)
