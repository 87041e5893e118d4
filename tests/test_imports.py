"""Imports run down the table in docs/development.md, and no backend imports another."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/tetrad"
TABLE = (ROOT / "docs/development.md").read_text(encoding="utf-8").partition("## The tests")[0]
ROWS = [re.findall(r"`(.+?)`", row) for row in re.findall(r"^\| (`.+?) \|", TABLE, flags=re.MULTILINE)]
FILES = sorted(path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py"))
BACKENDS = "backends/reference.py", "backends/cuda/", "backends/triton/"


def place(file):
    """Its row, and the entry in it that is the closest match."""
    return max(
        ((row, name) for row, names in enumerate(ROWS) for name in names if file.startswith(name)),
        key=lambda found: len(found[1]),
    )


def imported(file):
    for node in ast.walk(ast.parse((SOURCE / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            for alias in node.names if node.module.split(".")[0] == "tetrad" else ():
                folder = node.module.split(".")[1:]
                stems = ("/".join(parts) for parts in ([*folder, alias.name], folder) if parts)
                options = (stem + end for stem in stems for end in (".py", "/__init__.py"))
                yield next((each for each in options if each in FILES), "__init__.py")


@pytest.mark.parametrize("file", FILES)
def test_imports_run_downwards(file):
    row, name = place(file)
    for other in imported(file):
        other_row, other_name = place(other)
        assert other_row >= row, f"{file} imports {other}"
        assert name == other_name or not {name, other_name} <= set(BACKENDS), f"{file} imports {other}"
