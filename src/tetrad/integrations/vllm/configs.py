"""vLLM's own quantization configs, registered again under their own names, with Tetrad for the layers that it runs.

Models and loaders test these classes and their names, so a new quantization method would not do.
"""

from typing import Any

from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.modelopt import ModelOptMixedPrecisionConfig, ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped, kMxfp4Static

from tetrad.formats.base import Scheme
from tetrad.formats.mxfp4 import MXFP4
from tetrad.integrations.engines import settings
from tetrad.integrations.engines.sources import COMPRESSED_TENSORS, GPT_OSS, PLAIN, Source
from tetrad.integrations.engines.support import NOT_QUANTIZED, UnsupportedError, refuse_if
from tetrad.integrations.vllm import versions
from tetrad.integrations.vllm.takeover import Takeover


class TetradCompressedTensorsConfig(Takeover, CompressedTensorsConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        self._add_fused_moe_to_target_scheme_map()
        schemes = [self.get_scheme_dict(layer, name) for name in _projection_names(layer, prefix)]
        transformed = self.transform_config is not None and bool(self.transform_config.config_groups)
        return settings.of_layer(
            [settings.compressed_tensors(own, self.quant_format, layer.params_dtype, transformed) for own in schemes]
        )


class TetradMxfp4Config(Takeover, Mxfp4Config):
    def source(self, layer: Any, prefix: str) -> Source:
        return Source(PLAIN, Scheme(MXFP4, 32))


class TetradGptOssConfig(Takeover, GptOssMxfp4Config):
    def source(self, layer: Any, prefix: str) -> Source:
        return Source(GPT_OSS, Scheme(MXFP4, 32))


class TetradModelOptConfig(Takeover, ModelOptNvFp4Config):
    def source(self, layer: Any, prefix: str) -> Source:
        if self.is_layer_excluded(prefix):
            raise UnsupportedError(NOT_QUANTIZED)
        return _modelopt(self, self.weight_scale_encoding)


class TetradModelOptMixedConfig(Takeover, ModelOptMixedPrecisionConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        if self.is_layer_excluded(prefix) or (algorithm := self._resolve_quant_algo(prefix)) is None:
            raise UnsupportedError(NOT_QUANTIZED)
        if algorithm not in ("NVFP4", "W4A16_NVFP4"):
            raise UnsupportedError(f"they are {algorithm}")
        own = self.nvfp4_config if algorithm == "NVFP4" else self.w4a16_nvfp4_config
        return _modelopt(own, versions.scale_encoding(self, prefix))


class TetradGptqConfig(Takeover, AutoGPTQConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        if not versions.lists_gptq_experts(prefix, self.modules_in_block_to_quantize):
            raise UnsupportedError(NOT_QUANTIZED)
        return settings.of_layer([self._of_projection(name, prefix) for name in _projection_names(layer, prefix)])

    def _of_projection(self, name: str, prefix: str) -> Source:
        rules = [gptq_utils.get_dynamic_override(self, each) for each in (name, prefix)]
        stated = {"bits": self.weight_bits, "group_size": self.group_size, "sym": self.is_sym}
        return settings.gptq_by_rules(stated, *rules)


class TetradAwqConfig(Takeover, AutoAWQConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        if is_layer_skipped(prefix, self.modules_to_not_convert, match_mode="substring"):
            raise UnsupportedError(NOT_QUANTIZED)
        return settings.awq(self.weight_bits, self.group_size, self.zero_point, self.full_config.get("version", "gemm"))


class TetradWna16Config(Takeover, MoeWNA16Config):
    """GPTQ and AWQ files under `--quantization moe_wna16`."""

    def source(self, layer: Any, prefix: str) -> Source:
        if self.linear_quant_method != "gptq":
            awq: TetradAwqConfig = TetradAwqConfig.from_config(self.full_config)
            return awq.source(layer, prefix)
        if self.has_zp:  # from_config would raise
            raise UnsupportedError(settings.ASYMMETRIC_GPTQ)
        gptq: TetradGptqConfig = TetradGptqConfig.from_config(self.full_config)
        return gptq.source(layer, prefix)


class TetradAutoRoundConfig(Takeover, INCConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        exceptions = self.extra_config or {}
        if any(exceptions[name].get("bits", 16) >= 16 for name in (prefix, f"model.{prefix}") if name in exceptions):
            raise UnsupportedError(NOT_QUANTIZED)
        return settings.of_layer([self._of_projection(name, prefix) for name in _projection_names(layer, prefix)])

    def _of_projection(self, name: str, prefix: str) -> Source:
        stated = self.config_parser.resolve(None, name)
        if (stated.bits, stated.group_size, stated.sym) == (self.weight_bits, self.group_size, self.sym):
            stated = self.config_parser.resolve(None, prefix)  # an exception may name the whole layer
        if not stated.quantized:
            raise UnsupportedError(NOT_QUANTIZED)
        if stated.is_mxfp4:
            return Source(COMPRESSED_TENSORS, Scheme(MXFP4, 32))
        if not stated.is_wna16_int or not (stated.is_gptq or stated.is_awq):
            raise UnsupportedError(f"they are {stated.data_type} in the packing {stated.packing_format}")
        if stated.is_gptq:
            return settings.gptq(stated.bits, stated.group_size, stated.sym)
        return settings.awq(stated.bits, stated.group_size)


class TetradQuarkConfig(Takeover, QuarkConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        weights, inputs, _ = self.get_quant_method_target(prefix, type(layer))
        refuse_if(
            (weights is None, NOT_QUANTIZED),
            (weights != kMxfp4Static, "they are not MXFP4, the one format of Quark's that Tetrad reads"),
            (inputs is not None and inputs.scale.static, "their activations have fixed scales"),
            (self._input_rotation_size(prefix) is not None, "their input is rotated"),
        )
        return Source(PLAIN, Scheme(MXFP4, 32))


def _projection_names(layer: Any, prefix: str) -> list[str]:
    """The first expert's, with down last. If another expert differs, its tensors are refused as they load."""
    names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    return [f"{prefix}.0.{name}" for name in names if name]


def _modelopt(config: Any, scale_encoding: str | None) -> Source:
    source = settings.modelopt(config, is_w4a4=config.quant_method != "W4A16_NVFP4")
    if scale_encoding is not None:
        raise UnsupportedError(f"their scales have the encoding {scale_encoding}")
    if config.moe_activation_override is not None:
        raise UnsupportedError("quantization_config asks for quantized activations")
    return source


CONFIGS = {
    "compressed-tensors": TetradCompressedTensorsConfig,
    "mxfp4": TetradMxfp4Config,
    "gpt_oss_mxfp4": TetradGptOssConfig,
    "modelopt_fp4": TetradModelOptConfig,
    "modelopt_mixed": TetradModelOptMixedConfig,
    "moe_wna16": TetradWna16Config,
    "quark": TetradQuarkConfig,
    "inc": TetradAutoRoundConfig,
    **dict.fromkeys(["auto_gptq", "gptq", "gptq_marlin"], TetradGptqConfig),
    **dict.fromkeys(["auto_awq", "awq", "awq_marlin"], TetradAwqConfig),
}
