"""Giving each expert layer to Tetrad or to SGLang's stock kernel, and saying which."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from tetrad.integrations.engines.support import NOT_QUANTIZED, UnsupportedError, backend_on
from tetrad.integrations.sglang import configs, support
from tetrad.integrations.sglang.method import TetradMethod
from tetrad.specs.chips import Target

CONSTRUCTOR = f"{FusedMoE.__module__}.FusedMoE.__init__"
_SIGNATURE = inspect.signature(FusedMoE.__init__)
_logger = logging.getLogger("sglang.tetrad")


def build_layer(construct: Callable[..., None], *arguments: Any, yields_to_native: bool, **options: Any) -> None:
    """Around FusedMoE's constructor, which asks its quantization config for a method. Tetrad answers first."""
    given = _SIGNATURE.bind(*arguments, **options).arguments
    config = given.get("quant_config")
    if config is None or given.get("quant_method") is not None:
        _warn_of_stock(NOT_QUANTIZED if config is None else "this model brings its own kernel")
        return construct(*arguments, **options)
    stock_method = config.get_quant_method

    def choose(layer: Any, prefix: str) -> Any:
        try:
            return _own_method(config, layer, prefix, given.get("use_weight_loader_fused", False), yields_to_native)
        except UnsupportedError as reason:
            _warn_of_stock(str(reason))
        return stock_method(layer, prefix)

    config.get_quant_method = choose
    try:
        return construct(*arguments, **options)
    finally:
        del config.get_quant_method


def _own_method(config: Any, layer: Any, prefix: str, loads_whole_stacks: bool, yields_to_native: bool) -> TetradMethod:
    source, target = configs.source_of(config, layer, prefix), Target.of(torch.empty(0).device)
    backend = backend_on(target)
    support.check(layer, source, target.arch, loads_whole_stacks)
    if kernel := support.native_kernel(source, target.arch):
        if yields_to_native:
            raise UnsupportedError(f"TETRAD_SGLANG=auto yields to {kernel} on {target.name}")
        _log_once(
            logging.WARNING,
            f"Tetrad takes the place of {kernel} on {target.name}, and was never timed against it. "
            "TETRAD_SGLANG=auto yields to it.",
        )
    method = TetradMethod(layer, source)
    _log_once(logging.INFO, f"Tetrad: routed experts ({method.describe()}) run on its {backend}.")
    return method


def _warn_of_stock(reason: str) -> None:
    _log_once(logging.WARNING, f"Tetrad: routed experts keep SGLang's stock kernel, because {reason}.")


@functools.cache
def _log_once(level: int, line: str) -> None:
    _logger.log(level, "%s", line)
