"""What differs between one chip's Triton kernels and another's."""

from typing import NamedTuple

import triton

from tetrad.formats.base import Scheme
from tetrad.formats.inputs import MXFP4_INPUT, InputKind
from tetrad.specs.chips import chip


class Config(NamedTuple):
    shared_kib: int
    native_formats: tuple[str, ...]  # those that go through tl.dot_scaled
    dies: int
    amd: bool

    def is_native(self, scheme: Scheme) -> bool:
        return scheme.block_scaled and scheme.format.name in self.native_formats

    def widths(self, scheme: Scheme, kind: InputKind) -> tuple[int, ...]:
        """Tokens in a chunk. Each costs a compilation, and wider ones would spill or not fit shared memory."""
        if kind.quantizes and not self.is_native(scheme):
            return 16, 32
        return (16, 64, 128) if self.shared_kib > 128 else (16, 64)


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2]))


def config_for(configured_for: str, arch: str) -> Config:
    """That of one chip, when it is compiled for `arch`."""
    facts = chip(configured_for)
    native = facts.fp4_formats
    if triton_version() < (3, 8):  # it lacks sm_121's instruction, and can emulate only MXFP4's on another chip
        if configured_for == "sm_121":
            native = ()
        elif configured_for != arch:
            native = tuple(name for name in native if name == MXFP4_INPUT.name)
    return Config(facts.shared_kib, native, facts.dies, amd=arch.startswith("gfx"))
