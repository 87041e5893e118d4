"""The checks that the GEMMs and the layer share."""

import torch
from torch import Tensor

from tetrad.backends.operations import GemmTensors, LayerTensors
from tetrad.formats.inputs import InputKind
from tetrad.formats.inputs.fp8 import X_SCALE_COLUMNS
from tetrad.specs import checks
from tetrad.specs.dtypes import INDICES, INT32
from tetrad.specs.limits import MAX_ROUTES
from tetrad.specs.routing import Masked
from tetrad.specs.sizes import ceil_div

Dtypes = tuple[torch.dtype, ...]


def check_x(
    tensors: GemmTensors | LayerTensors,
    kind: InputKind,
    dtypes: Dtypes,
    shape: checks.Shape | None,
    device: torch.device,
) -> None:
    """And its x_scale."""
    x, x_scale = tensors.x, tensors.x_scale
    if x_scale is None and getattr(x, "dtype", None) == torch.float8_e4m3fn:
        raise TypeError("x is float8_e4m3fn, which only a layer or a routed GEMM takes, with x_scale and input_format")
    if x_scale is None:
        checks.tensor("x", x, dtypes, shape, device)
        return
    if not kind.takes_x_scale:
        raise ValueError(f"x_scale needs input_format='fp8', but input_format is {kind.name!r}")
    checks.tensor("x, which has an x_scale,", x, (torch.float8_e4m3fn,), shape, device)
    if x.shape[-1] % 16:
        raise ValueError(f"x in FP8 must have a multiple of 16 columns, got {x.shape[-1]}")
    groups = ceil_div(x.shape[-1], X_SCALE_COLUMNS)
    checks.tensor("x_scale", x_scale, (torch.float32,), (*x.shape[:-1], groups), device)


def check_fp16(dtype: torch.dtype | None, fp16_fault: str | None) -> None:
    if fp16_fault is not None and dtype == torch.float16:
        raise ValueError(fp16_fault)


def check_topk_ids(topk_ids: Tensor, expert_map: Tensor | None, x: Tensor | None = None) -> None:
    tokens, device = ("tokens", None) if x is None else (x.shape[0], x.device)
    checks.tensor("topk_ids", topk_ids, INDICES, (tokens, "top_k"), device)
    check_routes("topk_ids", topk_ids.numel())
    if expert_map is not None:
        checks.tensor("expert_map", expert_map, INT32, ("global experts",), topk_ids.device)
        checks.integer("the length of expert_map", expert_map.shape[0], 1, MAX_ROUTES)


def check_masked(routing: Masked, x: Tensor) -> None:
    checks.tensor("counts", routing.counts, INT32, (x.shape[0],), x.device)
    check_routes("x", x.shape[0] * x.shape[1])


def check_routes(name: str, routes: int, limit: int = MAX_ROUTES) -> None:
    if routes > limit:
        raise ValueError(f"{name} makes {routes} routed rows; the limit is {limit} in one call")


def checked_out(out: Tensor | None, x: Tensor, shape: tuple[int, ...], dtypes: Dtypes) -> Tensor:
    """`out`, or a new tensor. It has x's type; for an x in FP8, any of `dtypes`, and by default the first."""
    dtypes = (x.dtype,) if x.dtype in dtypes else dtypes
    if out is None:
        return x.new_empty(*shape, dtype=dtypes[0])
    checks.tensor("out", out, dtypes, shape, x.device)
    return out
