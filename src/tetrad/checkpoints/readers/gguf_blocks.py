"""GGUF's Q4_0, MXFP4 and NVFP4. A block is its scales, then runs of codes whose low nibbles all precede the high."""

import torch

from tetrad.checkpoints.readers import matrices
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import Module
from tetrad.formats.bits import join_nibbles

# type -> (bytes of scales, runs, bytes in a run)
_BLOCKS = {"Q4_0": (2, 1, 16), "MXFP4": (1, 1, 16), "NVFP4": (4, 4, 8)}


def read(module: Module, type_name: str) -> Stored:
    if type_name not in _BLOCKS:
        way_out = "use a file whose experts are all of one of these, such as `llama-quantize --pure` makes"
        module.refuse("weight", f"is {type_name}, but Tetrad runs {', '.join(_BLOCKS)}; {way_out}")
    scale_bytes, runs, run_bytes = _BLOCKS[type_name]
    blocks = module.tensor("weight", shape=(None, None)).unflatten(1, (-1, scale_bytes + runs * run_bytes))
    scales, halves = blocks[..., :scale_bytes].flatten(1), blocks[..., scale_bytes:].unflatten(2, (runs, run_bytes))
    codes = join_nibbles(torch.cat([halves & 15, halves >> 4], dim=-1).flatten(1))
    multiplier = module.number("scale") if module.has("scale") else torch.ones(1)
    if type_name == "NVFP4":
        return matrices.fp4(module, codes, "weight", scales & 0x7F, multiplier)  # its E4M3 has no sign
    if multiplier != 1:
        module.refuse("scale", f"multiplies {type_name} weights, but only NVFP4 has a global scale; use an NVFP4 copy")
    if type_name == "MXFP4":
        return matrices.fp4(module, codes, "weight", scales)
    return matrices.int4(module, codes, "weight", scales.contiguous().view(torch.float16), None)
