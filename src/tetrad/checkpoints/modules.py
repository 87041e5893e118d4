"""One expert's projection in a checkpoint, and the checks that all file formats share."""

import contextlib
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tetrad import formats
from tetrad.checkpoints.files import Checkpoint, setting
from tetrad.weights import QuantizedWeight

RUNS = "Tetrad runs INT4, MXFP4 and NVFP4: use such a copy of the model, or an unquantized one with quantize="
DAMAGED = "fetch the checkpoint again, or quantize the model again"


class Stored(NamedTuple):
    """A matrix [N, K]. With `order`, its column c is the file's column order[c]."""

    weight: QuantizedWeight
    scales_suffix: str
    order: Tensor | None = None
    unstated_groups: bool = False  # their size is none that the settings give


class Settings(dict[str, Any]):
    """A quantization_config. Tensors say what the format is; this settles only what they leave open."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        stated = setting(checkpoint.config, "quantization_config")
        super().__init__(stated if isinstance(stated, dict) else {})
        self._values: defaultdict[str, list[Any]] = defaultdict(list)
        self._collect(self)

    def _collect(self, level: dict[str, Any]) -> None:
        for key, value in level.items():
            if isinstance(value, dict) and key not in ("input_activations", "output_activations", "kv_cache_scheme"):
                self._collect(value)
            elif value not in self._values[key]:
                self._values[key].append(value)

    def anywhere(self, key: str) -> list[Any]:
        """Each value that it has for some module's weights."""
        return self._values[key]


@dataclass(frozen=True)
class Module:
    """Its tensors are named by a suffix, such as "weight_scale"."""

    checkpoint: Checkpoint
    settings: Settings
    prefix: str
    index: int | None = None  # in tensors that stack all experts
    half: int | None = None  # of a matrix that holds both gate (0) and up (1)
    interleaved: bool = False  # their rows alternate
    transposed: bool = False

    def name(self, suffix: str) -> str:
        spellings = f"{self.prefix}.{suffix}", f"{self.prefix}_{suffix}", *[self.prefix] * (suffix == "weight")
        return next((name for name in spellings if name in self.checkpoint.names), spellings[0])

    def has(self, suffix: str) -> bool:
        return self.name(suffix) in self.checkpoint.names

    def refuse(self, suffix: str, problem: str) -> NoReturn:
        raise ValueError(f"{self.name(suffix)}{'' if self.index is None else f' (expert {self.index})'} {problem}")

    def tensor(self, suffix: str, dtypes: tuple[torch.dtype, ...] = (), shape: tuple[int | None, ...] = ()) -> Tensor:
        """In `shape`, None is any size."""
        if not self.has(suffix):
            self.refuse(suffix, f"is missing from {self.checkpoint.source}; {DAMAGED}")
        name = self.name(suffix)
        experts = [] if self.index is None else self.checkpoint.shape(name)[:1]  # a scalar is every expert's
        if self.index is not None and experts and self.index >= experts[0]:
            self.refuse(suffix, f"is missing: the tensor holds {experts[0]} experts; {DAMAGED}")
        tensor = self.checkpoint.tensor(name, self.index if experts else None)
        tensor = tensor.T if self.transposed and tensor.ndim == 2 else tensor
        if dtypes and tensor.dtype not in dtypes:
            self.refuse(suffix, f"is {tensor.dtype}, not {' or '.join(map(str, dtypes))}. {RUNS}")
        misfits = (want not in (None, size) for want, size in zip(shape, tensor.shape, strict=True))
        if (shape and (tensor.ndim != len(shape) or any(misfits))) or not tensor.numel():
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(suffix, f"has shape {list(tensor.shape)}, but its 4-bit matrix needs [{wanted}]. {RUNS}")
        return tensor

    def check_stated(self, suffix: str, key: str, found: Any) -> None:
        """Refuse a tensor if the settings give `key` for some modules, but for none the value that it shows."""
        if (stated := self.settings.anywhere(key)) and found not in stated:
            self.refuse(suffix, f"has an unsupported quantization scheme ({key}={stated[0]!r}). {RUNS}")

    def check_finite(self, suffix: str, values: Tensor) -> None:
        if not values.isfinite().all():
            self.refuse(suffix, f"holds a NaN or an infinity; {DAMAGED}")

    def number(self, suffix: str) -> Tensor:
        """FP32 [1]."""
        value = self.tensor(suffix, (torch.float32, torch.bfloat16, torch.float16)).float().flatten()
        if len(value) != 1:
            self.refuse(suffix, f"holds {len(value)} numbers, not one; {DAMAGED}")
        self.check_finite(suffix, value)
        return value


