"""GPTQ, AutoRound and AWQ. They share their tensors' names, and differ in the axis along which codes are packed."""

import torch
from torch import Tensor

from tetrad.checkpoints.readers import matrices, zero_points
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import RUNS, Module
from tetrad.formats.bits import join_nibbles
from tetrad.formats.int4 import INT4
from tetrad.specs.sizes import ceil_div

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its outputs


def read(module: Module) -> Stored:
    settings = module.settings
    for key in "version", "format", "checkpoint_format":
        if str(settings.get(key)).lower() in ("gemv", "gemv_fast", "llm-awq", "marlin", "bitblas"):
            module.refuse("qweight", f"has the unsupported {key} {settings[key]!r}; use a 'gptq' or 'gemm' copy")
    if settings.get("is_marlin_format"):
        module.refuse("qweight", "is in Marlin's order (is_marlin_format); use a 'gptq' copy")
    if module.has("w_bf16_to_fp8_scale") and (module.tensor("w_bf16_to_fp8_scale") != 1).any():
        module.refuse("w_bf16_to_fp8_scale", "passes the weights through FP8; use a copy for 16-bit activations")
    scales = module.tensor("scales", INT4.scale_dtypes, (None, None))
    words, zero_words = (module.tensor(suffix, (torch.int32,), (None, None)) for suffix in ("qweight", "qzeros"))
    groups, n = scales.shape
    format = next(
        (each for bits, each in matrices.BY_BITS.items() if zero_words.shape[1] == ceil_div(n * bits, 32)), None
    )
    if format is None:
        module.refuse("qweight", f"has {zero_words.shape[1] * 32 / n:g} bits per value, going by its qzeros. {RUNS}")
    module.check_stated("qweight", "bits", format.code_bits)
    module.tensor("qzeros", shape=(groups, None))
    if words.shape[1] * 32 == n * format.code_bits:
        if format is not INT4:
            module.refuse("qweight", "is AWQ with 8 bits, which Tetrad does not read; use a GPTQ or a 4-bit copy")
        if len(words) % 2:
            module.refuse("qweight", f"has an odd number of inputs, {len(words)}, which Tetrad does not run")
        codes, zeros = awq_codes(words), awq_rows(zero_words)
    else:
        codes = gptq_codes(module.tensor("qweight", shape=(None, n)))
        zeros = zero_points.read(module, format, zero_words, n)
    return matrices.integer(module, format, codes, "scales", scales.T, zeros, "g_idx")


def gptq_codes(words: Tensor) -> Tensor:
    """int32 [..., words of K, N] -> [..., N, bytes of K]."""
    return matrices.word_bytes(words.mT)


def awq_codes(words: Tensor) -> Tensor:
    """int32 [..., K, N / 8] -> [..., N, K / 2]."""
    return join_nibbles(awq_rows(words))


def awq_rows(words: Tensor) -> Tensor:
    """int32 [..., C, N / 8] -> nibbles [..., N, C]."""
    return matrices.nibbles(words).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2).mT
