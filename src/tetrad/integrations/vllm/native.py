"""Where vLLM's default is a kernel made for the chip. Tetrad has never been timed against one of those."""

from tetrad.formats.int4 import INT4
from tetrad.formats.mxfp4 import MXFP4
from tetrad.integrations.engines.sources import COMPRESSED_TENSORS, GPT_OSS, Source

_DATA_CENTRE_BLACKWELL = "sm_100", "sm_103"
_DESKTOP_BLACKWELL = "sm_120", "sm_121"
_AITER_INT4_GROUP = 32


def kernel_for(source: Source, arch: str) -> str | None:
    """Its name, by the tables in vLLM's fused_moe/oracle. None where the default is one such as Marlin or Triton."""
    if arch.startswith("gfx"):
        return "AITER" if _aiter_takes(source) else None
    if arch not in (*_DATA_CENTRE_BLACKWELL, *_DESKTOP_BLACKWELL):
        return None
    in_data_centre = arch in _DATA_CENTRE_BLACKWELL
    if source.asks_for_fp4_inputs:
        return "TRT-LLM" if in_data_centre else "CUTLASS"
    if source.scheme.format is not MXFP4:
        return None
    if source.writer == COMPRESSED_TENSORS:
        return "CUTLASS"
    if in_data_centre:
        return "TRT-LLM"
    return None if source.writer == GPT_OSS else "DeepGEMM"


def _aiter_takes(source: Source) -> bool:
    from vllm._aiter_ops import rocm_aiter_ops

    if not rocm_aiter_ops.is_fused_moe_enabled():
        return False
    if source.scheme.format is INT4:
        return source.scheme.group == _AITER_INT4_GROUP
    return source.scheme.format is MXFP4 and source.writer != COMPRESSED_TENSORS
