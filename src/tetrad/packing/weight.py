"""A packed matrix, or a stack of them."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tetrad.formats import inputs
from tetrad.formats.base import Scheme
from tetrad.formats.catalog import SCHEMES
from tetrad.formats.weight import QuantizedWeight, encoded_of, with_encoded
from tetrad.packing import packer
from tetrad.packing.layout import Layout
from tetrad.specs import checks
from tetrad.specs.limits import MAX_EXPERTS


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """The result of `pack`. Row e of `data` is all of expert e, so moving an expert is copying that row."""

    data: Tensor
    n: int
    k: int
    has_bias: bool = False
    dense: bool = False  # the source had no expert axis
    scheme: Scheme = field(default_factory=lambda: SCHEMES["int4_g32"])  # torch 2.11 cannot trace it as a default
    fp16_fault: str | None = None  # why FP16 activations are refused

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={list(self.shape)}, device={self.device})"

    @property
    def format(self) -> str:
        return self.scheme.format.name

    @property
    def num_experts(self) -> int:
        return self.data.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.n, self.k) if self.dense else (self.num_experts, self.n, self.k))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        data = self.data.to(torch.device(device))
        # Two objects must not share bytes: `pack(out=)` would update the fp16_fault of only one.
        return self if data is self.data else replace(self, data=data)

    def unpack(self) -> QuantizedWeight:
        """The packed values, exactly. An NVFP4 scale's sign, or its being zero, comes back in the codes."""
        check_data("data", self.data, layout_of(self))
        ((stack, _),) = packer.unpack(layout_of(self), self.data, projections=1)
        return with_encoded(stack, encoded_of(stack).map(lambda tensor: tensor[0])) if self.dense else stack


def pack(w: QuantizedWeight, *, out: PackedWeight | None = None, input_format: str | None = None) -> PackedWeight:
    """Reorder a weight for the kernels, on its own device. The result keeps no reference to `w`.

    With `out`, overwrite an earlier result of the same shape and kind; CUDA graphs that use it then see the new values.
    With `input_format`, use the order that is fastest for it. Calls must then ask for that format.
    """
    checks.instance("w", w, QuantizedWeight)
    projections = [packer.Projection("w", w)]
    scheme = packer.choose_scheme(projections, inputs.kind_named(input_format))
    if out is not None:
        checks.instance("out", out, PackedWeight)
        check_data("out.data", out.data, layout_of(out))
        if out.shape != w.shape:
            raise ValueError(f"out has shape {list(out.shape)}, but w has {list(w.shape)}")
        if out.scheme != scheme:
            raise ValueError(f"out holds {out.scheme.name}, but w and input_format give {scheme.name}")
    fp16_fault = packer.check_values(projections, scheme)
    if out is not None:
        packer.warn_of_new_fp16_fault(out.fp16_fault, fp16_fault, out.device)
    else:
        layout = packer.layout_for(projections, scheme)
        data = packer.allocate(projections, layout, w.device)
        out = PackedWeight(data, layout.n, layout.k, dense=len(w.shape) == 2, scheme=scheme)
    packer.write(projections, layout_of(out), out.data)
    object.__setattr__(out, "fp16_fault", fp16_fault)  # it describes the values, which have just changed
    return out


def layout_of(p: PackedWeight) -> Layout:
    return Layout(p.scheme, p.n, p.k, p.has_bias)


def check_data(name: str, data: Tensor, layout: Layout) -> None:
    """Anyone can build a PackedWeight around a tensor, and a kernel would read past the end of a short one."""
    checks.tensor(name, data, (torch.uint8,), ("experts", layout.expert_bytes))
    checks.integer(f"the number of experts in {name}", data.shape[0], 1, MAX_EXPERTS)
