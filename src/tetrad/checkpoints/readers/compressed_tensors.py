"""compressed-tensors: INT4, the format of Kimi K2.x; INT8; MXFP4, that of Kimi K3; and NVFP4."""

import torch
from torch import Tensor

from tetrad.checkpoints.readers import matrices
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import DAMAGED, RUNS, Module
from tetrad.formats.base import Format
from tetrad.formats.int4 import INT4
from tetrad.formats.int8 import INT8
from tetrad.formats.integer import Integer
from tetrad.specs.sizes import ceil_div


def read(module: Module) -> Stored:
    packed = module.tensor("weight_packed", (torch.int32, torch.uint8), (None, None))
    stored = _packed_integers(module, packed) if packed.dtype == torch.int32 else _fp4(module, packed)
    module.check_stated("weight_packed", "num_bits", 8 if stored.weight.format == INT8.name else 4)
    module.check_stated("weight_packed", "type", "int" if packed.dtype == torch.int32 else "float")
    return stored


def read_bytes(module: Module) -> Stored:
    """The format "int-quantized" keeps a signed code in each byte, whatever their width."""
    signed = module.tensor("weight", (torch.int8,), (None, None))
    could_be_int4 = signed.shape[1] % 2 == 0 and signed.min() >= -INT4.middle_code and signed.max() < INT4.middle_code
    format = INT4 if could_be_int4 and module.settings.anywhere("num_bits") == [4] else INT8
    return _integer(module, format, format.join_codes(_unsigned(signed, format)))


def _packed_integers(module: Module, words: Tensor) -> Stored:
    data = matrices.word_bytes(words)
    if not module.has("weight_shape"):
        return _integer(module, _stated_format(module, words), data)
    stated = module.tensor("weight_shape", (torch.int64, torch.int32), (None,)).tolist()[-2:]
    for bits, format in matrices.BY_BITS.items():
        if (
            len(stated) == 2
            and stated[1] * bits % 8 == 0
            and words.shape == (stated[0], ceil_div(stated[1] * bits, 32))
        ):
            return _integer(module, format, data[:, : format.code_bytes(stated[1])])
    problem = f"is {stated}, but codes of neither 4 nor 8 bits would make weight_packed {list(words.shape)}"
    module.refuse("weight_shape", f"{problem}. {RUNS}")


def _stated_format(module: Module, words: Tensor) -> Integer:
    """Without weight_shape, only the config tells: by its one width, or by the group size that goes with each."""
    if 8 not in (widths := module.settings.anywhere("num_bits")):
        return INT4
    if 4 not in widths:
        return INT8
    group_bits = words.shape[1] * 32 / module.tensor("weight_scale").shape[-1]
    sizes = module.settings.anywhere("group_size")
    fitting = [format for bits, format in matrices.BY_BITS.items() if group_bits / bits in sizes]
    if len(fitting) != 1:
        module.refuse("weight_shape", f"is missing, so weight_packed could have 4 or 8 bits; {DAMAGED}")
    return fitting[0]


def _integer(module: Module, format: Integer, codes: Tensor) -> Stored:
    n, scales = len(codes), module.tensor("weight_scale", format.scale_dtypes)
    scales = (
        scales.reshape(1, 1).expand(n, 1) if scales.numel() == 1 else module.tensor("weight_scale", shape=(n, None))
    )
    zeros = _zeros(module, format, *scales.shape)
    return matrices.integer(module, format, codes, "weight_scale", scales, zeros, "weight_g_idx")


def _zeros(module: Module, format: Integer, n: int, groups: int) -> Tensor | None:
    if not module.has("weight_zero_point") and module.settings.anywhere("symmetric") != [False]:
        return None
    if module.tensor("weight_zero_point", (torch.int32, torch.int8)).dtype == torch.int8:  # unpacked, and signed
        return _unsigned(module.tensor("weight_zero_point", shape=(n, groups)), format)
    words = module.tensor("weight_zero_point", shape=(ceil_div(n * format.code_bits, 32), groups))
    return zero_points(words, format)[:n]


def _unsigned(signed: Tensor, format: Integer) -> Tensor:
    return signed.view(torch.uint8) + format.middle_code


def zero_points(words: Tensor, format: Format) -> Tensor:
    """int32 [..., words of N, groups] -> [..., N, groups]."""
    return format.split_codes(matrices.word_bytes(words.mT)).mT


def _fp4(module: Module, codes: Tensor) -> Stored:
    if module.tensor("weight_scale").element_size() != 1:
        module.refuse("weight_packed", f"is FP4, but weight_scale is neither E8M0 nor E4M3. {RUNS}")
    scales = module.tensor("weight_scale", (torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn))
    if scales.dtype != torch.float8_e4m3fn:
        return matrices.fp4(module, codes, "weight_scale", scales)
    if not (multiplier := 1 / module.number("weight_global_scale")).isfinite():
        module.refuse("weight_global_scale", f"is zero, or nearly, and the weights are divided by it; {DAMAGED}")
    return matrices.fp4(module, codes, "weight_scale", scales, multiplier)
