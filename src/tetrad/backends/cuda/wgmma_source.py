"""Generates kernels/ptx/wgmma_widths.cuh: one wgmma for each type and width, since inline assembly has no loops."""

from typing import NamedTuple

from tetrad.backends.cuda.config import WIDEST_TILE

FILE = "ptx/wgmma_widths.cuh"


class _Operand(NamedTuple):
    shape_and_types: str  # K, and the types of the sums, the weights and the tokens
    transposes: str  # only 16-bit types take this last argument


_OPERANDS = {
    "Bf16": _Operand("k16.f32.bf16.bf16", ", 0"),
    "F16": _Operand("k16.f32.f16.f16", ", 0"),
    "E4m3": _Operand("k32.f32.e4m3.e4m3", ""),
    "E5m2": _Operand("k32.f32.e5m2.e4m3", ""),
}


def _function(name: str, operand: _Operand, width: int) -> str:
    sums = width // 2  # of each thread. They are the first operands; then come a's four words, b, and `add`.
    d, a = (",".join(f"%{i}" for i in numbers) for numbers in (range(sums), range(sums, sums + 4)))
    b, add = f"%{sums + 4}", f"%{sums + 5}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}{operand.shape_and_types}"
    text = (
        f"{{.reg .pred p; setp.ne.u32 p, {add}, 0; {instruction} {{{d}}}, {{{a}}}, {b}, p, 1, 1{operand.transposes};}}"
    )
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(sums))
    inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)add)'
    head = f"template <> DEV void wgmma<{name}, {width}>(float* d, const u32 (&a)[4], u64 b, bool add)"
    return f'{head} {{ asm volatile("{text}" : {outputs} : {inputs}); }}\n'


def header(operands: tuple[str, ...]) -> str:
    widths = range(8, WIDEST_TILE + 1, 8)
    return "".join(_function(name, _OPERANDS[name], width) for name in operands for width in widths)
