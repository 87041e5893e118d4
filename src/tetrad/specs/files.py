"""Writing a file that a reader sees whole or not at all."""

import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    private = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        private.write_bytes(data)
        private.replace(path)
    finally:
        private.unlink(missing_ok=True)
