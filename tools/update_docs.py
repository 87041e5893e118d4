"""Regenerates the docs' tables and the README's chart from docs/*.json: python tools/update_docs.py"""

import re

from figures import chips, servers, tables
from figures.runs import DOCS, own_time, row_of, saved, span
from figures.tables import table

from tetrad.bench import cases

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


def sections() -> dict[str, str]:
    report, others, gemms = (saved(f"h200{name}") for name in ("", "-backends", "-gemm"))
    marlin, vllm, adapters = (saved(f"h200-{name}") for name in ("marlin", "vllm", "adapters"))

    def against_int4(case: cases.Case, us: float) -> str:
        return f"{us / own_time(report, cases.Case(cases.EP8, 'layer', case.size)) - 1:+.1%}"

    def against_bf16(case: cases.Case, us: float) -> str:
        by_label = {row["case"]: row["us"]["tetrad"][0] for row in report["rows"]}
        bf16 = by_label.get(case.label.replace(" W4A8", ""))
        return f"{bf16 / us:.2f}x" if bf16 else ""

    def published(case: cases.Case, _: float) -> str:
        return tables.times(CHORD.get(case, ()))

    def weight_rate(case: cases.Case, us: float) -> str:
        return f"{case.shape.hidden * case.shape.intermediate * 9 / 16 / us / 1e3:.0f}"

    def beyond_bytes(case: cases.Case, us: float) -> str:
        return f"{us - row_of(report, case)['bytes'] / _MEMORY_BYTES_PER_US:.1f}"

    versions = report["versions"]
    beyond = {"µs beyond the bytes": beyond_bytes}
    decoding = [case for case in cases.STEPS if not case.shared]
    fp4_models = [case for case in cases.MODELS if "fp4" in case.shape.scheme]
    gpt_oss = [case for case in cases.ENGINES if case.shape == cases.GPT_OSS]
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
        "defaults": f"- Marlin, SGLang's default, {len(cases.ENGINES)} layers of 1 to 8192 tokens: "
        f"{span(marlin, cases.ENGINES)}.\n"
        f"- `triton_kernels`, vLLM's default for gpt-oss, {len(gpt_oss)} such layers: {span(vllm, gpt_oss)}.",
        "servers": servers.headline(),
        "server_throughput": servers.throughput(),
        "server_starts": servers.starts(),
        "server_checks": servers.checks(),
        "gguf_load": "A layer of a Q4_K_M file in the page cache loads in "
        f"{report['gguf']['Q4_K_M: seconds to load a layer with a Q6_K down']:.2f} s.",
        "steps": table(report, cases.STEPS + cases.FP8_STEPS),
        "other_steps": table(report, cases.OTHER_STEPS, **beyond),
        "routed": tables.routed(report),
        "gguf": tables.gguf(report),
        "dense_decoding": table(report, cases.DENSE_DECODING, **beyond),
        "layer": f"{table(report, cases.LAYER)}\n\nSpeed-up: {span(report, cases.LAYER)}.",
        "other": table(report, cases.OTHER),
        "formats": table(report, cases.KIMI_FORMATS, **{"Time against INT4 g32": against_int4}),
        "models": table(report, cases.MODELS),
        "fp8": table(report, cases.FP8 + cases.NVFP4_FP8, **{"Speed-up over Tetrad with BF16": against_bf16}),
        "gemm": table(gemms, cases.GEMM, **{"Chord µs (published, not measured here)": published}),
        "dense": table(report, cases.DENSE, **{"Weight GB/s": weight_rate}),
        "backends": tables.backends(others),
        "emulated": tables.own_times(others, cases.W4A4),
        "quantizing": tables.quantizing(others),
        "marlin": tables.engine_layers(marlin, cases.ENGINES, "Marlin"),
        "triton_kernels": tables.engine_layers(vllm, gpt_oss, "`triton_kernels`"),
        "adapters": tables.engine_layers(adapters, cases.ADAPTERS, "vLLM"),
        "tuning": tables.tuning(adapters),
        "costs": tables.costs(report),
        "support": chips.support(saved("gpu-tests"), report),
    }


def fill(text: str) -> str:
    """Replaces what stands between <!-- name --> and <!-- end -->."""
    parts = sections()
    pattern = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}{parts[found[2]]}\n{found[3]}", text, flags=re.DOTALL)


if __name__ == "__main__":
    from figures import chart

    for page in DOCS.parent / "README.md", DOCS / "benchmarks.md":
        page.write_text(fill(page.read_text(encoding="utf-8")), encoding="utf-8")
    chart.draw(DOCS / "speed.svg")
