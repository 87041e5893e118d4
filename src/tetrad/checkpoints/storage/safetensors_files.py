"""Safetensors files and their config.json, as a Checkpoint."""

import re
from collections.abc import Collection
from pathlib import PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tetrad.checkpoints.storage.checkpoint import setting
from tetrad.checkpoints.storage.folders import Folder

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SIDE_CONFIGS = "quantize_config.json", "quantization_config.json", "quant_config.json"


class Safetensors:
    def __init__(self, folder: Folder) -> None:
        self.source, self._folder = folder.source, folder
        self._opened: dict[str, Any] = {}
        self.config = folder.json("config.json")
        self._shard_of = self._list_tensors()
        if any(name.endswith(".qweight") for name in self.names):  # these writers may keep their settings apart
            stated = setting(self.config, "quantization_config")
            side = next((folder.json(name) for name in _SIDE_CONFIGS if folder.find(name)), {})
            settings = stated if isinstance(stated, dict) else {}
            settings.update(side | settings)
            self.config["quantization_config"] = settings

    @property
    def names(self) -> Collection[str]:
        return self._shard_of

    def shape(self, name: str) -> list[int]:
        return list(self._get(name, lambda file: file.get_slice(name).get_shape()))

    def block_type(self, name: str) -> None:
        return None

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        tensor: Tensor = self._get(name, lambda file: file.get_tensor(name))  # mapped: pages are read on first use
        return tensor if index is None else tensor[index]

    def _get(self, name: str, read: Any) -> Any:
        shard = self._shard_of[name]
        try:
            return read(self._open(shard))
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {shard}, where the index puts it: {error}") from error

    def _list_tensors(self) -> dict[str, str]:
        folder = self._folder
        chosen = [name for name in [folder.chosen] if name and name.endswith(".safetensors")]
        if folder.find(_INDEX):
            shard_of = folder.json(_INDEX).get("weight_map")
            if not isinstance(shard_of, dict):
                raise ValueError(f"{_INDEX} in {self.source} has no weight_map")
            for shard in set(map(str, shard_of.values())):
                if (path := PureWindowsPath(shard)).anchor or ".." in path.parts:  # it knows both separators
                    raise ValueError(f"{_INDEX} in {self.source} points outside its folder, to {shard}")
            if all(name in shard_of.values() for name in chosen):
                return {name: str(shard) for name, shard in shard_of.items()}
        shards = [_SINGLE]
        if folder.local and not folder.find(_SINGLE):
            every = folder.names(".safetensors")
            shards = [name for name in every if re.search(r"-\d+-of-\d+\.", name)] or every or shards
        shards = shards if set(chosen) <= set(shards) else chosen
        return {name: shard for shard in shards for name in self._open(shard).keys()}  # noqa: SIM118 (not a dict)

    def _open(self, shard: str) -> Any:
        if shard not in self._opened:
            try:
                self._opened[shard] = safe_open(self._folder.require(shard), framework="pt")
            except SafetensorError as error:
                raise ValueError(
                    f"{shard} in {self.source} is truncated or corrupt; fetch it again ({error})"
                ) from error
        return self._opened[shard]
