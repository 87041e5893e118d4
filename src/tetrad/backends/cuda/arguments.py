"""The kernels' C structs, whose headers explain the fields. Each program asserts that it has the same offsets."""

import ctypes
from ctypes import c_float, c_int32, c_uint16, c_uint32, c_uint64, c_void_p

Struct = type[ctypes.Structure]


def struct(name: str, **fields: type) -> Struct:
    """Its instances start as zeros, and take no attribute that is not a field."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__slots__": ()})


def assertions(*structs: Struct) -> str:
    """C++ that compiles only if each struct there has this size, and each field this offset and size."""
    lines = []
    for each in structs:
        name = each.__name__
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(each)});")
        for field, *_ in each._fields_:
            here = getattr(each, field)
            same = f"OFFSET_OF({name}, {field}) == {here.offset} && sizeof({name}::{field}) == {here.size}"
            lines.append(f"static_assert({same});")
    return "\n".join(lines) + "\n"


Chunk = struct("Chunk", expert=c_uint16, shares_weights=c_uint16, first_slot=c_int32, tokens=c_int32, progress=c_int32)
Plan = struct("Plan", next_item=c_int32, unused=c_int32 * 7, tail=c_int32 * 32)

SelectArgs = struct(
    "SelectArgs",
    logits=c_void_p,
    bias=c_void_p,
    selection_bias=c_void_p,
    expert_scale=c_void_p,
    ids=c_void_p,
    weights=c_void_p,
    logit_type=c_int32,
    score=c_int32,
    experts=c_int32,
    top_k=c_int32,
    groups=c_int32,
    kept_groups=c_int32,
    renormalize=c_int32,
    scale=c_float,
)
TopKIds = struct(
    "TopKIds",
    ids=c_void_p,
    expert_map=c_void_p,
    ids_are_int64=c_int32,
    global_experts=c_int32,
    experts=c_int32,
    top_k=c_int32,
)
SortArgs = struct(
    "SortArgs",
    routing=TopKIds,
    sorted_ids=c_void_p,
    plan=c_void_p,
    expert_ids=c_void_p,
    live_slots=c_void_p,
    routes=c_int32,
    block_m=c_int32,
    slots=c_int32,
)
PlanMaskedArgs = struct("PlanMaskedArgs", plan=c_void_p, counts=c_void_p, experts=c_int32, capacity=c_int32)
PlanIndexedArgs = struct(
    "PlanIndexedArgs",
    plan=c_void_p,
    expert_ids=c_void_p,
    sorted_ids=c_void_p,
    live_slots=c_void_p,
    blocks=c_int32,
    block_m=c_int32,
    slots=c_int32,
    routes=c_int32,
    experts=c_int32,
)
CombineArgs = struct(
    "CombineArgs",
    routing=TopKIds,
    weights=c_void_p,
    results=c_void_p,
    out=c_void_p,
    vectors=c_int32,
    out_stride=c_int32,
)
QuantizeArgs = struct(
    "QuantizeArgs",
    x=c_void_p,
    out=c_void_p,
    counts=c_void_p,
    x_scales=c_void_p,
    x_scale_strides=c_uint64 * 3,
    x_stride=c_uint32,
    out_stride=c_uint32,
    k=c_int32,
    runs=c_int32,
    capacity=c_int32,
    follows=c_int32,
)

Gemm = struct(
    "Gemm",
    x=c_void_p,
    weights=c_void_p,
    out=c_void_p,
    expert_bytes=c_uint64,
    x_stride=c_uint32,
    out_stride=c_uint32,
    n=c_int32,
    k=c_int32,
    top_k=c_uint32,
    bias_offset=c_uint32,
)
ActivationConstants = struct("ActivationConstants", limit=c_float, alpha=c_float, beta=c_float)
GemmArgs = struct(
    "GemmArgs",
    gemms=Gemm * 2,
    plan=c_void_p,
    sorted_ids=c_void_p,
    routes=c_int32,
    may_split=c_int32,
    constants=ActivationConstants,
)
DenseArgs = struct(
    "DenseArgs",
    common=GemmArgs,
    bias=c_void_p,
    partials=c_void_p,
    bias_is_fp32=c_int32,
    width=c_uint32,
    split_k=c_uint32,
    tile_stages=c_uint32,
    chunk_tiles=c_uint32,
    tiles=c_uint32,
    share=c_uint32,
    period=c_uint32,
    cluster=c_uint32,
)

Divisor = struct("Divisor", value=c_uint32, reciprocal=c_uint32)
StripMemory = struct(
    "StripMemory", lines_bytes=c_uint32, stage_bytes=c_uint32, ring_bytes=c_uint32, sums_start=c_uint32
)
StripArgs = struct(
    "StripArgs",
    gemm=Gemm,
    routing=TopKIds,
    router_weights=c_void_p,
    bias=c_void_p,
    body_bytes=c_uint32,
    bias_is_fp32=c_int32,
    tokens=c_uint32,
    width=c_uint32,
    strip_shift=c_uint32,
    k_tiles=c_uint32,
    stages=c_uint32,
    teams=c_uint32,
    most_parts=c_uint32,
    prefetched_steps=c_uint32,
    routes=Divisor,
    routes_per_row=Divisor,
    parts=Divisor,
    memory=StripMemory,
    constants=ActivationConstants,
)
FromLogitsArgs = struct("FromLogitsArgs", strips=StripArgs, select=SelectArgs)
