"""Quantized weights as checkpoints store them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tetrad.formats.base import Encoded, Format
from tetrad.formats.catalog import FORMATS, format_named
from tetrad.formats.slices import Part, parts, stacked
from tetrad.specs import checks
from tetrad.specs.dtypes import FLOATS


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A stack of quantized matrices [E, N, K], or one matrix [N, K].

    Attributes:
        codes: uint8 [E, N, K / 2]; the low nibble is the even column. For "int8" and "affine8", [E, N, K].
        scales: [E, N, K / group]. The group size follows from the shapes.
        format: one of
            "int4": (code - zero) * scale. Scales are BF16 or FP16, per 32, 64 or 128 columns or per row.
            "mxfp4": fp4 * 2^(byte - 127). Scales are uint8, per 32 columns.
            "nvfp4": fp4 * scale * global_scale. Scales are float8_e4m3fn, per 16 columns.
            "affine4": (code - 8) * scale + offset. Both are BF16, per 32 columns.
            "iq4": table[code] * scale, with the table of GGUF's IQ4 types. Scales are BF16, per 32 columns.
            "int8": as "int4", and also per 16 columns.
            "affine8": (code - 128) * scale + offset. Both are BF16, per 16 or 32 columns.
        zeros: for "int4" and "int8", uint8 shaped like `scales`; 8 or 128 if absent.
        global_scale: for "nvfp4", FP32 [E]; one number for one matrix.
        input_scale: for "nvfp4", shaped like `global_scale`: the calibrated global scale of each expert's input, if
            there is one. Only `input_format` uses it. An entry that is not positive and finite means none.
        offsets: for "affine4" and "affine8", like `scales`.
    """

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    format: str
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    offsets: Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        format = format_named(self.format)
        checks.tensor("codes", self.codes, (torch.uint8,))
        check_matrix("codes", self.codes)
        checks.tensor("scales", self.scales, format.scale_dtypes, (*self.codes.shape[:-1], "K / group"), self.device)
        k, groups = self.shape[-1], self.scales.shape[-1]
        if not groups or not format.allows_group(k / groups, k):
            raise ValueError(
                f"scales has {groups} columns for the {k} values in a row of codes, but {format.describe_groups()}"
            )
        if self.zeros is not None:
            if format.default_zero is None:
                raise ValueError(f"zeros must be None for format {self.format!r}")
            checks.tensor("zeros", self.zeros, (torch.uint8,), self.scales.shape, self.device)
        if (self.offsets is not None) != format.has_offsets:
            raise ValueError(f"offsets must be {'given' if format.has_offsets else 'None'} for format {self.format!r}")
        if self.offsets is not None:
            checks.tensor("offsets", self.offsets, (self.scales.dtype,), self.scales.shape, self.device)
        if format.has_global_scale and self.global_scale is None:
            raise ValueError(f"global_scale must be given for format {self.format!r}")
        for name, value in ("global_scale", self.global_scale), ("input_scale", self.input_scale):
            if value is None:
                continue
            if not format.has_global_scale:
                raise ValueError(f"{name} must be None for format {self.format!r}")
            scalar = self.codes.ndim == 2 and getattr(value, "ndim", None) == 0
            checks.tensor(name, value, (torch.float32,), () if scalar else (len(stacked(self.codes)),), self.device)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, shape={list(self.shape)}, device={self.device})"

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 8 // format_of(self).code_bits))

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        def moved(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(target)

        target = torch.device(device)
        return QuantizedWeight(
            self.codes.to(target),
            self.scales.to(target),
            self.format,
            moved(self.zeros),
            moved(self.global_scale),
            moved(self.input_scale),
            moved(self.offsets),
        )

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values, computed in FP32 or float64 and rounded to `dtype`. Only the last step can be inexact."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype}")
        values = torch.empty(self.shape, dtype=dtype, device=self.device)
        for part in parts(*stacked(values).shape):
            exact = format_of(self).dequantize(rows_of(self, part), torch.promote_types(dtype, torch.float32))
            if self.global_scale is not None:
                exact *= self.global_scale.reshape(-1, 1, 1)[part.experts]
            stacked(values)[part] = exact
        return values


def format_of(w: QuantizedWeight) -> Format:
    return FORMATS[w.format]


def encoded_of(w: QuantizedWeight) -> Encoded:
    return Encoded(w.codes, w.scales, w.zeros, w.offsets)


def with_encoded(w: QuantizedWeight, rows: Encoded) -> QuantizedWeight:
    """Other rows, under the same format and global scales."""
    return replace(w, **rows._asdict())


def rows_of(w: QuantizedWeight, part: Part) -> Encoded:
    return encoded_of(w).map(lambda tensor: stacked(tensor)[part])


def regrouped(w: QuantizedWeight, group_size: int) -> QuantizedWeight:
    """The same values in smaller groups."""
    if (repeats := w.group_size // group_size) == 1:
        return w
    return with_encoded(w, encoded_of(w).map_groups(lambda tensor: tensor.repeat_interleave(repeats, -1)))


def matrices_of(stack: QuantizedWeight) -> list[QuantizedWeight]:
    """Views of each expert's."""
    tensors: dict[str, Any] = {name: value for name, value in vars(stack).items() if isinstance(value, Tensor)}
    experts = range(len(stack.codes))
    return [replace(stack, **{name: tensor[expert] for name, tensor in tensors.items()}) for expert in experts]


def shared_input_scale(weights: Iterable[QuantizedWeight]) -> float:
    """The one for an input that meets all of these, or 0. It is the largest, under which none of theirs is clipped."""
    given = (w.input_scale.nan_to_num(0, 0, 0) for w in weights if w.input_scale is not None)
    return max([0.0, *(float(scales.max()) for scales in given)])


def check_matrix(name: str, value: Tensor) -> None:
    if value.ndim not in (2, 3) or value.numel() == 0:
        raise ValueError(
            f"{name} must be a matrix or a stack of matrices, and not empty; got shape {list(value.shape)}"
        )
