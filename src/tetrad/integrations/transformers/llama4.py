"""Llama 4, whose block runs every token through every expert, and weights an expert's input instead of its output."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from tetrad.integrations.transformers import stock

_INTERFACE = {"is_concatenated": True, "is_transposed": True, "has_gate": True, "has_bias": False}


def describe_experts(model: Any) -> None:
    """Gives its experts the attributes by which those of other models say what they hold and compute."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextExperts" and not stock.is_experts(module):
            vars(module).update(_INTERFACE, _apply_gate=functools.partial(_apply_gate, module.act_fn))


def route_sparsely(model: nn.Module, experts_names: list[str]) -> None:
    """In the blocks around these packed experts."""
    for name in experts_names:
        block = model.get_submodule(name.rpartition(".")[0])
        if type(block).__name__ == "Llama4TextMoe":
            stock.replace_forward(block, functools.partial(_forward, block))


def _apply_gate(activation: nn.Module, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    activated: Tensor = activation(gate)
    return activated * up


def _forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Each route becomes a token of its own. The scores of the experts that were not chosen are 0."""
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    chosen_scores, ids = scores.topk(block.top_k)
    rows = (x[:, None] * chosen_scores[..., None]).flatten(0, 1)
    routed = block.experts(rows, ids.view(-1, 1), rows.new_ones(len(rows), 1, dtype=torch.float32))
    return block.shared_expert(x) + routed.unflatten(0, ids.shape).sum(1), logits
