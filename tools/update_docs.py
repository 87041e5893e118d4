"""Regenerates the docs' tables and the README's chart from docs/*.json: python tools/update_docs.py"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tetrad.bench import cases
from tetrad.runtime import choice
from tetrad.specs.chips import CHIPS

ROOT = Path(__file__).parents[1]
Report = dict[str, Any]
_MEMORY_BYTES_PER_US = 4.2e6  # of an H200, in a long read

# gate_up / down in microseconds, as published by novitalabs/chord (commit 05b9a33) for an H200.
CHORD = {
    cases.Case(cases.EP8, "indexed", 20): (209.3, 112.2),
    cases.Case(cases.EP8, "indexed", 30): (238.8, 118.5),
    cases.Case(cases.EP8, "indexed", 40): (239.4, 123.0),
    cases.Case(cases.EP8, "indexed", 50): (248.2, 127.2),
    cases.Case(cases.EP8, "indexed", 128): (297.1, 154.1),
    cases.Case(cases.EP8, "indexed", 256): (367.9, 195.8),
    cases.Case(cases.EP8, "indexed", 512): (545.3, 293.2),
    cases.Case(cases.EP8, "indexed", 1024): (999.9, 540.8),
    cases.Case(cases.EP8, "indexed", 2048): (1697.8, 961.0),
    cases.Case(cases.TP8, "indexed", 1024): (300.4, 199.0),
    cases.Case(cases.TP8, "indexed", 16384): (1821.3, 1585.3),
    cases.Case(cases.EP8, "contiguous", 128): (631.2, 322.9),
    cases.Case(cases.EP8, "contiguous", 512): (2369.3, 1223.8),
    cases.Case(cases.EP8, "masked", 8): (242.1, 124.7),
    cases.Case(cases.EP8, "masked", 64): (464.4, 229.8),
}


def row_of(report: Report, case: cases.Case) -> dict[str, Any]:
    return next(row for row in report["rows"] if row["case"] == case.label)


def speed_up(report: Report, case: cases.Case) -> float:
    times = row_of(report, case)["us"]
    return sum(times["humming"]) / sum(times["tetrad"])


def span(report: Report, listed: list[cases.Case]) -> str:
    ratios = [speed_up(report, case) for case in listed]
    mean = math.prod(ratios) ** (1 / len(ratios))
    return f"{min(ratios):.2f}x to {max(ratios):.2f}x, geometric mean {mean:.2f}x"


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


def own_time(report: Report, case: cases.Case) -> float:
    return sum(row_of(report, case)["us"]["tetrad"])


def routed(report: Report) -> str:
    lines = [["Case", "From ids", "From logits", "Whole block", "The block with Humming", "Speed-up"]]
    for case in (each for each in cases.ROUTED if each.start == "ids"):
        logits, block = (replace(case, start=start) for start in ("logits", "x"))
        ours = (times([own_time(report, each)]) for each in (case, logits, block))
        theirs = times(row_of(report, block)["us"]["humming"])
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


def adapters(report: Report) -> str:
    lines = [["Case", "Tetrad µs", "vLLM µs", "Speed-up", "vLLM's kernel"]]
    for case in cases.ADAPTERS:
        row = row_of(report, replace(case, start="logits"))
        ours, theirs = row["us"]["tetrad"], row["us"]["vllm"]
        gain = f"{sum(theirs) / sum(ours):.2f}x"
        lines.append([short_label(case), times(ours), times(theirs), gain, f"`{row['rival_kernel']}`"])
    return markdown(*lines)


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


def sections(report: Report) -> dict[str, str]:
    def against_int4(case: cases.Case, us: float) -> str:
        return f"{us / own_time(report, cases.Case(cases.EP8, 'layer', case.size)) - 1:+.1%}"

    def against_bf16(case: cases.Case, us: float) -> str:
        saved = {row["case"]: row["us"]["tetrad"][0] for row in report["rows"]}
        bf16 = saved.get(case.label.replace(" W4A8", ""))
        return f"{bf16 / us:.2f}x" if bf16 else ""

    def published(case: cases.Case, _: float) -> str:
        return times(CHORD.get(case, ()))

    def weight_rate(case: cases.Case, us: float) -> str:
        return f"{case.shape.hidden * case.shape.intermediate * 9 / 16 / us / 1e3:.0f}"

    def beyond_bytes(case: cases.Case, us: float) -> str:
        return f"{us - row_of(report, case)['bytes'] / _MEMORY_BYTES_PER_US:.1f}"

    versions = report["versions"]
    others, fp4, gemms = (
        json.loads((ROOT / f"docs/h200-{name}.json").read_text()) for name in ("backends", "fp4", "gemm")
    )
    beyond = {"µs beyond the bytes": beyond_bytes}
    decoding = [case for case in cases.STEPS if not case.shared]
    fp4_models = [case for case in cases.MODELS if "fp4" in case.shape.scheme]
    return {
        "setup": f"One {report['device']}, torch {versions['torch']}, humming-kernels {versions['humming']}. "
        f"In the same run, dense cuBLAS sustained {report['dense_tflops']:.0f} TFLOP/s in BF16 "
        f"and {report['fp8_tflops']:.0f} in FP8.",
        "headline": f"- Decoding steps, {len(decoding)} cases from 1 to 8 tokens: {span(report, decoding)}.\n"
        f"- The INT4 layer, {len(cases.LAYER)} cases from 1 to 8192 tokens: {span(report, cases.LAYER)}.\n"
        f"- gpt-oss-120b in MXFP4 and Qwen3.6 in NVFP4, 1 to 8192 tokens: {span(report, fp4_models)}.\n"
        f"- FP8 activations on both sides, INT4 and MXFP4, 1 to 2048 tokens: {span(report, cases.FP8)}.\n"
        f"- Single INT4 GEMMs, {len(cases.GEMM)} cases in three routing forms: {span(gemms, cases.GEMM)}.\n"
        f"- Dense NVFP4 layers, {len(cases.DENSE)} cases from 13 to 65 tokens: {span(report, cases.DENSE)}.",
        "steps": table(report, cases.STEPS + cases.FP8_STEPS),
        "other_steps": table(report, cases.OTHER_STEPS, **beyond),
        "routed": routed(report),
        "gguf": gguf(report),
        "dense_decoding": table(report, cases.DENSE_DECODING, **beyond),
        "layer": f"{table(report, cases.LAYER)}\n\nSpeed-up: {span(report, cases.LAYER)}.",
        "other": table(report, cases.OTHER),
        "formats": table(report, cases.KIMI_FORMATS, **{"Time against INT4 g32": against_int4}),
        "models": table(report, cases.MODELS),
        "fp8": table(report, cases.FP8 + cases.NVFP4_FP8, **{"Speed-up over Tetrad with BF16": against_bf16}),
        "gemm": table(gemms, cases.GEMM, **{"Chord µs (published, not measured here)": published}),
        "dense": table(report, cases.DENSE, **{"Weight GB/s": weight_rate}),
        "backends": backends(others),
        "emulated": own_times(fp4, cases.W4A4),
        "quantizing": quantizing(fp4),
        "adapters": adapters(json.loads((ROOT / "docs/h100-adapters.json").read_text())),
        "costs": costs(report),
        "support": support(json.loads((ROOT / "docs/gpu-tests.json").read_text()), report),
    }


def fill(text: str, report: Report) -> str:
    """Replaces what stands between <!-- name --> and <!-- end -->."""
    parts = sections(report)
    pattern = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}{parts[found[2]]}\n{found[3]}", text, flags=re.DOTALL)


def draw(report: Report, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tetrad", "axes.spines.top": False})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.1), sharey=True, layout="constrained")
    for axes, shape in zip(panels, (cases.EP8, cases.TP8), strict=True):
        listed = [case for case in cases.LAYER if case.shape == shape and not case.skewed and case.ranks == 1]
        bars = axes.bar([str(case.size) for case in listed], [speed_up(report, case) for case in listed], 0.65)
        axes.bar_label(bars, fmt="%.2fx")
        axes.axhline(1, color="black", linewidth=1)
        axes.set(title=f"{shape.name} layer, {report['device']}", xlabel="tokens", ylim=(0, 2.1))
        axes.spines.right.set_visible(False)
    panels[0].set_ylabel("speed relative to Humming")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    measured = json.loads((ROOT / "docs/h200.json").read_text())
    for page in ROOT / "README.md", ROOT / "docs/benchmarks.md":
        page.write_text(fill(page.read_text(encoding="utf-8"), measured), encoding="utf-8")
    draw(measured, ROOT / "docs/speed.svg")
