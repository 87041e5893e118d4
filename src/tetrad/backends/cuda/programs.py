"""Every translation unit that the launchers can ask for. None depends on a shape or a token count."""

import functools
from importlib import resources

from tetrad.activations import FORMULAS
from tetrad.backends.cuda import arguments
from tetrad.backends.cuda.compiler import Program

ARCH = "sm_90a"
MAX_WIDTH = 128
GEMM_SHARED_BYTES = 227 * 1024


def _wgmma(width: int) -> str:
    count = width // 2
    accumulators = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(count))
    a = ",".join(f"%{count + i}" for i in range(4))
    return (
        f"template <> DEV void wgmma<{width}>(float* d, const u32 (&a)[4], u64 b, bool add) {{ asm volatile("
        f'"{{.reg .pred p; setp.ne.u32 p, %{count + 5}, 0; wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 '
        f'{{{accumulators}}}, {{{a}}}, %{count + 4}, p, 1, 1, 0;}}" : {outputs} : '
        '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)add)); }\n'
    )


@functools.cache
def headers() -> tuple[tuple[str, str], ...]:
    files = resources.files(__package__).joinpath("kernels").iterdir()
    written = sorted((file.name, file.read_text(encoding="utf-8")) for file in files if file.name.endswith(".cuh"))
    declaration = "template <int WIDTH> DEV void wgmma(float* d, const u32 (&a)[4], u64 b, bool add);\n"
    return (*written, ("wgmma.cuh", declaration + "".join(map(_wgmma, range(8, MAX_WIDTH + 1, 8)))))


def _sizes(*structs: arguments.Arguments) -> str:
    return "".join(f"static_assert(sizeof({struct.name}) == {struct.size});\n" for struct in structs)


def routing() -> Program:
    """The small kernels around the GEMM."""
    sizes = _sizes(
        arguments.PLAN, arguments.CHUNK, arguments.COUNTS, arguments.BLOCKS, arguments.SORT, arguments.COMBINE
    )
    return Program("routing", f'#include "combine.cuh"\n{sizes}', headers())


def gemm(activation: str | None = None, gated: bool = False) -> Program:
    """One GEMM, or with an activation the two GEMMs of a layer."""
    name = f"layer_{activation}{'' if gated else '_ungated'}" if activation else "gemm"
    source = (
        f'#include "gemm.cuh"\n{_sizes(arguments.GEMM)}'
        f"static_assert(sizeof(Shared) <= {GEMM_SHARED_BYTES} && MAX_WIDTH == {MAX_WIDTH});\n"
        f'extern "C" __global__ void __launch_bounds__(GEMM_THREADS, 1) {name}(const __grid_constant__ GemmArgs args) '
        f"{{ run_gemms<{2 if activation else 1}, {activation or 'identity'}, {str(gated).lower()}>(args); }}\n"
    )
    return Program(name, source, headers())


def everything(only_activation: str | None = None) -> list[Program]:
    names = [only_activation] if only_activation else list(FORMULAS)
    gated = [gemm(name, gated=True) for name in names]
    ungated = [gemm(name) for name in names if FORMULAS[name].up is None]
    return [routing(), gemm(), *gated, *ungated]
