"""The `tetrad` command."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import tetrad
from tetrad import activations, dispatch, formats, routing
from tetrad.backends.cuda import cache, compiler, programs
from tetrad.bench import command
from tetrad.bench.runner import WrongResultError
from tetrad.target import Target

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
    build.add_argument("--arch", default="sm_90", help="the GPU architecture (default: sm_90, Hopper)")
    build.add_argument("--activation", choices=activations.FORMULAS, help="leave out the layers of other activations")
    build.add_argument(
        "--format",
        action="append",
        choices=formats.SCHEMES,
        metavar="NAME",
        help="as a layer prints it: int4_g32 (the default), mxfp4, nvfp4, int4_g128_zeros_fp16, ...; may be repeated",
    )
    build.add_argument("--dtype", choices=_DTYPES, default="bfloat16", help="of the activations (default: bfloat16)")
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
        print("NVRTC: not found; the wgmma backend and `tetrad compile` need it")
    print(f"Kernel cache: {cache.folder() or 'none'} (TETRAD_CACHE_DIR overrides it)")
    print("Runs: INT4, MXFP4 and NVFP4 weights, with BF16 or FP16 activations")
    print(f"Limits: {routing.MAX_EXPERTS} experts, top-k {routing.MAX_TOP_K}, {routing.MAX_ROUTES} routed rows a call")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        print("GPU: none that this build of PyTorch can use")
    for device in *gpus, torch.device("cpu"):
        target = Target.of(device)
        print(f"\n{device}: {target.name}" + (f", {target.arch}, {target.sms} SMs" if target.sms else ""))
        for entry in dispatch.TABLE:
            if (reason := entry.refusal(target)) is None:
                print(f"  runs {entry.name}: {entry.summary}")
                break
            print(f"  not {entry.name}: {reason}")


def _compile(args: argparse.Namespace) -> None:
    if args.arch not in ("sm_90", "sm_90a", "sm90", "sm90a", "90", "90a", "9.0"):
        raise ValueError(f"--arch {args.arch} has no kernels to compile; Tetrad has them for sm_90 (Hopper)")

    def build(program: compiler.Program) -> str:
        start = time.perf_counter()
        cached = compiler.build(program, programs.ARCH).cached
        return f"{program.name}: {'cached' if cached else f'compiled in {time.perf_counter() - start:.1f} s'}"

    schemes = [formats.SCHEMES[name] for name in dict.fromkeys(args.format or [formats.Scheme().name])]
    wanted = programs.everything(schemes, _DTYPES[args.dtype], args.activation)
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        for line in pool.map(build, wanted):
            print(line, flush=True)
    if not all(compiler.build(program, programs.ARCH).cached for program in wanted):
        raise OSError(f"cannot write the kernel cache {cache.folder()}; set TETRAD_CACHE_DIR to a writable folder")
    print(f"{len(wanted)} programs for {programs.ARCH} are in {cache.folder()}")
