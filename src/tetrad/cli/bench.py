"""`tetrad bench`: picks the cases, shows progress, prints and saves the rows."""

import argparse
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata, util
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from tetrad.bench import cases, costs, floors, timing
from tetrad.bench.rivals import RIVALS
from tetrad.bench.runner import Row, Runner
from tetrad.bench.workloads import Model, random_model
from tetrad.checkpoints import names
from tetrad.checkpoints.layers import read_layer
from tetrad.checkpoints.storage import open_checkpoint
from tetrad.checkpoints.storage.checkpoint import setting
from tetrad.formats import catalog, inputs
from tetrad.formats.rounding import Rounding
from tetrad.formats.weight import format_of
from tetrad.runtime import choice
from tetrad.runtime.options import MMA, PYTORCH
from tetrad.specs.activations import FORMULAS
from tetrad.specs.chips import Target, chip, default_device
from tetrad.specs.files import write_atomically
from tetrad.specs.version import VERSION

HELP = "check and time a layer on this machine"
_SUITES = [*cases.SUITES, "costs", "quantizing", "tuning"]
_MAX_TOKENS = 1 << 16  # each row is also computed in float64
_NOTABLE_GAIN = 1.03  # less is within the noise of a run
_Job = tuple[Callable[[], Model], list[cases.Case]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="a folder, file or hub id (default: a seeded Kimi-shaped layer)")
    parser.add_argument("--layer", type=int, help="the checkpoint's layer (default: its first expert layer)")
    parser.add_argument("--ep", type=int, default=1, metavar="N", help="take the first of N expert-parallel ranks")
    parser.add_argument("--tp", type=int, default=1, metavar="N", help="take the first of N tensor-parallel ranks")
    parser.add_argument("--quantize", choices=catalog.ROUNDED_FORMATS, help="for a checkpoint that is not quantized")
    parser.add_argument("--activation", choices=FORMULAS, help="in place of the checkpoint's own")
    parser.add_argument("--limit", type=float, help="clamp gate and up at this, in place of the checkpoint's own")
    parser.add_argument("--input-format", choices=inputs.NAMES, help="quantize the activations too")
    parser.add_argument("--backend", metavar="NAME", help="as TETRAD_BACKEND: wgmma, mma, triton or pytorch")
    parser.add_argument(
        "--suite",
        action="append",
        choices=[*_SUITES, "all"],
        help="the cases of the docs' tables, for a GPU; may be repeated",
    )
    parser.add_argument("--tokens", metavar="N,N,...", help="time the whole layer at these token counts, and no more")
    parser.add_argument("--only", metavar="TEXT", default="", help="only the cases whose name holds TEXT")
    parser.add_argument("--against", choices=RIVALS, help="also time Humming, vLLM's own layer or SGLang's Marlin")
    parser.add_argument("--burst", action="store_true", help="short runs, which stay under a GPU's power limit")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows")


def run(args: argparse.Namespace) -> None:
    with choice.forcing(args.backend):
        _run(args)


