"""The disk cache of compiled kernels.

There are no locks. An entry is written under a private name and renamed into place, and it carries a checksum, so
a reader sees a whole entry or none. Ranks that start together may each compile the same kernel once.
"""

import hashlib
import os
import warnings
from pathlib import Path

from tetrad.specs.files import write_atomically

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    """Where entries go, or None for a user without a home."""
    try:
        if override := os.environ.get("TETRAD_CACHE_DIR"):
            return Path(override).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tetrad"
    except RuntimeError:
        return None


def read(name: str) -> bytes | None:
    """The entry's bytes, or None if it is missing or damaged."""
    if (stored := _read_file(name)) is None:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if _checksum(payload) == checksum else None


def write(name: str, payload: bytes) -> None:
    """Store an entry, or warn that it cannot be stored."""
    _write_file(name, _checksum(payload) + payload)


def find_plain(name: str) -> Path | None:
    """A plain entry is for a compiler that opens it by its path, so its checksum lies beside it."""
    root, payload = folder(), _read_file(name)
    return root / name if root and payload is not None and _checksum(payload) == _read_file(f"{name}.sha256") else None


def write_plain(name: str, payload: bytes) -> Path | None:
    """None, with a warning, if it cannot be stored."""
    path = _write_file(name, payload)
    return path if path and _write_file(f"{name}.sha256", _checksum(payload)) else None


def _checksum(payload: bytes) -> bytes:
    return hashlib.sha256(payload).digest()


def _read_file(name: str) -> bytes | None:
    try:
        return None if (root := folder()) is None else (root / name).read_bytes()
    except OSError:
        return None


def _write_file(name: str, data: bytes) -> Path | None:
    if (root := folder()) is None:
        _warn("this user has no home folder")
        return None
    try:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(root / name, data)
    except OSError as error:
        _warn(f"{root}: {error.strerror}")
        return None
    return root / name


def _warn(reason: str) -> None:
    warnings.warn(
        f"Tetrad cannot write its kernel cache ({reason}), so each process compiles again. "
        "Set TETRAD_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=1,
    )
