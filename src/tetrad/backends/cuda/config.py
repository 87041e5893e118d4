"""What differs between the CUDA kernels of one chip and another's. The kernels get these as constants."""

from typing import NamedTuple

from tetrad.formats.base import Order, Scheme
from tetrad.formats.inputs import UNQUANTIZED, InputKind
from tetrad.specs.chips import CHIPS, compute_capability

# Tokens in a tile. Their accumulators fill a consumer's registers: 232 with wgmma, and otherwise 168.
WIDEST_TILE, _WGMMA_TILE = 184, 128
# By a chip's generation, the widest that ptxas fits without spills. Hopper has B200's, so that its tests cover those.
_MMA_TILES = {8: 88, 9: 72, 10: 72, 12: 96}
_MMA_FP8_TILES = {8: 64, 12: 80}  # of the generations whose mma.sync has FP8
_MMA_DENSE_TILE = 64  # with FP8 too
_SMALL_RING_KIB = 128


class Config(NamedTuple):
    wgmma: bool  # also clusters, and registers that move between warps. Otherwise every tile uses mma.sync.
    bulk: bool  # bulk copies, and kernels that overlap their predecessors: sm_90 and later
    shared_kib: int
    max_width: int  # tokens in a tile
    max_fp8_width: int = 0  # the same for mma.sync in FP8, if the chip has that

    def for_routed(self, kind: InputKind, *schemes: Scheme) -> "Config":
        """With wgmma, the widest tiles are faster for weights in the table order, but not for others.

        Without it, FP8's decoders and 8-bit codes leave fewer registers, and a small ring should hold two stages.
        """
        if self.wgmma:
            are_tables = all(scheme.order is Order.TABLES for scheme in schemes)
            return self._replace(max_width=WIDEST_TILE) if are_tables else self
        if kind.quantizes:
            return self._replace(max_width=self.max_fp8_width)
        if any(scheme.format.code_bits == 8 for scheme in schemes):
            return self._replace(max_width=48 if self.shared_kib > _SMALL_RING_KIB else 40)
        return self

    def for_dense(self, scheme: Scheme) -> "Config":
        if self.wgmma:
            return self
        return self._replace(max_width=min(self.for_routed(UNQUANTIZED, scheme).max_width, _MMA_DENSE_TILE))

    def chooses_in_gate_up(self, kind: InputKind) -> bool:
        """Whether it has one_token_from_logits.cuh. That saves about a microsecond, which is known only of Hopper."""
        return self.wgmma and not kind.quantizes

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


WGMMA_CONFIG = Config(wgmma=True, bulk=True, shared_kib=CHIPS["sm_90"].shared_kib, max_width=_WGMMA_TILE)


def mma_config(arch: str) -> Config:
    generation, shared_kib = compute_capability(arch) // 10, CHIPS[arch].shared_kib
    return Config(
        wgmma=False,
        bulk=generation >= 9,
        shared_kib=shared_kib,
        max_width=_MMA_TILES[generation],
        max_fp8_width=_MMA_FP8_TILES.get(generation, 0),
    )
