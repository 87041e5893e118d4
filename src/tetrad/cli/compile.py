"""`tetrad compile`: fills the kernel cache for a chip, which need not be there."""

import argparse
import functools
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from tetrad.backends import kernel_cache
from tetrad.backends.cuda import compiler, programs
from tetrad.backends.cuda.config import WGMMA_CONFIG, Config, mma_config
from tetrad.formats import catalog, inputs
from tetrad.formats.base import Scheme
from tetrad.runtime import choice
from tetrad.runtime.options import PYTORCH, TRITON, WGMMA, BackendOption
from tetrad.specs.activations import FORMULAS
from tetrad.specs.chips import CHIPS, Target

HELP = "fill the kernel cache; needs no GPU"
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_MAX_THREADS = 8

# By a program's name, a function that compiles it and says whether it was in the cache.
_Builds = dict[str, Callable[[], bool]]
_Named = tuple[Scheme, ...]  # by one --format: a scheme, or those of a mixed layer's two GEMMs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", default="sm_90", help=f"one of {', '.join(CHIPS)} (default: sm_90, Hopper)")
    parser.add_argument("--activation", choices=FORMULAS, help="leave out the layers of other activations")
    parser.add_argument(
        "--format",
        action="append",
        type=_checked_name,
        metavar="NAME",
        help="as a layer prints it: int4_g32, mxfp4, nvfp4_w4a4, affine4+int8_g16, ...; may be repeated",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bfloat16", help="of the activations (default: bfloat16)")
    parser.add_argument(
        "--input-format", choices=[inputs.FP8_INPUT.name], help="the kernels for FP8 activations instead"
    )


def run(args: argparse.Namespace) -> None:
    arch, builds = _architecture(args.arch), _Builds()
    for backend, named in _schemes_by_backend(arch, args).items():
        if backend is TRITON:
            builds |= _triton_builds(arch, [scheme for each in named for scheme in each], args)
        else:
            builds |= _cuda_builds(WGMMA_CONFIG if backend is WGMMA else mma_config(arch), arch, named, args)

    def build(name: str) -> str:
        start = time.perf_counter()
        return f"{name}: {'cached' if builds[name]() else f'compiled in {time.perf_counter() - start:.1f} s'}"

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        for line in pool.map(build, builds):
            print(line, flush=True)
    folder = kernel_cache.folder()
    if not all(is_cached() for is_cached in builds.values()):
        raise OSError(f"cannot write the kernel cache {folder}; set TETRAD_CACHE_DIR to a writable folder")
    print(f"{len(builds)} programs for {arch} are in {folder}")


def _checked_name(name: str) -> str:
    parts = name.split("+")
    known = catalog.ALL_SCHEMES if len(parts) == 1 else catalog.SCHEMES
    if len(parts) > 2 or not all(part in known for part in parts):
        choices = f"choose from {', '.join(catalog.ALL_SCHEMES)}, or join two for 16-bit activations by +"
        raise argparse.ArgumentTypeError(f"invalid choice: {name!r} ({choices})")
    return name


def _architecture(spelling: str) -> str:
    """It also takes 9.0, sm90 and sm_90a."""
    digits = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", spelling.lower())
    arch = f"sm_{digits[1]}{digits[2]}" if digits else spelling.lower()
    if arch not in CHIPS:
        raise ValueError(f"--arch {spelling} has no kernels to compile; Tetrad has them for {', '.join(CHIPS)}")
    return arch


def _schemes_by_backend(arch: str, args: argparse.Namespace) -> dict[BackendOption, list[_Named]]:
    names = args.format or ["int4_g32", *(f"{format}_w4a4" for format in CHIPS[arch].fp4_formats)]
    by_backend: dict[BackendOption, list[_Named]] = {}
    for name in dict.fromkeys(names):
        schemes = tuple(catalog.ALL_SCHEMES[part] for part in dict.fromkeys(name.split("+")))
        kind = inputs.sole_kind(schemes[0]) or inputs.kind_named(args.input_format)
        catalog.check_meets(kind, schemes[0].format, "--format")
        if kind.quantizes and len(schemes) > 1:
            raise ValueError(f"--format {name} is a mixed layer, which takes no --input-format")
        backend = choice.choose(Target(arch, arch), kind)
        if kind is inputs.FP8_INPUT and backend is PYTORCH:
            others = [each for each in CHIPS if choice.choose(Target(each, each), kind) is not PYTORCH]
            raise ValueError(f"FP8 activations have kernels only for --arch {', '.join(others)}, not for {arch}")
        if backend is PYTORCH:
            raise ValueError(f"{name} on {arch} needs Triton, which `pip install .[compile]` brings")
        by_backend.setdefault(backend, []).append(schemes)
    return by_backend


def _cuda_builds(config: Config, arch: str, named: list[_Named], args: argparse.Namespace) -> _Builds:
    def build(program: compiler.Program) -> bool:
        return compiler.build(program, config.compiler_arch(arch)).cached

    kind, dtype = inputs.kind_named(args.input_format), _DTYPES[args.dtype]
    wanted = programs.everything(config, [each[0] for each in named if len(each) == 1], dtype, args.activation, kind)
    for schemes in (each for each in named if len(each) > 1):
        wanted += programs.mixed_layers(config, schemes, dtype, args.activation)
    return {program.name: functools.partial(build, program) for program in wanted}


def _triton_builds(arch: str, schemes: list[Scheme], args: argparse.Namespace) -> _Builds:
    from tetrad.backends.triton import compiler, config, programs

    def build(program: compiler.Program) -> bool:
        return compiler.build(program, compiler.gpu_target(arch)).cached

    wanted = programs.everything(config.config_for(arch, arch), schemes, _DTYPES[args.dtype])
    return {program.name: functools.partial(build, program) for program in wanted}
