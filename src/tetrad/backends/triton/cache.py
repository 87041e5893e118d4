"""Triton's files in Tetrad's kernel cache. Triton's own manager believes a damaged file, and fails on a full disk."""

import contextlib
import functools
import json
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import triton
from triton.runtime.cache import CacheManager, FileCacheManager

from tetrad.backends import kernel_cache

_LOCK = threading.RLock()  # Triton's settings are global


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    with _LOCK, triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = _manager
        yield


def _manager(key: str, **debugging: bool) -> CacheManager:
    """Dumps and overrides stay where Triton's documents say."""
    return FileCacheManager(key, **debugging) if debugging else _CheckedFiles(key)


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """For files that the cache cannot take, since Triton reads each one back. It lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="tetrad-")


class _CheckedFiles(CacheManager):
    """The files of one kernel. A group lists them by name, so the cache may move."""

    def __init__(self, key: str) -> None:
        self._folder = f"triton/{key}"

    def get_file(self, filename: str) -> str | None:
        path = kernel_cache.find_plain(f"{self._folder}/{filename}")
        return None if path is None else str(path)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        payload = data if isinstance(data, bytes) else str(data).encode()
        if (path := kernel_cache.write_plain(f"{self._folder}/{filename}", payload)) is None:
            path = Path(_spare_folder().name, self._folder, filename)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(payload)
        return str(path)

    def get_group(self, filename: str) -> dict[str, str] | None:
        if (listed := kernel_cache.read(f"{self._folder}/{filename}.group")) is None:
            return None
        members = json.loads(listed)
        paths = {name: path for name in members if (path := self.get_file(name))}
        return paths if len(paths) == len(members) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        kernel_cache.write(f"{self._folder}/{filename}.group", json.dumps(list(group)).encode())
