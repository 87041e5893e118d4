"""Every Triton kernel that the launchers can ask for, and compiling one. None depends on a token count."""

import inspect
import itertools
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from tetrad import cache, formats, layouts, target
from tetrad.backends.triton import gemm as gemm_source
from tetrad.backends.triton import quantize as quantize_source
from tetrad.backends.triton import routing
from tetrad.formats import Scheme

TOP_K, INDEXED, MASKED = "top_k", "indexed", "masked"
# Of a GEMM: without an activation, with one, and without one into rows that are not whole vectors.
ENDINGS = "plain", "gated", "ungated", "ragged"
_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_SHORT_ROW = 4096
# (warps, groups in a span, spans held at once), for a short row and for a longer one
_QUANTIZING = {formats.MXFP4: ((2, 64, 1), (4, 128, 1)), formats.NVFP4: ((2, 64, 2), (2, 64, 8))}
_CACHE_LOCK = threading.Lock()


class Program(NamedTuple):
    """Arguments that `types` leaves out are i32. A pointer whose type ends in "!" is aligned to 16 bytes."""

    name: str
    function: Any
    types: dict[str, str]
    constants: dict[str, Any]
    options: dict[str, Any]


class Binary(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    cached: bool


class Design(NamedTuple):
    """What differs between one chip's kernels and another's."""

    shared_kib: int
    native: tuple[str, ...]  # the formats that go through tl.dot_scaled
    dies: int
    amd: bool


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2]))


def design(like: str, arch: str) -> Design:
    """For the chip `like`, when it is compiled for `arch`."""
    chip = target.chip(like)
    native = chip.fp4_formats
    if triton_version() < (3, 8) and (like == "sm_121" or like != arch):
        # Older releases lack sm_121's instruction, and on other chips can emulate only MXFP4's.
        native = tuple(format for format in native if format == formats.MXFP4 and like != "sm_121")
    return Design(chip.shared_kib, native, chip.dies, arch.startswith("gfx"))


def is_native(design: Design, scheme: Scheme) -> bool:
    return scheme.blocks and scheme.format in design.native


def widths(design: Design, scheme: Scheme, fp4_inputs: bool) -> tuple[int, ...]:
    """Tokens in a block. Each costs a compilation, and wider ones would spill or not fit shared memory."""
    if fp4_inputs and not is_native(design, scheme):
        return 16, 32
    return (16, 64, 128) if design.shared_kib > 128 else (16, 64)


