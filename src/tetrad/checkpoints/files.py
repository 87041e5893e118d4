"""A safetensors checkpoint in a folder or on the Hugging Face Hub. Files are fetched and opened only when needed."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


class MissingFileError(FileNotFoundError, ValueError):
    """Also a ValueError, like every other fault of a checkpoint."""


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a folder or a hub id, got {type(source).__name__}")
        self.source = os.fspath(source)
        path = Path(source).expanduser()
        if path.is_file() and path.suffix not in (".safetensors", ".json"):
            raise ValueError(f"{path} is not a safetensors checkpoint, which is the only kind that Tetrad reads")
        self._folder = path.parent if path.is_file() else path if path.is_dir() else None
        if self._folder is None and not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)):
            raise MissingFileError(f"source {self.source!r} is neither a folder nor a hub id")
        self._opened: dict[str, Any] = {}
        self.config = self._json("config.json")
        self.shard_of = self._list_tensors()

    def tensor(self, name: str) -> Tensor:
        if name not in self.shard_of:
            raise ValueError(f"{self.source} has no tensor {name}")
        shard = self.shard_of[name]
        try:
            tensor: Tensor = self._open(shard).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {shard}, where the index puts it: {error}") from error
        return tensor

    def _list_tensors(self) -> dict[str, str]:
        if self._find(_INDEX):
            shard_of = self._json(_INDEX).get("weight_map")
            if not isinstance(shard_of, dict):
                raise ValueError(f"{_INDEX} in {self.source} has no weight_map")
            for shard in set(map(str, shard_of.values())):
                if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts:
                    raise ValueError(f"{_INDEX} in {self.source} points outside its folder, to {shard}")
            return {name: str(shard) for name, shard in shard_of.items()}
        shards = [_SINGLE]
        if self._folder and not self._find(_SINGLE):
            shards = sorted(path.name for path in self._folder.glob("[!.]*.safetensors")) or shards
        return {name: shard for shard in shards for name in self._open(shard).keys()}  # noqa: SIM118 (not a dict)

    def _open(self, shard: str) -> Any:
        if shard not in self._opened:
            try:
                self._opened[shard] = safe_open(self._require(shard), framework="pt")
            except SafetensorError as error:
                raise ValueError(
                    f"{shard} in {self.source} is truncated or corrupt; fetch it again ({error})"
                ) from error
        return self._opened[shard]

    def _json(self, name: str) -> dict[str, Any]:
        data = self._require(name).read_bytes()
        try:
            value = json.loads(data)  # from bytes, which allows a byte order mark
        except ValueError as error:
            raise ValueError(f"{name} in {self.source} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise ValueError(f"{name} in {self.source} must hold a JSON object")
        return value

    def _require(self, name: str) -> Path:
        if (path := self._find(name)) is None:
            raise MissingFileError(f"{name} is missing from {self.source}")
        return path

    def _find(self, name: str) -> Path | None:
        if self._folder:
            return path if (path := self._folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.source, name))
        except errors.EntryNotFoundError as error:
            if name != "config.json":
                return None
            problem: Exception = error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            problem = error
        raise MissingFileError(f"{self.source!r} is no folder, and the hub did not give its {name}: {problem}")
