"""Calling a layer whose packed tensors belong to the caller: to `Experts`, or to an engine.

    packed = pack_layer(weights, activation)                           # layer_weights.py
    y = packed.runner.run(LayerTensors(x, packed.gate_up, packed.down), TopK(ids, router_weights))

A runner holds no tensor. So its caller may copy the packed ones anywhere, move experts between devices by their rows,
and lend one workspace to all its layers.
"""

import torch
from torch import Tensor

from tetrad.api import arguments
from tetrad.backends.operations import Layer, LayerLauncher, LayerTensors, LogitsLauncher
from tetrad.runtime import (
    call_cache,
    calls,
    choice,
    differentiable,
    gradients,
    operators,
    prepare,
    slices,
    strides,
    unfused,
)
from tetrad.specs import checks
from tetrad.specs.adapters import NO_ADAPTERS, Adaptation
from tetrad.specs.dtypes import FLOATS, INDICES
from tetrad.specs.limits import MAX_EXPERTS, MAX_RANK, MAX_TOP_K
from tetrad.specs.routing import LayerRouting, Masked, TopK
from tetrad.specs.selection import Chosen, Logits, Selection


class LayerRunner:
    """x may have any of `dtypes`. `fp16_fault` says why the weights cannot be decoded to FP16, if they cannot."""

    def __init__(self, layer: Layer, dtypes: arguments.Dtypes, fp16_fault: str | None = None) -> None:
        if layer.input_kind.quantizes:  # the weights are then not decoded to x's type
            fp16_fault = None
        arguments.check_fp16(dtypes[0], fp16_fault)
        self.layer, self.dtypes, self.fp16_fault = layer, dtypes, fp16_fault
        self._operation = _LayerOperation(layer, dtypes, fp16_fault)

    def run(self, tensors: LayerTensors, routing: LayerRouting, out: Tensor | None = None) -> Tensor:
        """As `Experts.forward` for a TopK routing, and as `Experts.masked` for a Masked one."""
        return calls.run(self._operation, tensors, routing, out)

    def run_from_logits(
        self, selection: Selection, tensors: LayerTensors, routing: Logits, out: Tensor | None = None
    ) -> Tensor:
        """With the router's choice. It is for an eager call without gradients, whose logits have been checked."""
        return calls.run(_FromLogitsOperation(self._operation, self.layer, selection), tensors, routing, out)

    def run_adapted(
        self, tensors: LayerTensors, routing: TopK, adaptation: Adaptation, out: Tensor | None = None
    ) -> Tensor:
        """With low-rank terms. It allocates its own scratch."""
        self._operation.check(tensors, routing, out)
        x = tensors.x
        if tensors.x_scale is not None:
            raise ValueError("x_scale cannot be combined with adapters, which need x in 16 bits")
        _check_adaptation(self.layer, adaptation, x)
        adaptation = adaptation.to(x.dtype)
        if out is not None and _may_write_directly(tensors, routing, adaptation, out):
            unfused.forward(self.layer, tensors, routing, adaptation, out)
            return out
        y = differentiable.layer(self._operation.text, tensors, routing, adaptation)
        return y if out is None else out.copy_(y)

    def workspace_bytes(self, device: torch.device, tokens: int, top_k: int) -> int:
        """Enough for any TopK call of up to this many tokens."""
        tokens = min(tokens, slices.most_tokens(self.layer, top_k))
        return choice.backend(device, self.layer.input_kind).workspace_bytes(self.layer, tokens, top_k)

    def masked_workspace_bytes(self, device: torch.device, capacity: int) -> int:
        """Enough for any Masked call of up to this many rows for each expert."""
        rows = self.layer.experts * capacity
        return choice.backend(device, self.layer.input_kind).workspace_bytes(self.layer, rows, None)


