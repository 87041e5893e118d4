"""The parameters that vLLM's loaders fill for each kind of checkpoint, and the weights that they mean."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.checkpoints import compressed_tensors, gptq
from tetrad.checkpoints.modules import word_bytes
from tetrad.formats import INT4, NVFP4, SCALE_DTYPES
from tetrad.weights import QuantizedWeight

COMPRESSED_TENSORS, GPTQ, AWQ, MODELOPT, GPT_OSS, PLAIN = (
    "compressed-tensors",
    "GPTQ",
    "AWQ",
    "ModelOpt",
    "gpt-oss",
    "mxfp4",
)
_SYMMETRIC_WORDS = 0x77777777, 0x88888888 - (1 << 32), 0  # GPTQ's two versions, and padding


class Source(NamedTuple):
    writer: str
    format: str
    group: int
    zeros: bool = False
    fp16_scales: bool = False
    input_scales: bool = False

    @property
    def transposed(self) -> bool:
        return self.writer in (GPTQ, AWQ)


class Slot(NamedTuple):
    """One parameter. `split` is vLLM's name for the way that tensor parallelism cuts it."""

    suffix: str
    shape: tuple[int, ...]  # of one expert
    dtype: torch.dtype
    split: str


def slots(source: Source, n: int, k: int, halves: int) -> dict[str, Slot]:
    """For a matrix [N, K] of one or two projections, by role."""
    groups, scale_dtype = k // (source.group or k), SCALE_DTYPES[source.format][source.fp16_scales]
    split = "channel" if not source.group else "block" if source.writer in (GPT_OSS, PLAIN) else "group"
    if source.transposed:
        return {
            "codes": Slot("qweight", (k // 8, n) if source.writer == GPTQ else (k, n // 8), torch.int32, split),
            "scales": Slot("scales", (groups, n), scale_dtype, split),
            "zeros": Slot("qzeros", (groups, n // 8), torch.int32, split),
        }
    compressed, each = source.writer == COMPRESSED_TENSORS, (halves,) * bool(halves)
    codes = ((n, k // 8), torch.int32) if source.format == INT4 else ((n, k // 2), torch.uint8)
    found = {
        "codes": Slot("weight_packed" if compressed else "weight", *codes, split),
        "scales": Slot("weight_scale", (n, groups), scale_dtype, split),
    }
    if source.format == INT4:
        found["shape"] = Slot("weight_shape", (2,), torch.float32, "tensor")
    if source.zeros:
        found["zeros"] = Slot("weight_zero_point", (n // 8, groups), torch.int32, split)
    if source.format == NVFP4:
        found["global"] = Slot("weight_global_scale" if compressed else "weight_scale_2", each, torch.float32, "tensor")
    if source.input_scales:
        found["input"] = Slot("input_global_scale" if compressed else "input_scale", each, torch.float32, "tensor")
    return found


def read(source: Source, loaded: dict[str, Tensor], half: int, rows: slice) -> QuantizedWeight:
    """One projection, from the parameters of its matrix by role. As far as it can, it views them."""
    codes, scales, zeros, global_scale = loaded["codes"], loaded["scales"], loaded.get("zeros"), loaded.get("global")
    if source.writer == AWQ:
        words = slice(rows.start // 8, rows.stop // 8)
        codes, zeros = _by_expert(gptq.awq_codes, codes[..., words]), gptq.awq_rows(loaded["zeros"][..., words])
    elif source.writer == GPTQ:
        if not torch.isin(loaded["zeros"], codes.new_tensor(_SYMMETRIC_WORDS)).all():
            raise ValueError("qzeros holds zero points other than 8, but the checkpoint's config says sym=true")
        codes, zeros = gptq.gptq_codes(codes[..., rows]), None
    else:
        codes, zeros = (
            word_bytes(codes)[:, rows],
            None if zeros is None else compressed_tensors.zero_points(zeros)[:, rows],
        )
    if global_scale is not None:
        global_scale = global_scale.view(len(codes), -1)[:, half]
        global_scale = 1 / global_scale if source.writer == COMPRESSED_TENSORS else global_scale
    return QuantizedWeight(
        codes, (scales.mT if source.transposed else scales)[:, rows], source.format, zeros, global_scale
    )


def _by_expert(convert: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """A few at a time, because the temporaries are several times the result."""
    return torch.cat([convert(part) for part in stack.chunk(16)])
