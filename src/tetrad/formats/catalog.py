"""Every format, and every scheme that follows from them."""

from tetrad.formats import affine, inputs, int4, int8, iq4, mxfp4, nvfp4
from tetrad.formats.base import Format, RoundedFormat, Scheme
from tetrad.formats.inputs.base import InputKind

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (int4.INT4, mxfp4.MXFP4, nvfp4.NVFP4, affine.AFFINE4, iq4.IQ4, int8.INT8, affine.AFFINE8)
}
ROUNDED_FORMATS = {name: format for name, format in FORMATS.items() if isinstance(format, RoundedFormat)}

# By the names that layers print and `tetrad compile --format` takes: in the fragment order, and in every order.
SCHEMES = {scheme.name: scheme for format in FORMATS.values() for scheme in format.schemes()}
ALL_SCHEMES = {
    packed.name: packed for kind in inputs.ALL for packed in (kind.fastest_order(each) for each in SCHEMES.values())
}


def layer_scheme_name(gate_up: Scheme, down: Scheme) -> str:
    return "+".join(scheme.name for scheme in dict.fromkeys((gate_up, down)))


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format {name!r} is not supported: Tetrad runs {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]


def rounded_format_named(name: str, argument: str = "format") -> RoundedFormat:
    if not isinstance(name, str) or name not in ROUNDED_FORMATS:
        known = ", ".join(map(repr, ROUNDED_FORMATS))
        raise ValueError(f"{argument} {name!r} is not supported: Tetrad rounds to {known}")
    return ROUNDED_FORMATS[name]


def check_meets(kind: InputKind, format: Format, weights_name: str) -> None:
    if not kind.meets(format):
        wanted = " or ".join(name for name, each in FORMATS.items() if kind.meets(each))
        raise ValueError(f"input_format {kind.name!r} needs {wanted} weights, but {weights_name} is {format.name}")
