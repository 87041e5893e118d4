"""Where a checkpoint's files are: in a local folder, or on the Hugging Face Hub, which is asked only when needed."""

import json
import os
import re
from pathlib import Path
from typing import Any


class MissingFileError(FileNotFoundError, ValueError):
    """Also a ValueError, like every other fault of a checkpoint."""


class Folder:
    """`chosen` is the file that the source names, if it names one. `options` are those of `hf_hub_download`."""

    def __init__(self, source: str | os.PathLike[str], **options: Any) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a folder, a file or a hub id, got {type(source).__name__}")
        self.source, path = os.fspath(source), Path(os.path.expanduser(source))
        self._options, path = options, path / options.get("subfolder", "")
        self.local = path.parent if path.is_file() else path if path.is_dir() else None
        self.chosen: str | None = path.name if path.is_file() else None
        if self.local is None:
            hub = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", source) if isinstance(source, str) else None
            if hub is None or hub[1].endswith((".gguf", ".safetensors")):
                raise MissingFileError(f"source {self.source!r} is neither a folder nor a hub id, nor a file")
            self._repository, self.chosen = hub[1], hub[2]

    def names(self, suffix: str) -> list[str]:
        if self.local:
            return sorted(path.name for path in self.local.glob(f"[!.]*{suffix}") if path.is_file())
        from huggingface_hub import list_repo_files

        try:
            return sorted(name for name in list_repo_files(self._repository) if name.endswith(suffix))
        except Exception:  # offline, or no such repository; fetching a file then says which
            return []

    def find(self, name: str) -> Path | None:
        if self.local:
            return path if (path := self.local / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._repository, name, **self._options))
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            message = f"{self.source!r} is no folder, and the hub did not give its {name}: {error}"
            raise MissingFileError(message) from error

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            where = self.source if self.local else f"{self.source!r}, which is no folder and was sought on the hub"
            raise MissingFileError(f"{name} is missing from {where}")
        return path

    def json(self, name: str) -> dict[str, Any]:
        data = self.require(name).read_bytes()
        try:
            value = json.loads(data)  # from bytes, which allows a byte order mark
        except ValueError as error:
            raise ValueError(f"{name} in {self.source} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise ValueError(f"{name} in {self.source} must hold a JSON object")
        return value
