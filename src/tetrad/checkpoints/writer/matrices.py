"""One quantized matrix as compressed-tensors stores it: its tensors, and the settings that describe them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tetrad.formats.base import Format
from tetrad.formats.int4 import INT4
from tetrad.formats.int8 import INT8
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.formats.weight import QuantizedWeight, format_of


class _Spelling(NamedTuple):
    format: str
    type: str
    strategy: str
    scale_dtype: str | None


_SPELLINGS = {
    INT4: _Spelling("pack-quantized", "int", "group", None),
    INT8: _Spelling("pack-quantized", "int", "group", None),
    MXFP4: _Spelling("mxfp4-pack-quantized", "float", "group", "torch.uint8"),
    NVFP4: _Spelling("nvfp4-pack-quantized", "float", "tensor_group", "torch.float8_e4m3fn"),
}


class Kind(NamedTuple):
    """Matrices of one kind share a group of the config."""

    format: Format
    group_size: int | None  # None for a whole row
    symmetric: bool
    calibrated_inputs: bool

    @staticmethod
    def of(name: str, w: QuantizedWeight) -> "Kind":
        if (format := format_of(w)) not in _SPELLINGS:
            raise ValueError(f"{name} is {format.name}, which compressed-tensors cannot hold; keep the source")
        group_size = w.group_size if w.group_size in format.group_sizes else None
        return Kind(format, group_size, symmetric=w.zeros is None, calibrated_inputs=w.input_scale is not None)

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        spelling = _SPELLINGS[self.format]
        weights = {
            "num_bits": self.format.code_bits,
            "type": spelling.type,
            "strategy": spelling.strategy if self.group_size else "channel",
            "group_size": self.group_size,
            "symmetric": self.symmetric,
            "scale_dtype": spelling.scale_dtype,
            "dynamic": False,
        }
        inputs = weights | {"dynamic": "local"} if self.calibrated_inputs else None
        return {"targets": targets, "format": spelling.format, "weights": weights, "input_activations": inputs}


def tensors_of(w: QuantizedWeight) -> dict[str, Tensor]:
    """Of a matrix [N, K], by suffix."""
    tensors = {"weight_packed": w.codes, "weight_scale": w.scales}
    if format_of(w) in (INT4, INT8):
        tensors |= {"weight_packed": _words(w.codes), "weight_shape": torch.tensor(w.shape)}
    if w.zeros is not None:  # packed along N
        in_pairs = functional.pad(w.zeros.T, (0, len(w.zeros) % 2))
        tensors["weight_zero_point"] = _words(format_of(w).join_codes(in_pairs)).T
    for suffix, scale in ("weight_global_scale", w.global_scale), ("input_global_scale", w.input_scale):
        if scale is not None:
            tensors[suffix] = 1 / scale.cpu().reshape(1)
    return tensors


def storable(global_scale: Tensor) -> Tensor:
    """What a reader gets back from the stored FP32 reciprocal: at most a last bit away, and itself stored exactly."""
    return (1 / (1 / global_scale.cpu())).to(global_scale.device)


def _words(codes: Tensor) -> Tensor:
    padded = functional.pad(codes, (0, -codes.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(codes), -1)
