"""One token from its logits, under each of vLLM's routers. Their own kernels need a GPU."""

from unittest import mock

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from support import oracle, routers, samples
from support.in_vllm.layers import DEVICE, Model, engine

EXPERTS, TOP_K, HIDDEN = 32, 4, 256


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def _model(config, format="int4", **options):
    return Model(config, format, sizes=(EXPERTS, HIDDEN, 128), top_k=TOP_K, **options).load()


def _stock_router(score="softmax", selection_bias=None, groups=None, renormalize=True, scale=1.0):
    common = {"scoring_func": score.replace("_", ""), "renormalize": renormalize}
    if selection_bias is None and groups is None:
        return FusedTopKRouter(TOP_K, EXPERTS, **common)
    common |= {"e_score_correction_bias": selection_bias, "routed_scaling_factor": scale}
    return (
        GroupedTopKRouter(TOP_K, EXPERTS, *groups, **common)
        if groups
        else FusedTopKBiasRouter(TOP_K, EXPERTS, **common)
    )


def _inputs(seed):
    return samples.rows(2, HIDDEN, device=DEVICE, seed=seed), torch.randn(2, EXPERTS, **samples.rng(seed, DEVICE))


def _call(model, x, logits):
    with set_forward_context(None, model.config, num_tokens=len(x)):
        return model.experts(x.clone(), logits)


def check(formula, format="int4", split="tp", shared=False):
    """The bias changes in place, as in a reload. On a GPU, vLLM's own choice for two tokens must agree."""
    formula, bias = dict(formula), torch.zeros(EXPERTS, device=DEVICE)
    if formula.pop("biased", False):
        formula["selection_bias"] = bias
    with engine(split) as config:
        model = _model(config, format, shared_experts=Doubling() if shared else None)
        model.experts.router = stock = _stock_router(**formula)
        for seed in range(3):
            x, logits = _inputs(seed)
            bias.copy_(0.2 * _inputs(seed + 10)[1][0])
            right = oracle.layer(
                x, model.weights, *routers.choice(logits, TOP_K, **formula), **model.formula | model.biases
            )
            right += 2 * x.double() * shared
            with mock.patch.object(stock, "select_experts", side_effect=AssertionError):
                oracle.assert_rows(_call(model, x[:1], logits[:1]), right[:1], oracle.LAYER_TOLERANCE)
            if DEVICE.type == "cuda":
                oracle.assert_rows(_call(model, x, logits), right, oracle.LAYER_TOLERANCE)


def check_who_keeps_the_stock_router():
    class Chose(Exception):
        pass

    def assert_kept(model, stock, tokens=1, **attributes):
        vars(stock).update(attributes, select_experts=mock.Mock(side_effect=Chose))
        model.experts.router = stock
        with pytest.raises(Chose):
            _call(model, *(each[:tokens] for each in _inputs(0)))

    bias = torch.zeros(EXPERTS, device=DEVICE)
    with engine() as config:
        model = _model(config)
        assert_kept(model, _stock_router(), tokens=2)
        for name in "eplb_state", "capture_fn", "_routing_replay_out", "_hash_indices_table", "bias_vl":
            assert_kept(model, _stock_router(selection_bias=bias), **{name: object()})
        assert_kept(model, _stock_router(selection_bias=bias), num_fused_shared_experts=1)
        assert_kept(model, _stock_router(selection_bias=bias.bfloat16()))
        assert_kept(model, _stock_router(score="tanh"))
        for groups in (EXPERTS, 8), (5, 2):
            assert_kept(model, _stock_router(groups=groups))
        assert_kept(_model(config, apply_router_weight_on_input=True), _stock_router())
        with mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True):
            assert_kept(_model(config), _stock_router())
