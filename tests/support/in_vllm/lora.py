"""vLLM's own LoRA wrapper around the layer, with adapters that it cuts for each rank itself."""

from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import LoRAConfig
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, LoRAMapping
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

from support import oracle, samples
from support.in_vllm.layers import DEVICE, RANK, Model, engine

SLOTS, RANK_OF_ADAPTERS = 3, 8


def _factors(model, slot, fused, shared):
    """By role, for all experts."""
    experts, hidden, intermediate = model.sizes
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    found = {}
    for seed, (role, (rows, columns)) in enumerate(shapes.items(), 10 * slot):
        a = samples.rows(experts, RANK_OF_ADAPTERS, columns, device=DEVICE, seed=seed) / columns**0.5
        b = samples.rows(experts, rows, RANK_OF_ADAPTERS, device=DEVICE, seed=seed + 5) / 3
        if shared:
            a, b = (a, b[:1].expand_as(b)) if role == "down" else (a[:1].expand_as(a), b)
        found[role] = found["gate"][0] if fused and role == "up" else a, b
    return found


def check(format, split="tp", fused=False, shared=False):
    """`fused`: one adapter for gate and up. `shared`: all experts have the factor on the hidden side in common."""
    with engine(split) as config, mock.patch("vllm.lora.layers.fused_moe._get_lora_device", return_value=DEVICE):
        settings = {"max_loras": SLOTS, "max_lora_rank": 16, "lora_dtype": torch.bfloat16}
        config.lora_config = LoRAConfig(**settings, enable_moe_shared_loras=shared)
        model = Model(config, format).load()
        wrapper = (FusedMoE3DWithLoRA if fused else FusedMoEWithLoRA)(model.experts)
        name = "GptOssForCausalLM" if format == "gpt_oss" else "Qwen3MoeForCausalLM"
        wrapper.create_lora_weights(SLOTS, config.lora_config, SimpleNamespace(architectures=[name]))
        wrapper.set_mapping(punica := PunicaWrapperGPU(64, 8, DEVICE, lora_config=config.lora_config))

        every, local = [_factors(model, slot, fused, shared) for slot in range(SLOTS)], model.layer.local_num_experts
        own = slice(RANK * local, (RANK + 1) * local) if "ep" in split else slice(None)
        for slot, adapter in enumerate(every):
            (gate_a, gate_b), (up_a, up_b), (down_a, down_b) = ((a[own], b[own]) for a, b in adapter.values())
            if fused:
                both = torch.stack([gate_b, up_b], 2 if format == "gpt_oss" else 1).flatten(1, 2)
                wrapper.set_lora(slot, [gate_a, down_a], [both, down_b])
            else:
                wrapper.set_lora(slot, [gate_a, down_a, up_a], [gate_b, down_b, up_b])
        wrapper.reset_lora(1)

        terms = {role: [torch.stack([each[role][i] for each in every]).double() for i in range(2)] for role in every[0]}
        seed = config.parallel_config.data_parallel_rank
        x, ids, weights = model.inputs(seed=seed)
        for slots in [0, 2, -1, 1, 2, 0, -1, 0, 0][seed:] + [2] * seed, [-1] * 9:
            numbers = tuple(slot + 1 for slot in slots)
            punica.update_metadata(LoRAMapping(numbers, numbers[:1]), [1, 2, 3], SLOTS + 1, 64)
            in_use = samples.ints([-1 if slot == 1 else slot for slot in slots], DEVICE)
            others = model.formula | model.biases
            expected = oracle.differentiable_layer(x.double(), model.weights, ids, weights, terms, in_use, **others)
            oracle.assert_rows(model(x, ids, weights), expected, oracle.LAYER_TOLERANCE)
