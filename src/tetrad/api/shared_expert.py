"""The expert that every token visits, with each of its matrices in the precision that it was stored in."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from tetrad.api import gemms
from tetrad.api.packed_module import PackedModule
from tetrad.formats.weight import QuantizedWeight
from tetrad.packing.weight import pack
from tetrad.specs.activations import Activation


class WideMatrix(nn.Module):
    """In 16 bits or more, on cuBLAS."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("weight", weight.clone(memory_format=torch.contiguous_format))
        self.register_buffer("bias", None if bias is None else bias.to(weight.dtype, copy=True))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if x.dtype == weight.dtype:
            return functional.linear(x, weight, bias)
        if weight.itemsize == 2 and not torch.compiler.is_compiling():
            warnings.warn(
                f"A shared expert is stored as {weight.dtype} and x is {x.dtype}, so each call widens both, which is "
                f"slow. To convert it once, pass dtype={x.dtype} to load_moe.",
                RuntimeWarning,
                stacklevel=1,
            )
        return functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


class PackedMatrix(PackedModule):
    """Quantized, on `linear`. With `order`, its column c meets x[:, order[c]]."""

    data: Tensor
    bias: Tensor | None
    order: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, order: Tensor | None) -> None:
        super().__init__()
        packed = pack(weight)
        self._layout = replace(packed, data=packed.data.to("meta"))
        self.register_buffer("data", packed.data, persistent=False)
        self.register_buffer("bias", None if bias is None else bias.float(), persistent=False)
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x if self.order is None else x[:, self.order]
        return gemms.linear(rows, replace(self._layout, data=self.data), self.bias)


class SharedExpert(nn.Module):
    """down(activation(gate(x), up(x))), times sigmoid(weighting(x)) if the model weights it."""

    def __init__(
        self,
        activation: Activation,
        up: nn.Module,
        down: nn.Module,
        gate: nn.Module | None = None,
        weighting: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self._activation, self.gate, self.up, self.down, self.weighting = activation, gate, up, down, weighting

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            intermediate = self._activation.of_gate(self.up(x))
        else:
            intermediate = self._activation.of_gate(self.gate(x)) * self._activation.of_up(self.up(x))
        y: Tensor = self.down(intermediate)
        return y if self.weighting is None else y * self.weighting(x).sigmoid()