def _input_scale(module: Module) -> Tensor | None:
    """Only FP4 activations use it, so a checkpoint whose own is unusable still loads."""
    for suffix, power in ("input_scale", 1), ("input_global_scale", -1):
        if module.has(suffix):
            with contextlib.suppress(ValueError):
                return module.number(suffix) ** power
    return None


def fp4(module: Module, codes: Tensor, suffix: str, scales: Tensor, global_scale: Tensor | None = None) -> Stored:
    """`scales` is E8M0, or with a global scale E4M3, under any one-byte dtype."""
    format = formats.MXFP4 if global_scale is None else formats.NVFP4
    (n, pairs), (group,) = codes.shape, formats.GROUP_SIZES[format]
    if scales.shape != (n, 2 * pairs / group):
        problem = f"has shape {list(scales.shape)}, which is not one per {group} of {[n, 2 * pairs]} 4-bit values"
        module.refuse(suffix, f"{problem}. {RUNS}")
    scales = scales.view(formats.SCALE_DTYPES[format][0])
    module.check_finite(suffix, formats.scale_values(format, scales))
    input_scale = None if global_scale is None else _input_scale(module)
    return Stored(QuantizedWeight(codes.view(torch.uint8), scales, format, None, global_scale, input_scale), suffix)


def int4(
    module: Module, codes: Tensor, suffix: str, scales: Tensor, zeros: Tensor | None, g_idx: str | None = None
) -> Stored:
    """Groups that are shuffled, ragged or large come back in order and in a size that runs, with the same values."""
    module.check_finite(suffix, scales)
    zeros = None if zeros is None or (zeros == formats.ZERO_CODE).all() else zeros
    k, groups, order, fault = codes.shape[1] * 2, scales.shape[1], None, suffix
    # The last group may be short, so the shapes alone do not always settle the size.
    stated = _stated_group_sizes(module.settings, k)
    fitting = [size for size in (*stated, k, *(2**i for i in range(12)), k // groups or 1) if -(-k // size) == groups]
    if g_idx and module.has(g_idx) and (module.tensor(g_idx) != -1).any():  # compressed-tensors' mark for "unused"
        group_of = module.tensor(g_idx, (torch.int32, torch.int64), (k,))
        if group_of.min() < 0 or group_of.max() >= groups:
            module.refuse(g_idx, f"names groups outside the {groups} that have scales; {DAMAGED}")
        if (group_of.diff() < 0).any():
            group_of, order = group_of.sort(stable=True)
            codes = formats.join_nibbles(formats.split_nibbles(codes)[:, order])
        fault = g_idx
    elif fitting:
        group_of = torch.arange(k) // fitting[0]
    else:
        module.refuse(suffix, f"has {groups} groups, which fits no group size for {k} 4-bit columns. {RUNS}")
    if groups > 1:
        sizes = group_of.bincount().unique().tolist()
        if (unit := math.gcd(128, *sizes)) < 32:
            module.refuse(fault, f"has groups of {sizes} columns, but Tetrad needs multiples of 32; quantize again")
        if sizes != [unit] or unit * groups != k:
            scales, zeros = scales[:, group_of[::unit]], None if zeros is None else zeros[:, group_of[::unit]]
    unstated = bool(stated) and not set(stated) & set(fitting)
    return Stored(QuantizedWeight(codes, scales, formats.INT4, zeros), suffix, order, unstated)


def _stated_group_sizes(settings: Settings, k: int) -> list[int]:
    whole_rows = any(strategy in ("channel", "tensor") for strategy in settings.anywhere("strategy"))
    sizes = [size if isinstance(size, int) and size > 0 else k for size in settings.anywhere("group_size")]
    return sizes + [k] * whole_rows


def regrouped(w: QuantizedWeight, group_size: int) -> QuantizedWeight:
    """The same values in smaller groups."""
    if (repeats := w.group_size // group_size) == 1:
        return w
    zeros = None if w.zeros is None else w.zeros.repeat_interleave(repeats, -1)
    return replace(w, scales=w.scales.repeat_interleave(repeats, -1), zeros=zeros)


def nibbles(words: Tensor) -> Tensor:
    """int32 [..., W] -> uint8 [..., 8 * W], lowest first."""
    return formats.split_nibbles(word_bytes(words))


def word_bytes(words: Tensor) -> Tensor:
    """Little-endian, so nibble 2 * i of a row is the low one of its byte i."""
    return (words if words.stride(-1) == 1 else words.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
