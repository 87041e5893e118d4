"""The Triton kernels of backends/unfused.py. None depends on a token count."""

import torch
import triton

from tetrad.backends.triton import activations, by_route, low_rank, transposed
from tetrad.backends.triton.compiler import Program
from tetrad.backends.triton.config import Config
from tetrad.backends.triton.programs import ELEMENTS, SORT_FORMS, format_functions
from tetrad.formats.base import Scheme
from tetrad.packing.orders import fragments

_FACTOR_TILE_VALUES = 4096  # of a factor, in one step of a loop
_SMALLEST_TILE_SIDE = 16
_ROUTE_TILE_VALUES, _SUM_TILE_VALUES = 8192, 4096  # in by_route.py, where each step waits for memory
_ROUTE_WARPS, _SUM_WARPS = 8, 4
_ROUTING_TYPES = SORT_FORMS["top_k"] | {"adapter_ids": "*i32", "narrow": "*fp32!"}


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


def activate_with_terms(dtype: torch.dtype, gated: bool, rank: int, vector: int) -> Program:
    tensors = "x", "products", "intermediate", "gate_a", "gate_b", "up_a", "up_b", "down_a"
    types = dict.fromkeys(tensors, _pointer(dtype, vector)) | dict.fromkeys(["limit", "alpha", "beta"], "fp32")
    rank = padded_rank(rank)
    constants: dict[str, object] = {"GATED": gated, "RANK": rank, "VECTOR": vector}
    constants["COLUMNS"] = max(_tile_values(_ROUTE_TILE_VALUES, vector) // rank, vector)
    name = f"activate_with_terms_{ELEMENTS[dtype]}{'' if gated else '_ungated'}_{rank}_by_{vector}"
    function = by_route.tetrad_activate_with_terms
    return Program(name, function, types | _ROUTING_TYPES, constants, {"num_warps": _ROUTE_WARPS})


def combine_with_term(dtype: torch.dtype, rank: int, vector: int) -> Program:
    types = dict.fromkeys(["results", "out", "down_b"], _pointer(dtype, vector)) | {"router_weights": "*fp32"}
    constants: dict[str, object] = {"RANK": padded_rank(rank), "FEATURES": sum_features(rank, vector), "VECTOR": vector}
    name = f"combine_with_term_{ELEMENTS[dtype]}_{padded_rank(rank)}_by_{vector}"
    function = by_route.tetrad_combine_with_term
    return Program(name, function, types | _ROUTING_TYPES, constants, {"num_warps": _SUM_WARPS})


def sum_features(rank: int, vector: int) -> int:
    return max(_tile_values(_SUM_TILE_VALUES, vector) // int(by_route.ROUTES.value) // padded_rank(rank), 1)


def _tile_values(in_vectors: int, vector: int) -> int:
    """Values that are loaded one by one need a register each for their addresses."""
    return in_vectors if vector > 1 else in_vectors // 4


def tile_columns(rank: int) -> int:
    return max(_FACTOR_TILE_VALUES // padded_rank(rank), _SMALLEST_TILE_SIDE)


def _tiles(rank: int) -> dict[str, object]:
    return {"RANK": padded_rank(rank), "COLUMNS": tile_columns(rank)}


def padded_rank(rank: int) -> int:
    return max(int(triton.next_power_of_2(rank)), _SMALLEST_TILE_SIDE)


def _pointer(dtype: torch.dtype, vector: int) -> str:
    return f"*{ELEMENTS[dtype]}{'!' if vector > 1 else ''}"
