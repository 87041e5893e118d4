"""The saved runs, docs/*.json, and what follows from their rows."""

import json
import statistics
from pathlib import Path
from typing import Any

from tetrad.bench import cases

DOCS = Path(__file__).parents[2] / "docs"
Report = dict[str, Any]


def saved(name: str) -> Report:
    report: Report = json.loads((DOCS / f"{name}.json").read_text())
    return report


def row_of(report: Report, case: cases.Case) -> dict[str, Any]:
    return next(row for row in report["rows"] if row["case"] == case.label)


def own_time(report: Report, case: cases.Case) -> float:
    return sum(row_of(report, case)["us"]["tetrad"])


def rival_time(report: Report, case: cases.Case) -> float:
    """Of the run's one rival."""
    (rival,) = (us for name, us in row_of(report, case)["us"].items() if name != "tetrad")
    return sum(rival)


def speed_up(report: Report, case: cases.Case) -> float:
    return rival_time(report, case) / own_time(report, case)


def span(report: Report, listed: list[cases.Case]) -> str:
    ratios = [speed_up(report, case) for case in listed]
    mean = statistics.geometric_mean(ratios)
    return f"{min(ratios):.2f}x to {max(ratios):.2f}x, geometric mean {mean:.2f}x"
