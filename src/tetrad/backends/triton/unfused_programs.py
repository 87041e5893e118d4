"""The Triton kernels of backends/unfused.py. None depends on a token count."""

import torch
import triton

from tetrad.backends.triton import activations, low_rank, transposed
from tetrad.backends.triton.compiler import Program
from tetrad.backends.triton.config import Config
from tetrad.backends.triton.programs import ELEMENTS, format_functions
from tetrad.formats.base import Scheme
from tetrad.packing.orders import fragments

_FACTOR_TILE_VALUES = 4096  # of a factor, in one step of a loop
_SMALLEST_TILE_SIDE = 16


def transposed_gemm(config: Config, scheme: Scheme, dtype: torch.dtype, width: int, vector: int) -> Program:
    types = dict.fromkeys(["rows", "out"], _pointer(dtype, vector))
    types |= {"weights": "*u8!", "sorted_ids": "*i32!", "expert_ids": "*i32", "live_slots": "*i32"}
    constants = format_functions(scheme, "decode", "row_scales") | {
        "GROUP": scheme.group,
        "ZEROS": scheme.zeros,
        "FP16_SCALES": scheme.fp16_scales,
        "K_TILE_BYTES": fragments.k_tile_bytes(scheme),
        "WIDTH": width,
        "VECTOR": vector,
    }
    options: dict[str, object] = {"num_warps": 8, "num_stages": 2 if config.shared_kib > 128 else 1}
    name = f"transposed_gemm_{scheme.name}_{ELEMENTS[dtype]}_{width}_by_{vector}"
    return Program(name, transposed.tetrad_transposed_gemm, types, constants, options)


def add_low_rank(dtype: torch.dtype, rank: int, out_step: int, vector: int) -> Program:
    types = dict.fromkeys(["rows", "a", "b", "narrow"], _pointer(dtype, vector))
    types |= {"out": _pointer(dtype, vector if out_step == 1 else 1)}
    types |= {"sorted_ids": "*i32!", "group_ids": "*i32", "live_slots": "*i32"}
    constants = _tiles(rank) | {"OUT_STEP": out_step, "VECTOR": vector}
    name = f"add_low_rank_{ELEMENTS[dtype]}_{constants['RANK']}_step_{out_step}_by_{vector}"
    return Program(name, low_rank.tetrad_add_low_rank, types, constants, {"num_warps": 4, "num_stages": 2})


def outer_products(dtype: torch.dtype, rank: int, vector: int) -> Program:
    types = dict.fromkeys(["narrow", "rows", "out"], _pointer(dtype, vector))
    types |= {"sorted_ids": "*i32!", "first_blocks": "*i32"}
    constants = _tiles(rank) | {"VECTOR": vector}
    name = f"outer_products_{ELEMENTS[dtype]}_{constants['RANK']}_by_{vector}"
    return Program(name, low_rank.tetrad_outer_products, types, constants, {"num_warps": 4, "num_stages": 2})


def activate(dtype: torch.dtype, gated: bool) -> Program:
    types = dict.fromkeys(["products", "out"], f"*{ELEMENTS[dtype]}!") | {"count": "i64"}
    types |= dict.fromkeys(["limit", "alpha", "beta"], "fp32")
    name = f"activate_{ELEMENTS[dtype]}{'' if gated else '_ungated'}"
    return Program(name, activations.tetrad_activate, types, {"GATED": gated}, {"num_warps": 4})


def tile_columns(rank: int) -> int:
    return max(_FACTOR_TILE_VALUES // _padded(rank), _SMALLEST_TILE_SIDE)


def _tiles(rank: int) -> dict[str, object]:
    return {"RANK": _padded(rank), "COLUMNS": tile_columns(rank)}


def _padded(rank: int) -> int:
    return max(int(triton.next_power_of_2(rank)), _SMALLEST_TILE_SIDE)


def _pointer(dtype: torch.dtype, vector: int) -> str:
    return f"*{ELEMENTS[dtype]}{'!' if vector > 1 else ''}"