class _LayerOperation:
    def __init__(self, layer: Layer, dtypes: arguments.Dtypes, fp16_fault: str | None) -> None:
        self._layer, self._dtypes, self._fp16_fault = layer, dtypes, fp16_fault
        self._gate_up_shape = layer.experts, layer.gate_up.expert_bytes
        self._down_shape = layer.experts, layer.down.expert_bytes
        self.text = operators.layer_to_text(layer)
        self.settings = repr((self.text, dtypes, fp16_fault))  # a string is hashed only once

    def check(self, tensors: LayerTensors, routing: LayerRouting, out: Tensor | None) -> Tensor:
        layer, dtypes = self._layer, self._dtypes
        x, device = tensors.x, tensors.gate_up.device
        checks.tensor("gate_up", tensors.gate_up, (torch.uint8,), self._gate_up_shape, device)
        checks.tensor("down", tensors.down, (torch.uint8,), self._down_shape, device)
        if (tensors.input_columns is not None) != layer.gathered:
            raise ValueError("input_columns must be given exactly if the layer was packed with them")
        rows = (layer.experts, "capacity") if isinstance(routing, Masked) else ("tokens",)
        arguments.check_x(tensors, layer.input_kind, dtypes, (*rows, layer.hidden), device)
        arguments.check_fp16(x.dtype, self._fp16_fault)
        if isinstance(routing, Masked):
            arguments.check_masked(routing, x)
        else:
            arguments.check_topk_ids(routing.ids, routing.expert_map, x)
            checks.integer("top_k, the width of topk_ids,", routing.ids.shape[1], 1, MAX_TOP_K)
            checks.tensor("topk_weights", routing.weights, FLOATS, routing.ids.shape, device)
        return arguments.checked_out(out, x, x.shape, dtypes)

    def prepare(self, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
        return prepare.layer(self._layer, tensors, routing, out)

    def trace(self, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
        operators.trace_layer(self.text, tensors, routing, out)

    def with_gradient(self, tensors: LayerTensors, routing: LayerRouting) -> Tensor | None:
        if self._layer.input_kind.quantizes:
            return None
        return differentiable.layer(self.text, tensors, routing, NO_ADAPTERS)


class _FromLogitsOperation:
    def __init__(self, after_the_choice: _LayerOperation, layer: Layer, selection: Selection) -> None:
        self._after_the_choice, self._layer, self._selection = after_the_choice, layer, selection
        self.settings = after_the_choice.settings, selection

    def check(self, tensors: LayerTensors, routing: Logits, out: Tensor | None) -> Tensor:
        return self._after_the_choice.check(tensors, routing.empty_top_k(self._selection.top_k), out)

    def prepare(self, tensors: LayerTensors, routing: Logits, out: Tensor) -> LogitsLauncher:
        return prepare.layer_from_logits(self._layer, self._selection, tensors, routing, out)

    def trace(self, tensors: LayerTensors, routing: Logits, out: Tensor) -> None:
        """Some argument is of a subclass of Tensor."""
        chosen = Chosen.empty(routing.logits, self._selection.top_k)
        operators.trace_select(self._selection, routing.to_select, chosen)
        self._after_the_choice.trace(tensors, TopK(*chosen, routing.expert_map), out)

    def with_gradient(self, tensors: LayerTensors, routing: Logits) -> None:
        return None


def _may_write_directly(tensors: LayerTensors, routing: TopK, adaptation: Adaptation, out: Tensor) -> bool:
    """Without the operator, which returns a new tensor."""
    if not (call_cache.is_plain_eager(tensors.x) and strides.is_aligned_run(out) and out.numel()):
        return False
    factors = (factor for term in adaptation.terms.values() for factor in term)
    return not (torch.is_grad_enabled() and gradients.requiring_grad((*tensors, *routing, *factors, out)))


def _check_adaptation(layer: Layer, adaptation: Adaptation, x: Tensor) -> None:
    slots, experts = adaptation.slots, layer.experts
    checks.integer(f"the slots of adapters, for {experts} experts,", slots, 1, MAX_EXPERTS // experts)
    if "gate" in adaptation.terms and not layer.activation.gated:
        raise ValueError("adapters has a term for the gate, but the layer has no gate")
    for role, (a, b) in adaptation.terms.items():
        rows, columns = (layer.hidden, layer.intermediate) if role == "down" else (layer.intermediate, layer.hidden)
        checks.tensor(f"{role}_a of adapters", a, FLOATS, (slots, experts, "rank", columns), x.device)
        checks.integer(f"the rank of adapters' {role}", a.shape[2], 1, MAX_RANK)
        checks.tensor(f"{role}_b of adapters", b, FLOATS, (slots, experts, rows, a.shape[2]), x.device)
    if adaptation.adapter_ids is not None:
        checks.tensor("adapter_ids", adaptation.adapter_ids, INDICES, (x.shape[0],), x.device)
