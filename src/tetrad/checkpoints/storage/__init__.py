"""A checkpoint's files: safetensors or GGUF, in a folder or on the hub. Nothing in them is ever executed."""

import os
import re
from pathlib import Path
from typing import Any

from tetrad.checkpoints.storage.checkpoint import Checkpoint, StoredCheckpoint
from tetrad.checkpoints.storage.folders import Folder, LocalFolder, MissingFileError, UnansweredError
from tetrad.checkpoints.storage.safetensors_files import Safetensors

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+\.gguf))?")


def open_checkpoint(source: str | os.PathLike[str], **hub_options: Any) -> Checkpoint:
    """`hub_options` are those of `hf_hub_download`."""
    return _open(_open_folder(source, hub_options))


def open_headers(source: str, scratch: Path) -> StoredCheckpoint:
    """Its tensors must not be read. From the hub only headers are fetched, into the folder `scratch`."""
    return _open(_open_folder(source, {}, scratch))


def _open(folder: Folder) -> StoredCheckpoint:
    if folder.chosen and not folder.chosen.endswith((".safetensors", ".json", ".gguf")):
        raise ValueError(f"{folder.source} is not a safetensors or GGUF file, which are the kinds that Tetrad reads")
    if not (folder.chosen or "").endswith(".gguf"):
        try:
            return Safetensors(folder)
        except MissingFileError as error:
            hub_failed = isinstance(error, UnansweredError) and not error.offline
            if hub_failed or folder.chosen or not folder.names(".gguf"):
                raise
    from tetrad.checkpoints.storage.gguf_files import Gguf

    return Gguf(folder)


def _open_folder(
    source: str | os.PathLike[str], hub_options: dict[str, Any], for_headers: Path | None = None
) -> Folder:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a folder, a file or a hub id, got {type(source).__name__}")
    path = Path(os.path.expanduser(source)) / hub_options.get("subfolder", "")
    if path.is_file():
        return LocalFolder(os.fspath(source), path.parent, path.name)
    if path.is_dir():
        return LocalFolder(os.fspath(source), path, None)
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub_id is None or hub_id["repository"].endswith((".gguf", ".safetensors")):
        raise MissingFileError(f"source {os.fspath(source)!r} is neither a folder nor a hub id, nor a file")
    from tetrad.checkpoints.storage.hub import HubFolder, HubHeaders

    if for_headers:
        return HubHeaders(hub_id["repository"], hub_id["file"], for_headers)
    return HubFolder(hub_id["repository"], hub_id["file"], hub_options)
