"""Marlin as a rival, in SGLang's own MoE layer and behind its top-k."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import distributed, runtime_context
from sglang.srt.layers.moe import utils as moe_settings
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.server_args import ServerArgs

from tetrad.bench.cases import Case
from tetrad.bench.rivals import engines
from tetrad.bench.workloads import Model, Workload


@functools.cache
def _start(device_type: str) -> None:
    arguments = ServerArgs(model_path="dummy", device=device_type, moe_runner_backend="marlin")
    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=0))
    distributed.init_distributed_environment(1, 0, engines.rendezvous("sglang"), 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    moe_settings.initialize_moe_config()


class Marlin:
    name = "marlin"

    def __init__(self, model: Model, cases: list[Case]) -> None:
        self._checkpoint = engines.AsCheckpoint(model, self.name)
        _start(model.up.device.type)
        with torch.no_grad():
            self._layer = self._empty_layer(model)
            self._load(self._layer)
        self._top_k = TopK(model.shape.top_k, layer_id=0, renormalize=True)
        self._top_k.bind_runner_backend(self._layer.runner_backend)
        self.kernel = type(self._layer.scheme or self._layer.quant_method).__name__

    def serves(self, case: Case) -> bool:
        return engines.runs_as_a_layer(case) and not case.adapters

    def prepare(self, work: Workload) -> Callable[[], object]:
        def call() -> None:
            work.out = self._layer(work.x, self._top_k(work.x, work.logits))

        return call

    def _empty_layer(self, model: Model) -> Any:
        shape, stated, limit = model.shape, self._checkpoint.quantization_config(), self._checkpoint.swiglu_limit
        options: dict[str, Any] = {"swiglu_limit": limit}
        if self._checkpoint.is_gpt_oss:
            options = {"gemm1_alpha": model.activation.alpha, "gemm1_clamp_limit": limit, "with_bias": True}
        with model.up.device:
            return FusedMoE(
                num_experts=shape.experts,
                hidden_size=shape.hidden,
                intermediate_size=shape.intermediate,
                layer_id=0,
                top_k=shape.top_k,
                params_dtype=torch.bfloat16,
                quant_config=QUANTIZATION_METHODS[stated["quant_method"]].from_config(stated),
                prefix=engines.PREFIX,
                inplace=False,  # or it would overwrite x
                serves_fused_mxfp4=False,
                **options,
            )

    def _load(self, layer: Any) -> None:
        if self._checkpoint.is_gpt_oss:
            for name, stack in self._checkpoint.gpt_oss_stacks("weight_bias"):
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, stack, weight_name=name, shard_id=None, expert_id=None)
        else:
            for name, tensor, shard, expert in self._checkpoint.tensors():
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)
        layer.quant_method.process_weights_after_loading(layer)
