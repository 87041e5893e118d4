"""A checkpoint as a config and named tensors, whatever files hold them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

REMEMBERED_CHECKPOINTS = 2  # whose Contents, and what is derived from them, are kept


@dataclass(frozen=True, eq=False)
class Contents:
    """What the files say of themselves. Loads share one while the files stay the same, so nothing may change it."""

    config: dict[str, Any]
    names: Collection[str]  # of the tensors
    side_configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # quantizers' own files, by name


class Outline(NamedTuple):
    """What a header says of the tensor that reading would give."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class Checkpoint(Protocol):
    source: str
    contents: Contents
    unanswered: list[OSError]  # for each side config of which it is unknown whether it exists, why

    def shape(self, name: str) -> list[int]: ...

    def block_type(self, name: str) -> str | None:
        """GGUF's name for a tensor of quantized blocks, whose rows are read as bytes."""

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        """With `index`, only that entry of the first axis is read."""


class StoredCheckpoint(Checkpoint, Protocol):
    """One that is files, and not a view of another."""

    def outline(self, name: str) -> Outline: ...


def text_levels(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The parts of a config that describe its language model, innermost first. Multimodal models nest them."""
    for level in config.get("text_config"), config.get("llm_config"), config:
        if isinstance(level, dict):
            yield level


def setting(config: dict[str, Any], *names: str) -> Any:
    """The first of these settings that exists."""
    stated = (level.get(name) for level in text_levels(config) for name in names)
    return next((value for value in stated if value is not None), None)
