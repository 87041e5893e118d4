"""Which compiled kernels a launcher is made of. A backend notes each one as it hands it out."""

import contextlib
import hashlib
from collections.abc import Iterator
from contextvars import ContextVar

_noted: ContextVar[set[str]] = ContextVar("noted")


def digest(binary: bytes) -> str:
    return hashlib.sha256(binary).hexdigest()


def note(digest: str) -> None:
    _noted.get(set()).add(digest)


@contextlib.contextmanager
def noting() -> Iterator[set[str]]:
    """Gives the digests that this thread notes meanwhile."""
    token = _noted.set(digests := set[str]())
    try:
        yield digests
    finally:
        _noted.reset(token)
