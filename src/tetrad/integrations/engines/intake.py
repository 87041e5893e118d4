"""What is done to a checkpoint's tensor before an engine's loader cuts a rank's share out of it."""

from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

HIDDEN, INTERMEDIATE = "hidden", "intermediate"


class Axis(NamedTuple):
    """One of a tensor's last two."""

    dim: int
    size: str  # HIDDEN or INTERMEDIATE
    features: Fraction  # that one of its elements stands for, in the checkpoint


class ImpliedSizes:
    """A layer's tensors must all imply the same two sizes.

    The engines fill up a small tensor with zeros, so a config that misstates bits or groups would go unnoticed.
    """

    def __init__(self, layer_name: str) -> None:
        self._layer_name = layer_name
        self._first: dict[str, tuple[Fraction, str]] = {}  # by size: its value, and the tensor that implied it

    def check(self, axis: Axis, loaded: Tensor, name: str) -> None:
        own = loaded.shape[axis.dim] * axis.features, f"{name} {list(loaded.shape)}"
        if (first := self._first.setdefault(axis.size, own))[0] != own[0]:
            raise ValueError(
                f"Tetrad cannot load {self._layer_name}: with the config's bits and groups, {own[1]} means a "
                f"{axis.size} size of {own[0]}, but {first[1]} means {first[0]}"
            )


class Padding(NamedTuple):
    dim: int
    length: int  # of all ranks' shares together


class Intake(NamedTuple):
    """For one parameter."""

    sizes: ImpliedSizes
    axes: tuple[Axis, ...] = ()
    holds_exponents: bool = False  # MXFP4's scales, which may come as the powers of two that they mean
    group_dim: int = -1
    group_repeats: int = 1  # the parameter's groups are that much smaller than the checkpoint's
    padding: Padding | None = None

    def fitted(self, loaded: Tensor, name: str) -> Tensor:
        for axis in self.axes:
            self.sizes.check(axis, loaded, name)
        if self.holds_exponents and loaded.is_floating_point():
            loaded = loaded.to(torch.float8_e8m0fnu).view(torch.uint8)
        if self.group_repeats > 1:
            loaded = loaded.repeat_interleave(self.group_repeats, self.group_dim)
        if self.padding is None:
            return loaded
        shape = list(loaded.shape)
        shape[self.padding.dim] = self.padding.length - shape[self.padding.dim]
        return torch.cat([loaded, loaded.new_zeros(shape)], self.padding.dim)  # vLLM would count a copy_ as loaded
