"""Making a checked call's launcher: its backend's own, behind whatever copies its arguments need."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tetrad.backends.operations import (
    ChoosingBackend,
    Gemm,
    GemmLauncher,
    GemmTensors,
    Layer,
    LayerLauncher,
    LayerTensors,
    LogitsLauncher,
    SortlessBackend,
)
from tetrad.formats.inputs import UNQUANTIZED
from tetrad.formats.inputs.fp8 import in_16_bits
from tetrad.runtime import choice, slices, strides
from tetrad.runtime.calls import Routing, Tensors
from tetrad.runtime.gather import gathered_rows
from tetrad.specs.routing import GemmRouting, Indexed, LayerRouting, Masked, TopK
from tetrad.specs.selection import Chosen, Logits, Selection, SelectionTensors


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """A router's, in FP32. In 16 bits, many would tie."""
    if x.is_cuda and not torch.version.hip and x.dtype == weight.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ weight.float().T


def select(selection: Selection, tensors: SelectionTensors, out: Chosen) -> None:
    """It is one launch with nothing to prepare, so this makes the call."""
    if tensors.logits.shape[0]:
        ready = SelectionTensors(tensors.logits.contiguous(), *map(_contiguous, tensors[1:]))
        choice.backend(out.ids.device, UNQUANTIZED).select(selection, ready, out)


def align(topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, out: Indexed) -> None:
    """This too makes the call."""
    backend = choice.backend(topk_ids.device, UNQUANTIZED)
    backend.align(topk_ids.contiguous(), _contiguous(expert_map), experts, block_m, out)


def gemm_by_ids(gemm: Gemm, tensors: GemmTensors, routing: TopK, out: Tensor) -> bool:
    """This too makes the call, if the backend can do without a sort. `routing` and `out` are contiguous."""
    backend = choice.backend(out.device, gemm.input_kind)
    if not isinstance(backend, SortlessBackend):
        return False
    strides.check_packed("the packed weights", tensors.weights)
    ready = tensors._replace(x=strides.input_matrix(tensors.x))
    strides.check_span("x", strides.span(ready.x))
    return backend.gemm_by_ids(gemm, ready, routing, out)


