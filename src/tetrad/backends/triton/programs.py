"""Every Triton kernel that the launchers can ask for. None depends on a token count."""

import importlib
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from tetrad.backends.triton import combine as combine_source
from tetrad.backends.triton import gemm as gemm_source
from tetrad.backends.triton import quantize as quantize_source
from tetrad.backends.triton import selection as selection_source
from tetrad.backends.triton import sort as sort_source
from tetrad.backends.triton.compiler import Program
from tetrad.backends.triton.config import Config
from tetrad.formats import inputs
from tetrad.formats.base import Format, Scheme
from tetrad.formats.inputs import InputKind
from tetrad.packing.orders import ARRANGEMENTS
from tetrad.specs.limits import MAX_EXPERTS
from tetrad.specs.selection import LOGIT_TYPES

# Of a GEMM: without an activation, with one, and without one into rows that are not whole vectors.
ENDINGS = "plain", "gated", "ungated", "ragged"
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_SELECTION_WARPS = {512: 1, MAX_EXPERTS: 8}  # for up to so many experts
_FORMAT_FUNCTIONS = "decode", "row_scales", "load_k_tile", "scale_values", "native_scales"

# The sort's arguments by form, and those of its second launch. A program has the others as constants.
SORT_FORMS = {
    "top_k": {"topk_ids": "*i32", "expert_map": "*i32", "ids_are_int64": "i32", "map_length": "i32"},
    "indexed": {
        "given_sorted_ids": "*i32",
        "given_expert_ids": "*i32",
        "given_live_slots": "*i32",
        "given_block_m": "i32",
    },
    "masked": {"counts": "*i32", "capacity": "i32"},
}
_SORT_RESULTS = {"sorted_ids": "*i32", "expert_ids": "*i32", "live_slots": "*i32", "block_m": "i32", "slots": "i32"}


class _Quantizing(NamedTuple):
    warps: int
    groups: int  # in a span
    spans: int  # held at once


_SHORT_ROW = 4096
# For a short row and for a longer one. A token scale needs the whole row, so more of that is held.
_WITHOUT_TOKEN_SCALE = _Quantizing(2, 64, 1), _Quantizing(4, 128, 1)
_WITH_TOKEN_SCALE = _Quantizing(2, 64, 2), _Quantizing(2, 64, 8)


def format_functions(scheme: Scheme, *names: str) -> dict[str, object]:
    """As a kernel's constants."""
    module = importlib.import_module(f"tetrad.backends.triton.formats.{scheme.format.name}")
    return {name.upper(): getattr(module, name, None) for name in names}


