"""Whether an engine would hand a layer to Tetrad, as far as a checkpoint settles it. No engine need be installed."""

from tetrad.checkpoints.readers.module import Settings
from tetrad.checkpoints.survey import Experts
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.integrations.engines import support
from tetrad.integrations.engines.settings import ASYMMETRIC_GPTQ, SHUFFLED, of_layer
from tetrad.integrations.engines.sources import AWQ, COMPRESSED_TENSORS, GPT_OSS, GPTQ, MODELOPT, PLAIN, Source
from tetrad.integrations.engines.support import UnsupportedError

ENGINES = "vLLM", "SGLang"
_WRITERS = {"compressed-tensors": COMPRESSED_TENSORS, "gptq": GPTQ, "awq": AWQ, "modelopt": MODELOPT, "mxfp4": PLAIN}


def refusal(engine: str, settings: Settings, is_gguf: bool, experts: Experts) -> str | None:
    """It ends the sentence "It keeps its stock kernel, because ..."."""
    try:
        support.refuse_if((is_gguf, "the plugin does not take GGUF"))
        support.check_sizes(_source(engine, settings, experts), experts.on_the_rank.hidden, experts.intermediate)
    except UnsupportedError as reason:
        return str(reason)
    return None


def _source(engine: str, settings: Settings, experts: Experts) -> Source:
    layer = experts.on_the_rank
    scheme, method = layer.gate_up.scheme, str(settings.get("quant_method"))
    is_integer = scheme.format.default_zero is not None
    if "round" in method:
        if not is_integer and engine == "SGLang":
            raise UnsupportedError("SGLang loads AutoRound's FP4 formats only on Intel's GPUs")
        packing = f"{settings.get('packing_format')} {settings.get('backend')}"
        method = "compressed-tensors" if scheme.format is MXFP4 else "awq" if "awq" in packing else "gptq"
    if not settings and scheme.format is NVFP4:  # older exports keep their settings in hf_quant_config.json
        method = "modelopt"
    if method == "quark" and engine == "vLLM" and not layer.down.has_bias:
        method = "mxfp4"
    if method == "fp8" and scheme.format in (MXFP4, NVFP4) and settings.model_type.startswith("deepseek_v4"):
        if scheme.format is NVFP4 and engine == "SGLang":
            raise UnsupportedError("the plugin does not take NVFP4 experts in an FP8 checkpoint")
        method = "mxfp4" if scheme.format is MXFP4 else "modelopt"
    if (writer := _WRITERS.get(method)) is None:
        raise UnsupportedError(f"Tetrad does not take the quantization {method}")
    groups = [each for each in (settings.get("config_groups") or {}).values() if isinstance(each, dict)]
    is_shuffled = True in settings.anywhere("desc_act") or {"group", "dynamic"} & {
        *map(str, settings.anywhere("actorder"))
    }
    support.refuse_if(
        ((settings.get("transform_config") or {}).get("config_groups"), "the checkpoint has a transform_config"),
        (is_shuffled and scheme.group, SHUFFLED),
        (writer == GPTQ and scheme.zeros, ASYMMETRIC_GPTQ),
        (
            is_integer and groups and all(each.get("input_activations") for each in groups),
            "the checkpoint pairs integers with quantized activations",
        ),
    )
    is_gpt_oss = writer == PLAIN and layer.activation.name == "gpt_oss_swiglu"
    support.refuse_if(
        (engine == "SGLang" and layer.down.has_bias and not is_gpt_oss, "SGLang loads biases only for gpt-oss")
    )
    return of_layer([Source(GPT_OSS if is_gpt_oss else writer, own) for own in layer.schemes])
