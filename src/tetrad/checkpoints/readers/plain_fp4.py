"""Files that hold FP4 codes and scales as QuantizedWeight does: gpt-oss, ModelOpt, Quark and DeepSeek-V4."""

import torch

from tetrad.checkpoints.readers import matrices
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import RUNS, Module

_E8M0 = torch.uint8, torch.float8_e8m0fnu


def read_blocks(module: Module) -> Stored:
    codes = module.tensor("blocks", (torch.uint8,), (None, None, 16)).flatten(1)
    return matrices.fp4(module, codes, "scales", module.tensor("scales", _E8M0))


def read_weight(module: Module) -> Stored:
    codes = module.tensor("weight", (torch.uint8, torch.int8, torch.float4_e2m1fn_x2), (None, None))
    suffix = "scale" if module.has("scale") else "weight_scale"
    scales = module.tensor(suffix, (*_E8M0, torch.float8_e4m3fn))
    nvfp4 = scales.dtype == torch.float8_e4m3fn or module.has("weight_scale_2")
    if nvfp4 and module.settings.get("quant_method") == "quark":
        module.refuse(suffix, f"is not MXFP4, the one format of Quark's that Tetrad reads. {RUNS}")
    return matrices.fp4(module, codes, suffix, scales, module.number("weight_scale_2") if nvfp4 else None)
