"""The tables of Benchmarks, in Markdown."""

import re
from collections.abc import Callable
from dataclasses import replace

from figures.runs import Report, own_time, rival_time, row_of, speed_up
from tetrad.bench import cases


def times(values: list[float] | tuple[float, ...]) -> str:
    return " / ".join(f"{us:.0f}" if us >= 100 else f"{us:.1f}" for us in values)


def markdown(head: list[str], *rows: list[str], align: str = "---:") -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] + [align] * (len(head) - 1), *rows))


def table(report: Report, listed: list[cases.Case], **more: Callable[[cases.Case, float], str]) -> str:
    """`more` is further columns, from a case and its time."""
    head = ["Case", "Tetrad µs", "Humming µs", "Speed-up", "GB/s", "TFLOP/s", "Floor µs", "Share of floor"]
    lines = [[*head, *more]]
    for case in listed:
        row, us = row_of(report, case), own_time(report, case)
        rival = row["us"].get("humming", ())
        cells = [short_label(case), times(row["us"]["tetrad"]), times(rival)]
        cells += [f"{speed_up(report, case):.2f}x" if rival else ""]
        cells += [f"{row['bytes'] / us / 1e3:.0f}", f"{row['flops'] / us / 1e6:.0f}"]
        cells += [times([row["floor_us"]]), f"{row['floor_us'] / us:.0%}"]
        lines.append(cells + [column(case, us) for column in more.values()])
    return markdown(*lines)


def short_label(case: cases.Case) -> str:
    return re.sub(" (layer|dense),", ",", case.label).replace(", in steps", "")


def routed(report: Report) -> str:
    lines = [["Case", "From ids", "From logits", "Whole block", "The block with Humming", "Speed-up"]]
    for case in (each for each in cases.ROUTED if each.start == "ids"):
        logits, block = (replace(case, start=start) for start in ("logits", "x"))
        ours = (times([own_time(report, each)]) for each in (case, logits, block))
        theirs = times([rival_time(report, block)])
        lines.append([short_label(case), *ours, theirs, f"{speed_up(report, block):.2f}x"])
    return markdown(*lines)


def gguf(report: Report) -> str:
    def rate(case: cases.Case) -> float:
        return row_of(report, case)["bytes"] / own_time(report, case) / 1e3

    lines = [["Case", "µs", "GB/s", "GB/s against INT4", "Time against INT4"]]
    for case in (each for each in cases.GGUF if each.shape != cases.QWEN):
        int4, us = replace(case, shape=cases.QWEN), own_time(report, case)
        ratios = f"{rate(case) / rate(int4):.0%}", f"{us / own_time(report, int4):.2f}x"
        lines.append([short_label(case), times([us]), f"{rate(case):.0f}", *ratios])
    return markdown(*lines)


def engine_layers(report: Report, listed: list[cases.Case], rival_name: str) -> str:
    """Both sides start from logits."""
    lines = [["Case", "Tetrad µs", f"{rival_name} µs", "Speed-up"]]
    for case in (replace(each, start="logits") for each in listed):
        ours, theirs = times([own_time(report, case)]), times([rival_time(report, case)])
        lines.append([short_label(case).replace(", from logits", ""), ours, theirs, f"{speed_up(report, case):.2f}x"])
    return markdown(*lines)


def tuning(report: Report) -> str:
    figures = report["tuning"]
    names = {"tetrad": "Tetrad", "transformers": "transformers' BF16 `grouped_mm` under PEFT"}
    rows = (
        [name, f"{figures[f'{side} us'] / 1e3:.1f}", f"{figures[f'{side} peak MB'] / 1e3:.1f}"]
        for side, name in names.items()
    )
    return markdown(["Layer", "Forward and backward, ms", "Peak GB, weights included"], *rows)


def costs(report: Report) -> str:
    return """| Cost | Measured |
| --- | ---: |
| Ready for every batch size, from an empty kernel cache | {cold_start_s:.1f} s |
| The same from a warm cache | {warm_start_s:.2f} s |
| Host time of an eager call of one token | {host_us:.0f} µs |
| Host time of the first call with a new token count | {new_token_count_us:.0f} µs |
| Memory that packing needs beyond its result | {packing_extra_mib:.0f} MiB |
| Time at 16,384 and at 163,840 tokens | {time_16384_tokens_ms:.1f} and {time_163840_tokens_ms:.0f} ms |
| Scratch at those sizes | {scratch_16384_tokens_mib:,.0f} and {scratch_163840_tokens_mib:,.0f} MiB |""".format(
        **report["costs"]
    )


def backends(report: Report) -> str:
    names = cases.BACKENDS[0].others
    lines = [["Case", *(f"`{name}`" for name in ("wgmma", *names))]]
    for row in (row for row in report["rows"] if "mma" in row["us"]):
        cells = (times(row["us"].get(name, ())) for name in ("tetrad", *names))
        lines.append([row["case"].replace(" layer,", ","), *cells])
    prefill = row_of(report, cases.Case(cases.EP8, "layer", 2048))
    bare = report["mma_sync_tflops"]
    shares = (
        f"`{name}` {prefill['flops'] / prefill['us'][name][0] / 1e6 / bare:.0%}" for name in names if "mma" in name
    )
    return (
        f"{markdown(*lines)}\n\nA bare loop of `mma.sync` sustained {bare:.0f} TFLOP/s. "
        f"At 2048 tokens in INT4, the layer reaches this share of that: {', '.join(shares)}."
    )


def own_times(report: Report, listed: list[cases.Case]) -> str:
    return markdown(["Case", "µs"], *([short_label(case), times([own_time(report, case)])] for case in listed))


def quantizing(report: Report) -> str:
    lines = [
        ["Format", "Once per token, µs", "Once per route, µs", "Speed-up", "GB/s", "Plain read of as many bytes, µs"]
    ]
    for format, each in report["quantizing"].items():
        us, per_route = each["us"], each["per_route_us"]
        rates = f"{per_route / us:.1f}x", f"{each['bytes'] / us / 1e3:.0f}"
        lines.append([format.upper(), times([us]), times([per_route]), *rates, times([each["read_us"]])])
    return markdown(*lines)
