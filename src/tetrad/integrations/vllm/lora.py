"""vLLM's LoRA adapters, as the terms of a layer. vLLM owns their tensors, and has cut them for this rank."""

from typing import Any

from tetrad.specs.adapters import Adaptation, LowRank


def adaptation_of(context: Any, tokens: int, gated: bool, rows_alternate: bool) -> Adaptation | None:
    """From a MoELoRAContext, or None if no token has an adapter. An empty slot holds zeros."""
    if context is None:
        return None
    if (adapter_ids := context.local_token_lora_mapping) is None:  # else the tokens come from other ranks too
        wrapper = context.punica_wrapper
        if hasattr(wrapper, "token_mapping_meta") and wrapper.token_mapping_meta.no_lora_flag_cpu.item():
            return None
        adapter_ids = wrapper._token_lora_indices[:tokens]  # its public view leaves out a CUDA graph's padding

    def term(a: Any, b: Any) -> LowRank:
        """All experts may share one of the factors."""
        return LowRank(*(factor.expand(-1, context.local_num_experts, -1, -1) for factor in (a, b)))

    first = list(map(term, context.w13_lora_a_stacked, context.w13_lora_b_stacked))
    if gated and len(first) == 1:  # one adapter for the fused matrix
        ((a, b),) = first
        first = [LowRank(a, half) for half in ((b[:, :, 0::2], b[:, :, 1::2]) if rows_alternate else b.chunk(2, dim=2))]
    terms = dict(zip(("gate", "up") if gated else ("up",), first, strict=True))
    return Adaptation(terms | {"down": term(*context.w2_lora_a_stacked, *context.w2_lora_b_stacked)}, adapter_ids)
