"""The kinds of input: what a GEMM makes of its rows before it multiplies them. `input_format=` names one."""

from tetrad.formats.base import Order, Scheme
from tetrad.formats.inputs.base import UNQUANTIZED, InputKind
from tetrad.formats.inputs.fp4 import MXFP4_INPUT, NVFP4_INPUT
from tetrad.formats.inputs.fp8 import FP8_INPUT

FP4 = MXFP4_INPUT, NVFP4_INPUT
ALL: tuple[InputKind, ...] = UNQUANTIZED, *FP4, FP8_INPUT
BY_NAME = {kind.name: kind for kind in ALL}
NAMES = [name for name in BY_NAME if name is not None]


def kind_named(input_format: str | None) -> InputKind:
    if input_format is None:
        return UNQUANTIZED
    if not isinstance(input_format, str) or input_format not in BY_NAME:
        raise ValueError(f"input_format {input_format!r} is not supported: it must be None, 'fp8', 'mxfp4' or 'nvfp4'")
    return BY_NAME[input_format]


def sole_kind(scheme: Scheme) -> InputKind | None:
    """The only kind that weights in this order serve, or None if they serve all."""
    if scheme.order is Order.FRAGMENTS:
        return None
    return FP8_INPUT if scheme.order is Order.TABLES else BY_NAME[scheme.format.name]
