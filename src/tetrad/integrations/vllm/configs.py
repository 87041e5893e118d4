"""vLLM's own quantization configs, registered again under their own names, with Tetrad for the layers that it runs.

Models and loaders test these classes and their names, so a new quantization method would not do.
"""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.modelopt import ModelOptMixedPrecisionConfig, ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from tetrad.formats.base import WHOLE_ROW, Scheme
from tetrad.formats.int4 import INT4
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.integrations.engines.sources import AWQ, COMPRESSED_TENSORS, GPT_OSS, GPTQ, MODELOPT, PLAIN, Source
from tetrad.integrations.vllm import support
from tetrad.integrations.vllm.method import TetradMethod, TetradModelOptMethod
from tetrad.integrations.vllm.support import UnsupportedError

_logger = init_logger("vllm.tetrad")
_NOT_QUANTIZED = "the checkpoint does not quantize them"


class _Takeover:
    def source(self, layer: Any, prefix: str) -> Source:
        """How the checkpoint holds this layer's experts. Raises UnsupportedError."""
        raise NotImplementedError

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            try:
                source = self.source(layer, prefix)
                backend = support.check(layer, source)
            except UnsupportedError as reason:
                _logger.warning_once("Tetrad: routed experts keep vLLM's stock kernel, because %s.", str(reason))
            else:
                method = (TetradModelOptMethod if source.writer == MODELOPT else TetradMethod)(layer.moe_config, source)
                _logger.info_once("Tetrad: routed experts (%s) run on its %s.", method.describe(), backend)
                return method
        elif isinstance(layer, LinearBase):
            _logger.info_once("Tetrad: linear layers keep vLLM's stock kernels, because it takes only routed experts.")
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]


class TetradCompressedTensorsConfig(_Takeover, CompressedTensorsConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        self._add_fused_moe_to_target_scheme_map()
        names = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
        scheme, *others = (self.get_scheme_dict(layer, f"{prefix}.0.{name}") for name in names)
        if any(other != scheme for other in others):
            raise UnsupportedError("their projections have different quantization schemes")
        if scheme is None or (weights := scheme.get("weights")) is None:
            raise UnsupportedError(_NOT_QUANTIZED)
        if self.transform_config is not None and self.transform_config.config_groups:
            raise UnsupportedError("the checkpoint has a transform_config")
        if self._is_mxfp4(weights):
            return Source(COMPRESSED_TENSORS, Scheme(MXFP4, 32))
        if self._is_nvfp4_format(weights):
            return Source(
                COMPRESSED_TENSORS, Scheme(NVFP4, 16), input_scales=scheme.get("input_activations") is not None
            )
        _check_bits(weights.num_bits)
        if scheme["format"] != "pack-quantized" or not self._is_wNa16_group_channel(weights, None):
            raise UnsupportedError(f"they are {scheme['format']} with the strategy {weights.strategy}")
        if scheme.get("input_activations") is not None:
            raise UnsupportedError("the checkpoint pairs INT4 with quantized activations")
        if weights.actorder in ("group", "dynamic"):
            raise UnsupportedError("their groups are shuffled (actorder)")
        group, fp16 = _group(weights.group_size), layer.params_dtype == torch.float16
        return Source(COMPRESSED_TENSORS, Scheme(INT4, group, zeros=not weights.symmetric, fp16_scales=fp16))


class TetradMxfp4Config(_Takeover, Mxfp4Config):
    def source(self, layer: Any, prefix: str) -> Source:
        return Source(PLAIN, Scheme(MXFP4, 32))


class TetradGptOssConfig(_Takeover, GptOssMxfp4Config):
    def source(self, layer: Any, prefix: str) -> Source:
        return Source(GPT_OSS, Scheme(MXFP4, 32))


class TetradModelOptConfig(_Takeover, ModelOptNvFp4Config):
    def source(self, layer: Any, prefix: str) -> Source:
        if self.is_layer_excluded(prefix):
            raise UnsupportedError(_NOT_QUANTIZED)
        return _modelopt(self, self.weight_scale_encoding)


class TetradModelOptMixedConfig(_Takeover, ModelOptMixedPrecisionConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        if self.is_layer_excluded(prefix) or (algorithm := self._resolve_quant_algo(prefix)) is None:
            raise UnsupportedError(_NOT_QUANTIZED)
        if algorithm not in ("NVFP4", "W4A16_NVFP4"):
            raise UnsupportedError(f"they are {algorithm}")
        own = self.nvfp4_config if algorithm == "NVFP4" else self.w4a16_nvfp4_config
        return _modelopt(own, self._resolve_layer_field(prefix, "weight_scale_encoding"))


class TetradGptqConfig(_Takeover, AutoGPTQConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        listed = gptq_utils.is_moe_layer_gptq_quantized(prefix, self.modules_in_block_to_quantize)
        if not listed or gptq_utils.get_dynamic_override(self, prefix) is False:
            raise UnsupportedError(_NOT_QUANTIZED)
        _check_bits(gptq_utils.get_dynamic_override(self, prefix, "bits", self.weight_bits))
        if not gptq_utils.get_dynamic_override(self, prefix, "sym", self.is_sym):
            raise UnsupportedError("they are asymmetric GPTQ, which vLLM does not load")
        group = gptq_utils.get_dynamic_override(self, prefix, "group_size", self.group_size)
        return Source(GPTQ, Scheme(INT4, _group(group), fp16_scales=True))


class TetradAwqConfig(_Takeover, AutoAWQConfig):
    def source(self, layer: Any, prefix: str) -> Source:
        if is_layer_skipped(prefix, self.modules_to_not_convert, match_mode="substring"):
            raise UnsupportedError(_NOT_QUANTIZED)
        if not self.zero_point or str(self.full_config.get("version", "gemm")).lower() != "gemm":
            raise UnsupportedError("they are not AWQ's 'gemm' version with zero points")
        return Source(AWQ, Scheme(INT4, _group(self.group_size), zeros=True, fp16_scales=True))


def _modelopt(config: Any, scale_encoding: str | None) -> Source:
    if not config.is_checkpoint_nvfp4_serialized or config.group_size != 16:
        raise UnsupportedError("they are not NVFP4 in groups of 16")
    if scale_encoding is not None:
        raise UnsupportedError(f"their scales have the encoding {scale_encoding}")
    if config.moe_activation_override is not None:
        raise UnsupportedError("quantization_config asks for quantized activations")
    return Source(MODELOPT, Scheme(NVFP4, 16), input_scales=True)


def _check_bits(bits: Any) -> None:
    if bits != 4:
        raise UnsupportedError(f"their weights have {bits} bits, not 4")


def _group(size: Any) -> int:
    return size if size and size > 0 else WHOLE_ROW


CONFIGS = {
    "compressed-tensors": TetradCompressedTensorsConfig,
    "mxfp4": TetradMxfp4Config,
    "gpt_oss_mxfp4": TetradGptOssConfig,
    "modelopt_fp4": TetradModelOptConfig,
    "modelopt_mixed": TetradModelOptMixedConfig,
    **dict.fromkeys(["auto_gptq", "gptq", "gptq_marlin"], TetradGptqConfig),
    **dict.fromkeys(["auto_awq", "awq", "awq_marlin"], TetradAwqConfig),
}
