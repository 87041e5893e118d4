"""From the settings in a quantization config to a `Source`. Each function raises UnsupportedError for the rest."""

from typing import Any

import torch

from tetrad.checkpoints.readers.matrices import BY_BITS
from tetrad.formats.base import WHOLE_ROW, Format, Scheme
from tetrad.formats.int4 import INT4
from tetrad.formats.mxfp4 import MXFP4
from tetrad.formats.nvfp4 import NVFP4
from tetrad.integrations.engines.sources import AWQ, COMPRESSED_TENSORS, GPTQ, MODELOPT, Source
from tetrad.integrations.engines.support import NOT_QUANTIZED, UnsupportedError, refuse_if

ASYMMETRIC_GPTQ = "they are asymmetric GPTQ, which the plugin does not load"
SHUFFLED = "their groups are shuffled (actorder)"


def of_layer(projections: list[Source]) -> Source:
    """From each projection's own, of which down's is the last."""
    first, *others, down = projections
    if any(other != first for other in others):
        raise UnsupportedError("gate and up have different quantization schemes")
    if down == first:
        return first
    if down.writer != first.writer or any(own.scheme.format not in BY_BITS.values() for own in (first, down)):
        raise UnsupportedError("down has another quantization scheme than gate and up, and not both are integers")
    return first._replace(down_scheme=down.scheme)


def compressed_tensors(scheme: Any, format: str, dtype: torch.dtype, transformed: bool) -> Source:
    """`scheme` is the engine's entry for a projection. `format` is for one that names none."""
    if scheme is None or (weights := scheme.get("weights")) is None:
        raise UnsupportedError(NOT_QUANTIZED)
    if transformed:
        raise UnsupportedError("the checkpoint has a transform_config")
    format, quantizes_inputs = scheme.get("format") or format, scheme.get("input_activations") is not None
    if weights.type == "float" and weights.num_bits == 4 and weights.symmetric:
        if weights.strategy == "group" and weights.group_size == 32:
            return Source(COMPRESSED_TENSORS, Scheme(MXFP4, 32))
        if weights.strategy == "tensor_group" and weights.group_size == 16:
            return Source(COMPRESSED_TENSORS, Scheme(NVFP4, 16), quantizes_inputs, asks_for_fp4_inputs=quantizes_inputs)
    integers = _integer_format(weights.num_bits)
    is_plain = weights.type == "int" and weights.strategy in ("group", "channel") and not weights.dynamic
    refuse_if(
        (format != "pack-quantized" or not is_plain, f"they are {format} with the strategy {weights.strategy}"),
        (quantizes_inputs, "the checkpoint pairs integers with quantized activations"),
        (weights.actorder in ("group", "dynamic"), SHUFFLED),
    )
    group, fp16 = _group(weights.group_size), dtype == torch.float16
    return Source(COMPRESSED_TENSORS, Scheme(integers, group, zeros=not weights.symmetric, fp16_scales=fp16))


def gptq(bits: Any, group_size: Any, symmetric: Any) -> Source:
    if not symmetric:
        raise UnsupportedError(ASYMMETRIC_GPTQ)
    return Source(GPTQ, Scheme(_integer_format(bits), _group(group_size), fp16_scales=True))


def gptq_by_rules(stated: dict[str, Any], of_projection: Any, of_layer: Any) -> Source:
    """The rules are what `dynamic` says of the two names: False to exclude, other settings, or None."""
    rule = of_layer if of_projection is None else of_projection
    if rule is False:
        raise UnsupportedError(NOT_QUANTIZED)
    stated = stated | (rule or {})
    refuse_if((stated.get("desc_act") and stated["group_size"] != -1, SHUFFLED))
    return gptq(stated["bits"], stated["group_size"], stated["sym"])


def awq(bits: Any, group_size: Any, zero_point: Any = True, version: Any = "gemm") -> Source:
    if not zero_point or str(version).lower() != "gemm":
        raise UnsupportedError("they are not AWQ's 'gemm' version with zero points")
    if _integer_format(bits) is not INT4:
        raise UnsupportedError(f"they are AWQ with {bits} bits")
    return Source(AWQ, Scheme(INT4, _group(group_size), zeros=True, fp16_scales=True))


def modelopt(config: Any, is_w4a4: bool) -> Source:
    if not config.is_checkpoint_nvfp4_serialized or config.group_size != 16:
        raise UnsupportedError("they are not NVFP4 in groups of 16")
    return Source(MODELOPT, Scheme(NVFP4, 16), input_scales=True, asks_for_fp4_inputs=is_w4a4)


def _integer_format(bits: Any) -> Format:
    if bits not in BY_BITS:
        raise UnsupportedError(f"their weights have {bits} bits, not 4 or 8")
    return BY_BITS[bits]


def _group(size: Any) -> int:
    return size if size and size > 0 else WHOLE_ROW
