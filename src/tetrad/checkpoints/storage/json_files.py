"""Reading a config or an index, within limits."""

import json
from pathlib import Path
from typing import Any

from tetrad.specs.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH


def read_object(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise ValueError(f"{path} has {size} bytes; the limit is {MAX_JSON_BYTES >> 20} MiB for a JSON file")
    too_deep = ValueError(f"{path} is nested too deeply; the limit is {MAX_JSON_DEPTH} levels of JSON")
    try:
        value = json.loads(path.read_bytes())  # from bytes, which allows a byte order mark
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise too_deep
    return value
