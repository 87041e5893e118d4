"""Safetensors files and their configs, as a Checkpoint."""

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tetrad.checkpoints.storage import safetensors_choice
from tetrad.checkpoints.storage.checkpoint import REMEMBERED_CHECKPOINTS, Contents, Outline
from tetrad.checkpoints.storage.folders import FileVersion, Folder, UnansweredError
from tetrad.checkpoints.storage.json_files import read_object
from tetrad.checkpoints.storage.safetensors_header import Entry, map_file, read_header

_SIDE_CONFIGS = "quantize_config.json", "quantization_config.json", "quant_config.json"

_Files = tuple[tuple[str, FileVersion], ...]  # with their names


class Safetensors:
    """It keeps the files that it reads mapped, so each load makes its own."""

    def __init__(self, folder: Folder) -> None:
        self.source, self.folder = folder.source, folder
        self.unanswered: list[OSError] = []
        config = FileVersion.of(folder.require("config.json"))
        choice = safetensors_choice.choose(folder, _read_config(config).get("transformers_weights"))
        whole = tuple((name, FileVersion.of(folder.require(name))) for name in choice.whole)
        self._listing = _Listing.of(whole, choice.index_file)
        self.shard_of = self._listing.shard_of  # by tensor
        self.contents = _contents(config, self._side_configs() if self._listing.has_qweights else (), self._listing)
        self._opened: dict[str, tuple[dict[str, Entry], UntypedStorage]] = {}

    def shape(self, name: str) -> list[int]:
        return list(self._locate(name, self.shard_of[name])[0].shape)

    def block_type(self, name: str) -> None:
        return None

    def outline(self, name: str) -> Outline:
        return self._locate(name, self.shard_of[name])[0].outline(name)

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        shard = self.shard_of[name]
        entry, file = self._locate(name, shard)
        for other in self._listing.repeated_in.get(name, ()):
            twin, twin_file = self._locate(name, other)
            alike = (twin.type_name, twin.shape) == (entry.type_name, entry.shape)
            if not alike or not torch.equal(twin.bytes_in(twin_file), entry.bytes_in(file)):
                raise ValueError(
                    f"{name} is in both {shard} and {other} of {self.source}, with different values; "
                    "remove the files that do not belong, or add an index"
                )
        tensor = entry.tensor(name, file)
        return tensor if index is None else tensor[index]

    def _side_configs(self) -> _Files:
        found = []
        for name in _SIDE_CONFIGS:
            try:
                if path := self.folder.find(name):
                    found.append((name, FileVersion.of(path)))
            except UnansweredError as error:  # it matters only if nothing else settles what the file would
                self.unanswered.append(error)
        return tuple(found)

    def _locate(self, name: str, shard: str) -> tuple[Entry, UntypedStorage]:
        if shard not in self._opened:
            path = self.folder.require(shard)
            self._opened[shard] = self._listing.header(shard, FileVersion.of(path)), map_file(path)
        header, file = self._opened[shard]
        if name not in header:
            raise ValueError(f"{name} is not in {shard} of {self.source}, where the index puts it; fetch both again")
        return header[name], file


class _Listing:
    """Which file holds each tensor, and the headers that have been read so far."""

    def __init__(self, whole: _Files, index: FileVersion | None) -> None:
        self._headers = {shard: (file, read_header(file.path)) for shard, file in whole}
        self.shard_of: dict[str, str] = {}
        self.repeated_in: dict[str, list[str]] = {}
        for shard, (_, header) in self._headers.items():
            for name in header:
                if self.shard_of.setdefault(name, shard) != shard:
                    self.repeated_in.setdefault(name, []).append(shard)
        if index is not None:
            listed = safetensors_choice.read_index(index).shard_of
            self.shard_of = {
                name: shard for name, shard in listed.items() if shard not in self._headers
            } | self.shard_of
        self.has_qweights = any(name.endswith(".qweight") for name in self.shard_of)  # their writers have side configs

    @staticmethod
    @functools.lru_cache(REMEMBERED_CHECKPOINTS)
    def of(whole: _Files, index: FileVersion | None) -> "_Listing":
        return _Listing(whole, index)

    def header(self, shard: str, file: FileVersion) -> dict[str, Entry]:
        if shard not in self._headers or self._headers[shard][0] != file:
            header = read_header(file.path)
            self._check_listed(header, file)
            self._headers[shard] = file, header
        return self._headers[shard][1]

    def _check_listed(self, header: dict[str, Entry], file: FileVersion) -> None:
        """transformers takes every tensor of a shard. An expert must not lose one, such as a bias, to a stale index."""
        unlisted = [name for name in header if name not in self.shard_of and ".experts." in name]
        owners = {name.rpartition(".")[0] for name in self.shard_of} if unlisted else set()
        for name in unlisted:
            if name.rpartition(".")[0] in owners:
                raise ValueError(f"{file.path} holds {name}, which the index leaves out; list it, or delete the index")


@functools.lru_cache(REMEMBERED_CHECKPOINTS)
def _read_config(file: FileVersion) -> dict[str, Any]:
    return read_object(file.path)


@functools.lru_cache(REMEMBERED_CHECKPOINTS)
def _contents(config: FileVersion, side_configs: _Files, listing: _Listing) -> Contents:
    return Contents(
        _read_config(config), listing.shard_of, {name: read_object(file.path) for name, file in side_configs}
    )
