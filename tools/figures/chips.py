"""The README's table of chips."""

import re

from figures.runs import Report
from figures.tables import markdown
from tetrad.runtime import choice
from tetrad.specs.chips import CHIPS


def support(tests: Report, timings: Report) -> str:
    """How far each chip's kernels are proven, by the recorded runs. Chips that stand alike share a row."""

    def gpus_that_passed(backend: str, arch: str | None = None) -> list[str]:
        return [
            gpu
            for gpu, run in tests.items()
            if arch in (None, run["arch"])
            and (counts := run["backends"].get(backend, {})).get("passed")
            and not counts.get("failed")
        ]

    def listed(gpus: list[str]) -> str:
        return " and ".join(f"an {re.sub('^NVIDIA | [0-9]+GB.*', '', gpu)}" for gpu in gpus)

    def proof(backend: str, arch: str) -> str:
        if own := gpus_that_passed(backend, arch):
            timed = f" Timed on {listed([timings['device']])}." if timings["device"] in own else ""
            return f"Tested on {listed(own)}.{timed}"
        others = gpus_that_passed(backend)
        elsewhere = f", and the same source passes the tests on {listed(others)}" if others else ""
        return f"**Never run on these GPUs.** The kernels compile for them{elsewhere}."

    rows: dict[tuple[str, str], list[str]] = {}
    for arch, chip in CHIPS.items():
        backend = choice.default_for(arch).name
        rows.setdefault((backend, proof(backend, arch)), []).append(chip.products)
    ordered = sorted(rows.items(), key=lambda row: not row[0][1].startswith("Tested"))
    lines = [[", ".join(products), f"`{backend}`", text] for (backend, text), products in ordered]
    ran = {run["arch"] for run in tests.values()}
    if fp4 := [chip.products for arch, chip in CHIPS.items() if chip.fp4_formats and arch not in ran]:
        untried = "**Never run.** The kernels compile to these GPUs' FP4 instruction. Other GPUs emulate it."
        lines.append([f"FP4 activations on {', '.join(fp4)}", "`triton`", untried])
    return markdown(["GPU", "Backend", "How far it is proven"], *lines, align="---")
