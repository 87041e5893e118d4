import re
import runpy
from pathlib import Path

import pytest

from support import samples, writers

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_figures_match_the_saved_run_and_links_resolve(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    text = page.read_text(encoding="utf-8")
    assert runpy.run_path(str(ROOT / "tools/update_docs.py"))["fill"](text) == text
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!https:)([^)#]+)", text))


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs/api.md"], ids=lambda page: page.name)
@pytest.mark.parametrize("removed", ["", ", ep=(0, 8)"], ids=["as written", "without ranks"])
def test_the_examples_run(page, removed, tmp_path):
    writers.save(tmp_path, *writers.block(samples.layer_weights(8, 64, 32)))
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    blocks, names = [block for block in blocks if "from_pretrained" not in block], {}  # test_granite.py runs those
    exec("".join(blocks).replace('"path/to/Kimi-K2.5"', repr(str(tmp_path))).replace(removed, ""), names)
    assert names["y"].isfinite().all() and names["y"].any()
