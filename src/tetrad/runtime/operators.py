"""The `torch.ops.tetrad` operators, through which traced calls go. Most fill tensors that they are given.
differentiable.py has those for calls that need a gradient.

An operator takes only tensors, numbers and strings. So each has a `trace_` function that takes a call apart, and a body
that puts it together again. Plain eager calls skip them, because their dispatch would double the host time.
"""

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tetrad.backends.operations import Gemm, GemmTensors, Layer, LayerTensors
from tetrad.formats import inputs
from tetrad.formats.catalog import ALL_SCHEMES
from tetrad.packing.layout import Layout
from tetrad.runtime import gradients, prepare
from tetrad.specs.activations import Activation
from tetrad.specs.routing import Contiguous, Dense, GemmRouting, Indexed, LayerRouting, Masked, TopK
from tetrad.specs.selection import Chosen, Selection, SelectionTensors

GEMM_FORMS: dict[str, type[GemmRouting]] = {form.__name__: form for form in (Indexed, Contiguous, Masked, Dense)}
LAYER_FORMS: dict[str, type[LayerRouting]] = {form.__name__: form for form in (TopK, Masked)}


def _operator(name: str, *written: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(body: Callable[..., None]) -> Callable[..., None]:
        operator = torch.library.custom_op(f"tetrad::{name}", body, mutates_args=written)
        operator.register_fake(lambda *_: None)
        return operator

    return register


def _detached(tensor: Tensor | None) -> Tensor | None:
    """An operator that writes into its arguments can have no gradient."""
    return None if tensor is None else gradients.detached(tensor)


def _listed(routing: Iterable[Tensor | None]) -> list[Tensor | None]:
    """Only a form's last tensor is ever absent."""
    return [_detached(tensor) for tensor in routing if tensor is not None]


@torch.library.custom_op("tetrad::logits", mutates_args=())
def trace_logits(x: Tensor, weight: Tensor) -> Tensor:
    """A compiler's own GEMM would round otherwise, and so choose other experts than an eager call."""
    return prepare.logits(x, weight)


trace_logits.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32))


def _logit_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    for_x = (gradient @ weight.float()).to(x.dtype) if ctx.needs_input_grad[0] else None
    return for_x, (gradient.T @ x.float()).to(weight.dtype) if ctx.needs_input_grad[1] else None


trace_logits.register_autograd(
    _logit_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def trace_select(selection: Selection, tensors: SelectionTensors, out: Chosen) -> None:
    _select(*tensors, *out, *selection)


@_operator("select", "ids", "weights")
def _select(
    logits: Tensor,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    expert_scale: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    top_k: int,
    score: str,
    groups: int,
    kept_groups: int,
    renormalize: bool,
    scale: float,
) -> None:
    selection = Selection(top_k, score, groups, kept_groups, renormalize, scale)
    prepare.select(selection, SelectionTensors(logits, bias, selection_bias, expert_scale), Chosen(ids, weights))


def trace_align(topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, out: Indexed) -> None:
    _align(topk_ids, expert_map, experts, block_m, out.sorted_ids, out.expert_ids, out.num_tokens_padded)


@_operator("align", "sorted_ids", "expert_ids", "num_tokens_padded")
def _align(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    experts: int,
    block_m: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_padded: Tensor,
) -> None:
    prepare.align(topk_ids, expert_map, experts, block_m, Indexed(sorted_ids, expert_ids, num_tokens_padded))


def trace_gemm(gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> None:
    _gemm(
        x=_detached(tensors.x),
        weights=tensors.weights,
        x_scale=_detached(tensors.x_scale),
        bias=_detached(tensors.bias),
        form=type(routing).__name__,
        routing=_listed(routing),
        out=_detached(out),
        scheme=gemm.weights.scheme.name,
        input_format=gemm.input_kind.name,
        batch_invariant=gemm.batch_invariant,
        top_k=gemm.top_k,
        block_m=gemm.block_m,
    )


@_operator("gemm", "out")
def _gemm(
    x: Tensor,
    weights: Tensor,
    x_scale: Tensor | None,
    bias: Tensor | None,
    form: str,
    routing: list[Tensor],
    out: Tensor,
    scheme: str,
    input_format: str | None,
    batch_invariant: bool,
    top_k: int,
    block_m: int,
) -> None:
    layout = Layout(ALL_SCHEMES[scheme], n=out.shape[-1], k=x.shape[-1])
    gemm = Gemm(len(weights), layout, inputs.BY_NAME[input_format], batch_invariant, top_k, block_m)
    call = GemmTensors(x, weights, x_scale, bias), GEMM_FORMS[form](*routing), out
    prepare.gemm(gemm, *call)(*call)


def layer_to_text(layer: Layer) -> str:
    """It cannot be traced, so a caller makes it once."""
    fields = layer._asdict() | {"input_kind": layer.input_kind.name}
    for name, layout in ("gate_up", layer.gate_up), ("down", layer.down):
        fields[name] = layout._asdict() | {"scheme": layout.scheme.name}
    return json.dumps(fields)


@functools.cache
def layer_from_text(text: str) -> Layer:
    fields = json.loads(text)
    for name in "gate_up", "down":
        fields[name] = Layout(**fields[name] | {"scheme": ALL_SCHEMES[fields[name]["scheme"]]})
    fields |= {"activation": Activation(*fields["activation"]), "input_kind": inputs.BY_NAME[fields["input_kind"]]}
    return Layer(**fields)


def trace_layer(layer_text: str, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
    """It leaves a workspace out, whose every write a compiler would have to track. The call allocates its own."""
    _layer(
        layer_text=layer_text,
        x=_detached(tensors.x),
        gate_up=tensors.gate_up,
        down=tensors.down,
        x_scale=_detached(tensors.x_scale),
        input_columns=tensors.input_columns,
        form=type(routing).__name__,
        routing=_listed(routing),
        out=_detached(out),
    )


@_operator("experts", "out")
def _layer(
    layer_text: str,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    x_scale: Tensor | None,
    input_columns: Tensor | None,
    form: str,
    routing: list[Tensor],
    out: Tensor,
) -> None:
    call = LayerTensors(x, gate_up, down, x_scale, input_columns), LAYER_FORMS[form](*routing), out
    prepare.layer(layer_from_text(layer_text), *call)(*call)
