"""Kernels move vectors of 8 values. Other widths, which only whole-row scales allow, are padded with zeros.

Packed weights have that padding already, so the intermediate gets it for free. x and out go through a copy.
"""

import functools

from torch import Tensor

from tetrad.backends.operations import (
    VECTOR,
    Backend,
    Gemm,
    GemmLauncher,
    GemmTensors,
    Layer,
    LayerLauncher,
    LayerTensors,
)
from tetrad.specs.routing import GemmRouting, LayerRouting
from tetrad.specs.sizes import round_up


@functools.cache
def in_whole_vectors(layer: Layer) -> Layer:
    intermediate = round_up(layer.intermediate, VECTOR)
    rows = 2 * intermediate if layer.activation.gated else intermediate
    return layer._replace(
        gate_up=layer.gate_up._replace(n=rows, k=round_up(layer.gate_up.k, VECTOR)),
        down=layer.down._replace(n=round_up(layer.hidden, VECTOR), k=intermediate),
    )


def gemm_needs_copy(gemm: Gemm) -> bool:
    return gemm.weights.k % VECTOR != 0


def layer_needs_copy(layer: Layer) -> bool:
    return layer.gate_up.k % VECTOR != 0 or layer.hidden % VECTOR != 0


def padded_gemm(backend: Backend, gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
    wider = gemm._replace(weights=gemm.weights._replace(k=round_up(gemm.weights.k, VECTOR)))
    launcher = backend.gemm(wider, tensors._replace(x=_padded(tensors.x)), routing, out)

    def launch(tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> None:
        launcher(tensors._replace(x=_padded(tensors.x)), routing, out)

    return launch


def padded_layer(
    backend: Backend, layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor
) -> LayerLauncher:
    launcher = backend.layer(in_whole_vectors(layer), tensors._replace(x=_padded(tensors.x)), routing, _padded(out))

    def launch(tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
        padded_out = _padded(out)  # a copy, so that rows without an expert keep their values
        launcher(tensors._replace(x=_padded(tensors.x)), routing, padded_out)
        out.detach().copy_(padded_out[..., : out.shape[-1]])

    return launch


def _padded(rows: Tensor) -> Tensor:
    result = rows.new_zeros(*rows.shape[:-1], round_up(rows.shape[-1], VECTOR))
    result[..., : rows.shape[-1]] = rows.detach()
    return result
