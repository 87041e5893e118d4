"""A layer's call of very many tokens runs in slices, one after another, so that its scratch stops growing."""

from collections.abc import Callable

from torch import Tensor

from tetrad.backends.operations import Layer, LayerLauncher, LayerTensors
from tetrad.specs.limits import MAX_SCRATCH_BYTES
from tetrad.specs.routing import LayerRouting, TopK
from tetrad.specs.sizes import ceil_div

_FIXED_BYTES = 4 << 20  # more than any backend needs for each expert's counters and padding
_ROUTE_BYTES = 16  # likewise, for a route's place in the sorted lists


def most_tokens(layer: Layer, top_k: int) -> int:
    """In one slice."""
    kind = layer.input_kind
    token_bytes = top_k * (2 * (layer.intermediate + layer.hidden) + _ROUTE_BYTES)
    if kind.quantizes:
        rows_of_x = top_k if layer.gathered else 1
        token_bytes += top_k * kind.row_bytes(layer.intermediate) + rows_of_x * kind.row_bytes(layer.gate_up.k)
    return max((MAX_SCRATCH_BYTES - _FIXED_BYTES) // token_bytes, 1)


def of_tokens(layer: Layer, tokens: int, top_k: int) -> list[slice]:
    """As few as will do, and of nearly equal sizes: each reads all the weights again."""
    size = ceil_div(tokens, ceil_div(tokens, most_tokens(layer, top_k)))
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def launcher(
    slices: list[slice],
    prepare: Callable[[LayerTensors, LayerRouting, Tensor], LayerLauncher],
    tensors: LayerTensors,
    routing: TopK,
    out: Tensor,
) -> LayerLauncher:
    launchers = [prepare(*_part(rows, _apart(tensors, out), routing, out)) for rows in slices]

    def launch(tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
        assert isinstance(routing, TopK)
        tensors = _apart(tensors, out)
        for rows, own in zip(slices, launchers, strict=True):
            own(*_part(rows, tensors, routing, out))

    return launch


def _apart(tensors: LayerTensors, out: Tensor) -> LayerTensors:
    """`out` may be x. If it overlaps x in any other way, one slice could overwrite the rows of a later one."""
    x = tensors.x
    is_x = x.data_ptr() == out.data_ptr() and x.stride() == out.stride()
    if is_x or x.untyped_storage().data_ptr() != out.untyped_storage().data_ptr():
        return tensors
    return tensors._replace(x=x.detach().clone())


def _part(rows: slice, tensors: LayerTensors, routing: TopK, out: Tensor) -> tuple[LayerTensors, TopK, Tensor]:
    own = tensors._replace(x=tensors.x[rows], x_scale=None if tensors.x_scale is None else tensors.x_scale[rows])
    return own, routing._replace(ids=routing.ids[rows], weights=routing.weights[rows]), out.detach()[rows]
