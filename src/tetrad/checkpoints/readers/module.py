"""One expert's projection in a checkpoint: its tensors by suffix, and the checks that all writers share."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from tetrad.checkpoints.storage.checkpoint import Checkpoint, setting

RUNS = "Tetrad runs INT4, MXFP4 and NVFP4: use such a copy of the model, or an unquantized one with quantize="
DAMAGED = "fetch the checkpoint again, or quantize the model again"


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
        spellings = [f"{self.prefix}.{suffix}", f"{self.prefix}_{suffix}"]
        if suffix == "weight":
            spellings.append(self.prefix)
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
