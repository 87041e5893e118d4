"""Checking and making a layer's calls. The packed weights belong to the caller: `Experts`, or an engine."""

from typing import Any

import torch
from torch import Tensor

from tetrad import checks, dispatch, operators, ops, repeats
from tetrad.backends import Layer
from tetrad.routing import MAX_TOP_K
from tetrad.weights import FLOATS


class LayerRunner:
    def __init__(self, layer: Layer, dtypes: tuple[torch.dtype, ...], fp16_fault: str | None) -> None:
        fp16_fault = None if layer.fp8 else fp16_fault  # it is about decoding to the activations' type
        ops.check_fp16(dtypes[0], fp16_fault)
        self.layer, self.dtypes, self._fp16_fault = layer, dtypes, fp16_fault
        self._kind = repr((layer, dtypes, fp16_fault))  # a string is hashed only once

    def workspace_bytes(self, device: torch.device, rows: int, top_k: int | None) -> int:
        """Enough for any call of up to this many rows. `top_k` is None for the masked form."""
        return dispatch.backend(device, self.layer.input_format).workspace_bytes(self.layer, rows, top_k)

    def __call__(
        self,
        masked: bool,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        ids: Tensor,
        weights: Any,
        expert_map: Tensor | None,
        out: Tensor | None,
        input_columns: Tensor | None = None,
        workspace: Tensor | None = None,
        x_scale: Tensor | None = None,
    ) -> Tensor:
        """In the masked form, `ids` holds the counts. Without a `workspace`, the call allocates its own."""
        kind = self._kind, masked, gate_up.device
        key = repeats.signature(kind, x, ids, weights, expert_map, workspace, out, x_scale)
        if key is not None and (repeat := repeats.known.get(key)):
            if x_scale is None:
                out = torch.empty_like(x) if out is None else out  # contiguous, for any x that needs no copy
                repeat(x, gate_up, down, ids, weights, expert_map, workspace, out)
            else:
                out = torch.empty_like(x, dtype=self.dtypes[0]) if out is None else out
                repeat(x, gate_up, down, ids, weights, expert_map, workspace, out, x_scale=x_scale)
            return out

        layer = self.layer
        leading = (layer.experts, "capacity") if masked else ("tokens",)
        ops.check_x(x, x_scale, layer.input_format, self.dtypes, (*leading, layer.hidden), gate_up.device)
        ops.check_fp16(x.dtype, self._fp16_fault)
        if masked:
            ops.check_counts(x, ids)
        else:
            ops.check_top_k(ids, expert_map, x)
            checks.integer("top_k, the width of topk_ids,", ids.shape[1], 1, MAX_TOP_K)
            checks.tensor("topk_weights", weights, FLOATS, ids.shape, x.device)
        out = ops.output(out, x, x.shape, self.dtypes)
        tensors = x, gate_up, down, ids, weights, expert_map, out
        if key is None:
            settings = layer.intermediate, layer.gate_up_bias, layer.down_bias, layer.invariant, *layer.activation
            operators.experts(*tensors, *settings, layer.scheme.name, input_columns, layer.fp8, x_scale)
        else:
            repeats.remember(key, operators.run_layer(layer, *tensors, input_columns, workspace, x_scale))
        return out
