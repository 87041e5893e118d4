"""The `torch.ops.tetrad` operators that have a gradient. Each returns a new tensor, and keeps only its arguments.

Eager and traced calls both use them. Rows without an expert are zero in their results and in their gradients.
"""

from typing import Any

import torch
from torch import Tensor

from tetrad.backends.operations import Gemm, GemmTensors, LayerTensors
from tetrad.backends.unfused import Rows
from tetrad.formats.catalog import SCHEMES
from tetrad.formats.inputs import UNQUANTIZED
from tetrad.packing.layout import Layout
from tetrad.runtime import checked, choice, gradients, unfused
from tetrad.runtime.operators import GEMM_FORMS, LAYER_FORMS, layer_from_text
from tetrad.specs.adapters import Adaptation, LowRank
from tetrad.specs.routing import Dense, GemmRouting, LayerRouting, Masked, TopK


def gemm(gemm: Gemm, tensors: GemmTensors, routing: GemmRouting) -> Tensor:
    layout, form = gemm.weights, type(routing).__name__
    settings = form, layout.scheme.name, layout.n, layout.k, gemm.top_k, gemm.block_m, gemm.batch_invariant
    y: Tensor = _gemm(tensors.x, tensors.weights, tensors.bias, list(routing), *settings)
    return y


def layer(layer_text: str, tensors: LayerTensors, routing: LayerRouting, adaptation: Adaptation) -> Tensor:
    y: Tensor = _layer(
        tensors.x,
        [tensor for tensor in routing if tensor is not None],
        [factor for term in adaptation.terms.values() for factor in term],
        tensors.gate_up,
        tensors.down,
        tensors.input_columns,
        adaptation.adapter_ids,
        layer_text,
        type(routing).__name__,
        " ".join(adaptation.terms),
    )
    return y


@torch.library.custom_op("tetrad::differentiable_gemm", mutates_args=())
def _gemm(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    routing: list[Tensor],
    form: str,
    scheme: str,
    n: int,
    k: int,
    top_k: int,
    block_m: int,
    batch_invariant: bool,
) -> Tensor:
    gemm = Gemm(len(weights), Layout(SCHEMES[scheme], n, k), UNQUANTIZED, batch_invariant, top_k, block_m)
    shape = _gemm_shape(x, n, top_k)
    out = x.new_empty(shape) if GEMM_FORMS[form] is Dense else x.new_zeros(shape)
    checked.run_gemm(gemm, GemmTensors(x, weights, bias=bias), GEMM_FORMS[form](*routing), out)
    return out


def _gemm_shape(x: Tensor, n: int, top_k: int) -> tuple[int, ...]:
    return (*x.shape[:-1], n) if top_k == 1 else (x.shape[0] * top_k, n)


@_gemm.register_fake
def _(
    x: Tensor, weights: Tensor, bias: Any, routing: Any, form: str, scheme: str, n: int, k: int, *others: Any
) -> Tensor:
    return x.new_empty(_gemm_shape(x, n, top_k=others[0]))


@torch.library.custom_op("tetrad::gemm_backward", mutates_args=())
def _gemm_backward(
    gradient: Tensor,
    weights: Tensor,
    routing: list[Tensor],
    form: str,
    scheme: str,
    n: int,
    k: int,
    top_k: int,
    block_m: int,
) -> Tensor:
    """By route."""
    gemm = Gemm(len(weights), Layout(SCHEMES[scheme], n, k), UNQUANTIZED, False, top_k, block_m)
    out = gradient.new_zeros(*gradient.shape[:-1], k)
    if out.numel():
        own = GEMM_FORMS[form](*(tensor.contiguous() for tensor in routing))
        steps = choice.unfused_backend(out.device)
        steps.transposed_gemm(gemm, Rows(gradient.reshape(-1, n)), weights.contiguous(), own, out.view(-1, k))
    return out


@_gemm_backward.register_fake
def _(gradient: Tensor, weights: Tensor, routing: Any, form: str, scheme: str, n: int, k: int, *_: Any) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], k)


def _keep_for_gemm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weights, bias, routing, *ctx.settings = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(weights, *routing)


