"""Where the tested releases of vLLM differ in what the plugin uses."""

from typing import Any

from vllm.model_executor.layers.quantization.utils import gptq_utils


def lists_gptq_experts(prefix: str, quantized_modules: list[str]) -> bool:
    """0.34 takes all experts for quantized, whatever the checkpoint lists."""
    if not hasattr(gptq_utils, "is_moe_layer_gptq_quantized"):
        return True
    return bool(gptq_utils.is_moe_layer_gptq_quantized(prefix, quantized_modules))


def scale_encoding(mixed_config: Any, prefix: str) -> str | None:
    """Of a layer in ModelOpt's mixed precision. 0.34 cannot say which layer has one, so there any layer's counts."""
    if hasattr(mixed_config, "_resolve_layer_field"):
        encodings = [mixed_config._resolve_layer_field(prefix, "weight_scale_encoding")]
    else:
        encodings = [layer.get("weight_scale_encoding") for layer in mixed_config.quantized_layers.values()]
    return next(filter(None, encodings), None)
