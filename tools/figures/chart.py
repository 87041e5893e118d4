"""The README's chart: a layer's speed relative to each rival's."""

from pathlib import Path
from typing import Any

from matplotlib import pyplot

from figures.runs import saved, speed_up
from tetrad.bench import cases

_RUNS = {"Humming": "h200", "Marlin": "h200-marlin", "triton_kernels": "h200-vllm"}
_GROUP_WIDTH = 0.76


def _panel(axes: Any, shape: cases.Shape, suite: list[cases.Case], *rivals: str) -> None:
    listed = [case for case in suite if case.shape == shape and not case.skewed and case.ranks == 1]
    width = _GROUP_WIDTH / len(rivals)
    for index, rival in enumerate(rivals):
        report, shift = saved(_RUNS[rival]), (index - (len(rivals) - 1) / 2) * width
        places, gains = [place + shift for place in range(len(listed))], [speed_up(report, case) for case in listed]
        bars = axes.bar(places, gains, width, color=f"C{list(_RUNS).index(rival)}", label=rival)
        axes.bar_label(bars, fmt="%.2fx", fontsize=9)
    axes.set_xticks(range(len(listed)), [str(case.size) for case in listed])
    axes.axhline(1, color="black", linewidth=1)
    axes.set(title=f"{shape.name} layer", xlabel="tokens", ylim=(0, 3.3))
    axes.legend(loc="upper left", frameon=False, ncols=len(rivals))


def draw(path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tetrad"})
    pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure, (top, bottom) = pyplot.subplots(2, 2, figsize=(9, 5.6), sharey=True, layout="constrained")
    _panel(top[0], cases.EP8, cases.LAYER, "Humming")
    _panel(top[1], cases.TP8, cases.LAYER, "Humming")
    _panel(bottom[0], cases.TP8, cases.ENGINES, "Marlin")
    _panel(bottom[1], cases.GPT_OSS, cases.ENGINES, "Marlin", "triton_kernels")
    figure.supylabel(f"Tetrad's speed relative to each, {saved('h200')['device']}", fontsize=10)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
