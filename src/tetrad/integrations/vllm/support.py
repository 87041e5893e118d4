"""Which of vLLM's expert layers Tetrad computes exactly as vLLM means them."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source

from tetrad import dispatch, formats
from tetrad.integrations.vllm.sources import GPT_OSS, Source
from tetrad.routing import MAX_EXPERTS, MAX_TOP_K
from tetrad.target import Target


class UnsupportedError(Exception):
    """Its text ends the sentence "Routed experts keep the stock kernel, because ..."."""


def check(layer: Any, source: Source) -> str:
    """Raises UnsupportedError, or describes the backend that will run."""
    moe, target = layer.moe_config, Target.of(torch.device(layer.moe_config.device))
    entry = dispatch.choose(target)
    # Other subclasses load their weights in their own way, or add steps to the layer.
    known = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")[
        : 3 if source.writer == GPT_OSS else 2
    ]
    requantized = layer.quant_config.online_quantization_config and layer.expert_map_manager.num_fused_shared_experts
    unit = formats.GROUP_SIZES[source.format][0] if source.group else 8
    sizes = moe.hidden_dim, moe.intermediate_size if source.writer == GPT_OSS else moe.intermediate_size_per_partition
    for fails, reason in (
        (entry.name == "pytorch" and target.arch != "cpu", f"Tetrad has no kernel for {target.name} ({target.arch})"),
        (moe.moe_backend != "auto", f"--moe-backend asks for {moe.moe_backend}"),
        (moe.is_lora_enabled, "LoRA is enabled"),
        (is_requantization_source() or requantized, "vLLM quantizes them as it loads"),
        (moe.use_moonep_kernels or moe.use_passthrough_all2all, "the all-to-all backend needs its own kernel"),
        (type(layer).__name__ not in known, f"this model has its own expert layer, {type(layer).__name__}"),
        (moe.in_dtype not in formats.ACTIVATION_DTYPES, f"the model's type is {moe.in_dtype}"),
        (moe.experts_per_token > MAX_TOP_K, f"top-k is {moe.experts_per_token}, and the limit is {MAX_TOP_K}"),
        (moe.num_local_experts > MAX_EXPERTS, f"a rank has more than {MAX_EXPERTS} of them"),
        (source.group % unit, f"their groups have {source.group} columns, which is no multiple of {unit}"),
        (
            sizes[0] % (source.group or unit) or moe.intermediate_size % (source.group or unit) or sizes[1] % unit,
            f"a rank's sizes {sizes} cut through groups of {unit}; try --enable-expert-parallel",
        ),
    ):
        if fails:
            raise UnsupportedError(reason)
    activation_options(moe, source)
    return f"{entry.name} backend ({entry.summary})"


def activation_options(moe: Any, source: Source) -> dict[str, Any]:
    """The arguments of `Experts`. Like vLLM's own kernels, each formula ignores the constants of the others."""
    name, limit = moe.activation.value, moe.swiglu_limit
    if name == "silu":
        return {"activation": name, "limit": limit or None}
    if name in ("gelu", "gelu_tanh") or name.endswith("_no_mul"):
        return {"activation": name.removesuffix("_no_mul")}
    if name == "swigluoai" and source.writer == GPT_OSS:  # other loaders do not make gate and up alternate
        return {"activation": "gpt_oss_swiglu"}
    if name == "swigluoai_uninterleave" and limit:
        alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
        return {"activation": "gpt_oss_swiglu", "limit": limit, "alpha": alpha, "beta": moe.swiglu_beta or 0.0}
    if name == "situ" and moe.activation_situ_beta and (moe.activation_situ_linear_beta or 0) > 0:
        return {"activation": name, "alpha": moe.activation_situ_beta, "beta": moe.activation_situ_linear_beta}
    raise UnsupportedError(f"Tetrad does not have their activation ({name}, with these constants and this format)")
