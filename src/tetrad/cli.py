"""The `tetrad` command."""

import argparse
import functools
import importlib.util
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import tetrad
from tetrad import activations, cache, dispatch, formats, inputs, routing
from tetrad.backends.cuda import compiler, designs, programs
from tetrad.bench import command
from tetrad.bench.runner import WrongResultError
from tetrad.target import CHIPS, Target

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tetrad", description=tetrad.__doc__)
    parser.add_argument("--version", action="version", version=f"tetrad {tetrad.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    bench = commands.add_parser("bench", help="check and time a layer on this machine")
    command.add_arguments(bench)
    bench.set_defaults(run=command.run)

    commands.add_parser("info", help="say what would run here, and why").set_defaults(run=_info)

    build = commands.add_parser("compile", help="fill the kernel cache; needs no GPU")
    build.add_argument("--arch", default="sm_90", help=f"one of {', '.join(CHIPS)} (default: sm_90, Hopper)")
    build.add_argument("--activation", choices=activations.FORMULAS, help="leave out the layers of other activations")
    build.add_argument(
        "--format",
        action="append",
        choices=formats.ALL_SCHEMES,
        metavar="NAME",
        help="as a layer prints it: int4_g32, mxfp4, nvfp4_w4a4, int4_g128_zeros_fp16, ...; may be repeated",
    )
    build.add_argument("--dtype", choices=_DTYPES, default="bfloat16", help="of the activations (default: bfloat16)")
    build.add_argument("--input-format", choices=[formats.FP8], help="the kernels for FP8 activations instead")
    build.set_defaults(run=_compile)

    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError, compiler.CompileError, WrongResultError) as error:
        print(f"tetrad {args.command}: {error}", file=sys.stderr)
        return 1
    return 0


def _info(_: argparse.Namespace) -> None:
    print(f"tetrad {tetrad.__version__}, torch {torch.__version__}")
    try:
        print("NVRTC: {}.{}".format(*compiler.nvrtc_version()))
    except compiler.CompileError:
        print("NVRTC: not found; the CUDA backends and `tetrad compile` need it")
    print(f"Triton: {_triton_version() or 'not found; AMD GPUs and FP4 activations need it'}")
    print(f"Kernel cache: {cache.folder() or 'none'} (TETRAD_CACHE_DIR overrides it)")
    print("Runs: INT4, MXFP4 and NVFP4 weights, with BF16, FP16, FP8 or FP4 activations")
    print(f"Limits: {routing.MAX_EXPERTS} experts, top-k {routing.MAX_TOP_K}, {routing.MAX_ROUTES} routed rows a call")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        print("GPU: none that this build of PyTorch can use")
    for device in *gpus, torch.device("cpu"):
        target = Target.of(device)
        print(f"\n{device}: {target.name}" + (f", {target.arch}, {target.sms} SMs" if target.sms else ""))
        for entry in dispatch.TABLE:
            if (reason := dispatch.refusal(entry, target)) is None:
                print(f"  runs {entry.name}: {entry.summary}")
                break
            print(f"  not {entry.name}: {reason}")
        print(f"  with FP4 activations, runs {dispatch.choose(target, formats.NVFP4).name}")
        fp8 = dispatch.choose(target, formats.FP8).name
        print(f"  with FP8 activations, {'has no kernel' if target.sms and fp8 == 'pytorch' else f'runs {fp8}'}")
        if target.sms and target.arch not in CHIPS:
            print("  Tetrad has never run on this architecture, or been compiled for it. `tetrad bench` checks it.")
    print("\nKnown chips")
    rows = dispatch.support_table()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _triton_version() -> str | None:
    return importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None


def _compile(args: argparse.Namespace) -> None:
    digits = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", args.arch.lower())
    if (arch := f"sm_{digits[1]}{digits[2]}" if digits else args.arch.lower()) not in CHIPS:
        raise ValueError(f"--arch {args.arch} has no kernels to compile; Tetrad has them for {', '.join(CHIPS)}")
    names = args.format or [formats.Scheme().name, *(f"{format}_w4a4" for format in CHIPS[arch].fp4_formats)]
    by_backend: dict[str, list[formats.Scheme]] = {}
    for scheme in (formats.ALL_SCHEMES[name] for name in dict.fromkeys(names)):
        inputs.check_format(input_format := scheme.input_format or args.input_format, scheme.format, "--format")
        entry = dispatch.choose(Target(arch, arch), input_format)
        if input_format == formats.FP8 and entry.name != "wgmma":
            raise ValueError(f"FP8 activations have kernels only for --arch sm_90, not for {arch}")
        by_backend.setdefault(entry.name, []).append(scheme)
    if "pytorch" in by_backend:
        raise ValueError(
            f"{by_backend['pytorch'][0].name} on {arch} needs Triton, which `pip install .[compile]` brings"
        )

    builds: dict[str, Callable[[], bool]] = {}
    for backend, schemes in by_backend.items():
        builds |= (
            _triton_builds(arch, schemes, args) if backend == "triton" else _cuda_builds(backend, arch, schemes, args)
        )

    def build(name: str) -> str:
        start = time.perf_counter()
        return f"{name}: {'cached' if builds[name]() else f'compiled in {time.perf_counter() - start:.1f} s'}"

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        for line in pool.map(build, builds):
            print(line, flush=True)
    if not all(cached() for cached in builds.values()):
        raise OSError(f"cannot write the kernel cache {cache.folder()}; set TETRAD_CACHE_DIR to a writable folder")
    print(f"{len(builds)} programs for {arch} are in {cache.folder()}")


def _cuda_builds(
    backend: str, arch: str, schemes: list[formats.Scheme], args: argparse.Namespace
) -> dict[str, Callable[[], bool]]:
    """Each compiles one program, and says whether it was in the cache."""
    design = designs.WGMMA if backend == "wgmma" else designs.mma(arch)

    def build(program: compiler.Program) -> bool:
        return compiler.build(program, design.compiler_arch(arch)).cached

    wanted = programs.everything(design, schemes, _DTYPES[args.dtype], args.activation, bool(args.input_format))
    return {program.name: functools.partial(build, program) for program in wanted}


def _triton_builds(arch: str, schemes: list[formats.Scheme], args: argparse.Namespace) -> dict[str, Callable[[], bool]]:
    from tetrad.backends.triton import programs

    def build(program: programs.Program) -> bool:
        return programs.build(program, programs.gpu_target(arch)).cached

    wanted = programs.everything(programs.design(arch, arch), schemes, _DTYPES[args.dtype])
    return {program.name: functools.partial(build, program) for program in wanted}
