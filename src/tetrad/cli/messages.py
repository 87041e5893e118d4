"""The library's messages name Python keywords and environment variables. A command's name its flags."""

import argparse
import re

_FLAGS = {
    r"\b(quantize|activation|input_format)='(\w+)'": r"\1= \2",
    r", limit=": " --limit ",
    r"\b(quantize|activation)=": r"--\1",
    r"\bthe size in (ep|tp)\b": r"--\1",
    r"\bgive (ep|tp)\b": r"give --\1",
    r"^layer must\b": "--layer must",
    r"\binput_format=?": "--input-format",
    r"\buse from_pretrained\b": "only tetrad.from_pretrained runs this model",
}
_BACKEND_FLAG = {r"\b[Ss]et TETRAD_BACKEND=": "pass --backend "}
_GIVEN_BACKEND_FLAG = {r"\bTETRAD_BACKEND[= ]": "--backend "}


def in_flags(message: object, args: argparse.Namespace) -> str:
    """The user's own text, such as a path, stays as it is."""
    rules = _FLAGS | (_BACKEND_FLAG if "backend" in args else {})
    rules |= _GIVEN_BACKEND_FLAG if getattr(args, "backend", None) else {}
    own = [str(text) for name in ("checkpoint", "out", "json", "only") if (text := getattr(args, name, None))]
    own = [text for text in own if any(re.search(pattern, text) for pattern in rules)]
    pieces = re.split(f"({'|'.join(map(re.escape, own))})", str(message)) if own else [str(message)]
    for pattern, flag in rules.items():
        pieces = [piece if piece in own else re.sub(pattern, flag, piece) for piece in pieces]
    return "".join(pieces)
