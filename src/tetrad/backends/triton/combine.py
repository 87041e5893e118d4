"""The weighted sum that ends a layer."""

import triton
import triton.language as tl

from tetrad.backends.triton.sort import top_k_experts

FEATURES = tl.constexpr(1024)  # of one token, in a program


@triton.jit
def tetrad_combine(
    results: tl.tensor,
    out: tl.tensor,
    router_weights: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    ids_are_int64: tl.tensor,
    map_length: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    vectors: tl.tensor,
    out_stride: tl.tensor,
) -> None:
    """In FP32 and in slot order. A skipped route's row and weight may hold anything. Sizes count 8 features."""
    parts = tl.cdiv(vectors * 8, FEATURES)
    token = tl.program_id(0) // parts
    features = tl.program_id(0) % parts * FEATURES + tl.arange(0, FEATURES)
    inside, total = features // 8 < vectors, tl.zeros([FEATURES], tl.float32)
    for route in tl.range(token * top_k, (token + 1) * top_k, loop_unroll_factor=4):
        route = tl.cast(route, tl.int64)
        expert = top_k_experts(route, route >= 0, topk_ids, expert_map, ids_are_int64, map_length)
        live = (expert >= 0) & (expert < experts)
        row = tl.load(results + route * vectors * 8 + features, inside & live, other=0)
        total = tl.fma(row.to(tl.float32), tl.load(router_weights + route, live, other=0), total)
    tl.store(out + token.to(tl.int64) * out_stride * 8 + features, total.to(out.dtype.element_ty), inside)
