"""Which of vLLM's expert layers Tetrad computes exactly as vLLM means them."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source

from tetrad.integrations.engines import support
from tetrad.integrations.engines.sources import GPT_OSS, Source
from tetrad.integrations.engines.support import UnsupportedError
from tetrad.specs import activations
from tetrad.specs.limits import MAX_EXPERTS


def check(layer: Any, source: Source) -> None:
    """Raises UnsupportedError."""
    moe, lora = layer.moe_config, get_current_vllm_config().lora_config
    # Other subclasses load their weights in their own way, or add steps to the layer.
    known = ["RoutedExperts", "TransformersRoutedExperts"]
    if source.writer == GPT_OSS:
        known.append("GptOssRoutedExperts")
    is_online = layer.quant_config is not None and layer.quant_config.online_quantization_config
    requantized = is_online and layer.expert_map_manager.num_fused_shared_experts
    share = moe.intermediate_size_per_partition
    is_padded = source.padded(share) != share and source.writer != GPT_OSS  # vLLM cuts only its adapters so
    support.refuse_if(
        (moe.moe_backend != "auto", f"--moe-backend asks for {moe.moe_backend}"),
        (lora and lora.fully_sharded_loras, "--fully-sharded-loras needs a collective within each adapter"),
        (lora and moe.use_batched_activation_format, "LoRA is enabled beside a batched all-to-all"),
        (
            lora and lora.max_loras * moe.num_local_experts > MAX_EXPERTS,
            f"--max-loras times a rank's experts is more than {MAX_EXPERTS}",
        ),
        (lora and is_padded, f"LoRA is enabled, and a rank's {share} features are no multiple of {source.unit}"),
        (is_requantization_source() or requantized, "vLLM quantizes them as it loads"),
        (moe.use_moonep_kernels or moe.use_passthrough_all2all, "the all-to-all backend needs its own kernel"),
        (type(layer).__name__ not in known, f"this model has its own expert layer, {type(layer).__name__}"),
    )
    support.check_limits(moe.in_dtype, moe.experts_per_token, moe.num_local_experts)
    support.check_sizes(source, moe.hidden_dim, moe.intermediate_size)
    activation(moe, source)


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
