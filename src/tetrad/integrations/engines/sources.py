"""The parameters that an engine's loaders fill for each kind of checkpoint, and the weights that they mean."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.api.layer_weights import LayerWeights
from tetrad.checkpoints.readers import compressed_tensors, gptq
from tetrad.checkpoints.readers.matrices import word_bytes
from tetrad.formats.base import WHOLE_ROW, Scheme
from tetrad.formats.weight import QuantizedWeight
from tetrad.specs.sizes import round_up

# Writers, by the names that the log gives them
COMPRESSED_TENSORS = "compressed-tensors"
GPTQ = "GPTQ"
AWQ = "AWQ"
MODELOPT = "ModelOpt"
GPT_OSS = "gpt-oss"
PLAIN = "mxfp4"
BESIDE_FP8 = "FP8 and FP4"  # SGLang gives its MXFP4 scales the names of FP8's
ROUNDED = "16-bit"  # by the plugin, as it loads

_CODES_IN_A_WORD = 8  # at most
# By the codes' bits: GPTQ's two versions, and padding
_SYMMETRIC_WORDS = {4: (0x77777777, 0x88888888 - (1 << 32), 0), 8: (0x7F7F7F7F, 0x80808080 - (1 << 32), 0)}


class Source(NamedTuple):
    """How a checkpoint holds a layer's experts."""

    writer: str
    scheme: Scheme  # of gate and up
    input_scales: bool = False
    asks_for_fp4_inputs: bool = False  # which an engine's own kernel may then use
    down_scheme: Scheme | None = None  # if it is another

    @property
    def transposed(self) -> bool:
        return self.writer in (GPTQ, AWQ)

    @property
    def gemms(self) -> tuple["Source", "Source"]:
        """How it holds gate_up, and how down."""
        first = self._replace(down_scheme=None)
        return first, first._replace(scheme=self.down_scheme or self.scheme)

    @property
    def unit(self) -> int:
        """The smallest number of features that both GEMMs' tensors can be cut by."""
        grouped = [own.scheme.format for own in self.gemms if own.scheme.group != WHOLE_ROW]
        return max([_CODES_IN_A_WORD, *(min(format.group_sizes) for format in grouped)])

    def padded(self, share: int) -> int:
        """A rank's share of the intermediate size, in whole units. The last ranks fill theirs up with zeros."""
        return round_up(share, self.unit)

    def cut_at(self, columns: int) -> "Source":
        """In the largest groups that the kernels have, and that divide both its own and `columns`."""
        if self.scheme.group == WHOLE_ROW:
            return self
        group = math.gcd(self.scheme.group, max(self.scheme.format.group_sizes), columns)
        return self._replace(scheme=self.scheme._replace(group=group))


class ParameterSpec(NamedTuple):
    suffix: str  # of its name
    shape: tuple[int, ...]  # of one expert
    dtype: torch.dtype
    split: str  # the engines' name for the way that tensor parallelism cuts it


