"""One expert's projection in a checkpoint: its tensors by suffix, and the checks that all writers share."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from tetrad.checkpoints.storage.checkpoint import REMEMBERED_CHECKPOINTS, Checkpoint, Contents, setting

RUNS = "Tetrad runs INT4, INT8, MXFP4 and NVFP4: use such a copy of the model, or an unquantized one with quantize="
DAMAGED = "fetch the checkpoint again, or quantize the model again"
_AFTER_THE_WEIGHT = {"weight_scale": "scale", "weight_scale_2": "scale2"}  # Inkling's names for ModelOpt's tensors


class Settings(dict[str, Any]):
    """A quantization_config, over its side configs. Tensors say what the format is; this settles what they do not."""

    def __init__(self, contents: Contents) -> None:
        for stated in *reversed(contents.side_configs.values()), setting(contents.config, "quantization_config"):
            self.update(stated if isinstance(stated, dict) else {})
        self.model_type = str(contents.config.get("model_type"))
        self._values: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # each once, under its repr
        self._collect(self)

    @staticmethod
    @functools.lru_cache(REMEMBERED_CHECKPOINTS)
    def of(contents: Contents) -> "Settings":
        return Settings(contents)

    def _collect(self, level: dict[str, Any]) -> None:
        for key, value in level.items():
            if isinstance(value, dict) and key not in ("input_activations", "output_activations", "kv_cache_scheme"):
                self._collect(value)
            else:
                self._values[key].setdefault(repr(value), value)

    def anywhere(self, key: str) -> list[Any]:
        """Each value that it has for some module's weights."""
        return list(self._values[key].values())


@dataclass(frozen=True)
class Module:
    """Its tensors are named by a suffix, such as "weight_scale"."""

    checkpoint: Checkpoint
    prefix: str
    index: int | None = None  # in tensors that stack all experts
    half: int | None = None  # of a matrix that holds both gate (0) and up (1)
    interleaved: bool = False  # their rows alternate
    transposed: bool = False
    row_blocks: int | None = None  # the stack is one matrix, with a block of rows for each of this many experts

    @property
    def settings(self) -> Settings:
        return Settings.of(self.checkpoint.contents)

    @property
    def is_packed_parameter(self) -> bool:
        """compressed-tensors' suffixes then follow its name, in place of "weight"."""
        return f"{self.prefix}_packed" in self.checkpoint.contents.names

    def own_rows(self, rows: int) -> slice:
        """Of a stored matrix, which may hold both gate and up."""
        if (half := self.half) is None:
            return slice(None)
        return slice(half, None, 2) if self.interleaved else slice(half * rows // 2, (half + 1) * rows // 2)

    def name(self, suffix: str) -> str:
        spellings = [f"{self.prefix}.{suffix}", f"{self.prefix}_{suffix}"]
        if suffix == "weight":
            spellings.append(self.prefix)
        elif suffix in _AFTER_THE_WEIGHT:
            spellings.append(f"{self.prefix}_weight.{_AFTER_THE_WEIGHT[suffix]}")
        names = self.checkpoint.contents.names
        if self.is_packed_parameter:
            return f"{self.prefix}_{suffix.removeprefix('weight_')}"
        is_parameter = self.prefix in names or f"{self.prefix}_blocks" in names  # whose companions cannot be below it
        return next((name for name in spellings if name in names), spellings[1 if is_parameter else 0])

    def has(self, suffix: str) -> bool:
        return self.name(suffix) in self.checkpoint.contents.names

    def refuse(self, suffix: str, problem: str) -> NoReturn:
        raise ValueError(f"{self.name(suffix)}{'' if self.index is None else f' (expert {self.index})'} {problem}")

    def tensor(self, suffix: str, dtypes: tuple[torch.dtype, ...] = (), shape: tuple[int | None, ...] = ()) -> Tensor:
        """In `shape`, None is any size."""
        if not self.has(suffix):
            self.refuse(suffix, f"is missing from {self.checkpoint.source}; {DAMAGED}")
        name = self.name(suffix)
        experts = [] if self.index is None else self.checkpoint.shape(name)[:1]  # a scalar is every expert's
        if suffix == "weight_shape" and len(self.checkpoint.shape(name)) == 1:  # and so is the shape of a whole stack
            experts = []
        if self.index is not None and experts and self.index >= experts[0]:
            self.refuse(suffix, f"is missing: the tensor holds {experts[0]} experts; {DAMAGED}")
        if self.row_blocks is None:
            tensor = self.checkpoint.tensor(name, self.index if experts else None)
        elif len(experts) != 1 or experts[0] % self.row_blocks:
            self.refuse(
                suffix, f"has shape {self.checkpoint.shape(name)}, which {self.row_blocks} experts cannot share"
            )
        else:
            tensor = self.checkpoint.tensor(name).unflatten(0, (self.row_blocks, -1))[self.index]
        tensor = tensor.T if self.transposed and tensor.ndim == 2 else tensor
        if dtypes and tensor.dtype not in dtypes:
            self.refuse(suffix, f"is {tensor.dtype}, not {' or '.join(map(str, dtypes))}. {RUNS}")
        misfits = (want not in (None, size) for want, size in zip(shape, tensor.shape, strict=True))
        if (shape and (tensor.ndim != len(shape) or any(misfits))) or not tensor.numel():
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(suffix, f"has shape {list(tensor.shape)}, but its matrix needs [{wanted}]. {RUNS}")
        return tensor

    def check_stated(self, suffix: str, key: str, found: Any) -> None:
        """Refuse a tensor if the settings give `key` for some modules, but for none the value that it shows."""
        if (stated := self.settings.anywhere(key)) and found not in stated:
            self.refuse(suffix, f"has an unsupported quantization scheme ({key}={stated[0]!r}). {RUNS}")

    def check_finite(self, suffix: str, values: Tensor) -> None:
        if not all(map(math.isfinite, values.aminmax())):  # one pass, where isfinite makes four
            self.refuse(suffix, f"holds a NaN or an infinity; {DAMAGED}")

    def number(self, suffix: str) -> Tensor:
        """FP32 [1]."""
        value = self.tensor(suffix, (torch.float32, torch.bfloat16, torch.float16)).float().flatten()
        if len(value) != 1:
            self.refuse(suffix, f"holds {len(value)} numbers, not one; {DAMAGED}")
        self.check_finite(suffix, value)
        return value
