"""compressed-tensors' pack-quantized INT4, the format of Kimi K2.x."""

from typing import Any

import torch
from torch import Tensor

from tetrad.checkpoints.files import Checkpoint
from tetrad.formats import GROUP_SIZE

_SUPPORTED = f"Tetrad runs compressed-tensors INT4, symmetric, in groups of {GROUP_SIZE}, with BF16 scales"
_REQUIRED = {"type": "int", "num_bits": 4, "symmetric": True, "group_size": GROUP_SIZE}


def check_config(source: str, config: Any) -> None:
    """Refuse a quantization_config that no layer could be loaded from. `read` then checks each layer's tensors."""
    if not isinstance(config, dict):
        raise ValueError(f"{source} is not quantized: config.json has no quantization_config. {_SUPPORTED}")
    if (method := config.get("quant_method")) != "compressed-tensors":
        raise ValueError(f"{source} has the unsupported quant_method {method!r}. {_SUPPORTED}")
    if config.get("transform_config"):
        raise ValueError(f"{source} has a transform_config; its rotations are unsupported")
    try:
        schemes = [{"symmetric": True, **group["weights"]} for group in config["config_groups"].values()]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{source} has no readable config_groups.*.weights in its quantization_config") from error
    faults = [
        [f"{key}={scheme.get(key)!r}" for key in _REQUIRED if scheme.get(key) != _REQUIRED[key]] for scheme in schemes
    ]
    if all(faults):
        found = ", ".join([f"format={config.get('format')}", *min(faults, key=len, default=[])])
        raise ValueError(f"{source} has an unsupported quantization scheme ({found}). {_SUPPORTED}")


def read(checkpoint: Checkpoint, module: str) -> tuple[Tensor, Tensor]:
    """One matrix's codes [N, K / 2] and scales [N, K / 32]."""
    others = {"weight": "is not INT4", "weight_zero_point": "is asymmetric", "weight_g_idx": "has shuffled groups"}
    for suffix, meaning in others.items():
        if f"{module}.{suffix}" in checkpoint.shard_of:
            raise ValueError(f"{module}.{suffix} exists, so this matrix {meaning}. {_SUPPORTED}")
    words, scales = checkpoint.tensor(f"{module}.weight_packed"), checkpoint.tensor(f"{module}.weight_scale")
    if words.dtype != torch.int32 or words.ndim != 2:
        raise ValueError(
            f"{module}.weight_packed is {words.dtype} {list(words.shape)}, not an int32 matrix. {_SUPPORTED}"
        )
    n, k = words.shape[0], words.shape[1] * 8
    name = f"{module}.weight_shape"
    if name in checkpoint.shard_of and (stated := checkpoint.tensor(name).tolist()) != [n, k]:
        raise ValueError(f"{name} is {stated}, but 4-bit codes would make it {[n, k]}. {_SUPPORTED}")
    if scales.dtype != torch.bfloat16 or scales.shape != (n, k / GROUP_SIZE):
        raise ValueError(
            f"{module}.weight_scale is {scales.dtype} {list(scales.shape)} for {[n, k]} values. {_SUPPORTED}"
        )
    if not scales.isfinite().all():
        raise ValueError(f"{module}.weight_scale holds a NaN or an infinity; quantize the model again")
    return words.view(torch.uint8), scales  # little-endian words put column 2i in the low nibble of byte i
