"""Giving each expert layer to Tetrad or to vLLM's stock kernel, and saying which."""

import functools
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from tetrad.integrations.engines.sources import MODELOPT, Source
from tetrad.integrations.engines.support import NOT_QUANTIZED, UnsupportedError, backend_on
from tetrad.integrations.vllm import deepseek, native, quantizing, support
from tetrad.integrations.vllm.method import TetradMethod, TetradModelOptMethod
from tetrad.specs.chips import Target

_logger = init_logger("vllm.tetrad")


class Takeover:
    """Comes before one of vLLM's quantization configs among a class's bases."""

    yields_to_native = False  # TETRAD_VLLM=auto

    def source(self, layer: Any, prefix: str) -> Source:
        """How the checkpoint holds this layer's experts. Raises UnsupportedError."""
        raise NotImplementedError

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            try:
                return _own_method(layer, self.source(layer, prefix))
            except UnsupportedError as reason:
                _warn_of_stock(str(reason))
        elif isinstance(layer, LinearBase):
            _logger.info_once("Tetrad: linear layers keep vLLM's stock kernels, because it takes only routed experts.")
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]


def _own_method(layer: Any, source: Source) -> TetradMethod:
    target = Target.of(torch.device(layer.moe_config.device))
    backend = backend_on(target)
    support.check(layer, source)
    if kernel := native.kernel_for(source, target.arch):
        if Takeover.yields_to_native:
            raise UnsupportedError(f"TETRAD_VLLM=auto yields to {kernel} on {target.name}")
        _logger.warning_once(
            "Tetrad takes the place of %s on %s, and was never timed against it. TETRAD_VLLM=auto yields to it.",
            kernel,
            target.name,
        )
    method = (TetradModelOptMethod if source.writer == MODELOPT else TetradMethod)(layer, source)
    _logger.info_once("Tetrad: routed experts (%s) run on its %s.", method.describe(), backend)
    return method


@functools.cache
def watch_other_configs() -> None:
    """A layer without a quantization config, or with one that is no `Takeover`, would stay stock in silence."""
    choose = RoutedExperts._get_quant_method

    def warn_and_choose(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        if source := quantizing.source_asked_for(moe_config.in_dtype):
            return _quantizing_method(layer, quant_config, source)
        if quant_config is None:
            _warn_of_stock(NOT_QUANTIZED)
        elif quant_config.get_name() == deepseek.QUANTIZATION:
            try:
                return _own_method(layer, deepseek.source(quant_config, prefix))
            except UnsupportedError as reason:
                _warn_of_stock(str(reason))
        elif not isinstance(quant_config, Takeover):
            _warn_of_stock(f"Tetrad does not take the quantization {quant_config.get_name()}")
        return choose(layer, prefix, quant_config, moe_config)

    RoutedExperts._get_quant_method = warn_and_choose


def _quantizing_method(layer: Any, quant_config: Any, source: Source) -> TetradMethod:
    """It was asked for by name, so it never yields."""
    if quant_config is not None:
        raise ValueError(f"TETRAD_QUANTIZE is for a model in 16 bits, but this one is {quant_config.get_name()}")
    try:
        backend = backend_on(Target.of(torch.device(layer.moe_config.device)))
        support.check(layer, source)
    except UnsupportedError as reason:
        raise ValueError(
            f"TETRAD_QUANTIZE cannot apply to the experts of {layer.layer_name}, because {reason}"
        ) from None
    method = quantizing.TetradQuantizingMethod(layer, source)
    _logger.info_once("Tetrad: routed experts (%s) run on its %s.", method.describe(), backend)
    return method


def _warn_of_stock(reason: str) -> None:
    _logger.warning_once("Tetrad: routed experts keep vLLM's stock kernel, because %s.", reason)
