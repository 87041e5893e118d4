"""vLLM's own MoE layer as a rival, with the kernel that it chooses for this chip and this checkpoint."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from vllm import distributed
from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.v1.worker import workspace

from tetrad.bench.cases import ADAPTER_RANK, Case
from tetrad.bench.rivals import engines
from tetrad.bench.workloads import Model, Workload


class Vllm:
    name, kernel = "vllm", ""

    def __init__(self, model: Model, cases: list[Case]) -> None:
        self._model, self._device = model, model.up.device
        self._checkpoint = engines.AsCheckpoint(model, self.name)
        self._most_tokens = max(case.size for case in cases)
        self._layer = functools.cache(self._make_layer)

    def serves(self, case: Case) -> bool:
        return engines.runs_as_a_layer(case)

    def prepare(self, work: Workload) -> Callable[[], object]:
        config, layer = self._layer(work.case.adapters)
        if work.case.adapters:
            _choose_adapters(layer, work)
        method = (layer.base_layer if work.case.adapters else layer).routed_experts.quant_method
        self.kernel = type(method if method.moe_kernel is None else method.moe_kernel.fused_experts).__name__

        def call() -> None:
            with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(work.x)):
                work.out = layer(work.x, work.logits)

        return call

    @torch.no_grad()
    def _make_layer(self, adapters: int) -> tuple[Any, Any]:
        """vLLM's config, and the layer under it."""
        config = VllmConfig()
        config.scheduler_config.max_num_batched_tokens = max(self._most_tokens, config.scheduler_config.max_num_seqs)
        if adapters:
            config.lora_config = LoRAConfig(max_loras=adapters, max_lora_rank=ADAPTER_RANK, lora_dtype=torch.bfloat16)
        with set_current_vllm_config(config):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, engines.rendezvous(self.name), 0, "gloo")
                distributed.initialize_model_parallel(1, backend="gloo")
                workspace.init_workspace_manager(self._device)
            layer = self._empty_layer()
            self._load(layer.routed_experts)
            return config, self._with_adapters(layer, config.lora_config) if adapters else layer

    def _empty_layer(self) -> Any:
        shape, stated = self._model.shape, self._checkpoint.quantization_config()
        quantization = stated["quant_method"]
        options: dict[str, Any] = {"swiglu_limit": self._checkpoint.swiglu_limit}
        if self._checkpoint.is_gpt_oss:
            from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

            quantization = "gpt_oss_mxfp4"
            options = {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}
        with self._device:
            return FusedMoEFactory(
                num_experts=shape.experts,
                top_k=shape.top_k,
                hidden_size=shape.hidden,
                intermediate_size=shape.intermediate,
                params_dtype=torch.bfloat16,
                renormalize=True,
                quant_config=get_quantization_config(quantization).from_config(stated),
                prefix=engines.PREFIX,
                **options,
            )

    def _load(self, experts: Any) -> None:
        if self._checkpoint.is_gpt_oss:
            for name, stack in self._checkpoint.gpt_oss_stacks("bias"):
                parameter, shard = getattr(experts, name), f"gpt_oss_{name.partition('_')[0]}"
                for expert, tensor in enumerate(stack):
                    parameter.weight_loader(parameter, tensor, weight_name=name, shard_id=shard, expert_id=expert)
        else:
            for name, tensor, shard, expert in self._checkpoint.tensors():
                parameter = getattr(experts, name)
                parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)
        experts.quant_method.process_weights_after_loading(experts)

    def _with_adapters(self, layer: Any, settings: Any) -> Any:
        from vllm.lora.layers import FusedMoEWithLoRA
        from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

        wrapper = FusedMoEWithLoRA(layer)
        wrapper.create_lora_weights(settings.max_loras, settings, SimpleNamespace(architectures=["MoE"]))
        wrapper.set_mapping(PunicaWrapperGPU(self._most_tokens, self._most_tokens, self._device, lora_config=settings))
        terms = [self._model.adapters(settings.max_loras)[name] for name in ("gate", "down", "up")]
        for slot in range(settings.max_loras):
            wrapper.set_lora(slot, [term.a[slot] for term in terms], [term.b[slot] for term in terms])
        return wrapper


def _choose_adapters(layer: Any, work: Workload) -> None:
    from vllm.lora.layers import LoRAMapping

    numbers, count = tuple((work.adapter_ids + 1).tolist()), work.case.adapters  # vLLM counts them from 1
    layer.punica_wrapper.update_metadata(LoRAMapping(numbers, numbers[:1]), [*range(1, count + 1)], count + 1, 1)
