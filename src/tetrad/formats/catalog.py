"""Every format, and every scheme that follows from them."""

from tetrad.formats import inputs, int4, mxfp4, nvfp4
from tetrad.formats.base import Format
from tetrad.formats.inputs.base import InputKind

FORMATS: dict[str, Format] = {format.name: format for format in (int4.INT4, mxfp4.MXFP4, nvfp4.NVFP4)}

# By the names that layers print and `tetrad compile --format` takes: in the fragment order, and in every order.
SCHEMES = {scheme.name: scheme for format in FORMATS.values() for scheme in format.schemes()}
ALL_SCHEMES = {
    packed.name: packed for kind in inputs.ALL for packed in (kind.fastest_order(each) for each in SCHEMES.values())
}


def format_named(name: str, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{argument} {name!r} is not supported: Tetrad runs {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]


def check_meets(kind: InputKind, format: Format, weights_name: str) -> None:
    if not kind.meets(format):
        wanted = " or ".join(name for name, each in FORMATS.items() if kind.meets(each))
        raise ValueError(f"input_format {kind.name!r} needs {wanted} weights, but {weights_name} is {format.name}")
