"""How each of SGLang's quantization configs holds a layer's experts."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.quantization.utils import get_dynamic_override, is_layer_skipped

from tetrad.formats.base import Scheme
from tetrad.formats.mxfp4 import MXFP4
from tetrad.integrations.engines import settings
from tetrad.integrations.engines.sources import BESIDE_FP8, GPT_OSS, PLAIN, Source
from tetrad.integrations.engines.support import NOT_QUANTIZED, UnsupportedError, refuse_if


def source_of(config: Any, layer: Any, prefix: str) -> Source:
    """Raises UnsupportedError. A subclass that is not listed has tensors or steps of its own."""
    if (read := _READERS.get(type(config).__name__)) is None:
        raise UnsupportedError(f"Tetrad does not take the quantization {config.get_name()}")
    return read(config, layer, prefix)


def _projection_names(prefix: str) -> list[str]:
    """The first expert's. If another expert differs, its tensors are refused as they load."""
    return [f"{prefix}.0.{name}_proj" for name in ("gate", "up", "down")]


def _compressed_tensors(config: Any, layer: Any, prefix: str) -> Source:
    config._add_fused_moe_to_target_scheme_map()
    schemes = [config.get_scheme_dict(layer, name) for name in _projection_names(prefix)]
    transformed = bool(((config.config or {}).get("transform_config") or {}).get("config_groups"))
    source = settings.of_layer(
        [settings.compressed_tensors(own, config.quant_format, layer.params_dtype, transformed) for own in schemes]
    )
    if source.scheme.format is MXFP4 and layer.serves_fused_mxfp4:  # such a model renames weight_packed as it loads
        return source._replace(writer=PLAIN)
    return source


def _mxfp4(config: Any, layer: Any, prefix: str) -> Source:
    if not config.is_checkpoint_mxfp4_serialized:
        raise UnsupportedError("SGLang quantizes them as it loads")
    moe = layer.moe_runner_config
    rows_alternate = moe.activation == "silu" and moe.gemm1_alpha is not None and moe.gate_up_interleaved
    return Source(GPT_OSS if rows_alternate else PLAIN, Scheme(MXFP4, 32))


def _fp8(config: Any, layer: Any, prefix: str) -> Source:
    """DeepSeek-V4's routed experts are MXFP4, and all else is FP8."""
    refuse_if(
        (is_layer_skipped(prefix, config.ignored_layers, fused_mapping=config.packed_modules_mapping), NOT_QUANTIZED),
        (not config.is_fp4_experts, "they are FP8"),
        (config.dequant_fp4_to_fp8, "SGLANG_DSV4_FP4_DEQUANT asks for FP8"),
        (layer.num_fused_shared_experts, "SGLang rounds an FP8 shared expert into them"),
    )
    return Source(BESIDE_FP8, Scheme(MXFP4, 32))


def _modelopt(config: Any, layer: Any, prefix: str) -> Source:
    refuse_if((config.is_layer_excluded(prefix), NOT_QUANTIZED), (config.is_awq, "they are NVFP4_AWQ"))
    return settings.modelopt(config, is_w4a4=not config.is_w4a16)


def _modelopt_mixed(config: Any, layer: Any, prefix: str) -> Source:
    if config.is_layer_excluded(prefix) or (algorithm := config._resolve_quant_algo(prefix)) is None:
        raise UnsupportedError(NOT_QUANTIZED)
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise UnsupportedError(f"they are {algorithm}")
    is_w4a4 = algorithm == "NVFP4"
    return settings.modelopt(config.nvfp4_config if is_w4a4 else config.nvfp4a16_config, is_w4a4)


def _gptq(config: Any, layer: Any, prefix: str) -> Source:
    stated = {"bits": config.weight_bits, "group_size": config.group_size, "sym": config.is_sym}
    stated["desc_act"], of_layer = config.desc_act, get_dynamic_override(config, prefix)
    rules = [get_dynamic_override(config, name) for name in _projection_names(prefix)]
    return settings.of_layer([settings.gptq_by_rules(stated, rule, of_layer) for rule in rules])


def _awq(config: Any, layer: Any, prefix: str) -> Source:
    if any(name in prefix for name in config.modules_to_not_convert):
        raise UnsupportedError(NOT_QUANTIZED)
    version = getattr(config, "full_config", {}).get("version", "gemm")
    return settings.awq(config.weight_bits, config.group_size, getattr(config, "zero_point", True), version)


def _wna16(config: Any, layer: Any, prefix: str) -> Source:
    if config.linear_quant_method != "gptq":
        return _awq(config, layer, prefix)
    if any(name in prefix for name in config.modules_to_not_convert):
        raise UnsupportedError(NOT_QUANTIZED)
    return _gptq(config._get_gptq_config(), layer, prefix)


def _auto_round(config: Any, layer: Any, prefix: str) -> Source:
    if config.mx_delegate is not None:
        raise UnsupportedError("SGLang loads AutoRound's MXFP formats only on Intel's GPUs")
    return settings.of_layer([_auto_round_projection(config, name, prefix) for name in _projection_names(prefix)])


def _auto_round_projection(config: Any, name: str, prefix: str) -> Source:
    stated = config.get_layer_config(None, name)
    if stated == (config.weight_bits, config.group_size, config.sym):
        stated = config.get_layer_config(None, prefix)  # an exception may name the whole layer
    bits, group_size, symmetric = stated
    refuse_if((not config.check_quantized(bits), NOT_QUANTIZED), (config.desc_act, settings.SHUFFLED))
    if "gptq" in config.packing_format or "gptq" in config.backend:
        return settings.gptq(bits, group_size, symmetric)
    if "awq" in config.packing_format or "awq" in config.backend:
        return settings.awq(bits, group_size)
    raise UnsupportedError(f"they are in the packing {config.packing_format}")


_READERS: dict[str, Callable[[Any, Any, str], Source]] = {
    "CompressedTensorsConfig": _compressed_tensors,
    "Mxfp4Config": _mxfp4,
    "Fp8Config": _fp8,
    "ModelOptFp4Config": _modelopt,
    "ModelOptMixedPrecisionConfig": _modelopt_mixed,
    "MoeWNA16Config": _wna16,
    "AutoRoundConfig": _auto_round,
    **dict.fromkeys(["GPTQMarlinConfig", "GPTQConfig", "CPUGPTQConfig"], _gptq),
    **dict.fromkeys(["AWQMarlinConfig", "AWQConfig", "AWQCPUConfig"], _awq),
}