def gemm(config: Config, scheme: Scheme, kind: InputKind, dtype: torch.dtype, ending: str, width: int) -> Program:
    element, native, fp4 = ELEMENTS[dtype], config.is_native(scheme), kind.quantizes
    k_tile_bytes = ARRANGEMENTS[scheme.order].k_tile_bytes(scheme)
    types = {"x": "*u8!" if fp4 else f"*{element}!", "x_scales": "*u8!", "token_scales": "*fp32"}
    types |= {"weights": "*u8!", "bias": "*fp32", "out": f"*{element}!"}
    types |= {"sorted_ids": "*i32!", "expert_ids": "*i32", "live_slots": "*i32"}
    types |= dict.fromkeys(["limit", "alpha", "beta"], "fp32")
    constants = format_functions(scheme, *_FORMAT_FUNCTIONS) | {
        "GROUP": scheme.group,
        "ZEROS": scheme.zeros,
        "FP16_SCALES": scheme.fp16_scales,
        "BLOCK_SCALED": scheme.block_scaled,
        "K_TILE_BYTES": k_tile_bytes,
        "FP4_INPUTS": fp4,
        "NATIVE": native,
        "ENDING": ending,
        "WIDTH": width,
        "DIES": config.dies,
    }
    # A stage is loads in flight. More hide more latency, but leave room for fewer programs on an SM.
    token_bytes = 144 if fp4 else 256  # of a k-tile, at most
    stage_kib = (k_tile_bytes + width * token_bytes) / 1024
    amd_stages = 1 if fp4 and not native else 2  # decoding both sides leaves no registers for a second
    stages = amd_stages if config.amd else min(int(config.shared_kib * 0.9 // stage_kib), 3)
    # Four warps are a sixth faster than eight, where the registers hold their larger share of a decoded panel.
    widest_for_few = 16 if scheme.format.code_bits == 8 else 64
    few_warps = width <= widest_for_few and (native or not (fp4 or config.amd))
    options: dict[str, object] = {"num_warps": 4 if few_warps else 8, "num_stages": stages}
    if config.amd:
        options["matrix_instr_nonkdim"] = 16  # the instruction that CDNA4's order is for, at every width
    name = f"gemm_{scheme.name}_{element}{'_fp4' if fp4 and not scheme.block_scaled else ''}_{ending}_{width}"
    return Program(name, gemm_source.tetrad_gemm, types, constants, options)


def quantize(format: Format, dtype: torch.dtype, columns: int) -> Program:
    # If Triton knew that the scales are aligned, threads would exchange them to store wider.
    types = {"x": f"*{ELEMENTS[dtype]}!", "codes": "*i32!", "scales": "*u8", "token_scales": "*fp32"}
    types |= {"fixed_scale": "*fp32", "sorted_ids": "*i32", "live_slots": "*i32"}
    short, long = _WITH_TOKEN_SCALE if format.has_global_scale else _WITHOUT_TOKEN_SCALE
    warps, groups, spans = short if columns <= _SHORT_ROW else long
    return Program(
        name=f"quantize_{format.name}_{ELEMENTS[dtype]}_{groups * spans}",
        function=quantize_source.tetrad_quantize,
        types=types,
        constants={
            "GROUP": format.group_sizes[0],
            "TOKEN_SCALED": format.has_global_scale,
            "GROUPS": groups,
            "SPANS": spans,
        },
        options={"num_warps": warps, "enable_fp_fusion": False},  # fusing would skip roundings of the definition
    )


def sort(form: str, placing: bool) -> Program:
    types = {"totals": "*i32", **SORT_FORMS[form], **(_SORT_RESULTS if placing else {})}
    unused = [name for each in (*SORT_FORMS.values(), _SORT_RESULTS) for name in each if name not in types]
    constants: dict[str, object] = {**dict.fromkeys(unused), "FORM": form, "PLACING": placing}
    name = f"{'place' if placing else 'count'}_routes_{form}"
    return Program(name, sort_source.tetrad_sort_routes, types, constants, {"num_warps": 8})


def combine(dtype: torch.dtype) -> Program:
    rows = f"*{ELEMENTS[dtype]}!"
    types = {"results": rows, "out": rows, "router_weights": "*fp32", **SORT_FORMS["top_k"]}
    return Program(f"combine_{ELEMENTS[dtype]}", combine_source.tetrad_combine, types, {}, {"num_warps": 4})


def selection(dtype: torch.dtype, experts: int) -> Program:
    most, element = min(each for each in _SELECTION_WARPS if each >= experts), ELEMENTS.get(dtype, "fp32")
    types = {"logits": f"*{element}", "ids": "*i32", "scale": "fp32"}
    types |= dict.fromkeys(["bias", "selection_bias", "expert_scale", "weights"], "*fp32")
    name, options = f"select_experts_{element}_{most}", {"num_warps": _SELECTION_WARPS[most]}
    return Program(name, selection_source.tetrad_select_experts, types, {"MOST_EXPERTS": most}, dict(options))


def everything(config: Config, schemes: Iterable[Scheme], dtype: torch.dtype) -> list[Program]:
    """All that weights of these schemes can need, with one type of x."""
    found = [sort(form, placing) for form in SORT_FORMS for placing in (False, True)] + [combine(dtype)]
    found += [selection(logits, experts) for logits in LOGIT_TYPES for experts in _SELECTION_WARPS]
    for scheme in schemes:
        kind = inputs.sole_kind(scheme) or inputs.UNQUANTIZED
        if kind.quantizes:
            found += [quantize(scheme.format, dtype, columns) for columns in (_SHORT_ROW, 2 * _SHORT_ROW)]
        variants = itertools.product(ENDINGS, config.widths(scheme, kind))
        found += [gemm(config, scheme, kind, dtype, ending, width) for ending, width in variants]
    return found