def _gemm_gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    (weights, *routing), (form, scheme, n, k, top_k, block_m, _) = ctx.saved_tensors, ctx.settings
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        for_x = _gemm_backward(gradient, weights, routing, form, scheme, n, k, top_k, block_m)
        for_x = for_x if top_k == 1 else for_x.unflatten(0, (-1, top_k)).sum(1)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[2]:
        for_bias = gradient.reshape(-1, n).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return for_x, None, for_bias, [None] * len(routing), *[None] * len(ctx.settings)


_gemm.register_autograd(_gemm_gradients, setup_context=_keep_for_gemm)


def _adaptation(roles: str, factors: list[Tensor], adapter_ids: Tensor | None) -> Adaptation:
    terms = map(LowRank, factors[0::2], factors[1::2])
    return Adaptation(dict(zip(roles.split(), terms, strict=True)), adapter_ids)


@torch.library.custom_op("tetrad::differentiable_experts", mutates_args=())
def _layer(
    x: Tensor,
    routing: list[Tensor],
    factors: list[Tensor],
    gate_up: Tensor,
    down: Tensor,
    input_columns: Tensor | None,
    adapter_ids: Tensor | None,
    layer_text: str,
    form: str,
    roles: str,
) -> Tensor:
    layer, tensors = layer_from_text(layer_text), LayerTensors(x, gate_up, down, None, input_columns)
    own = LAYER_FORMS[form](*routing)
    out = x.new_zeros(x.shape) if isinstance(own, Masked) else x.new_empty(x.shape)
    if factors and x.numel() and isinstance(own, TopK):
        unfused.forward(layer, tensors, own, _adaptation(roles, factors, adapter_ids), out)
    else:
        checked.run_layer(layer, tensors, own, out)
    return out


_layer.register_fake(lambda x, *_: x.new_empty(x.shape))


@torch.library.custom_op("tetrad::experts_backward", mutates_args=())
def _layer_backward(
    gradient: Tensor,
    x: Tensor,
    routing: list[Tensor],
    factors: list[Tensor],
    gate_up: Tensor,
    down: Tensor,
    input_columns: Tensor | None,
    adapter_ids: Tensor | None,
    layer_text: str,
    form: str,
    roles: str,
    for_factors: bool,
) -> list[Tensor]:
    """The gradients of x, of each route's router weight in FP32, and with `for_factors` of the factors."""
    layer, tensors = layer_from_text(layer_text), LayerTensors(x, gate_up, down, None, input_columns)
    if layer.input_kind.quantizes:
        gradients.refuse()
    if not x.numel():
        return [
            each.zero_() for each in _empty_layer_gradients(gradient, x, routing, factors, form, roles, for_factors)
        ]
    adaptation = _adaptation(roles, factors, adapter_ids)
    found = unfused.backward(layer, tensors, LAYER_FORMS[form](*routing), adaptation, gradient, for_factors)
    return [
        found.x,
        found.router_weights,
        *(each for role in roles.split() if for_factors for each in found.terms[role]),
    ]


@_layer_backward.register_fake
def _empty_layer_gradients(
    gradient: Tensor, x: Tensor, routing: list[Tensor], factors: list[Tensor], *others: Any
) -> list[Tensor]:
    form, _, for_factors = others[-3:]
    routes = (x.shape[0] * x.shape[1], 1) if LAYER_FORMS[form] is Masked else routing[0].shape
    of_factors = (factor.new_empty(factor.shape) for factor in factors if for_factors)
    return [x.new_empty(x.shape), x.new_empty(routes, dtype=torch.float32), *of_factors]


def _keep_for_layer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, routing, factors, *others, ctx.layer_text, ctx.form, ctx.roles = inputs
    ctx.routing_tensors, ctx.for_factors = len(routing), any(factor.requires_grad for factor in factors)
    ctx.save_for_backward(x, *others, *routing, *factors)


def _layer_gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, gate_up, down, input_columns, adapter_ids, *rest = ctx.saved_tensors
    routing, factors = rest[: ctx.routing_tensors], rest[ctx.routing_tensors :]
    others = gate_up, down, input_columns, adapter_ids, ctx.layer_text, ctx.form, ctx.roles
    for_x, for_weights, *for_factors = _layer_backward(gradient, x, routing, factors, *others, ctx.for_factors)
    for_routing = [for_weights.to(each.dtype) if each.is_floating_point() else None for each in routing]
    return for_x, for_routing, for_factors or [None] * len(factors), *[None] * len(others)


_layer.register_autograd(_layer_gradients, setup_context=_keep_for_layer)
