"""The C structs that the host fills in. Each program asserts their sizes when it is compiled."""

import struct


class Arguments(struct.Struct):
    """A struct's fields in `struct` module notation, with the C compiler's alignment."""

    def __init__(self, name: str, fields: str) -> None:
        super().__init__(f"@{fields} 0P")
        self.name = name


_TOP_K = "2P 4i"  # ids, expert_map; wide, known, experts, top_k
_GEMM = "3P Q 2I 4i"  # x, weights, out; expert_bytes; x_stride, out_stride; n, k, top_k, bias_offset

PLAN = Arguments("Plan", "40i")
CHUNK = Arguments("Chunk", "4i")
COUNTS = Arguments("CountsArgs", "2P 2i")
BLOCKS = Arguments("BlocksArgs", "4P 5i")
SORT = Arguments("SortArgs", f"{_TOP_K} 4P 3i")
COMBINE = Arguments("CombineArgs", f"{_TOP_K} 3P 2i")
QUANTIZE = Arguments("QuantizeArgs", "4P 3Q 2I 4i")
GEMM = Arguments("GemmArgs", f"{_GEMM} {_GEMM} 2P 2i 3f")
DENSE = Arguments("DenseArgs", f"{_GEMM} {_GEMM} 2P 2i 3f 2P 9i")
