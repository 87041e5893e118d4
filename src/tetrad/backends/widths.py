"""Kernels move 8 values at a time. Other widths, which only whole-row scales allow, go through a copy."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tetrad.backends import Backend, Gemm, Layer
from tetrad.repeats import Repeat
from tetrad.routing import TopK


def whole_vectors(columns: int) -> int:
    return -(-columns // 8) * 8


def padded_gemm(backend: Backend, gemm: Gemm, x: Tensor, routing: Sequence[Tensor], out: Tensor) -> Repeat:
    return _padding(backend.gemm(gemm._replace(k=whole_vectors(gemm.k)), _padded(x), routing, out), False)


def padded_layer(backend: Backend, layer: Layer, x: Tensor, routing: TopK | None, out: Tensor) -> Repeat:
    wider = layer._replace(hidden=whole_vectors(layer.hidden), gathered=whole_vectors(layer.gathered))
    return _padding(backend.layer(wider, _padded(x), routing, _padded(out)), True)


def _padded(rows: Tensor) -> Tensor:
    result = rows.new_zeros(*rows.shape[:-1], whole_vectors(rows.shape[-1]))
    result[..., : rows.shape[-1]] = rows.detach()
    return result


def _padding(call: Repeat, out_too: bool) -> Repeat:
    def padded_call(x: Tensor, *others: Any) -> None:
        *middle, out = others
        call(_padded(x), *middle, wide := _padded(out) if out_too else out)
        if out_too:
            out.detach().copy_(wide[..., : out.shape[-1]])

    return padded_call
