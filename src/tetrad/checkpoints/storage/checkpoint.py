"""A checkpoint as a config and named tensors, whatever files hold them."""

from collections.abc import Collection
from typing import Any, Protocol

from torch import Tensor


class Checkpoint(Protocol):
    source: str
    config: dict[str, Any]

    @property
    def names(self) -> Collection[str]: ...

    def shape(self, name: str) -> list[int]: ...

    def block_type(self, name: str) -> str | None:
        """GGUF's name for a tensor of quantized blocks, whose rows are read as bytes."""

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        """With `index`, only that entry of the first axis is read."""


def setting(config: dict[str, Any], *names: str) -> Any:
    """The first of these settings that exists. Multimodal models nest them."""
    for level in config.get("text_config"), config.get("llm_config"), config:
        for name in names:
            if isinstance(level, dict) and level.get(name) is not None:
                return level[name]
    return None
