"""A checkpoint's files: safetensors or GGUF, in a folder or on the hub. Nothing in them is ever executed."""

import os
from typing import Any

from tetrad.checkpoints.storage.checkpoint import Checkpoint
from tetrad.checkpoints.storage.folders import Folder, MissingFileError
from tetrad.checkpoints.storage.safetensors_files import Safetensors


def open_checkpoint(source: str | os.PathLike[str], **hub: Any) -> Checkpoint:
    folder = Folder(source, **hub)
    if folder.chosen and not folder.chosen.endswith((".safetensors", ".json", ".gguf")):
        raise ValueError(f"{folder.source} is not a safetensors or GGUF file, which are the kinds that Tetrad reads")
    if not (folder.chosen or "").endswith(".gguf"):
        try:
            return Safetensors(folder)
        except MissingFileError:
            if folder.chosen or not folder.names(".gguf"):
                raise
    from tetrad.checkpoints.storage.gguf_files import Gguf

    return Gguf(folder)