def gemm(design: Design, scheme: Scheme, dtype: torch.dtype, fp4_inputs: bool, ending: str, width: int) -> Program:
    element, native, piece_bytes = _ELEMENTS[dtype], is_native(design, scheme), layouts.piece_bytes(scheme)
    types = {"x": "*u8!" if fp4_inputs else f"*{element}!", "x_scales": "*u8!", "x_row_scales": "*fp32"}
    types |= {"weights": "*u8!", "bias": "*fp32", "out": f"*{element}!"}
    types |= {"sorted_ids": "*i32!", "expert_ids": "*i32", "live_slots": "*i32"}
    types |= dict.fromkeys(["limit", "alpha", "beta"], "fp32")
    constants = {"FORMAT": scheme.format, "GROUP": scheme.group, "ZEROS": scheme.zeros, "BLOCKS": scheme.blocks}
    constants |= {"FP16_SCALES": scheme.fp16_scales, "PIECE_BYTES": piece_bytes, "FP4_INPUTS": fp4_inputs}
    constants |= {"NATIVE": native, "ENDING": ending, "WIDTH": width, "DIES": design.dies}
    # A stage is loads in flight. More hide more latency, but leave room for fewer programs on an SM.
    stage_kib = (2 * piece_bytes + width * (144 if fp4_inputs else 256)) / 1024
    amd_stages = 1 if fp4_inputs and not native else 2  # decoding both sides leaves no registers for a second
    stages = amd_stages if design.amd else min(int(design.shared_kib * 0.9 // stage_kib), 3)
    # Four warps are a sixth faster than eight, where the registers hold their larger share of a decoded panel.
    few = width < 128 and (native or not (fp4_inputs or design.amd))
    options = {"num_warps": 4 if few else 8, "num_stages": stages}
    if design.amd:
        options["matrix_instr_nonkdim"] = 16  # the instruction that the block order is for, at every width
    name = f"gemm_{scheme.name}_{element}{'_fp4' * (fp4_inputs and not scheme.blocks)}_{ending}_{width}"
    return Program(name, gemm_source.gemm, types, constants, options)


def quantize(format: str, dtype: torch.dtype, columns: int) -> Program:
    # If Triton knew that the scales are aligned, threads would exchange them to store wider.
    types = {"x": f"*{_ELEMENTS[dtype]}!", "codes": "*i32!", "scales": "*u8", "row_scales": "*fp32"}
    types |= {"fixed_scale": "*fp32", "sorted_ids": "*i32", "live_slots": "*i32"}
    warps, groups, spans = _QUANTIZING[format][columns > _SHORT_ROW]
    options = {"num_warps": warps, "enable_fp_fusion": False}  # fusing would skip roundings that inputs.py makes
    constants = {"GROUP": formats.GROUP_SIZES[format][0], "GROUPS": groups, "SPANS": spans}
    name = f"quantize_{format}_{_ELEMENTS[dtype]}_{groups * spans}"
    return Program(name, quantize_source.quantize, types, constants, options)


def sort(form: str) -> list[Program]:
    types = dict.fromkeys(["ids", "other", "live_items", "counts", "sorted_ids", "expert_ids", "live_slots"], "*i32")
    return [
        Program(f"{name}_{form}", getattr(routing, name), types, {"FORM": form}, {"num_warps": 8})
        for name in ("count_routes", "place_routes")
    ]


def combine(dtype: torch.dtype) -> Program:
    rows = f"*{_ELEMENTS[dtype]}!"
    types = {"y": rows, "out": rows, "router_weights": "*fp32", "ids": "*i32", "expert_map": "*i32"}
    return Program(f"combine_{_ELEMENTS[dtype]}", routing.combine, types, {}, {"num_warps": 4})


def everything(design: Design, schemes: Iterable[Scheme], dtype: torch.dtype) -> list[Program]:
    """All that weights of these schemes can need, with activations of one type."""
    found = [*sort(TOP_K), *sort(INDEXED), *sort(MASKED), combine(dtype)]
    for scheme in schemes:
        found += [quantize(scheme.format, dtype, k) for k in (_SHORT_ROW, 2 * _SHORT_ROW)] if scheme.blocks else []
        kinds = itertools.product(ENDINGS, widths(design, scheme, scheme.blocks))
        found += [gemm(design, scheme, dtype, scheme.blocks, *kind) for kind in kinds]
    return found


def gpu_target(arch: str) -> Any:
    return GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[3:]), 32)


def build(program: Program, gpu: Any) -> Binary:
    """For a GPUTarget. It needs no GPU. Triton keeps the result, in Tetrad's cache folder if that can be written."""
    names = list(inspect.signature(program.function.fn).parameters)
    types = {name: "constexpr" if name in program.constants else program.types.get(name, "i32") for name in names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if types[name].endswith("!")}
    signature = {name: kind.removesuffix("!") for name, kind in types.items()}
    source = triton.compiler.ASTSource(program.function, signature, program.constants, aligned)
    hits: list[bool] = []
    with _CACHE_LOCK, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        if (folder := cache.writable_folder()) is not None:
            triton.knobs.cache.dir = str(folder / "triton")
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        kernel = triton.compile(source, target=gpu, options={"enable_fp_fusion": True} | program.options)
    return Binary(kernel, folder is not None and all(hits))
