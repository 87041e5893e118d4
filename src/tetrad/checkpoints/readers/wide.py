"""Matrices of 8 bits or more, which are not packed: routers, shared experts and dense layers."""

import torch
from torch import Tensor

from tetrad.checkpoints.readers.module import Module
from tetrad.formats.mxfp4 import MXFP4
from tetrad.specs.dtypes import FLOATS
from tetrad.specs.sizes import ceil_div

FP8_TYPES = torch.float8_e4m3fn, torch.float8_e5m2
_FP8_SCALES = "weight_scale_inv", "weight_scale", "scale"


def read(module: Module) -> Tensor | None:
    """None if its tensors are of another kind. FP8 becomes BF16, which is exact if its scales are powers of two."""
    if not module.has("weight") or module.checkpoint.block_type(module.name("weight")):
        return None
    weight = module.tensor("weight")
    if weight.dtype in FP8_TYPES:
        weight = from_fp8(module).bfloat16()
    elif weight.dtype not in FLOATS:
        return None
    elif module.has("scale"):
        weight = weight * module.number("scale")
    module.check_finite("weight", weight)
    return weight.float() if weight.dtype == torch.float64 else weight


def from_fp8(module: Module) -> Tensor:
    """Its scales are for the whole matrix, for rows, or for blocks."""
    values = module.tensor("weight", shape=(None, None)).float()
    scales = module.tensor(suffix := next(filter(module.has, _FP8_SCALES), "weight_scale"))
    scales = MXFP4.scale_values(scales) if scales.dtype == torch.uint8 else scales.float()
    module.check_finite(suffix, scales := scales.reshape(len(scales) if scales.ndim else 1, -1))
    stated = next(iter(module.settings.anywhere("weight_block_size")), None) or (0, 0)
    for axis, (size, count) in enumerate(zip(values.shape, scales.shape, strict=True)):
        block = stated[axis] if stated[axis] and ceil_div(size, stated[axis]) == count else size // count
        if block != stated[axis] and block * count != size:
            module.refuse(suffix, f"has a shape that fits no blocks of {list(values.shape)} values")
        scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return values * scales
