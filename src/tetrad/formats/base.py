"""What a format must provide, and the scheme that narrows one down to a single kernel.

Other code asks a format, and never compares its name. Each format's decode is in backends/cuda/kernels/formats/ and
backends/triton/formats/, in a file of its name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from enum import Enum
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tetrad.formats.bits import join_nibbles, split_nibbles

WHOLE_ROW = 0  # as a group size: one scale for all of a row


class Order(Enum):
    """An arrangement of packed weights, made for one kind of instruction. packing/orders/ defines them."""

    FRAGMENTS = "fragments"  # serves every kind of input
    TABLES = "tables"  # only FP8 inputs, for which it decodes faster
    CDNA4 = "cdna4"  # only FP4 inputs: these two are the block-scaled orders
    BLACKWELL = "blackwell"


class Encoded(NamedTuple):
    """Rows of weights or of inputs, before any global scale."""

    codes: Tensor  # uint8 [..., K / 2], or [..., K] if they have 8 bits
    scales: Tensor  # [..., groups]
    zeros: Tensor | None = None  # uint8 [..., groups]
    offsets: Tensor | None = None  # like the scales

    def map(self, function: Callable[[Tensor], Tensor]) -> "Encoded":
        return self.map_groups(function)._replace(codes=function(self.codes))

    def map_groups(self, function: Callable[[Tensor], Tensor]) -> "Encoded":
        """All but the codes."""
        zeros, offsets = (None if each is None else function(each) for each in (self.zeros, self.offsets))
        return Encoded(self.codes, function(self.scales), zeros, offsets)

    @staticmethod
    def join(every: "list[Encoded]", function: Callable[[list[Tensor]], Tensor]) -> "Encoded":
        """Of rows that all have the same tensors."""
        zeros = [each.zeros for each in every if each.zeros is not None]
        offsets = [each.offsets for each in every if each.offsets is not None]
        return Encoded(
            codes=function([each.codes for each in every]),
            scales=function([each.scales for each in every]),
            zeros=function(zeros) if zeros else None,
            offsets=function(offsets) if offsets else None,
        )


class Fault(NamedTuple):
    """Where weights cannot be decoded exactly."""

    where: Tensor  # bool [E, N, ...]
    tensor: str
    problem: str  # follows "<tensor> of expert <e>"
    only_in_fp16: bool = False  # they can be decoded to BF16


class Scheme(NamedTuple):
    """All that the packed bytes and their decode depend on."""

    format: "Format"
    group: int  # columns per scale, or WHOLE_ROW
    zeros: bool = False
    fp16_scales: bool = False
    order: Order = Order.FRAGMENTS

    @property
    def name(self) -> str:
        suffix = "_w4a4" if self.block_scaled else "_w4a8" if self.order is Order.TABLES else ""
        return self.format.scheme_name(self) + suffix

    @property
    def block_scaled(self) -> bool:
        return self.order is self.format.block_scaled_order

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16_scales else self.format.scale_dtypes[0]

    def groups(self, k: int) -> int:
        """The scales in a row of k columns."""
        return 1 if self.group == WHOLE_ROW else k // self.group


class Format(ABC):
    """A way to hold weights as short codes, with a scale for each group of adjacent columns.

    Each has one instance, named as the format is in capitals.
    """

    name: ClassVar[str]
    code_bits: ClassVar[int] = 4  # or 8
    code_step: ClassVar[float] = 1  # the value of every code is a whole multiple of it
    group_sizes: ClassVar[tuple[int, ...]]  # ascending; the first is the default
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]]  # likewise
    allows_whole_rows: ClassVar[bool] = False
    default_zero: ClassVar[int | None] = None  # what stands for absent zero points; None: it takes none
    has_offsets: ClassVar[bool] = False
    has_global_scale: ClassVar[bool] = False
    decodes_to_fp8: ClassVar[bool] = False
    block_scaled_order: ClassVar[Order | None] = None  # None: no instruction multiplies it as it is

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Copies and pickles refer to the one instance."""
        return self.name.upper()

    # Groups and schemes

    def allows_group(self, size: float, k: int) -> bool:
        return size in self.group_sizes or (self.allows_whole_rows and size == k)

    def describe_groups(self) -> str:
        sizes = ", ".join(map(str, self.group_sizes))
        return f"{self.name} has a group size of {sizes}{' or a whole row' if self.allows_whole_rows else ''}"

    def schemes(self) -> list[Scheme]:
        """All of them, in the fragment order."""
        return [Scheme(self, group) for group in self.group_sizes]

    def scheme_name(self, scheme: Scheme) -> str:
        """Without its order. torch.compile traces this."""
        return self.name

    # Values

    def code_bytes(self, columns: int) -> int:
        return columns * self.code_bits // 8

    def split_codes(self, codes: Tensor) -> Tensor:
        """As a weight holds them -> one in each byte."""
        return split_nibbles(codes) if self.code_bits == 4 else codes

    def join_codes(self, codes: Tensor) -> Tensor:
        return join_nibbles(codes) if self.code_bits == 4 else codes

    def codes_by_group(self, rows: Encoded) -> Tensor:
        return self.split_codes(rows.codes).unflatten(-1, (rows.scales.shape[-1], -1))

    @abstractmethod
    def code_values(self, codes: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        """[..., groups, columns of a group] -> what the group's scale multiplies."""

    @abstractmethod
    def all_zero_groups(self, rows: Encoded) -> Tensor:
        """bool [..., groups]: those that hold zeros whatever their scale."""

    def scale_values(self, scales: Tensor) -> Tensor:
        """In FP32, which holds them all."""
        return scales.float()

    def dequantize(self, rows: Encoded, dtype: torch.dtype) -> Tensor:
        """`dtype` is FP32 or float64. Either holds every product exactly, unless it overflows."""
        scales = self.scale_values(rows.scales).to(dtype)
        values = self.code_values(self.codes_by_group(rows), rows.zeros, dtype) * scales.unsqueeze(-1)
        return (values if rows.offsets is None else values.add_(rows.offsets.unsqueeze(-1))).flatten(-2)

    # Scales as the kernels read them. row_scales.py says why they differ from the given ones.

    def faults(self, scheme: Scheme, rows: Encoded) -> Iterator[Fault]:
        yield Fault(~self.scale_values(rows.scales).isfinite(), "scales", "hold a NaN or an infinity")

    @abstractmethod
    def row_scale_bytes(self, scheme: Scheme) -> int: ...

    @abstractmethod
    def store_scales(self, scheme: Scheme, rows: Encoded) -> tuple[Encoded, Tensor]:
        """The same values under stored scales [E, N, groups or 0], and their row scales as bytes [E, N, 0 to 2]."""

    @abstractmethod
    def restore_scales(self, scheme: Scheme, stored: Encoded, row_scale_bytes: Tensor) -> Encoded:
        """The codes of `store_scales`, with the scales that give them their values."""

    # The bits of a 32-bit word in the fragment order. Each takes and gives uint8 [..., 4 * words].

    def pack_code_words(self, data: Tensor) -> Tensor:
        return data

    def unpack_code_words(self, data: Tensor) -> Tensor:
        return data

    def pack_scale_words(self, data: Tensor) -> Tensor:
        return data

    def unpack_scale_words(self, data: Tensor) -> Tensor:
        return data

    # With FP8 inputs, if it `decodes_to_fp8`

    def values_in_fp8(self, scheme: Scheme, values: Tensor, scales: Tensor) -> Tensor:
        """Exact weights [E, N, K] -> those that the kernel multiplies."""
        return values

    def has_table_order(self, scheme: Scheme) -> bool:
        return False

    def pack_table_codes(self, codes: Tensor, stored_scales: Tensor) -> Tensor:
        """For the table order: a word is eight adjacent columns, and each nibble's low three bits pick a magnitude."""
        raise NotImplementedError

    def unpack_table_codes(self, codes: Tensor, stored_scales: Tensor) -> Tensor:
        raise NotImplementedError


class RoundedFormat(Format):
    """One that Tetrad can round to. The others only hold what checkpoints bring."""

    def choose_global_scale(self, largest: Tensor, search: bool = False) -> Tensor | None:
        """From each matrix's largest magnitude. With `search`, it leaves room for `other_scales`."""
        return None

    @abstractmethod
    def choose_scales(self, largest: Tensor) -> Tensor:
        """From each group's largest magnitude."""

    @abstractmethod
    def other_scales(self, groups: Tensor, usual: Tensor) -> Iterator[Tensor]:
        """Those worth trying for FP32 [..., groups, columns], beside the ones of `choose_scales`."""

    @abstractmethod
    def nearest_values(self, values: Tensor) -> Tensor:
        """What the codes of `nearest_codes` stand for, without making them. FP32 only."""

    @abstractmethod
    def nearest_codes(self, values: Tensor) -> Tensor:
        """A code for each value, which has been divided by its scale."""

    def quantize(self, values: Tensor, group_size: int, scales: Tensor | None = None) -> Encoded:
        """Finite FP32 or float64 [..., K], already divided by any global scale. `scales` replace the usual ones."""
        groups = values.unflatten(-1, (-1, group_size))
        scales = self.choose_scales(groups.abs().amax(-1)) if scales is None else scales
        divisors = self.scale_values(scales).unsqueeze(-1)
        codes = self.nearest_codes(groups / torch.where(divisors == 0, torch.inf, divisors))
        return Encoded(self.join_codes(codes.flatten(-2)), scales)
