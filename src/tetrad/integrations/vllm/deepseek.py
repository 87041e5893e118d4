"""DeepSeek-V4, whose config says FP8 while its routed experts are FP4. vLLM keeps that config with the model's code."""

from typing import Any

from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from tetrad.formats.base import Scheme
from tetrad.formats.mxfp4 import MXFP4
from tetrad.integrations.engines import settings
from tetrad.integrations.engines.sources import PLAIN, Source
from tetrad.integrations.engines.support import NOT_QUANTIZED, refuse_if

QUANTIZATION = "deepseek_v4_fp8"


def source(config: Any, prefix: str) -> Source:
    """Raises UnsupportedError."""
    refuse_if(
        (is_layer_skipped(prefix, config.ignored_layers, config.packed_modules_mapping), NOT_QUANTIZED),
        (config.expert_dtype != "fp4", f"they are {config.expert_dtype}"),
        (config.online_quantization_config is not None, "vLLM quantizes parts of this model as it loads"),
    )
    # V4.1's config knows which layers an NVFP4 export has left in MXFP4.
    decides_by_layer = hasattr(config, "_is_nvfp4_expert_layer")
    if config._is_nvfp4_expert_layer(prefix) if decides_by_layer else config.moe_quant_algo == "NVFP4":
        return settings.modelopt(config._get_nvfp4_config(), is_w4a4=True)
    return Source(PLAIN, Scheme(MXFP4, 32))
