"""One token goes from its logits straight into the layer, whose first kernel can choose its experts.

More tokens keep vLLM's top-k. It also marks the rows that pad a CUDA graph, which then read no expert.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner, SharedExpertsOrder

from tetrad.api.router import Router, before_the_choice, check_count
from tetrad.backends.operations import LayerTensors
from tetrad.integrations.vllm.method import TetradMethod
from tetrad.specs.selection import LOGIT_TYPES, Logits

_FORMULAS = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"
_SCORES = {"sqrtsoftplus": "sqrt_softplus"}  # whose names differ
# With any of these, a router does more than its formula, or something reads its choice.
_EXTRAS = "eplb_state", "capture_fn", "_routing_replay_out", "_hash_indices_table", "bias_vl"


@functools.cache
def take_single_tokens() -> None:
    in_two_steps = MoERunner._apply_quant_method

    def choose_and_run(
        runner: Any, hidden_states: Tensor, router_logits: Tensor, shared_experts_input: Tensor | None, **others: Any
    ) -> Any:
        router = _router_for(runner, router_logits) if len(hidden_states) == 1 else None
        if router is None:
            return in_two_steps(runner, hidden_states, router_logits, shared_experts_input, **others)
        runner._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        routed = _run(runner.routed_experts, router, _selection_bias(runner.router), hidden_states, router_logits)
        if (shared := runner._shared_experts) is None:
            return None, routed
        if others.get("shared_experts_overlapping"):
            shared.wait()
        return shared.output, routed

    MoERunner._apply_quant_method = choose_and_run


def _run(layer: Any, router: Router, selection_bias: Tensor | None, x: Tensor, logits: Tensor) -> Tensor:
    """The bias stays vLLM's own tensor, which a reload overwrites."""
    selection, to_select = before_the_choice(router, x, logits)
    routing = Logits(*to_select._replace(selection_bias=selection_bias), layer.expert_map)
    tensors = LayerTensors(x, layer.w13_weight, layer.w2_weight)
    y: Tensor = layer.quant_method.moe_quant_config.tetrad_runner.run_from_logits(selection, tensors, routing)
    return y


def _selection_bias(stock: Any) -> Tensor | None:
    bias = getattr(stock, "e_score_correction_bias", None)
    return None if bias is None else bias.data


def _router_for(runner: Any, logits: Tensor) -> Router | None:
    """One that chooses as the runner's own does, if the call is nothing but that choice and Tetrad's layer."""
    layer, stock, method = runner.routed_experts, runner.router, runner.routed_experts.quant_method
    if not isinstance(method, TetradMethod) or method.moe_quant_config.tetrad_runner.layer.batch_invariant:
        return None
    if layer.apply_router_weight_on_input or method.moe.moe_parallel_config.use_all2all_kernels:
        return None
    if type(stock).__name__ not in _FORMULAS or any(getattr(stock, name, None) is not None for name in _EXTRAS):
        return None
    if getattr(stock, "num_fused_shared_experts", 0) or logits.dtype not in LOGIT_TYPES:
        return None
    bias = _selection_bias(stock)
    if bias is not None and (bias.dtype, bias.shape) != (torch.float32, logits.shape[1:]):
        return None
    groups = getattr(stock, "num_expert_group", 1), getattr(stock, "topk_group", 1)
    if groups[0] >= logits.shape[1]:  # vLLM then changes its formula
        return None
    score, scale = _SCORES.get(stock.scoring_func, stock.scoring_func), getattr(stock, "routed_scaling_factor", 1.0)
    return _router(logits.shape[1], stock.top_k, score, groups, stock.renormalize, scale)


@functools.cache
def _router(
    experts: int, top_k: int, score: str, groups: tuple[int, int], renormalize: bool, scale: float
) -> Router | None:
    """None beyond Router's limits."""
    try:
        router = Router(None, top_k, score=score, groups=groups, renormalize=bool(renormalize), scale=scale)
        check_count(router, experts)
    except ValueError:
        return None
    return router
