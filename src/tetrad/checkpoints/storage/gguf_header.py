"""The header of one GGUF file, by the format's specification (ggml's docs/gguf.md).

The gguf package's reader believes any count that a header claims, and makes an array of each word of a vocabulary,
which takes seconds. This one has limits, and steps over whatever is long.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tetrad.specs.limits import MAX_GGUF_ENTRIES, MAX_GGUF_ITEMS, MAX_LAYERS, MAX_NAME_LENGTH
from tetrad.specs.sizes import round_up

_VERSIONS = 2, 3
_MAX_AXES = 4
_SCALARS = {  # in the notation of `struct`
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    type: GGMLQuantizationType | int  # a plain number, if it is newer than the gguf package
    shape: tuple[int, ...]  # in values, with the fastest axis last
    start: int  # in the file

    @property
    def shape_in_bytes(self) -> tuple[int, ...]:
        block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(self.type)]
        return *self.shape[:-1], self.shape[-1] // block_values * block_bytes


class Header(NamedTuple):
    fields: dict[str, Any]  # None for a list of strings, and for a string or list too long to be a setting
    tensors: dict[str, Entry]


def read_header(path: Path) -> Header:
    if not path.stat().st_size:
        raise ValueError(f"{path} is truncated: it is empty; fetch it again")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _Parser(path, data).header()
        except (struct.error, OverflowError) as error:
            raise ValueError(f"{path} is truncated or corrupt: it ends within its header; fetch it again") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at, self._items = path, data, 0, 0

    def header(self) -> Header:
        magic, version, tensor_count, field_count = self._take("4sIQQ")
        if magic != b"GGUF":
            self._corrupt("it does not start as a GGUF file")
        if version and not version & 0xFFFF:
            raise ValueError(f"{self._path} is big-endian; fetch the little-endian file")
        if version not in _VERSIONS:
            raise ValueError(f"{self._path} has GGUF version {version}, but Tetrad reads {_VERSIONS}; convert it again")
        self._check_limit(max(tensor_count, field_count), MAX_GGUF_ENTRIES, "tensors or keys")
        fields: dict[str, Any] = {}
        for _ in range(field_count):
            key = self._new_name(fields)
            fields[key] = self._value(key, *self._take("I"))
        tensors: dict[str, Entry] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._entry(name)
        alignment = fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            self._corrupt(f"its general.alignment is {alignment!r}")
        data_start = round_up(self._at, alignment)
        return Header(fields, {name: self._placed(name, entry, data_start) for name, entry in tensors.items()})

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _string(self) -> str | None:
        (length,) = self._take("Q")
        start, self._at = self._at, self._at + length
        return self._data[start : self._at].decode(errors="replace") if length <= MAX_NAME_LENGTH else None

    def _new_name(self, earlier: dict[str, Any]) -> str:
        if (name := self._string()) is None:
            self._corrupt(f"a name is longer than the limit of {MAX_NAME_LENGTH} bytes")
        if name in earlier:
            self._corrupt(f"it has {name} twice")
        return name

    def _value(self, key: str, kind: GGUFValueType) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._take(self._scalar(key, kind))[0]
        kind, count = self._take("IQ")
        self._items += count
        self._check_limit(self._items, MAX_GGUF_ITEMS, f"items in its arrays, with those of {key}")
        if kind == GGUFValueType.STRING:
            at, data, length_at = self._at, self._data, _LENGTH.unpack_from  # a vocabulary makes this loop hot
            for _ in range(count):
                at += _LENGTH.size + length_at(data, at)[0]
            self._at = at
            return None
        layout = f"{count}{self._scalar(key, kind)}"
        if count <= MAX_LAYERS:
            return list(self._take(layout))
        self._at += struct.calcsize(f"<{layout}")
        return None

    def _scalar(self, key: str, kind: GGUFValueType) -> str:
        if kind not in _SCALARS:  # llama.cpp has no arrays of arrays either
            self._corrupt(f"{key} has values of the type {kind}")
        return _SCALARS[kind]

    def _entry(self, name: str) -> Entry:
        (axes,) = self._take("I")
        self._check_limit(axes, _MAX_AXES, f"axes for {name}")
        *sizes, kind, offset = self._take(f"{axes}QIQ")
        known = kind in GGML_QUANT_SIZES
        return Entry(GGMLQuantizationType(kind) if known else kind, tuple(reversed(sizes)) or (1,), offset)

    def _placed(self, name: str, entry: Entry, data_start: int) -> Entry:
        entry = entry._replace(start=data_start + entry.start)
        if isinstance(entry.type, GGMLQuantizationType):
            if entry.shape[-1] % GGML_QUANT_SIZES[entry.type][0]:
                self._corrupt(f"the rows of {name} are no whole blocks of {entry.type.name}")
            if entry.start + math.prod(entry.shape_in_bytes) > len(self._data):
                self._corrupt(f"{name}, of shape {list(entry.shape)}, ends after the file does")
        return entry

    def _check_limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            self._corrupt(f"it claims {count} {what}, and the limit is {limit}")

    def _corrupt(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._path} is truncated or corrupt: {problem}; fetch it again")
