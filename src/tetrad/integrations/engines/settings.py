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


def compressed_tensors(schemes: list[Any], format: str, dtype: torch.dtype, transformed: bool) -> Source:
    """`schemes` has the engine's entry for each projection. `format` is for one that names none."""
    scheme, *others = schemes
    if any(other != scheme for other in others):
        raise UnsupportedError("their projections have different quantization schemes")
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