def _run(args: argparse.Namespace) -> None:
    device = default_device()
    target, method = Target.of(device), timing.BURST if args.burst or device.type == "cpu" else timing.SUSTAINED
    suites = _SUITES if "all" in (args.suite or []) else list(dict.fromkeys(args.suite or []))
    _check(args, suites, device)
    tokens = _token_counts(args.tokens)
    if args.checkpoint:
        jobs = _checkpoint_jobs(args, tokens, device)
    else:
        jobs = _seeded_jobs(suites, args.input_format, tokens, device)
    if args.against and RIVALS[args.against].is_engine:
        jobs = [(make, list(dict.fromkeys(map(_from_logits, listed)))) for make, listed in jobs]
    jobs = [(make, kept) for make, listed in jobs if (kept := [case for case in listed if args.only in case.label])]
    if not jobs and set(suites) <= set(cases.SUITES):
        raise ValueError(f"--only {args.only!r} matches no case")

    backend = choice.choose(target, inputs.kind_named(args.input_format)).name
    print(f"{target.name}, {backend} backend, {method.name} timing", flush=True)
    runner = Runner(device, method, args.against)
    print(f"Dense matrix multiplication: {runner.floors.dense_tflops:.4g} TFLOP/s\n")
    versions = {"tetrad": VERSION, "torch": torch.__version__}
    if args.against:
        versions[RIVALS[args.against].package] = metadata.version(RIVALS[args.against].distribution)
    report: dict[str, Any] = {"device": target.name, "backend": backend, "versions": versions, "rows": []}
    report |= {"method": dataclasses.asdict(method), "dense_tflops": runner.floors.dense_tflops}
    report["fp8_tflops"] = runner.floors.fp8_tflops

    def save(**results: Any) -> None:
        """At once, so that a run that is killed keeps what it has measured."""
        report.update(results)
        if args.json:
            _write(args.json, json.dumps(report, indent=1) + "\n")

    labels = [case.label for _, listed in jobs for case in listed]
    width = max(map(len, labels), default=4)
    rival = f"{args.against + ' us':>22}{'speed-up':>10}" if args.against else ""
    if labels:
        print(f"{'case':<{width}}{'error':>9}{'us':>22}{'GB/s':>10}{'TFLOP/s':>10}{'of floor':>10}{rival}", flush=True)
    with tqdm(total=len(labels), desc="checking and timing", unit="case", leave=False, disable=None) as progress:
        for make_model, listed in jobs:
            for row in runner.run(make_model(), listed):
                save(rows=[*report["rows"], dataclasses.asdict(row)])
                progress.write(_line(row, width))
                progress.update()
    if labels:
        print(f"\nAll {len(labels)} cases passed: each was checked against float64. Two times are gate_up / down.")
    if "backends" in suites:
        print(*_fastest_backends(report["rows"], backend), sep="\n")
        if MMA.chip_refusal(target.arch) is None:
            save(mma_sync_tflops=floors.mma_sync_tflops(device, method))
            print(f"A bare loop of mma.sync: {report['mma_sync_tflops']:.4g} TFLOP/s")
    if "costs" in suites:
        save(costs=costs.measure(device))
        print(*(f"{name}: {value:.4g}" for name, value in report["costs"].items()), sep="\n")
    if "gguf" in suites:
        from tetrad.bench import gguf_files

        save(gguf=gguf_files.measure(device))
        print(*(f"{name}: {value:.4g}" for name, value in report["gguf"].items()), sep="\n")
    if "tuning" in suites:
        from tetrad.bench import tuning

        save(tuning=tuning.measure(device, method))
        print(*(f"{name}: {value:.5g}" for name, value in report["tuning"].items()), sep="\n")
    if "quantizing" in suites:
        from tetrad.bench import quantizing

        save(quantizing=quantizing.measure(device, method, runner.floors))
        for format, each in report["quantizing"].items():
            once = f"{each['us']:.1f} us, {each['bytes'] / each['us'] / 1e3:.0f} GB/s"
            print(f"quantizing to {format}: {once}; once per route, {each['per_route_us']:.1f} us")


def _from_logits(case: cases.Case) -> cases.Case:
    """An engine's layer selects its own experts, so Tetrad's does too."""
    is_whole_layer = case.form == "layer" and case.start == "ids" and case.ranks == 1
    return dataclasses.replace(case, start="logits") if is_whole_layer else case


def _fastest_backends(rows: list[dict[str, Any]], default: str) -> Iterator[str]:
    """Another chip's configuration, such as mma:sm_86, is not one to run here."""
    for row in rows:
        times = {default if name == "tetrad" else name: sum(us) for name, us in reversed(row["us"].items())}
        times = {name: us for name, us in times.items() if name not in RIVALS and ":" not in name}
        if len(times) < 2:
            continue
        best = min(times, key=times.__getitem__)
        if (gain := times[default] / times[best]) < _NOTABLE_GAIN:
            yield f"{row['case']}: keep the default, {default}"
        else:
            yield f"{row['case']}: TETRAD_BACKEND={best} is {gain:.2f}x as fast as the default, {default}"


def _write(path: Path, text: str) -> None:
    if _is_stream(path):
        path.write_text(text)
    else:
        write_atomically(path.resolve(), text.encode())


def _is_stream(path: Path) -> bool:
    """Such as a pipe, which must not be replaced."""
    return path.exists() and not path.is_file()


def _check(args: argparse.Namespace, suites: list[str], device: torch.device) -> None:
    if suites and (args.checkpoint or args.input_format or args.tokens is not None):
        others = "a checkpoint, --input-format or --tokens"
        raise ValueError(f"--suite has its own cases, so it cannot be combined with {others}")
    of_a_checkpoint = args.layer, args.quantize, args.activation, args.limit
    if not args.checkpoint and (args.ep != 1 or args.tp != 1 or any(each is not None for each in of_a_checkpoint)):
        raise ValueError("--layer, --ep, --tp, --quantize, --activation and --limit need a checkpoint")
    if args.limit is not None and not args.limit > 0:
        raise ValueError(f"--limit must be positive, got {args.limit}")
    if args.backend and choice.parse_setting(args.backend, "--backend")[0] is not PYTORCH and device.type == "cpu":
        warnings.warn(f"--backend {args.backend} is for a GPU, and there is none", RuntimeWarning, stacklevel=1)
    if device.type != "cuda" and (suites or args.against):
        raise ValueError(f"{'--suite' if suites else '--against ' + args.against} needs a GPU, and PyTorch finds none")
    if args.against and not util.find_spec(RIVALS[args.against].package):
        raise ValueError(f"--against {args.against} needs the package {RIVALS[args.against].distribution}")
    if "tuning" in suites and not util.find_spec("peft"):
        raise ValueError("--suite tuning, which is one of all, needs the packages transformers and peft")
    if args.json and (
        args.json.is_dir() or not (_is_stream(args.json) or os.access(args.json.resolve().parent, os.W_OK))
    ):
        raise ValueError(f"--json {args.json} must name a file in a folder that exists and can be written")


