"""compressed-tensors: INT4, the format of Kimi K2.x; MXFP4, that of Kimi K3; and NVFP4."""

import torch
from torch import Tensor

from tetrad.checkpoints.readers import matrices
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import DAMAGED, RUNS, Module
from tetrad.formats.int4 import INT4, ZERO_CODE
from tetrad.specs.sizes import ceil_div


def read(module: Module) -> Stored:
    packed = module.tensor("weight_packed", (torch.int32, torch.uint8), (None, None))
    stored = _int4(module, packed) if packed.dtype == torch.int32 else _fp4(module, packed)
    module.check_stated("weight_packed", "num_bits", 4)
    module.check_stated("weight_packed", "type", "int" if packed.dtype == torch.int32 else "float")
    return stored


def _int4(module: Module, words: Tensor) -> Stored:
    n, k = words.shape[0], words.shape[1] * 8
    if module.has("weight_shape"):
        stated = module.tensor("weight_shape", (torch.int64, torch.int32), (None,)).tolist()[-2:]
        if len(stated) != 2 or stated[0] != n or stated[1] not in range(k - 6, k + 1, 2):
            module.refuse("weight_shape", f"is {stated}, but 4-bit codes would make weight_packed {[n, k]}. {RUNS}")
        k = stated[1]
    scales = module.tensor("weight_scale", INT4.scale_dtypes)
    scales = (
        scales.reshape(1, 1).expand(n, 1) if scales.numel() == 1 else module.tensor("weight_scale", shape=(n, None))
    )
    codes = matrices.word_bytes(words)[:, : k // 2]
    return matrices.int4(module, codes, "weight_scale", scales, _zeros(module, *scales.shape), "weight_g_idx")


def _zeros(module: Module, n: int, groups: int) -> Tensor | None:
    if not module.has("weight_zero_point") and module.settings.anywhere("symmetric") != [False]:
        return None
    if module.tensor("weight_zero_point", (torch.int32, torch.int8)).dtype == torch.int8:  # older files: signed
        return (module.tensor("weight_zero_point", shape=(n, groups)) + ZERO_CODE).to(torch.uint8)
    return zero_points(module.tensor("weight_zero_point", shape=(ceil_div(n, 8), groups)))[:n]


def zero_points(words: Tensor) -> Tensor:
    """int32 [..., N / 8, groups] -> [..., N, groups]."""
    return matrices.nibbles(words.mT).mT


def _fp4(module: Module, codes: Tensor) -> Stored:
    if module.tensor("weight_scale").element_size() != 1:
        module.refuse("weight_packed", f"is FP4, but weight_scale is neither E8M0 nor E4M3. {RUNS}")
    scales = module.tensor("weight_scale", (torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn))
    if scales.dtype != torch.float8_e4m3fn:
        return matrices.fp4(module, codes, "weight_scale", scales)
    if not (multiplier := 1 / module.number("weight_global_scale")).isfinite():
        module.refuse("weight_global_scale", f"is zero, or nearly, and the weights are divided by it; {DAMAGED}")
    return matrices.fp4(module, codes, "weight_scale", scales, multiplier)
