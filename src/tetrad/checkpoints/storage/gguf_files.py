"""A GGUF file, or the parts of a split one, as a Checkpoint. Its config is the header's keys for its architecture."""

import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from tetrad.checkpoints.storage.checkpoint import REMEMBERED_CHECKPOINTS, Contents, Outline
from tetrad.checkpoints.storage.folders import FileVersion, Folder
from tetrad.checkpoints.storage.gguf_header import Entry, Header, read_header

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_FLOATS: dict[int, torch.dtype] = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_TRANSFORMERS_NAMES = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_TOKEN_IDS = "bos_token_id", "eos_token_id", "eot_token_id", "eom_token_id"


class _Stored(NamedTuple):
    path: Path
    entry: Entry


class Gguf:
    """It keeps the files that it reads mapped, so each load makes its own."""

    def __init__(self, folder: Folder) -> None:
        self.source = folder.source
        self.unanswered: list[OSError] = []
        self.contents, self._stored = _read(tuple(FileVersion.of(folder.require(name)) for name in _parts(folder)))
        self._mapped = functools.cache(functools.partial(numpy.memmap, mode="r"))

    def shape(self, name: str) -> list[int]:
        return list(self._stored[name].entry.shape)

    def block_type(self, name: str) -> str | None:
        kind = self._stored[name].entry.type
        if not isinstance(kind, GGMLQuantizationType):
            raise ValueError(f"{name} has the type {kind}, which is newer than the gguf package; use another file")
        return None if kind in _FLOATS else kind.name

    def outline(self, name: str) -> Outline:
        entry = self._stored[name].entry
        if self.block_type(name):
            return Outline(torch.uint8, entry.shape_in_bytes)
        return Outline(_FLOATS[entry.type], entry.shape)

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        path, entry = self._stored[name]
        dtype, shape = self.outline(name).dtype, entry.shape_in_bytes
        data = self._mapped(path)[entry.start : entry.start + math.prod(shape)].reshape(shape)
        if len(shape) == 1:  # its entries are values, not rows of bytes
            return torch.tensor(data).view(dtype)[... if index is None else index]
        return torch.tensor(data if index is None else data[index]).view(dtype)


def _parts(folder: Folder) -> Iterator[str]:
    listed = [folder.chosen] if folder.chosen else folder.names(".gguf")
    listed = [name for name in listed if "mmproj" not in name and "imatrix" not in name] or listed
    if len({_PART.sub(r"\1", name) for name in listed}) > 1:
        raise ValueError(f"{folder.source} holds several GGUF models; add one to the source: {', '.join(listed)}")
    if part := _PART.search(listed[0]):
        return (f"{listed[0][: part.start()]}-{i + 1:05}-of-{part[1]}.gguf" for i in range(max(int(part[1]), 1)))
    return iter(listed)


@functools.lru_cache(REMEMBERED_CHECKPOINTS)
def _read(parts: tuple[FileVersion, ...]) -> tuple[Contents, dict[str, _Stored]]:
    headers = {part.path: read_header(part.path) for part in parts}
    stored: dict[str, _Stored] = {}
    for path, header in headers.items():
        for name, entry in header.tensors.items():
            if (first := stored.setdefault(name, _Stored(path, entry)).path) != path:
                raise ValueError(f"{name} is in both {first} and {path}; fetch all parts of one model")
    _check_split(headers, len(stored))
    return Contents(_config(headers[parts[0].path].fields), stored), stored


def _check_split(headers: dict[Path, Header], tensors: int) -> None:
    """As llama.cpp does. A file that was merged from parts says that it has 0."""
    for number, (path, header) in enumerate(headers.items()):
        if header.fields.get("split.count") in (None, 0, 1):
            continue
        for key, found in ("split.count", len(headers)), ("split.no", number), ("split.tensors.count", tensors):
            if (stated := header.fields.get(key, found)) != found:
                raise ValueError(
                    f"{path} is part of a split model, and its {key} is {stated}, but the files make that {found}; "
                    "fetch all parts of one model, and keep their names (NAME-00001-of-00003.gguf)"
                )


def _config(fields: dict[str, Any]) -> dict[str, Any]:
    architecture = str(fields.get("general.architecture"))
    own = {key.removeprefix(f"{architecture}."): fields[key] for key in fields if key.startswith(f"{architecture}.")}
    config = {_TRANSFORMERS_NAMES.get(key, key.replace(".", "_")): value for key, value in own.items()}
    tokens = {name: fields[key] for name in _TOKEN_IDS if (key := f"tokenizer.ggml.{name}") in fields}
    return config | tokens | {"model_type": architecture}
