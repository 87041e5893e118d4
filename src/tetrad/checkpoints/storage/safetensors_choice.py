"""Which of a folder's safetensors files count. Where transformers has a rule, this follows it."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tetrad.checkpoints.storage.checkpoint import REMEMBERED_CHECKPOINTS
from tetrad.checkpoints.storage.folders import FileVersion, Folder, LocalFolder, MissingFileError, UnansweredError
from tetrad.checkpoints.storage.json_files import read_object

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<total>\d+)(?P<suffix>\..*)")


class Index(NamedTuple):
    shard_of: dict[str, str]  # by tensor
    shards: frozenset[str]


class Choice(NamedTuple):
    """The tensors are all those of the `whole` files, and those that the index puts in any other."""

    whole: tuple[str, ...] = ()
    index_file: FileVersion | None = None


def choose(folder: Folder, named_by_config: object) -> Choice:
    """`named_by_config` is the config's transformers_weights."""
    chosen = folder.chosen if folder.chosen and folder.chosen.endswith((".safetensors", ".index.json")) else None
    if chosen is None and named_by_config is not None:
        chosen = str(named_by_config)
        _check_inside([chosen], f"transformers_weights in the config.json of {folder.source}")
    if chosen is None:
        return _by_default(folder)
    if chosen.endswith(".json"):
        return Choice(index_file=FileVersion.of(folder.require(chosen)))
    if index := _index_beside(folder, chosen):
        return Choice((chosen,), index)
    if number := _NUMBERED.fullmatch(chosen):
        return Choice(_whole_sets(folder, [name for name in _numbered(folder) if _set_of(name) == _set_of(number)]))
    return Choice((chosen,))


@functools.lru_cache(REMEMBERED_CHECKPOINTS)
def read_index(file: FileVersion) -> Index:
    shard_of = read_object(file.path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ValueError(f"{file.path} has no weight_map from tensors to files")
    shards = frozenset(shard_of.values())
    _check_inside(shards, file.path)
    return Index(shard_of, shards)


def _by_default(folder: Folder) -> Choice:
    try:
        has_single = folder.find(_SINGLE) is not None
    except UnansweredError:
        if not folder.is_at_hand(_INDEX):  # whoever fetched the index would have fetched that file too
            raise
        has_single = False
    if has_single:
        return Choice((_SINGLE,), _index_beside(folder, _SINGLE))
    if path := folder.find(_INDEX):
        return Choice(index_file=FileVersion.of(path))
    if isinstance(folder, LocalFolder) and (every := folder.names(".safetensors")):
        return Choice(_whole_sets(folder, _numbered(folder)) or tuple(every))
    raise MissingFileError(f"{_SINGLE} is missing from {folder.source}, and so is {_INDEX}")


def _index_beside(folder: Folder, name: str) -> FileVersion | None:
    """The index, if the file is one of its shards. Any other is left from another model, and may be damaged."""
    with contextlib.suppress(ValueError):
        if path := folder.find(_INDEX):
            shards = read_index(file := FileVersion.of(path)).shards
            if name in shards:
                return file
            if folder.chosen != name and shards and all(map(folder.is_at_hand, shards)):
                warnings.warn(
                    f"{folder.source} has both {name} and the shards of {_INDEX}. Like transformers, Tetrad reads the "
                    f"first. For the shards, delete {name}.",
                    RuntimeWarning,
                    stacklevel=1,
                )
    return None


def _numbered(folder: Folder) -> list[re.Match[str]]:
    return [match for match in map(_NUMBERED.fullmatch, folder.names(".safetensors")) if match]


def _set_of(shard: re.Match[str]) -> tuple[str, int]:
    return shard["stem"], int(shard["total"])


def _whole_sets(folder: Folder, shards: list[re.Match[str]]) -> tuple[str, ...]:
    """Their names, if none is missing. Most writers count from 1, and some from 0."""
    for key, member in {_set_of(shard): shard for shard in shards}.items():
        numbers = {int(shard["number"]) for shard in shards if _set_of(shard) == key}
        wanted = range(int(member["total"])) if 0 in numbers else range(1, int(member["total"]) + 1)
        if (absent := next((number for number in wanted if number not in numbers), None)) is not None:
            name = f"{member['stem']}-{absent:0{len(member['number'])}}-of-{member['total']}{member['suffix']}"
            raise MissingFileError(f"{name} is missing from {folder.source}, and no index says what it holds; fetch it")
    return tuple(shard.string for shard in shards)


def _check_inside(names: Iterable[str], where: str | Path) -> None:
    for name in names:
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:  # it knows both separators
            raise ValueError(f"{where} points outside its folder, to {name}")
