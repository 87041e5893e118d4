"""A GGUF matrix of quantized blocks, times any `.scale` tensor that it has."""

import torch
from torch import Tensor

from tetrad.checkpoints.readers import matrices
from tetrad.checkpoints.readers.gguf_types import TYPES
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import Module
from tetrad.formats import row_scales, widening
from tetrad.formats.bits import power_of_two
from tetrad.formats.int8 import INT8
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.formats.weight import QuantizedWeight, encoded_of

_UNDER_FOUR_BITS = "Q1_", "Q2_", "Q3_", "IQ1_", "IQ2_", "IQ3_", "TQ"
_E4M3_TOP_EXPONENT = 8


def read(module: Module, type_name: str) -> Stored:
    if type_name not in TYPES:
        why = "which has fewer than 4 bits" if type_name.startswith(_UNDER_FOUR_BITS) else "which Tetrad does not read"
        module.refuse("weight", f"is {type_name}, {why}; use a file whose experts are any of {', '.join(TYPES)}")
    format, block_bytes, decode = TYPES[type_name]
    decoded = decode(module.tensor("weight", shape=(None, None)).unflatten(1, (-1, block_bytes)))
    codes, scales = decoded.codes.flatten(1), decoded.scales.flatten(1)
    multiplier = module.number("scale") if module.has("scale") else torch.ones(1)
    is_scaled = module.has("scale") and bool((module.checkpoint.tensor(module.name("scale")) != 1).any())  # any expert
    if format is NVFP4:
        return matrices.fp4(module, codes, "weight", scales, multiplier)
    if format is MXFP4:
        stored = matrices.fp4(module, codes, "weight", scales)
        return stored._replace(weight=_scaled_mxfp4(stored.weight, multiplier)) if is_scaled else stored

    def folded(constants: Tensor) -> Tensor:
        """BF16 has the range for any product, and rounds it by 0.17% on average."""
        module.check_finite("weight", constants)
        is_exact = constants.dtype in format.scale_dtypes and not is_scaled
        return constants if is_exact else (constants.float() * multiplier).bfloat16()

    offsets = None if decoded.offsets is None else folded(decoded.offsets.flatten(1))
    return Stored(QuantizedWeight(codes, folded(scales), format.name, offsets=offsets), "weight")


def _scaled_mxfp4(w: QuantizedWeight, multiplier: Tensor) -> QuantizedWeight:
    """NVFP4 has the same codes, and a global scale. Scales that span more than its 18 powers of two need INT8."""
    scales = MXFP4.scale_values(w.scales)
    used = scales.masked_fill(MXFP4.all_zero_groups(encoded_of(w)), 0)
    unit = power_of_two(row_scales.exponents(used.flatten()) - _E4M3_TOP_EXPONENT)
    relative = (used / unit).repeat_interleave(2, -1)
    in_e4m3 = relative.float().to(torch.float8_e4m3fn)
    if torch.equal(in_e4m3.double(), relative):
        return QuantizedWeight(w.codes, in_e4m3, NVFP4.name, global_scale=(unit * multiplier).float())
    return widening.widened(w, INT8, (used * MXFP4.code_step * multiplier).bfloat16())
