"""Every translation unit that the launchers can ask for. None depends on a shape or a token count."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from tetrad.backends.cuda import arguments, wgmma_source
from tetrad.backends.cuda.compiler import KERNEL_PREFIX, Program
from tetrad.backends.cuda.config import Config
from tetrad.formats import inputs
from tetrad.formats.base import Order, Scheme
from tetrad.formats.inputs import InputKind
from tetrad.packing.orders import fragments
from tetrad.specs.activations import FORMULAS

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}  # PTX's names
_KERNELS = Path(__file__).with_name("kernels")
_INCLUDE = re.compile(r'^#include "(.+?)"', re.MULTILINE)
_DECODERS = {Order.FRAGMENTS: "FragmentDecoder", Order.TABLES: "TableDecoder"}
_FIRST_BOUNDS, _SECOND_BOUNDS = "STRIP_LAUNCH_BOUNDS(FirstDecoder)", "STRIP_LAUNCH_BOUNDS(SecondDecoder)"


class Operands(NamedTuple):
    """What a GEMM kernel multiplies."""

    schemes: tuple[Scheme, ...]  # of each GEMM
    input_kind: InputKind
    dtype: torch.dtype  # of x and out

    @property
    def name(self) -> str:
        weights = "_then_".join(scheme.name for scheme in dict.fromkeys(self.schemes))
        return "_".join(filter(None, (weights, ELEMENTS[self.dtype], self.input_kind.name)))


@functools.cache
def _header(name: str) -> str:
    return (_KERNELS / name).read_text(encoding="utf-8")


def with_headers(name: str, source: str, wgmma_operands: tuple[str, ...] = ()) -> Program:
    """Only those that the source includes, so that a change to any other leaves its entry in the cache."""
    headers: dict[str, str] = {}
    unread = [source]
    while unread:
        for file in _INCLUDE.findall(unread.pop()):
            if file not in headers:
                headers[file] = wgmma_source.header(wgmma_operands) if file == wgmma_source.FILE else _header(file)
                unread.append(headers[file])
    return Program(name, source, tuple(sorted(headers.items())))


def _includes(*names: str) -> str:
    return "".join(f'#include "{name}.cuh"\n' for name in dict.fromkeys(names))


@functools.cache
def routing(config: Config) -> Program:
    """The small kernels around the GEMM. They cut chunks to its widest tile."""
    checked = arguments.assertions(
        arguments.Plan,
        arguments.Chunk,
        arguments.TopKIds,
        arguments.SortArgs,
        arguments.PlanMaskedArgs,
        arguments.PlanIndexedArgs,
        arguments.CombineArgs,
    )
    source = config.prelude + _includes("plan_masked", "plan_indexed", "sort_routes", "combine") + checked
    return with_headers(f"routing_{config.max_width}", source)


@functools.cache
def selection(config: Config) -> Program:
    source = config.prelude + _includes("select_experts") + arguments.assertions(arguments.SelectArgs)
    return with_headers("select_experts", source)


@functools.cache
def quantize(config: Config, order: Order) -> Program:
    """The kernels that quantize x to FP8, with its columns as weights in that order want them."""
    tables = order is Order.TABLES
    source = f"{config.prelude}constexpr bool TABLE_ORDER = {tables:d};\n{_includes('quantize')}"
    checked = arguments.assertions(arguments.QuantizeArgs)
    return with_headers("quantize_w4a8" if tables else "quantize", source + checked)


@functools.cache
def gemm(config: Config, operands: Operands) -> Program:
    return _routed(config, "gemm", operands, "run_gemms<1, identity, false>")


@functools.cache
def layer(config: Config, operands: Operands, activation: str, gated: bool) -> Program:
    kind = _layer_kind(activation, gated)
    return _routed(config, kind, operands, f"run_gemms<2, {activation}, {str(gated).lower()}>")


@functools.cache
def dense(config: Config, operands: Operands) -> Program:
    """It also has the kernel sum_partials."""
    name = f"dense_{operands.name}"
    source = config.for_dense(*operands.schemes).prelude + _definitions(operands, dense=True)
    source += _includes("dense", "sum_partials")
    return with_headers(name, source + _kernel(name, arguments.DenseArgs, "run_dense"), _for_wgmma(config, operands))


class _StripKernel(NamedTuple):
    suffix: str  # to its program's name
    header: str
    launch_bounds: str
    body: str
    argument: arguments.Struct = arguments.StripArgs
    nested: tuple[arguments.Struct, ...] = ()  # structs in that, besides those of StripArgs


@functools.cache
def few_token_layer(config: Config, operands: Operands, activation: str, gated: bool) -> Program:
    formula = f"<{activation}, {str(gated).lower()}>"
    kernels = [
        _StripKernel("_gate_up", "few_token_layer", _FIRST_BOUNDS, f"few_token_gate_up{formula}"),
        _StripKernel("_down", "few_token_layer", _SECOND_BOUNDS, "few_token_down"),
    ]
    if config.chooses_in_gate_up(operands.input_kind):
        from_logits = _StripKernel(
            suffix="_from_logits",
            header="one_token_from_logits",
            launch_bounds="FROM_LOGITS_LAUNCH_BOUNDS",
            body=f"gate_up_from_logits{formula}",
            argument=arguments.FromLogitsArgs,
            nested=(arguments.SelectArgs,),
        )
        kernels.append(from_logits)
    return _few_token(config, operands, f"few_token_{_layer_kind(activation, gated)}_{operands.name}", kernels)


@functools.cache
def few_token_dense(config: Config, operands: Operands) -> Program:
    kernel = _StripKernel("", "few_token_dense", _FIRST_BOUNDS, "few_token_dense")
    return _few_token(config, operands, f"few_token_dense_{operands.name}", [kernel])


@functools.cache
def few_token_gemm(config: Config, operands: Operands) -> Program:
    """A layer's gate_up without an activation is a routed GEMM."""
    kernel = _StripKernel("", "few_token_layer", _FIRST_BOUNDS, "few_token_gate_up<identity, false>")
    return _few_token(config, operands, f"few_token_gemm_{operands.name}", [kernel])


