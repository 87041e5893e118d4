"""The tables of whole servers, from the summaries that tools/bench_vllm/compare.py saves."""

from collections.abc import Iterator
from typing import NamedTuple

from figures.runs import Report, saved
from figures.tables import markdown

_MODELS = {"gpt-oss-120b": "gpt-oss-120b", "qwen3-30b": "Qwen3-30B-A3B INT4", "kimi-tp8-rank": "A rank of Kimi TP8"}
_LIBRARIES = {"OAITritonMxfp4ExpertsMonolithic": "`triton_kernels`", "HummingIndexedExperts": "Humming"}


class _Row(NamedTuple):
    load: Report
    stock: Report
    tetrad: Report

    @property
    def is_prefill(self) -> bool:
        return bool(self.load["output_tokens"] == 1)

    @property
    def label(self) -> str:
        requests = self.load["concurrency"]
        return f"prefill of {self.load['input_tokens']}" if self.is_prefill else f"{requests} at once"

    @property
    def speed_up(self) -> str:
        return f"{self.tetrad['tokens_per_s'] / self.stock['tokens_per_s']:.2f}x"


def _runs() -> Iterator[tuple[str, Report]]:
    return ((model, saved(f"h200-server-{config}")) for config, model in _MODELS.items())


def _rows(run: Report) -> list[_Row]:
    sides = run["sides"]
    by_load = zip(run["loads"], sides["stock"]["rows"], sides["tetrad"]["rows"], strict=True)
    return [_Row(load, stock, tetrad) for load, stock, tetrad in by_load]


def headline() -> str:
    runs = dict(_runs())
    (labels,) = {tuple(row.label.capitalize() for row in _rows(run)) for run in runs.values()}  # all have the same
    lines = [["Model, and its stock kernel", *labels]]
    for model, run in runs.items():
        library = _LIBRARIES[run["sides"]["stock"]["kernel"]]
        lines.append([f"{model}, {library}", *(row.speed_up for row in _rows(run))])
    return markdown(*lines)


def throughput() -> str:
    lines = [["Case", "Tetrad tokens/s", "Stock tokens/s", "Speed-up", "ms per token", "Tetrad's share"]]
    for model, run in _runs():
        for row in _rows(run):
            rates = (f"{side['tokens_per_s']:,.0f}" for side in (row.tetrad, row.stock))
            waits = "" if row.is_prefill else f"{row.tetrad['ms_per_token']:.2f} / {row.stock['ms_per_token']:.2f}"
            lines.append([f"{model}, {row.label}", *rates, row.speed_up, waits, f"{row.tetrad['tetrad_share']:.0%}"])
    return markdown(*lines)


def starts() -> str:
    lines = [["Model", "Stock kernel, from the log", "Start, s", "KV memory, GiB"]]
    for model, run in _runs():
        ours, stock = run["sides"]["tetrad"], run["sides"]["stock"]
        seconds = f"{ours['start_s']:.0f} / {stock['start_s']:.0f}"
        lines.append([model, f"`{stock['kernel']}`", seconds, f"{ours['kv_gib']:.1f} / {stock['kv_gib']:.1f}"])
    return markdown(*lines)


def checks() -> str:
    lines = [["Model", "Fewest experts used in a layer", "An expert's largest share of tokens", "Distance", "At most"]]
    for model, run in _runs():
        routing, distance = run["routing"], run["logprob_distance"]
        spread = f"{routing['fewest_used']} of {routing['experts']}", f"{routing['largest_share']:.0%}"
        lines.append([model, *spread, f"{distance['median']:.3f}", f"{distance['largest']:.3f}"])
    return markdown(*lines)
