"""The disk cache of compiled kernels.

There are no locks. An entry is written under a private name and renamed into place, and it carries a checksum, so
a reader sees a whole entry or none. Ranks that start together may each compile the same kernel once.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    """Where entries go, or None for a user without a home."""
    try:
        if override := os.environ.get("TETRAD_CACHE_DIR"):
            return Path(override).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tetrad"
    except RuntimeError:
        return None


def writable_folder() -> Path | None:
    """For a compiler that keeps entries of its own. Warns if there is none."""
    if (root := folder()) is None:
        _warn("this user has no home folder")
        return None
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if root.is_dir() and (os.access(root, os.W_OK) or (root / "triton").is_dir()):
        return root
    _warn(str(root))
    return None


def read(name: str) -> bytes | None:
    """The entry's bytes, or None if it is missing or damaged."""
    if (root := folder()) is None:
        return None
    try:
        stored = (root / name).read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def write(name: str, payload: bytes) -> None:
    """Store an entry, or warn that it cannot be stored."""
    if (root := folder()) is None:
        return _warn("this user has no home folder")
    private = root / f"{name}.{uuid.uuid4().hex}.tmp"
    try:
        root.mkdir(parents=True, exist_ok=True)
        private.write_bytes(hashlib.sha256(payload).digest() + payload)
        private.replace(root / name)
    except OSError as error:
        with contextlib.suppress(OSError):
            private.unlink()
        _warn(f"{root}: {error.strerror}")


def _warn(reason: str) -> None:
    warnings.warn(
        f"Tetrad cannot write its kernel cache ({reason}), so each process compiles again. "
        "Set TETRAD_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=1,
    )
