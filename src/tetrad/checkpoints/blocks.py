"""Loading a whole MoE block, or one rank's share of it: the router, the routed experts and the shared expert."""

import math
import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tetrad.api.experts import Experts
from tetrad.api.moe import MoE
from tetrad.api.router import Router
from tetrad.api.shared_expert import PackedMatrix, SharedExpert, WideMatrix
from tetrad.checkpoints import block_names, layers, routers, shares
from tetrad.checkpoints.block_names import BlockNames
from tetrad.checkpoints.readers import projections, wide
from tetrad.checkpoints.readers.module import DAMAGED, Module
from tetrad.checkpoints.readers.projections import Projection
from tetrad.checkpoints.storage import Checkpoint
from tetrad.formats.rounding import Rounding
from tetrad.specs import activations
from tetrad.specs.activations import Activation
from tetrad.specs.chips import default_device
from tetrad.specs.dtypes import FLOATS, check_dtype

_FEATURE_UNIT = 32  # in which a shared expert is dealt out: the smallest group that every format can keep


def load_moe(
    source: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    ep: tuple[int, int] = (0, 1),
    tp: tuple[int, int] = (0, 1),
    quantize: str | None = None,
    group_size: int | None = None,
    search: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> MoE:
    """One layer's router, routed experts and shared expert. The arguments are those of `load_experts`.

    `quantize`, `input_format` and `batch_invariant` apply to the routed experts alone. With `ep` or `tp`, each rank has
    the whole router and its part of the shared expert, so the ranks' outputs sum to the whole block's.
    """
    check_dtype(dtype)
    device = default_device() if device is None else torch.device(device)
    rounding = Rounding.asked_for(quantize, group_size, search)
    checkpoint = layers.checked_checkpoint(source, revision, token)
    found = block_names.of_layer(checkpoint, layer)
    settings = routers.options(checkpoint, layer, found.style)
    arguments = layers.read_layer(checkpoint, layer, ep, tp, rounding, options.pop("activation", None))
    layers.warn_of_erased(arguments, options)
    experts = Experts(**{**arguments, **options}, device=device, dtype=dtype)
    if options.get("batch_invariant"):
        message = "batch_invariant holds for the routed experts. The router's and the shared expert's GEMMs ignore it."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    all_experts = len(arguments["expert_map"]) if "expert_map" in arguments else experts.num_experts
    router = _router(checkpoint, found, settings, (all_experts, experts.hidden_size)).to(device)
    rank = ep[0] * tp[1] + tp[0], ep[1] * tp[1]
    shared = None
    if found.shared:
        shared = _shared_expert(found, _activation(found, arguments | options), experts.hidden_size, rank, dtype)
    return MoE(router, experts, None if shared is None else shared.to(device))


def _router(checkpoint: Checkpoint, found: BlockNames, settings: dict[str, Any], shape: tuple[int, int]) -> Router:
    vectors: dict[str, Any] = {option: _vector(checkpoint, name, shape[0]) for option, name in found.vectors.items()}
    if settings["groups"] and found.style.group_leaders == 2:  # `Router` ranks groups so if it has this bias
        vectors.setdefault("selection_bias", torch.zeros(shape[0]))
    weight = _values(found.router, shape)
    try:
        return Router(weight, **settings | vectors)
    except (TypeError, ValueError) as error:
        routers.refuse(checkpoint, f"has a config that gives no valid router ({error})")


def _vector(checkpoint: Checkpoint, name: str, experts: int) -> Tensor:
    vector = checkpoint.tensor(name)
    if vector.dtype not in FLOATS or vector.numel() != experts or not vector.isfinite().all():
        raise ValueError(f"{name} must hold one finite number for each of {experts} experts; {DAMAGED}")
    return vector.flatten()


def _values(module: Module, shape: tuple[int, int]) -> Tensor:
    """Of a small matrix, in FP32 if it was quantized. GGUF stores a single row as a vector."""
    values = wide.read(module)
    if values is None:
        stored = projections.read(module)
        values = stored.weight.dequantize(torch.float32)
        values = values if stored.order is None else values[:, stored.order.argsort()]
    values = torch.atleast_2d(values)
    _check_shape(module, values, shape)
    return values


def _check_shape(module: Module, matrix: Tensor | Projection, shape: tuple[int, int]) -> None:
    if (found := _shape(matrix)) != shape:
        raise ValueError(f"{module.prefix} has the shape {list(found)}, but its layer needs {list(shape)}; {DAMAGED}")


def _shape(matrix: Tensor | Projection) -> tuple[int, ...]:
    return tuple(matrix.shape if isinstance(matrix, Tensor) else matrix.weight.shape)


def _activation(found: BlockNames, routed: dict[str, Any]) -> Activation:
    """The shared expert's, from the arguments of `Experts`."""
    limit = routed.get("limit") if found.style.clamped_shared else math.inf
    gated = "gate" in found.shared
    return activations.resolve(routed["activation"], gated, limit, routed.get("alpha"), routed.get("beta"))


def _shared_expert(
    found: BlockNames, activation: Activation, hidden: int, rank: tuple[int, int], dtype: torch.dtype | None
) -> SharedExpert | None:
    """None for the last ranks, if there are more of them than it has parts."""
    matrices = {role: _stored(module) for role, module in found.shared.items()}
    down, intermediate = matrices["down"], _shape(matrices["down"])[-1]
    for role, matrix in matrices.items():
        _check_shape(found.shared[role], matrix, (hidden, intermediate) if role == "down" else (intermediate, hidden))
    unit = math.gcd(intermediate, _FEATURE_UNIT)
    split = rank[0], min(rank[1], intermediate // unit)
    if split[0] >= split[1]:
        return None

    parts: dict[str, nn.Module] = {}
    rows: slice | Tensor
    if isinstance(down, Tensor):
        units = shares.share("tp", split, intermediate // unit, "groups of features")
        rows = slice(units.start * unit, units.stop * unit)
        parts["down"] = _wide(down[:, rows], None if split[0] else _bias(found.shared["down"], hidden), dtype)
    else:
        features, group = shares.features_of([down], split)
        rows = features if down.order is None else down.order[features]
        parts["down"] = PackedMatrix(
            shares.columns(down.weight, features, group), None if split[0] else down.bias, None
        )
    for role in matrices.keys() - {"down"}:
        if isinstance(matrix := matrices[role], Tensor):
            bias = _bias(found.shared[role], intermediate)
            parts[role] = _wide(matrix[rows], None if bias is None else bias[rows], dtype)
        else:
            own = matrix.rows(rows)
            parts[role] = PackedMatrix(own.weight, own.bias, own.order)
    if found.weighting is not None:
        parts["weighting"] = _wide(_values(found.weighting, (1, hidden)), _bias(found.weighting, 1), dtype)
    return SharedExpert(activation, **parts)


def _stored(module: Module) -> Tensor | Projection:
    values = wide.read(module)
    return projections.read(module) if values is None else _own_half(module, values)


def _bias(module: Module, rows: int) -> Tensor | None:
    if not module.has("bias"):
        return None
    bias = module.tensor("bias", FLOATS, (rows if module.half is None else 2 * rows,))
    module.check_finite("bias", bias)
    return _own_half(module, bias)


def _own_half(module: Module, rows: Tensor) -> Tensor:
    return rows if module.half is None else rows.chunk(2)[module.half]


def _wide(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> WideMatrix:
    return WideMatrix(weight.to(dtype or weight.dtype), bias)
