"""Calls that Tetrad makes of itself, within one whose arguments have been checked. They are remembered like others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tetrad.backends.operations import Gemm, GemmTensors, Layer, LayerTensors
from tetrad.runtime import calls, prepare
from tetrad.specs.routing import GemmRouting, LayerRouting


@torch.no_grad()
def run_gemm(gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> None:
    calls.run(_Checked(gemm, prepare.gemm), tensors, routing, out)


@torch.no_grad()
def run_layer(layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> None:
    calls.run(_Checked(layer, prepare.layer), tensors, routing, out)


class _Checked(NamedTuple):
    """A calls.Operation. It runs inside an operator, where nothing traces it or asks for its gradient."""

    settings: Gemm | Layer
    make_launcher: Callable[..., Callable[..., None]]

    def check(self, tensors: Any, routing: Any, out: Any) -> Any:
        return out

    def prepare(self, tensors: Any, routing: Any, out: Tensor) -> Callable[..., None]:
        return self.make_launcher(self.settings, tensors, routing, out)

    def trace(self, tensors: Any, routing: Any, out: Tensor) -> None:
        self.prepare(tensors, routing, out)(tensors, routing, out)

    def with_gradient(self, tensors: Any, routing: Any) -> None:
        return None
