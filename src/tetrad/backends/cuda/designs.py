"""What differs between the CUDA kernels of one chip and another's. The kernels get these as constants."""

from typing import NamedTuple

from tetrad.target import CHIPS


class Design(NamedTuple):
    wgmma: bool  # also clusters, and registers that move between warps. Otherwise every tile uses mma.sync.
    bulk: bool  # bulk copies, and kernels that overlap their predecessors: sm_90 and later
    shared_kib: int
    wide: bool = False  # tiles that fill the registers: faster for weights packed for FP8, but not with 16-bit x

    @property
    def max_width(self) -> int:
        """Tokens in a tile. Without wgmma, more than 40 may spill from 168 registers; a small ring holds 32."""
        return 184 if self.wide else 128 if self.wgmma else 40 if self.shared_kib > 128 else 32

    @property
    def max_split_tokens(self) -> int:
        """Tokens times split, at most: such a stage must fit the ring three times."""
        return 192 if self.wgmma else 80 if self.shared_kib > 128 else 32

    @property
    def prelude(self) -> str:
        return (
            f"#define WGMMA {self.wgmma:d}\n#define BULK {self.bulk:d}\n"
            f"[[maybe_unused]] constexpr int SHARED_BYTES = {self.shared_kib * 1024}, MAX_WIDTH = {self.max_width}, "
            f"MAX_SPLIT_TOKENS = {self.max_split_tokens};\n"
        )

    def compiler_arch(self, arch: str) -> str:
        return f"{arch}a" if self.wgmma else arch


WGMMA = Design(True, True, CHIPS["sm_90"].shared_kib)


def mma(arch: str) -> Design:
    return Design(False, int(arch.removeprefix("sm_")) >= 90, CHIPS[arch].shared_kib)
