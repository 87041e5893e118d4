"""Every translation unit that the launchers can ask for. None depends on a shape or a token count."""

import functools
from collections.abc import Iterable
from importlib import resources

import torch

from tetrad import layouts
from tetrad.activations import FORMULAS
from tetrad.backends.cuda import arguments
from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.designs import WGMMA, Design
from tetrad.formats import FP8, GROUP_SIZES, INT4, Scheme

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}  # PTX's names


def _wgmma(width: int) -> str:
    count = width // 2
    accumulators = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(count))
    a = ",".join(f"%{count + i}" for i in range(4))
    return (
        f"template <> DEV void wgmma<{width}>(float* d, const u32 (&a)[4], u64 b, bool add) {{ asm volatile("
        f'"{{.reg .pred p; setp.ne.u32 p, %{count + 5}, 0; wgmma.mma_async.sync.aligned.m64n{width}" '
        f'WGMMA_TYPES " {{{accumulators}}}, {{{a}}}, %{count + 4}, p, 1, 1" WGMMA_END ";}}" : {outputs} : '
        '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)add)); }\n'
    )


@functools.cache
def headers() -> tuple[tuple[str, str], ...]:
    files = resources.files(__package__).joinpath("kernels").iterdir()
    written = sorted((file.name, file.read_text(encoding="utf-8")) for file in files if file.name.endswith(".cuh"))
    declaration = "template <int WIDTH> DEV void wgmma(float* d, const u32 (&a)[4], u64 b, bool add);\n"
    widths = range(8, WGMMA._replace(wide=True).max_width + 1, 8)
    return (*written, ("wgmma.cuh", declaration + "".join(map(_wgmma, widths))))


def _sizes(*structs: arguments.Arguments) -> str:
    return "".join(f"static_assert(sizeof({struct.name}) == {struct.size});\n" for struct in structs)


def routing(design: Design, tables: bool = False) -> Program:
    """The small kernels around the GEMM. Weights that are packed for FP8 get wider chunks."""
    sizes = _sizes(
        arguments.PLAN, arguments.CHUNK, arguments.COUNTS, arguments.BLOCKS, arguments.SORT, arguments.COMBINE
    )
    source = f'{design._replace(wide=tables).prelude}#include "combine.cuh"\n{sizes}'
    return Program(f"routing{'_w4a8' * tables}", source, headers())


def quantize(design: Design, tables: bool) -> Program:
    """The kernels that quantize x to FP8, with its columns in the order that such weights want."""
    source = f'constexpr bool TABLES = {tables:d};\n#include "quantize.cuh"\n{_sizes(arguments.QUANTIZE)}'
    return Program(f"quantize{'_w4a8' * tables}", design.prelude + source, headers())


def _block(design: Design, kind: str, scheme: Scheme, dtype: torch.dtype, fp8: bool, call: str) -> Program:
    """A program around block.cuh. Its kernel has the program's name."""
    element = ELEMENTS[dtype]
    name = f"{kind}_{scheme.name}_{element}{'_fp8' * fp8}"
    header, struct = ("dense.cuh", arguments.DENSE) if kind == "dense" else ("gemm.cuh", arguments.GEMM)
    types = f"k32.f32.{'e4m3' if scheme.format == INT4 else 'e5m2'}.e4m3" if fp8 else f"k16.f32.{element}.{element}"
    macros = {"ELEMENT": element, "WGMMA_TYPES": types, "WGMMA_END": "" if fp8 else ", 0"}
    flags = {format.upper(): format == scheme.format for format in GROUP_SIZES}
    flags |= {"ZEROS": scheme.zeros, "FP16_SCALES": scheme.fp16_scales, "TABLES": scheme.tables}
    flags |= {"FP16": dtype == torch.float16, "FP8": fp8, "DENSE": kind == "dense"}
    source = (
        design._replace(wide=scheme.tables and kind != "dense").prelude
        + "".join(f'#define {macro} "{text}"\n' for macro, text in macros.items())
        + f"constexpr bool {', '.join(f'{flag} = {int(value)}' for flag, value in flags.items())};\n"
        f"constexpr int GROUP = {scheme.group};\n"
        f'#include "{header}"\n{_sizes(struct)}'
        f"static_assert(sizeof(Shared) <= SHARED_BYTES && PIECE_BYTES == {layouts.piece_bytes(scheme)});\n"
        f'extern "C" __global__ void __launch_bounds__(GEMM_THREADS, 1) {name}'
        f"(const __grid_constant__ {struct.name} args) {{ {call}(args); }}\n"
    )
    return Program(name, source, headers())


def gemm(design: Design, scheme: Scheme, dtype: torch.dtype, fp8: bool = False) -> Program:
    return _block(design, "gemm", scheme, dtype, fp8, "run_gemms<1, identity, false>")


def layer(
    design: Design, scheme: Scheme, dtype: torch.dtype, activation: str, gated: bool, fp8: bool = False
) -> Program:
    kind, call = f"layer_{activation}{'_ungated' * (not gated)}", f"run_gemms<2, {activation}, {str(gated).lower()}>"
    return _block(design, kind, scheme, dtype, fp8, call)


def dense(design: Design, scheme: Scheme, dtype: torch.dtype, fp8: bool = False) -> Program:
    return _block(design, "dense", scheme, dtype, fp8, "run_dense")


def everything(
    design: Design, schemes: Iterable[Scheme], dtype: torch.dtype, only_activation: str | None = None, fp8: bool = False
) -> list[Program]:
    """All that weights of these schemes can need, with activations of one type. With `fp8`, in either order."""
    names = [only_activation] if only_activation else list(FORMULAS)
    layers = [(name, gated) for name in names for gated in (True, False) if gated or FORMULAS[name].up is None]
    found = [routing(design)]
    if fp8:
        schemes = [order for each in schemes for order in (each, each.packed_for(FP8))]
    for scheme in schemes:
        kind, in_fp8 = (design, scheme, dtype), fp8 or scheme.tables
        found += [routing(design, scheme.tables), quantize(design, scheme.tables)] if in_fp8 else []
        found += [gemm(*kind, in_fp8), dense(*kind, in_fp8), *(layer(*kind, *each, in_fp8) for each in layers)]
    return list(dict.fromkeys(found))