def gemm(gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
    if not out.numel():
        return _launch_nothing

    def ready_tensors(tensors: GemmTensors, routing: GemmRouting) -> GemmTensors:
        x, weights = strides.input_matrix(tensors.x), tensors.weights.contiguous()
        return tensors._replace(x=x, weights=weights, bias=_contiguous(tensors.bias))

    def ready_routing(routing: GemmRouting) -> GemmRouting:
        return type(routing)(*(tensor.contiguous() for tensor in routing))

    ready, out_rows = ready_tensors(tensors, routing), strides.output_matrix(out)
    strides.check_packed("p.data", ready.weights)
    strides.check_span("x", max(strides.span(ready.x), ready.x.shape[0] * gemm.input_kind.row_bytes(gemm.weights.k)))
    launcher = choice.backend(out.device, gemm.input_kind).gemm(gemm, ready, ready_routing(routing), out_rows)
    launcher = _refusing_overlap(launcher, ready.x, out_rows)
    if not _same_memory(routing, ready_routing(routing)):
        launcher = _converting_routing(launcher, ready_routing)
    return launcher if _same_memory(tensors, ready) else _converting_tensors(launcher, ready_tensors)


def layer(layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
    if not out.numel():
        return _launch_nothing
    if isinstance(routing, TopK) and len(out) > slices.most_tokens(layer, routing.ids.shape[1]):
        strides.output_matrix(out)
        own = slices.of_tokens(layer, *routing.ids.shape)
        return slices.launcher(own, functools.partial(_whole_layer, layer), tensors, routing, out)
    return _whole_layer(layer, tensors, routing, out)


def layer_from_logits(
    own: Layer, selection: Selection, tensors: LayerTensors, routing: Logits, out: Tensor
) -> LogitsLauncher:
    """The router's choice and the layer: in the same launches, if that is faster and no argument needs a copy."""
    after_the_choice = layer(own, tensors, routing.empty_top_k(selection.top_k), out)  # it also checks the strides
    backend = choice.backend(out.device, own.input_kind)
    is_ready = not own.gathered and strides.input_matrix(tensors.x) is tensors.x
    is_ready &= all(tensor is None or tensor.is_contiguous() for tensor in routing)
    make = backend.layer_from_logits if is_ready and isinstance(backend, ChoosingBackend) else None
    if make and (together := make(own, selection, tensors, routing, out)):
        return together

    def in_turn(tensors: LayerTensors, routing: Logits, out: Tensor) -> None:
        chosen = Chosen.empty(routing.logits, selection.top_k)
        select(selection, routing.to_select, chosen)
        after_the_choice(tensors, TopK(*chosen, routing.expert_map), out)

    return in_turn


def _whole_layer(layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
    dtype, kind = out.dtype, layer.input_kind

    def ready_tensors(tensors: LayerTensors, routing: LayerRouting) -> LayerTensors:
        if tensors.input_columns is None:
            x = strides.input_matrix(tensors.x)
            return tensors if x is tensors.x else tensors._replace(x=x)
        x = gathered_rows(in_16_bits(tensors.x, tensors.x_scale, dtype), tensors.input_columns, routing)
        return tensors._replace(x=strides.input_matrix(x), x_scale=None, input_columns=None)

    def ready_routing(routing: LayerRouting) -> LayerRouting:
        if isinstance(routing, Masked):
            return Masked(routing.counts.contiguous())
        return TopK(routing.ids.contiguous(), routing.weights.float().contiguous(), _contiguous(routing.expert_map))

    ready, out_rows = ready_tensors(tensors, routing), strides.output_matrix(out)
    top_k = routing.ids.shape[1] if isinstance(routing, TopK) else None
    routes = out_rows.shape[0] * (top_k or 1)
    strides.check_span("x", max(strides.span(ready.x), ready.x.shape[0] * kind.row_bytes(layer.gate_up.k)))
    strides.check_span("the intermediate that x makes", routes * kind.row_bytes(layer.intermediate))
    strides.check_packed("gate_up", tensors.gate_up)
    strides.check_packed("down", tensors.down)
    backend = choice.backend(out.device, kind)
    if tensors.workspace is not None:
        _check_workspace(tensors.workspace, backend.workspace_bytes(layer, out_rows.shape[0], top_k), out)

    converted = ready_routing(routing)
    launcher = backend.layer(layer, ready, converted, out_rows)
    if isinstance(routing, Masked):  # a weighted sum starts only when x has been read, so that may replace it
        launcher = _refusing_overlap(launcher, ready.x, out_rows)
    if not _same_memory(routing, converted):
        launcher = _converting_routing(launcher, ready_routing)
    return launcher if _same_memory(tensors, ready) else _converting_tensors(launcher, ready_tensors)


def _launch_nothing(tensors: object, routing: object, out: Tensor) -> None:
    """For a call without rows."""


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _same_memory(given: Iterable[Tensor | None], ready: Iterable[Tensor | None]) -> bool:
    return given is ready or all(
        a is b or (a is not None and b is not None and a.data_ptr() == b.data_ptr())
        for a, b in zip(given, ready, strict=True)
    )


def _converting_tensors(
    launcher: Callable[[Tensors, Routing, Tensor], None], convert: Callable[[Tensors, Routing], Tensors]
) -> Callable[[Tensors, Routing, Tensor], None]:
    return lambda tensors, routing, out: launcher(convert(tensors, routing), routing, out)


def _converting_routing(
    launcher: Callable[[Tensors, Routing, Tensor], None], convert: Callable[[Routing], Routing]
) -> Callable[[Tensors, Routing, Tensor], None]:
    return lambda tensors, routing, out: launcher(tensors, convert(routing), out)


def _refusing_overlap(
    launcher: Callable[[Tensors, Routing, Tensor], None], x: Tensor, out: Tensor
) -> Callable[[Tensors, Routing, Tensor], None]:
    """Addresses are no part of a signature, so each call is tested."""
    x_span, out_span, x_rows, out_rows = strides.span(x), strides.span(out), strides.rows_of(x), strides.rows_of(out)

    def launch(tensors: Tensors, routing: Routing, out: Tensor) -> None:
        distance = out.data_ptr() - tensors.x.data_ptr()
        if -out_span < distance < x_span and strides.share_bytes(x_rows, out_rows, distance):
            raise ValueError("out overlaps x, and would be overwritten while x is still being read")
        launcher(tensors, routing, out)

    return launch


def _check_workspace(workspace: Tensor, size: int, out: Tensor) -> None:
    if workspace.nbytes < size or workspace.device != out.device or not strides.is_aligned_run(workspace):
        found = f"{workspace.nbytes} on {workspace.device}"
        raise ValueError(f"workspace must be {size} contiguous bytes on {out.device}, aligned to 16; got {found}")