def parameter_specs(source: Source, n: int, k: int, projections: int | None) -> dict[str, ParameterSpec]:
    """By role, for a matrix [N, K]. gate_up has a global scale for each of its `projections`, and down None."""
    scheme, compressed = source.scheme, source.writer == COMPRESSED_TENSORS
    groups, in_a_word = scheme.groups(k), 32 // scheme.format.code_bits
    split = "channel" if scheme.group == WHOLE_ROW else "block" if source.writer in (GPT_OSS, PLAIN) else "group"
    if source.transposed:
        return {
            "codes": ParameterSpec(
                "qweight", (k // in_a_word, n) if source.writer == GPTQ else (k, n // in_a_word), torch.int32, split
            ),
            "scales": ParameterSpec("scales", (groups, n), scheme.scale_dtype, split),
            "zeros": ParameterSpec("qzeros", (groups, n // in_a_word), torch.int32, split),
        }
    in_words = scheme.format.default_zero is not None  # integer codes come as int32, beside their matrix's shape
    shape, dtype = ((n, k // in_a_word), torch.int32) if in_words else ((n, k // 2), torch.uint8)
    scale_suffix = "weight_scale_inv" if source.writer == BESIDE_FP8 else "weight_scale"
    specs = {
        "codes": ParameterSpec("weight_packed" if compressed else "weight", shape, dtype, split),
        "scales": ParameterSpec(scale_suffix, (n, groups), scheme.scale_dtype, split),
    }
    if in_words:
        specs["shape"] = ParameterSpec("weight_shape", (2,), torch.float32, "tensor")
    if scheme.zeros:
        specs["zeros"] = ParameterSpec("weight_zero_point", (n // in_a_word, groups), torch.int32, split)
    per_projection = () if projections is None else (projections,)
    if scheme.format.has_global_scale:
        suffix = "weight_global_scale" if compressed else "weight_scale_2"
        specs["global"] = ParameterSpec(suffix, per_projection, torch.float32, "tensor")
    if source.input_scales:
        suffix = "input_global_scale" if compressed else "input_scale"
        specs["input"] = ParameterSpec(suffix, per_projection, torch.float32, "tensor")
    return specs


class _Projection(NamedTuple):
    weight: QuantizedWeight
    bias: Tensor | None


def read_layer(
    source: Source, gate_up: dict[str, Tensor], down: dict[str, Tensor], hidden: int, intermediate: int, gated: bool
) -> LayerWeights:
    """From each GEMM's filled parameters, by role. As far as it can, the result views them."""
    first, second = slice(0, intermediate), slice(intermediate, 2 * intermediate)
    if source.writer == GPT_OSS:  # its gate and up alternate
        first, second = slice(0, None, 2), slice(1, None, 2)
    of_gate_up, of_down = source.gemms
    gate = _read(of_gate_up, gate_up, 0, first) if gated else None
    up = _read(of_gate_up, gate_up, 1, second) if gated else _read(of_gate_up, gate_up, 0, first)
    last = _read(of_down, down, 0, slice(0, hidden))
    return LayerWeights(
        gate=None if gate is None else gate.weight,
        up=up.weight,
        down=last.weight,
        gate_bias=None if gate is None else gate.bias,
        up_bias=up.bias,
        down_bias=last.bias,
    )


def _read(source: Source, loaded: dict[str, Tensor], index: int, rows: slice) -> _Projection:
    """The index-th projection of a matrix, which has these of its rows."""
    codes, scales, zeros, global_scale = loaded["codes"], loaded["scales"], loaded.get("zeros"), loaded.get("global")
    format = source.scheme.format
    if source.writer == AWQ:
        words = slice(rows.start // 8, rows.stop // 8)
        codes, zeros = _by_expert(gptq.awq_codes, codes[..., words]), gptq.awq_rows(loaded["zeros"][..., words])
    elif source.writer == GPTQ:
        if not torch.isin(loaded["zeros"], codes.new_tensor(_SYMMETRIC_WORDS[format.code_bits])).all():
            raise ValueError("qzeros holds zero points off the middle code, but the checkpoint's config says sym=true")
        codes, zeros = gptq.gptq_codes(codes[..., rows]), None
    else:
        codes = word_bytes(codes)[:, rows]
        zeros = None if zeros is None else compressed_tensors.zero_points(zeros, format)[:, rows]
    if global_scale is not None:
        global_scale = global_scale.view(len(codes), -1)[:, index]
        global_scale = 1 / global_scale if source.writer == COMPRESSED_TENSORS else global_scale
    scales = (scales.mT if source.transposed else scales)[:, rows]
    weight = QuantizedWeight(codes, scales, format.name, zeros, global_scale)
    return _Projection(weight, loaded["bias"][:, rows] if "bias" in loaded else None)


def _by_expert(convert: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """A few at a time, because the temporaries are several times the result."""
    return torch.cat([convert(part) for part in stack.chunk(16)])
