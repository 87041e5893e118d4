"""Which of vLLM's expert layers Tetrad computes exactly as vLLM means them."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source

from tetrad.formats.base import WHOLE_ROW
from tetrad.integrations.engines.sources import GPT_OSS, Source
from tetrad.runtime import choice, options
from tetrad.specs import activations
from tetrad.specs.chips import Target
from tetrad.specs.dtypes import SIXTEEN_BITS
from tetrad.specs.limits import MAX_EXPERTS, MAX_TOP_K


class UnsupportedError(Exception):
    """Its text ends the sentence "Routed experts keep the stock kernel, because ..."."""


def check(layer: Any, source: Source, target: Target) -> str:
    """Raises UnsupportedError, or describes the backend that will run."""
    moe, backend, group = layer.moe_config, choice.choose(target), source.scheme.group
    # Other subclasses load their weights in their own way, or add steps to the layer.
    known = ["RoutedExperts", "TransformersRoutedExperts"]
    if source.writer == GPT_OSS:
        known.append("GptOssRoutedExperts")
    requantized = layer.quant_config.online_quantization_config and layer.expert_map_manager.num_fused_shared_experts
    lora = get_current_vllm_config().lora_config
    unit = 8 if group == WHOLE_ROW else source.scheme.format.group_sizes[0]
    sizes = moe.hidden_dim, moe.intermediate_size if source.writer == GPT_OSS else moe.intermediate_size_per_partition
    for fails, reason in (
        (
            backend is options.PYTORCH and target.arch != "cpu",
            f"Tetrad has no kernel for {target.name} ({target.arch})",
        ),
        (moe.moe_backend != "auto", f"--moe-backend asks for {moe.moe_backend}"),
        (lora and lora.fully_sharded_loras, "--fully-sharded-loras needs a collective within each adapter"),
        (lora and moe.use_batched_activation_format, "LoRA is enabled beside a batched all-to-all"),
        (
            lora and lora.max_loras * moe.num_local_experts > MAX_EXPERTS,
            f"--max-loras times a rank's experts is more than {MAX_EXPERTS}",
        ),
        (is_requantization_source() or requantized, "vLLM quantizes them as it loads"),
        (moe.use_moonep_kernels or moe.use_passthrough_all2all, "the all-to-all backend needs its own kernel"),
        (type(layer).__name__ not in known, f"this model has its own expert layer, {type(layer).__name__}"),
        (moe.in_dtype not in SIXTEEN_BITS, f"the model's type is {moe.in_dtype}"),
        (moe.experts_per_token > MAX_TOP_K, f"top-k is {moe.experts_per_token}, and the limit is {MAX_TOP_K}"),
        (moe.num_local_experts > MAX_EXPERTS, f"a rank has more than {MAX_EXPERTS} of them"),
        (group % unit, f"their groups have {group} columns, which is no multiple of {unit}"),
        (
            sizes[0] % (group or unit) or moe.intermediate_size % (group or unit) or sizes[1] % unit,
            f"a rank's sizes {sizes} cut through groups of {unit}; try --enable-expert-parallel",
        ),
    ):
        if fails:
            raise UnsupportedError(reason)
    activation(moe, source)
    return f"{backend.name} backend ({backend.summary})"


def activation(moe: Any, source: Source) -> activations.Activation:
    """Like vLLM's own kernels, each formula ignores the constants of the others."""
    name, limit, gated = moe.activation.value, moe.swiglu_limit, moe.w13_num_shards == 2
    if name == "silu":
        return activations.resolve(name, gated, limit=limit or None)
    if name in ("gelu", "gelu_tanh") or name.endswith("_no_mul"):
        return activations.resolve(name.removesuffix("_no_mul"), gated)
    if name == "swigluoai" and source.writer == GPT_OSS:  # other loaders do not make gate and up alternate
        return activations.resolve("gpt_oss_swiglu", gated)
    if name == "swigluoai_uninterleave" and limit:
        alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
        return activations.resolve("gpt_oss_swiglu", gated, limit=limit, alpha=alpha, beta=moe.swiglu_beta or 0.0)
    if name == "situ" and moe.activation_situ_beta and (moe.activation_situ_linear_beta or 0) > 0:
        return activations.resolve(name, gated, alpha=moe.activation_situ_beta, beta=moe.activation_situ_linear_beta)
    raise UnsupportedError(f"Tetrad does not have their activation ({name}, with these constants and this format)")