def _token_counts(text: str | None) -> list[int]:
    if text is None:
        return []
    if not all(each.strip().isdecimal() and 0 < int(each) <= _MAX_TOKENS for each in text.split(",")):
        raise ValueError(f"--tokens must be numbers from 1 to {_MAX_TOKENS} with commas between them, got {text!r}")
    return list(dict.fromkeys(map(int, text.split(","))))


def _cases(shape: cases.Shape, tokens: list[int], device: torch.device) -> list[cases.Case]:
    return [cases.Case(shape, "layer", count) for count in tokens] or cases.quick(shape, device.type == "cuda")


def _seeded_jobs(suites: list[str], input_format: str | None, tokens: list[int], device: torch.device) -> list[_Job]:
    """By default INT4, and then each format in which the chip multiplies FP4 by FP4."""
    on_gpu, native = device.type == "cuda", chip(Target.of(device).arch).fp4_formats
    base = cases.EP8 if on_gpu else cases.SMALL
    shapes = [base, *(cases.in_fp4(base, format) for format in native)]
    if input_format:
        shapes = [cases.in_fp8(base) if input_format == inputs.FP8_INPUT.name else cases.in_fp4(base, input_format)]
    quick = [case for shape in shapes for case in _cases(shape, tokens, device)]
    by_shape: dict[cases.Shape, list[cases.Case]] = {}
    for case in dict.fromkeys(case for suite in suites for case in cases.SUITES.get(suite, [])) if suites else quick:
        by_shape.setdefault(case.shape, []).append(case)
    return [(functools.partial(random_model, shape, device), listed) for shape, listed in by_shape.items()]


def _checkpoint_jobs(args: argparse.Namespace, tokens: list[int], device: torch.device) -> list[_Job]:
    checkpoint = open_checkpoint(args.checkpoint)
    layer = names.expert_layers(checkpoint)[0] if args.layer is None else args.layer
    rounding = Rounding(args.quantize) if args.quantize else None
    options = read_layer(checkpoint, layer, (0, args.ep), (0, args.tp), rounding, activation=args.activation)
    options |= {} if args.limit is None else {"limit": args.limit}
    options.pop("expert_map", None)  # the cases route to local experts only
    gate, up, down = (w and w.to(device) for w in map(options.pop, ("gate", "up", "down")))
    experts, hidden, intermediate = down.shape
    top_k = min(setting(checkpoint.contents.config, "num_experts_per_tok") or 8, experts)
    shape = cases.Shape(
        f"{Path(args.checkpoint).name} #{layer}", experts, hidden, intermediate, top_k, input_format=args.input_format
    )
    catalog.check_meets(shape.input_kind, format_of(up), "the checkpoint")
    model = Model(shape, gate, up, down, options)
    if args.against and not model.has_common_formats:
        raise ValueError(
            f"--against {args.against} needs one 4-bit format, but this layer has {up.format} and {down.format}"
        )
    return [(lambda: model, _cases(shape, tokens, device))]


def _line(row: Row, width: int) -> str:
    def times(name: str) -> str:
        return f" {' / '.join(f'{us:.1f}' for us in row.us[name]):>21}"

    us = sum(row.us["tetrad"])
    rates = f" {row.bytes / us / 1e3:>9.4g}{row.flops / us / 1e6:>10.3g}{row.floor_us / us:>10.0%}"
    rival = "".join(f"{times(name)}{sum(row.us[name]) / us:>9.2f}x" for name in RIVALS if name in row.us)
    others = "".join(f"  {name} {sum(each):.1f}" for name, each in row.us.items() if name not in ("tetrad", *RIVALS))
    kernel = row.rival_kernel and f"  ({row.rival_kernel})"
    return f"{row.case:<{width}}{row.error['tetrad']:>9.1e}{times('tetrad')}{rates}{rival}{kernel}{others}"
