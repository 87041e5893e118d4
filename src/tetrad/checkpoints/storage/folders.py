"""Where a checkpoint's files are, and whether one is still what it was."""

import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

_SECOND = 10**9  # in nanoseconds


class MissingFileError(FileNotFoundError, ValueError):
    """Also a ValueError, like every other fault of a checkpoint."""


class UnansweredError(MissingFileError):
    """The hub did not say whether a file exists: it failed, or it was out of reach (`offline`)."""

    offline = False


class FileVersion(NamedTuple):
    """Equal for two looks at a file only if it has not changed between them."""

    path: Path
    stamp: object

    @staticmethod
    def of(path: Path) -> "FileVersion":
        status = path.stat()
        # A second write within one tick of the file system's clock would leave the same times.
        tick = _SECOND // 50 if status.st_ctime_ns % _SECOND else 2 * _SECOND
        if abs(time.time_ns() - status.st_ctime_ns) < tick:
            return FileVersion(path, object())
        return FileVersion(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def is_visible(name: str) -> bool:
    return not any(part.startswith(".") for part in name.split("/"))


class Folder(ABC):
    """`chosen` is the file that the source names, if it names one."""

    commit: str | None = None  # on the hub, the one that all its files come from

    def __init__(self, source: str, chosen: str | None) -> None:
        self.source, self.chosen = source, chosen

    @abstractmethod
    def names(self, suffix: str) -> list[str]:
        """Of the files that end so, sorted."""

    @abstractmethod
    def all_names(self) -> list[str]:
        """Of its files at any depth, sorted, without hidden ones."""

    @abstractmethod
    def find(self, name: str) -> Path | None:
        """None only if there is no such file."""

    @abstractmethod
    def is_at_hand(self, name: str) -> bool:
        """Whether the file is on this machine."""

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise MissingFileError(f"{name} is missing from {self.source}")
        return path


class LocalFolder(Folder):
    def __init__(self, source: str, path: Path, chosen: str | None) -> None:
        super().__init__(source, chosen)
        self._path = path

    def names(self, suffix: str) -> list[str]:
        return sorted(path.name for path in self._path.glob(f"[!.]*{suffix}") if path.is_file())

    def all_names(self) -> list[str]:
        found = (path.relative_to(self._path).as_posix() for path in self._path.rglob("*") if path.is_file())
        return sorted(filter(is_visible, found))

    def find(self, name: str) -> Path | None:
        return self._path / name if self.is_at_hand(name) else None

    def is_at_hand(self, name: str) -> bool:
        return (self._path / name).is_file()
