"""From a reader's codes and scales to a checked matrix, with its groups in order and in a size that runs."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.checkpoints.readers.module import DAMAGED, RUNS, Module, Settings
from tetrad.formats.bits import split_nibbles
from tetrad.formats.int4 import INT4
from tetrad.formats.int8 import INT8
from tetrad.formats.integer import Integer
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.formats.weight import QuantizedWeight
from tetrad.specs.sizes import ceil_div

BY_BITS: dict[int, Integer] = {format.code_bits: format for format in (INT4, INT8)}


class Stored(NamedTuple):
    """A matrix [N, K]. With `order`, its column c is the file's column order[c]."""

    weight: QuantizedWeight
    scales_suffix: str
    order: Tensor | None = None
    unstated_groups: bool = False  # their size is none that the settings give


def _input_scale(module: Module) -> Tensor | None:
    """Only FP4 activations use it, so a checkpoint whose own is unusable still loads."""
    for suffix, power in ("input_scale", 1), ("input_global_scale", -1):
        if module.has(suffix):
            with contextlib.suppress(ValueError):
                return module.number(suffix) ** power
    return None


def fp4(module: Module, codes: Tensor, suffix: str, scales: Tensor, global_scale: Tensor | None = None) -> Stored:
    """`scales` is E8M0, or with a global scale E4M3, under any one-byte dtype."""
    format = MXFP4 if global_scale is None else NVFP4
    (n, pairs), (group,) = codes.shape, format.group_sizes
    if scales.shape != (n, 2 * pairs / group):
        problem = f"has shape {list(scales.shape)}, which is not one per {group} of {[n, 2 * pairs]} 4-bit values"
        module.refuse(suffix, f"{problem}. {RUNS}")
    scales = scales.view(format.scale_dtypes[0])
    module.check_finite(suffix, format.scale_values(scales))
    input_scale = None if global_scale is None else _input_scale(module)
    return Stored(
        QuantizedWeight(codes.view(torch.uint8), scales, format.name, None, global_scale, input_scale), suffix
    )


def integer(
    module: Module, format: Integer, codes: Tensor, suffix: str, scales: Tensor, zeros: Tensor | None, g_idx: str
) -> Stored:
    """Groups that are shuffled, ragged or large come back in order and in a size that runs, with the same values."""
    module.check_finite(suffix, scales)
    zeros = None if zeros is None or (zeros == format.middle_code).all() else zeros
    k, groups, order, fault = codes.shape[1] * 8 // format.code_bits, scales.shape[1], None, suffix
    # The last group may be short, so the shapes alone do not always settle the size.
    stated = _stated_group_sizes(module.settings, k)
    fitting = [
        size for size in (*stated, k, *(2**i for i in range(12)), k // groups or 1) if ceil_div(k, size) == groups
    ]
    if module.has(g_idx) and (module.tensor(g_idx) != -1).any():  # compressed-tensors' mark for "unused"
        group_of = module.tensor(g_idx, (torch.int32, torch.int64), (k,))
        if group_of.min() < 0 or group_of.max() >= groups:
            module.refuse(g_idx, f"names groups outside the {groups} that have scales; {DAMAGED}")
        if (group_of.diff() < 0).any():
            group_of, order = group_of.sort(stable=True)
            codes = format.join_codes(format.split_codes(codes)[:, order])
        fault = g_idx
    elif fitting:
        group_of = torch.arange(k) // fitting[0]
    else:
        module.refuse(suffix, f"has {groups} groups, which fits no group size for {k} columns of {format.name}. {RUNS}")
    if groups > 1:
        sizes = group_of.bincount().unique().tolist()
        if (unit := math.gcd(128, *sizes)) < min(format.group_sizes):
            needed = f"Tetrad needs multiples of {min(format.group_sizes)}"
            module.refuse(fault, f"has groups of {sizes} columns, but {needed}; quantize again")
        if sizes != [unit] or unit * groups != k:
            scales, zeros = scales[:, group_of[::unit]], None if zeros is None else zeros[:, group_of[::unit]]
    unstated = bool(stated) and not set(stated) & set(fitting)
    return Stored(QuantizedWeight(codes, scales, format.name, zeros), suffix, order, unstated)


def _stated_group_sizes(settings: Settings, k: int) -> list[int]:
    whole_rows = any(strategy in ("channel", "tensor") for strategy in settings.anywhere("strategy"))
    sizes = [size if isinstance(size, int) and size > 0 else k for size in settings.anywhere("group_size")]
    return [*sizes, k] if whole_rows else sizes


def nibbles(words: Tensor) -> Tensor:
    """int32 [..., W] -> uint8 [..., 8 * W], lowest first."""
    return split_nibbles(word_bytes(words))


def word_bytes(words: Tensor) -> Tensor:
    """Little-endian, so nibble 2 * i of a row is the low one of its byte i."""
    return (words if words.stride(-1) == 1 else words.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
