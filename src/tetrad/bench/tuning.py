"""A layer's forward and backward pass with an adapter, beside transformers' BF16 `grouped_mm` under PEFT."""

from collections.abc import Callable
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.models.qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from tetrad.api.adapters import Adapters
from tetrad.bench import check, timing
from tetrad.bench.cases import ADAPTER_RANK, TUNING, Case
from tetrad.bench.workloads import Model, Workload, random_model

_Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, ids and router weights


def measure(device: torch.device, method: timing.Method, case: Case = TUNING) -> dict[str, float]:
    """As at the first step of training, when an adapter adds nothing. Peaks include the weights, and need a GPU."""
    work = Workload(random_model(case.shape, device), case, "layer")
    figures: dict[str, float] = {}
    gradients = {}
    for name, build in ("transformers", _stock), ("tetrad", _packed):
        gradients[name], own = _measure(build, work, method, name)
        figures |= own
    check.worst_row(gradients["tetrad"], gradients["transformers"], check.RIVAL_TOLERANCE, "the gradients of x differ")
    return figures


def _measure(
    build: Callable[[Model], tuple[_Layer, nn.Module]], work: Workload, method: timing.Method, name: str
) -> tuple[Tensor, dict[str, float]]:
    """The gradient of x, and the figures."""
    device = work.x.device
    before = torch.cuda.memory_allocated(device) if work.x.is_cuda else 0
    layer, adapter = build(work.model)
    x, weights = work.x.clone().requires_grad_(), work.router_weights.clone().requires_grad_()
    trained = [x, weights, *(each for each in adapter.parameters() if each.requires_grad)]

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x, work.ids, weights), trained, work.x)

    with torch.no_grad():
        work.out.copy_(layer(x, work.ids, weights))
    check.rival_error(work, name)
    figures = {f"{name} us": timing.microseconds(step, device, method)}
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
        step()
        figures[f"{name} peak MB"] = (torch.cuda.max_memory_allocated(device) - before) / 1e6
    return step()[0].float(), figures


def _packed(model: Model) -> tuple[_Layer, nn.Module]:
    experts = model.experts()
    adapters = Adapters(experts, slots=1, rank=ADAPTER_RANK)
    for name, factor in adapters.named_parameters():
        if name.endswith("_a"):
            nn.init.normal_(factor, std=factor.shape[-1] ** -0.5)
    adapters.requires_grad_()
    return lambda x, ids, weights: experts(x, ids, weights, adapters=adapters), adapters


def _stock(model: Model) -> tuple[_Layer, nn.Module]:
    shape = model.shape
    config = Qwen3MoeConfig(
        num_experts=shape.experts, hidden_size=shape.hidden, moe_intermediate_size=shape.intermediate
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block: Any = nn.ModuleDict({"experts": Qwen3MoeExperts(config)})
    block.experts.gate_up_proj = nn.Parameter(model.stages["gate_up"].dequantize())
    block.experts.down_proj = nn.Parameter(model.down.dequantize())
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=ADAPTER_RANK, target_modules=[], target_parameters=targets), block)
    return lambda x, ids, weights: block.experts(x, ids.long(), weights.to(x.dtype)), block