def _few_token(config: Config, operands: Operands, name: str, kernels: list[_StripKernel]) -> Program:
    source = config.prelude + _definitions(operands, dense=None) + _includes(*(each.header for each in kernels))
    parts = arguments.Gemm, arguments.TopKIds, arguments.Divisor, arguments.StripMemory, arguments.ActivationConstants
    own = dict.fromkeys(struct for each in kernels for struct in (*each.nested, each.argument))
    source += arguments.assertions(*parts, *own)
    for each in kernels:
        source += (
            f'extern "C" __global__ void {each.launch_bounds} {KERNEL_PREFIX}{name}{each.suffix}'
            f"(const __grid_constant__ {each.argument.__name__} args) {{ {each.body}(args); }}\n"
        )
    return with_headers(name, source)


def _layer_kind(activation: str, gated: bool) -> str:
    return f"layer_{activation}" if gated else f"layer_{activation}_ungated"


def _routed(config: Config, kind: str, operands: Operands, body: str) -> Program:
    name = f"{kind}_{operands.name}"
    source = config.for_routed(operands.input_kind, *operands.schemes).prelude
    source += _definitions(operands, dense=False) + _includes("gemm")
    return with_headers(name, source + _kernel(name, arguments.GemmArgs, body), _for_wgmma(config, operands))


def _for_wgmma(config: Config, operands: Operands) -> tuple[str, ...]:
    """The types to which weights may be decoded for it. Parsing the others' instructions would take time."""
    if not config.wgmma:
        return ()
    return ("E4m3", "E5m2") if operands.input_kind.quantizes else (ELEMENTS[operands.dtype].capitalize(),)


def _definitions(operands: Operands, dense: bool | None) -> str:
    """kernels/pipeline/work.cuh explains these. A format or a kind of input is a header and a struct of its name."""
    kind = operands.input_kind.name or "unquantized"
    lines = [
        _includes(f"inputs/{kind}", *(f"formats/{scheme.format.name}" for scheme in operands.schemes)),
        f"using Element = {ELEMENTS[operands.dtype].capitalize()};",
        f"using Input = {kind.capitalize()}Input;",
        *([] if dense is None else [f"constexpr bool DENSE = {dense:d};"]),
    ]
    for alias, scheme in ("FirstDecoder", operands.schemes[0]), ("SecondDecoder", operands.schemes[-1]):
        format = f"{scheme.format.name.capitalize()}<Scheme<{scheme.group}, {scheme.zeros:d}, {scheme.fp16_scales:d}>>"
        lines.append(f"using {alias} = Input::{_DECODERS[scheme.order]}<{format}, Element>;")
        lines.append(f"static_assert(SUBTILE_BYTES<{format}> == {sum(fragments.subtile_bytes(scheme))});")
    return "\n".join(lines) + "\n"


def _kernel(name: str, struct: arguments.Struct, body: str) -> str:
    """A GEMM kernel has its program's name."""
    structs = dict.fromkeys([arguments.Gemm, arguments.ActivationConstants, arguments.GemmArgs, struct])
    return arguments.assertions(*structs) + (
        f'extern "C" __global__ void __launch_bounds__(GEMM_THREADS, 1) {KERNEL_PREFIX}{name}'
        f"(const __grid_constant__ {struct.__name__} args) {{ {body}(args); }}\n"
    )


def everything(
    config: Config,
    schemes: Iterable[Scheme],
    dtype: torch.dtype,
    only_activation: str | None = None,
    input_kind: InputKind = inputs.UNQUANTIZED,
) -> list[Program]:
    """All that weights of these schemes can need with one type of x, as they are and packed for `input_kind`."""
    layers = _layer_kinds(only_activation)
    found = [routing(config), selection(config)]
    for scheme in (order for each in schemes for order in (each, input_kind.fastest_order(each))):
        kind = inputs.sole_kind(scheme) or input_kind
        found.append(routing(config.for_routed(kind, scheme)))
        if kind.quantizes:
            found.append(quantize(config, scheme.order))
        one, two = Operands((scheme,), kind, dtype), Operands((scheme, scheme), kind, dtype)
        found += [gemm(config, one), dense(config, one), *(layer(config, two, *each) for each in layers)]
        found += [few_token_layer(config, two, *each) for each in layers]
        if not kind.quantizes:
            found.append(few_token_dense(config, one))
    return list(dict.fromkeys(found))


def mixed_layers(
    config: Config, schemes: tuple[Scheme, ...], dtype: torch.dtype, only_activation: str | None = None
) -> list[Program]:
    """What a layer needs besides, if its GEMMs have these two schemes."""
    operands, kinds = Operands(schemes, inputs.UNQUANTIZED, dtype), _layer_kinds(only_activation)
    layers = [program(config, operands, *kind) for program in (layer, few_token_layer) for kind in kinds]
    return [routing(config.for_routed(operands.input_kind, *schemes)), *layers]


def _layer_kinds(only_activation: str | None) -> list[tuple[str, bool]]:
    """Each activation, and whether it is gated."""
    names = [only_activation] if only_activation else list(FORMULAS)
    return [(name, gated) for name in names for gated in (True, False) if gated or FORMULAS[name].up is None]
