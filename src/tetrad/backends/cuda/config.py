"""What differs between the CUDA kernels of one chip and another's. The kernels get these as constants."""

from typing import NamedTuple

from tetrad.formats.base import Order, Scheme
from tetrad.specs.chips import CHIPS, compute_capability

WIDEST_TILE = 184  # tokens: their accumulators fill a consumer's registers
_SMALL_RING_KIB = 128


class Config(NamedTuple):
    wgmma: bool  # also clusters, and registers that move between warps. Otherwise every tile uses mma.sync.
    bulk: bool  # bulk copies, and kernels that overlap their predecessors: sm_90 and later
    shared_kib: int
    widest_tiles: bool = False

    def for_routed(self, *schemes: Scheme) -> "Config":
        """The widest tiles are faster for weights in the table order, but not for others."""
        return self._replace(widest_tiles=all(scheme.order is Order.TABLES for scheme in schemes))

    @property
    def max_width(self) -> int:
        """Tokens in a tile. Without wgmma, more than 40 may spill from 168 registers; a small ring holds 32."""
        if self.wgmma:
            return WIDEST_TILE if self.widest_tiles else 128
        return 40 if self.shared_kib > _SMALL_RING_KIB else 32

    @property
    def max_split_tokens(self) -> int:
        """Tokens times split_k, at most: with 4-bit codes, such a stage fits the ring three times."""
        if self.wgmma:
            return 192
        return 80 if self.shared_kib > _SMALL_RING_KIB else 32

    @property
    def prelude(self) -> str:
        """kernels/common/types.cuh explains these."""
        return (
            f"#define WGMMA {self.wgmma:d}\n#define BULK {self.bulk:d}\n"
            f"[[maybe_unused]] constexpr int SHARED_BYTES = {self.shared_kib * 1024}, MAX_WIDTH = {self.max_width}, "
            f"MAX_SPLIT_TOKENS = {self.max_split_tokens};\n"
        )

    def compiler_arch(self, arch: str) -> str:
        return f"{arch}a" if self.wgmma else arch


WGMMA_CONFIG = Config(wgmma=True, bulk=True, shared_kib=CHIPS["sm_90"].shared_kib)


def mma_config(arch: str) -> Config:
    return Config(wgmma=False, bulk=compute_capability(arch) >= 90, shared_kib=CHIPS[arch].shared_kib)
